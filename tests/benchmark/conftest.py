import functools

import jax
import pytest

from tests.support.hardware import TPU


@pytest.fixture
def one_process(monkeypatch):
    """Settings are measured in the test's own process, where its patches apply."""
    monkeypatch.setattr("transformer.benchmark.sweep.in_own_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr("transformer.benchmark.timing.CPU_MATMUL_SIZE", 64)


@pytest.fixture
def for_tpu(monkeypatch):
    """pmap's own `lower` takes no platform, and jit's would take that of the devices."""
    lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    monkeypatch.setattr("transformer.benchmark.workload.hardware_of", lambda _: TPU)

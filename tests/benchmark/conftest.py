import functools

import jax
import pytest

from tests.support.hardware import TPU


@pytest.fixture
def for_tpu(monkeypatch):
    """pmap's own `lower` takes no platform, and jit's would take that of the devices."""
    lower = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    monkeypatch.setattr("transformer.benchmark.workload.hardware_of", lambda _: TPU)

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support.compiling import programs_made
from tests.support.hardware import AVX2, GPU
from tests.support.models import PAPER, random_params
from transformer.data.batching import RowShape
from transformer.data.store import TokenStore
from transformer.kernels.backend import XlaBackend
from transformer.model.config import ModelConfig
from transformer.parallel import devices
from transformer.training.config import HardwareSettings
from transformer.training.memory import MemoryOptions, fit_compiled, fit_step, memory_limit, micro_batches_at_least
from transformer.training.optimizer import OptimizerSettings
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

GB, ROWS, SHAPE = 10**9, 200, RowShape(128, 128)
BASE = StepSettings(ModelConfig(), XlaBackend(GPU, "bfloat16"), OptimizerSettings("adam", 0.01))
SMALL = replace(BASE, model=replace(PAPER, encoder_layers=1, decoder_layers=1), backend=XlaBackend(AVX2, "float32"))


def search(limit, settings=BASE, accumulate=None, constant=GB // 2, refuses_over=float("inf")):
    """Fit with a fake compiler that counts 1 GB of state, `constant` bytes, and 0.1 GB a row. Also return the tries."""
    tries = []

    def compiled(count):
        tries.append(count)
        scratch = constant + -(-ROWS // count) * GB // 10
        if scratch > refuses_over:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
        sizes = {"argument": GB, "output": GB, "alias": GB, "temp": scratch}
        analysis = SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})
        return SimpleNamespace(memory_analysis=lambda: analysis)

    return fit_compiled(compiled, settings, devices.local_devices(1), ROWS, SHAPE, limit, accumulate), tries


@pytest.mark.parametrize(("limit", "tries"), [(80, [1]), (20, [1, 2]), (8, [1, 4]), (3, [1, 15])])
def test_the_fewest_micro_batches_that_fit_take_one_try_or_two(limit, tries):
    fit, made = search(limit * GB)
    assert (fit.fits, fit.accumulate, made) == (True, tries[-1], tries)
    assert fit.bytes <= limit * GB


def test_memory_that_does_not_shrink_with_the_rows_takes_more_tries():
    fit, tries = search(8 * GB, constant=4 * GB)
    assert (fit.fits, fit.accumulate) == (True, 7)
    assert len(tries) <= 4


def test_if_nothing_fits_the_smallest_step_is_returned():
    fit, tries = search(GB)
    assert (fit.fits, fit.accumulate, fit.bytes, tries) == (False, ROWS, 1.6 * GB, [1, ROWS])


def test_an_explicit_accumulate_is_followed():
    fit, tries = search(8 * GB, accumulate=2)
    assert (fit.fits, fit.accumulate, tries) == (False, 2, [2])


def test_a_compiler_that_refuses_is_given_more_micro_batches():
    assert search(8 * GB, refuses_over=7 * GB)[1] == [1, 2, 4]
    with pytest.raises(MemoryError):
        search(8 * GB, refuses_over=0)


def test_a_cpu_compiles_once_for_small_micro_batches():
    assert search(80 * GB, replace(BASE, backend=SMALL.backend))[1] == [23]


def test_no_micro_batch_is_only_padding():
    assert [micro_batches_at_least(count, 9) for count in (1, 2, 4, 6, 20)] == [1, 2, 5, 9, 9]


def options_for(limit, count=8, **requested):
    return MemoryOptions(BASE, HardwareSettings(**requested), devices.local_devices(count), limit)


def chosen(options):
    return [name for name in ("shard_optimizer", "fsdp", "remat") if getattr(options.current, name)]


@pytest.mark.parametrize(
    ("gigabytes", "requested", "expected"),
    [
        # Each copy of the 63 million parameters takes 0.25 GB, and there are five: with Adam's and the gradients.
        (1.3, {}, []),
        (1.2, {}, ["shard_optimizer"]),
        (0.8, {}, ["shard_optimizer", "fsdp"]),
        (0.1, {}, ["shard_optimizer", "fsdp", "remat"]),
        (0.1, {"fsdp": False, "remat": False}, ["shard_optimizer"]),
        (0.1, {"shard_optimizer": False}, ["remat"]),
        (0.1, {"count": 1}, ["remat"]),
        (80, {"fsdp": True, "count": 1}, ["shard_optimizer", "fsdp"]),
        (80, {"remat": True}, ["remat"]),
    ],
)
def test_the_least_sharding_that_holds_the_state_is_tried_first(gigabytes, requested, expected):
    assert chosen(options_for(gigabytes * GB, **requested)) == expected


@pytest.mark.parametrize(
    ("needed", "expected"), [(2.1, ["shard_optimizer"]), (2.8, ["shard_optimizer", "fsdp"]), (9, ["remat"])]
)
def test_options_that_cannot_hold_the_activations_are_not_compiled(needed, expected):
    options = options_for(2 * GB)
    options.advance(int(needed * GB))
    assert chosen(options) == expected


def test_advice_names_only_flags_that_are_accepted_and_not_in_use():
    assert options_for(0).advice() == "more devices, a smaller model or a lower --max-length"
    assert "--fsdp" not in options_for(80 * GB, count=1).advice()
    assert "--fsdp in place of --no-shard-optimizer," in options_for(0, shard_optimizer=False).advice()


def test_cpu_devices_share_the_containers_memory(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(devices, "MEMORY_QUOTA", tmp_path / "memory.max")
    assert memory_limit(devices.local_devices(2)) == 450


@pytest.mark.slow
@pytest.mark.parametrize("settings", [SMALL, replace(SMALL, fsdp=True)], ids=["replicated", "fsdp"])
def test_the_step_that_was_analyzed_is_the_one_that_runs(settings):
    two, shape = devices.local_devices(2), RowShape(8, 8)
    state = TrainState(settings, two, random_params(SMALL.model))
    fit = state.fit(4, shape, GB)
    batch = state.put_batch(TokenStore.of([[5, 6]], [[7, 8]]), [[0]] * 4, shape, np.zeros(4, np.uint32), fit.accumulate)
    with programs_made() as made:
        metrics = [jax.device_get(state.step(batch, 1.0)) for _ in range(2)]
    assert (made, metrics[1].totals.tokens) == ([], 8)
    assert fit_step(settings, two, 4, shape, GB).bytes == fit.bytes


@pytest.mark.slow
def test_the_memory_estimate_includes_the_loss():
    large_vocabulary = replace(SMALL, model=replace(SMALL.model, vocab_size=30_000))
    logits = 4 * AVX2.sizes.loss_tokens * 30_000
    fit = fit_step(large_vocabulary, devices.local_devices(1), 16, SHAPE, logits, accumulate=1)
    assert (fit.bytes > logits, fit.fits) == (True, False)

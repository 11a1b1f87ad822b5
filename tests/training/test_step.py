import functools
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from tests.support.hardware import AVX2, BFLOAT16_AND_VNNI, GPU
from tests.support.models import PAPER, PRE_NORM, batch_of, random_params, sentences
from transformer.data.batching import RowShape
from transformer.data.store import Side, TokenStore
from transformer.kernels.backend import XlaBackend
from transformer.kernels.hardware import Hardware
from transformer.model.network import Transformer
from transformer.parallel.devices import local_devices, pmap
from transformer.training import loss
from transformer.training.optimizer import OptimizerSettings, orthogonalize, schedule_factor
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

CONFIG = replace(PAPER, encoder_layers=1, decoder_layers=1, dropout=0.2)
PLAIN = StepSettings(
    CONFIG, XlaBackend(AVX2, "float32"), OptimizerSettings("adamw", 0.01, weight_decay=0.1), clip_norm=0
)
# On four devices, the first holds 300 target tokens, the second 3, the third 40 and the last none.
STORE = TokenStore(
    Side.of(sentences(CONFIG, [20, 9, 11, 2, 1, 30, 4])), Side.of(sentences(CONFIG, [150, 100, 50, 2, 1, 25, 15], 1))
)
ROWS = [[0], [1, 2], [3], [4], [5, 6]]


def run_step(settings=PLAIN, devices=1, accumulate=1, params=None):
    state = TrainState(settings, local_devices(devices), params or random_params(CONFIG))
    batch = state.put_batch(STORE, ROWS, RowShape(40, 150), np.arange(5, dtype=np.uint32) + 7, accumulate)
    return state, jax.device_get(state.step(batch, 1.0))


def gradient(state):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return 10 * ravel_pytree({name: leaf for name, leaf in state.optimizer_state().items() if name[:3] == "mu-"})[0]


@functools.cache
def plain_step():
    return run_step()


@pytest.mark.parametrize(
    "variant",
    [
        {"devices": 4},
        {"accumulate": 4},
        {"settings": replace(PLAIN, remat=True)},
        {"settings": replace(PLAIN, shard_optimizer=True), "devices": 3},
        {"settings": replace(PLAIN, fsdp=True, remat=True), "devices": 3, "accumulate": 2},
    ],
    ids=["4 devices", "4 micro-batches", "remat", "sharded state", "fsdp"],
)
@pytest.mark.slow
def test_parallelism_and_memory_options_do_not_change_the_step(variant):
    (state, metrics), (expected, expected_metrics) = run_step(**variant), plain_step()
    assert metrics.totals.tokens == 343
    assert metrics.totals.loss == pytest.approx(expected_metrics.totals.loss, rel=1e-5)
    assert metrics.gradient_norm == pytest.approx(np.linalg.norm(gradient(expected)), rel=1e-5)
    np.testing.assert_allclose(gradient(state), gradient(expected), atol=2e-6)
    np.testing.assert_allclose(ravel_pytree(state.params())[0], ravel_pytree(expected.params())[0], atol=2e-4)


@pytest.mark.parametrize("hardware", [BFLOAT16_AND_VNNI, GPU], ids=["cpu", "gpu"])
@pytest.mark.slow
def test_bfloat16_is_near_float32_and_clipping_scales_the_gradient(hardware):
    state, _ = run_step(replace(PLAIN, backend=XlaBackend(hardware, "bfloat16"), clip_norm=0.1))
    exact = gradient(plain_step()[0])
    assert np.linalg.norm(exact) > 0.2
    assert 0 < np.linalg.norm(gradient(state) / 0.1 - exact / np.linalg.norm(exact)) < 0.05


def test_a_step_that_is_not_finite_changes_nothing():
    params = jax.tree.map(lambda leaf: leaf * 1e30, random_params(CONFIG))
    state, metrics = run_step(params=params)
    assert metrics.skipped
    np.testing.assert_array_equal(ravel_pytree(state.params())[0], ravel_pytree(params)[0])
    assert not ravel_pytree(state.optimizer_state())[0].any()


def test_the_chunked_loss_equals_optaxs_on_all_the_logits(monkeypatch):
    monkeypatch.setattr(Hardware, "sizes", AVX2.sizes._replace(loss_tokens=10))
    config = replace(PRE_NORM, encoder_layers=1, decoder_layers=1)
    model = Transformer(config)
    batch = batch_of(config, [sentences(config, [5, 9])] * 2, [sentences(config, [7, 3], 1)] * 2)

    def plain(params):
        logits = model.apply({"params": params}, batch.source, batch.target)
        smoothed = optax.smooth_labels(jax.nn.one_hot(batch.labels, config.vocab_size), 0.1)
        return (optax.softmax_cross_entropy(logits, smoothed) * (batch.target.segments > 0)).sum()

    def chunked(params):
        return loss.summed_loss(model.bind({"params": params}), PLAIN.backend, batch, None, 0.1).loss

    found, expected = (jax.jit(jax.value_and_grad(each))(random_params(config)) for each in (chunked, plain))
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], atol=1e-4, rtol=1e-5)


def test_muon_sharded_over_devices_is_near_the_svds_orthogonalization():
    random = np.random.default_rng(0)
    kernels = [random.standard_normal(shape).astype(np.float32) for shape in [(8, 32)] * 4 + [(32, 8)]]
    found = pmap(lambda kernels, _: orthogonalize(kernels), local_devices(3), (None, 0), None)(kernels, np.zeros(3))
    for kernel, update in zip(kernels, found, strict=True):
        u, _, vt = np.linalg.svd(kernel, full_matrices=False)
        exact = u @ vt * (2 if len(kernel) == 32 else 1)
        assert np.linalg.norm(update - exact) / np.linalg.norm(exact) < 0.33


def test_schedules():
    for step in (1, 100, 4000, 4001, 90_000):
        papers = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert (512 * 4000) ** -0.5 * schedule_factor("inverse_sqrt", step, 4000, 100_000) == pytest.approx(papers)
    assert [schedule_factor("linear", step, 2, 5) for step in range(1, 7)] == [0.5, 1, 0.75, 0.5, 0.25, 0]

"""The accelerators' training backend, run on the CPU. JAX's own attention replaces cuDNN's."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tests.support.hardware import AVX2, GPU, OLD_GPU, TPU
from tests.support.models import PAPER, T5_LIKE, batch_of, random_params, sentences
from transformer.data.batching import RowShape
from transformer.kernels import backend_selection
from transformer.kernels.accelerator.self_test import check_cudnn
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend, add_bias, normalize, relu
from transformer.kernels.backend import XlaBackend
from transformer.model import residual
from transformer.model.network import Transformer
from transformer.parallel.devices import local_devices
from transformer.training.loss import summed_loss
from transformer.training.optimizer import OptimizerSettings
from transformer.training.programs import lowered_step
from transformer.training.step import StepSettings

JAXS_ATTENTION = jax.nn.dot_product_attention


@pytest.fixture
def without_cudnn(monkeypatch):
    def attention(queries, keys, values, bias, mask, *, scale, implementation):
        assert (queries.dtype, keys.dtype, values.dtype, implementation) == (*[jnp.bfloat16] * 3, "cudnn")
        found = JAXS_ATTENTION(*map(jnp.float32, (queries, keys, values)), bias, mask, scale=scale)
        # The worst that a fused softmax may do for a query that sees nothing.
        return jnp.where(mask.any(axis=-1).swapaxes(1, 2)[..., None], found, jnp.nan).astype(jnp.bfloat16)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    return attention


def loss_and_gradient(config, backend):
    batch = batch_of(config, [sentences(config, [5, 9]), sentences(config, [4])], [sentences(config, [7, 3], 1), [[2]]])

    def loss(params):
        model = Transformer(config, backend.operations).bind({"params": params})
        return summed_loss(model, backend, batch, np.arange(2, dtype=np.uint32), 0.1).loss

    value, gradients = jax.jit(jax.value_and_grad(loss))(random_params(config))
    assert {leaf.dtype for leaf in jax.tree.leaves(gradients)} == {np.dtype(np.float32)}
    return float(value), ravel_pytree(gradients)[0]


@pytest.mark.parametrize("config", [PAPER, T5_LIKE, replace(PAPER, attention_bias=True)], ids=["paper", "t5", "biases"])
def test_the_gradient_is_near_float32s(config, without_cudnn):
    # ReLU's kink would magnify the rounding, and so would the huge unscaled scores of random weights.
    config = replace(config, encoder_layers=1, decoder_layers=1, activation="gelu", scale_attention=True)
    exact_loss, exact = loss_and_gradient(config, XlaBackend(AVX2, "float32"))
    for backend in (
        AcceleratorTrainingBackend(TPU, "bfloat16"),
        AcceleratorTrainingBackend(GPU, "bfloat16", fuses_attention=True),
    ):
        loss, gradient = loss_and_gradient(config, backend)
        assert loss == pytest.approx(exact_loss, rel=0.01)
        assert 0 < np.linalg.norm(gradient - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("centres", [True, False], ids=["layer", "rms"])
def test_a_norms_gradients_are_those_of_the_plain_definition(centres):
    x, weights = np.random.default_rng(0).normal(1, 2, (2, 3, 5, 24)).astype(jnp.bfloat16).astype(np.float32)
    scale, shift = np.random.default_rng(1).standard_normal((2, 24), np.float32)

    def gradients(norm):
        total = jax.grad(lambda *operands: (norm(*operands, 0.5) * weights).sum(), argnums=(0, 1, 2))
        return jax.tree.leaves(jax.jit(total)(x, scale, shift if centres else None))

    for found, expected in zip(gradients(normalize), gradients(residual.normalize), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2**-8, atol=1e-5)


def test_a_bias_and_relu_have_the_plain_gradients_and_the_bias_sums_in_float32():
    y = np.random.default_rng(0).integers(-3, 4, (3, 700, 4)).astype(np.float32)
    bias = np.float32([0, 1, -2, 0.5])
    found = jax.jit(jax.grad(lambda *both: relu(add_bias(*both)).sum(), (0, 1)))(y.astype(jnp.bfloat16), bias)
    np.testing.assert_array_equal(np.float32(found[0]), y + bias > 0)
    np.testing.assert_array_equal(found[1], (y + bias > 0).sum(axis=(0, 1)))  # bfloat16 can't count this high.


def test_a_norms_statistics_are_float32():
    """In bfloat16, the mean of these would be off by more than their spread."""
    x = np.array([256] * 501 + [258] * 499, np.float32)
    found = normalize(x, np.ones(1000, np.float32), np.zeros(1000, np.float32), 1e-5)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), (x - x.mean()) / x.std(), atol=0.01)


def test_the_check_passes_correct_attention_and_notices_an_ignored_mask(without_cudnn, monkeypatch):
    config = replace(T5_LIKE, head_width=8)
    assert check_cudnn(config, RowShape(36, 52), 3, jax.devices()[0]) is None

    def unmasked(queries, keys, values, bias, mask, **options):
        return without_cudnn(queries, keys, values, bias, jnp.ones_like(mask), **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", unmasked)
    assert "off by" in check_cudnn(config, RowShape(36, 52), 3, jax.devices()[0])


def test_the_check_notices_a_kernel_that_fails_on_a_wholly_masked_tile(without_cudnn, monkeypatch):
    def tiled(queries, keys, values, bias, mask, **options):
        has_masked_tile = ~mask[..., -128:, :128].any()
        return jnp.where(has_masked_tile, jnp.nan, without_cudnn(queries, keys, values, bias, mask, **options))

    monkeypatch.setattr(jax.nn, "dot_product_attention", tiled)
    assert "not finite" in check_cudnn(PAPER, RowShape(320, 320), 1, jax.devices()[0])


def test_where_cudnn_refuses_the_real_shapes_training_falls_back_and_says_so(without_cudnn, monkeypatch, capfd):
    def refusing(queries, keys, *others, **options):
        if (*queries.shape[:3], keys.shape[1]) == (5, 16, PAPER.heads, 32):
            raise NotImplementedError("Unsupported sequence length")
        return without_cudnn(queries, keys, *others, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", refusing)
    assert not backend_selection._cudnn_is_usable.__wrapped__(PAPER, RowShape(32, 16), 5, jax.devices()[0])
    assert "fails its check on this device (Unsupported sequence length)" in capfd.readouterr().err


def test_which_backend_trains(monkeypatch):
    class Card(SimpleNamespace):
        __hash__ = object.__hash__

    def backend_for(hardware, precision, depth=64):
        device = Card(platform=hardware.platform)
        return backend_selection.training_backend(precision, hardware, replace(PAPER, head_width=depth), (device,))

    assert backend_for(GPU, "bfloat16") == AcceleratorTrainingBackend(GPU, "bfloat16", fuses_attention=True)
    assert backend_for(GPU, "bfloat16", depth=12) == AcceleratorTrainingBackend(GPU, "bfloat16")
    assert backend_for(TPU, "bfloat16") == AcceleratorTrainingBackend(TPU, "bfloat16")
    assert backend_for(OLD_GPU, "float32") == XlaBackend(OLD_GPU, "float32")
    monkeypatch.setenv("TRANSFORMER_KERNELS", "off")
    assert backend_for(GPU, "bfloat16") == AcceleratorTrainingBackend(GPU, "bfloat16")


def test_in_float32_no_matmul_is_rounded_not_even_muons():
    config = replace(PAPER, encoder_layers=1, decoder_layers=1)
    settings = StepSettings(config, XlaBackend(GPU, "float32"), OptimizerSettings("muon", 0.01, 0.01))
    text = lowered_step(settings, local_devices(1), 2, RowShape(16, 16), 1).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert len(matmuls) > 50
    assert all("HIGHEST" in line for line in matmuls)

"""Training's native kernels, with their gradients, against the plain definitions."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tests.support.hardware import REAL_INSTRUCTION_SETS
from tests.support.models import MODERN, PAPER, T5_LIKE, random_params, sentences
from transformer.data.batching import RowShape
from transformer.data.store import Side, TokenStore
from transformer.kernels import backend_selection
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu import self_test
from transformer.kernels.cpu.library import INSTRUCTION_SETS, KernelsUnavailable, Library
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.kernels.hardware import Hardware
from transformer.model.attention import dot_product_attention
from transformer.model.embedding import output_layer
from transformer.model.linear import matmul
from transformer.model.masks import Mask
from transformer.parallel.devices import local_devices
from transformer.training.optimizer import OptimizerSettings
from transformer.training.programs import lowered_step
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

CPU, SETS = Hardware("cpu"), REAL_INSTRUCTION_SETS
# Each instruction set takes some seconds to build, so only the best is among the quick tests.
VARIANTS = [pytest.param((name, "float32"), marks=[pytest.mark.slow] * (name != SETS[0])) for name in SETS]
VARIANTS += [(name, "bfloat16") for name in SETS if INSTRUCTION_SETS[name].has_bfloat16]
TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}
pytestmark = pytest.mark.skipif(not SETS, reason="The processor has none of the instruction sets.")


def native(instructions, precision="float32", threads=1):
    return NativeTrainingBackend(CPU, precision, Library(instructions, threads), native_attention=True)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, *operands):
    def run(*operands):
        result, backward = jax.vjp(function, *operands)
        return result, backward(np.random.default_rng(1).standard_normal(result.shape, np.float32))

    return jax.tree.leaves(jax.device_get(jax.jit(run)(*operands)))


def check(variant, operation, expected, *operands):
    """The results must be near the plain ones, and bitwise the same with more threads."""
    alone, shared = (with_gradients(functools.partial(operation, native(*variant, n)), *operands) for n in (1, 3))
    for one, other, plain in zip(alone, shared, expected, strict=True):
        np.testing.assert_array_equal(one, other)
        assert np.linalg.norm(one - plain) <= TOLERANCE[variant[1]] * (np.linalg.norm(plain) + 0.1)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 5), (49, 257, 65), (301, 31, 530), (96, 128, 64)], ids=str)
def test_matmul(shape, variant):
    rows, inputs, outputs = shape
    operands = normal((rows, inputs), (outputs, inputs))
    expected = with_gradients(matmul, *operands)
    check(variant, NativeTrainingBackend.matmul, expected, *operands)


@pytest.mark.parametrize(
    ("tokens", "width", "vocab", "biased", "live"),
    [
        (1, 3, 1, False, 1),
        (37, 9, 531, True, 0.7),
        (1300, 24, 48, True, 0.9),
        (9, 8, 17, True, 0),
        (70, 65, 9, False, 1),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_loss(tokens, width, vocab, biased, live, variant):
    x, kernel, bias = normal((tokens, width), (vocab, width), vocab)
    random = np.random.default_rng(2)
    weights = (random.random(tokens) < live) * random.random(tokens, np.float32)
    operands = x, kernel / width**0.5, np.where(np.arange(vocab) == 3, -np.inf, bias + 100) if biased else None
    expected = with_gradients(lambda *each: jax.nn.logsumexp(output_layer(*each), axis=1) @ weights, *operands)
    check(variant, lambda backend, *each: backend.weighted_logsumexp(*each, weights), expected, *operands)

    is_live = (weights > 0).astype(np.float32)
    log_normalizers, grad_x = jax.jit(native(*variant, 3).frozen_logsumexp)(*operands, is_live)
    for found, plain in zip((log_normalizers @ weights, grad_x * weights[:, None]), expected, strict=False):
        scale = 1 if found.ndim == 0 else np.random.default_rng(1).standard_normal((), np.float32)
        assert np.linalg.norm(found * scale - plain) <= TOLERANCE[variant[1]] * (np.linalg.norm(plain) + 0.1)


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "heads", "depth", "biased", "seen"),
    [
        (1, 1, 1, 1, 8, False, 1),
        (1, 3, 4, 5, 8, True, 0.6),
        (11, 13, 7, 3, 40, True, 0.3),
        (3, 5, 19, 9, 32, True, 0.6),
        (4, 9, 9, 2, 64, False, 0.5),
        (2, 3, 4, 2, 16, True, 0),
    ],
)
def test_attention(rows, queries, keys, heads, depth, biased, seen, instructions):
    *operands, bias = normal((rows, queries, heads, depth), *[(rows, keys, heads, depth)] * 2, (heads, queries, keys))
    operands.append(bias if biased else None)
    visible = np.random.default_rng(2).random((rows, 1, queries, keys)) < seen

    def attend(attention, queries, keys, values, bias):
        return attention(queries, keys, values, Mask(visible, bias), not biased)[0]

    sees_any = visible.any(axis=-1).reshape(rows, queries, 1, 1)
    expected = with_gradients(lambda *each: attend(dot_product_attention, *each) * sees_any, *operands)
    check((instructions, "float32"), lambda backend, *each: attend(backend.attention(), *each), expected, *operands)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_non_finite_input_spoils_only_its_own_token_and_the_sums(variant, bad):
    backend, (x, kernel, heads) = native(*variant), normal((5, 16), (21, 16), (1, 5, 2, 8))
    x[2, 3] = bad
    alone = Mask(np.eye(5, dtype=bool)[None, None])
    operations = [
        (backend.matmul, kernel),
        (lambda x, kernel: backend.weighted_logsumexp(x, kernel, None, jnp.ones(5)), kernel),
        (lambda x, heads: backend.attention()(x.reshape(heads.shape), heads, heads, alone, True)[0], heads),
    ]
    for operation, other in operations:
        result, grad_x, grad_other = with_gradients(operation, x, other)
        assert not np.isfinite(result).all()
        assert not np.isfinite(grad_other).all()
        assert np.isfinite(np.delete(grad_x, 2, axis=0)).all()


def gradient_of_a_step(config, backend, devices=1, accumulate=1, remat=False):
    config = replace(config, head_width=8, encoder_layers=1, decoder_layers=1, dropout=0.2)
    store = TokenStore(Side.of(sentences(config, [20, 9, 11, 2, 1])), Side.of(sentences(config, [15, 10, 5, 2, 1], 1)))
    settings = StepSettings(config, backend, OptimizerSettings("adam", 0.01), remat=remat)
    state = TrainState(settings, local_devices(devices), random_params(config))
    state.step(
        state.put_batch(store, [[0], [1, 2], [3, 4]], RowShape(23, 17), np.arange(3, dtype=np.uint32), accumulate), 1
    )
    return ravel_pytree({name: leaf for name, leaf in state.optimizer_state().items() if name[:3] == "mu-"})[0]


@pytest.mark.parametrize("config", [PAPER, T5_LIKE, MODERN], ids=["paper", "t5", "modern"])
@pytest.mark.slow
def test_a_step_on_two_devices_in_micro_batches_with_remat_is_the_plain_step(config):
    found = gradient_of_a_step(config, native(SETS[0], threads=2), devices=2, accumulate=2, remat=True)
    expected = gradient_of_a_step(config, XlaBackend(CPU, "float32"))
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_a_step_has_no_empty_constant_which_would_crash_jax_0_11():
    config = replace(PAPER, encoder_layers=1, decoder_layers=1)
    settings = StepSettings(config, native(SETS[0], threads=1), OptimizerSettings("adam", 0.01))
    text = lowered_step(settings, local_devices(2), 2, RowShape(16, 16), 1).as_text()
    assert "_row_attention" in text
    assert "dense<>" not in text


def test_which_backend_trains(monkeypatch):
    def backend_for(precision, instructions, depth=8):
        hardware = Hardware("cpu", native=instructions)
        return backend_selection.training_backend(
            precision, hardware, replace(PAPER, head_width=depth), local_devices(4)
        )

    monkeypatch.setattr(backend_selection, "cpu_count", lambda: 32)
    monkeypatch.setattr(backend_selection, "working_library", Library)
    assert backend_for("bfloat16", "bf16").library == Library("bf16", threads=8)
    assert backend_for("float32", "avx2").native_attention
    assert not backend_for("float32", "avx2", depth=12).native_attention
    assert type(backend_for("bfloat16", "avx2")) is type(backend_for("float32", None)) is XlaBackend
    monkeypatch.setattr(backend_selection, "working_library", lambda _: None)
    assert type(backend_for("float32", "avx2")) is XlaBackend


def test_the_self_check_notices_a_wrong_gradient(monkeypatch):
    self_test._check(Library(SETS[0]))
    right = NativeTrainingBackend.gemm
    monkeypatch.setattr(NativeTrainingBackend, "gemm", lambda *each: right(*each) * (1.1 if each[-1] == (0, 0) else 1))
    with pytest.raises(KernelsUnavailable, match="training matmul"):
        self_test._check(Library(SETS[0]))

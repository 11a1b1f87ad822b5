import jax
import numpy as np
import pytest

from tests.support.hardware import AVX2, BFLOAT16_AND_VNNI, GPU, VNNI
from transformer.kernels.backend import XlaBackend
from transformer.model.attention import dot_product_attention
from transformer.model.masks import Mask

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.standard_normal((48, 64)).astype(np.float32)


def error(found, exact):
    return np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact)


def matmul(backend, x, kernel):
    return jax.jit(lambda x, kernel: backend.matmul(x, backend.convert_kernel(kernel)))(x, kernel)


@pytest.mark.parametrize("hardware", [AVX2, BFLOAT16_AND_VNNI, GPU], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("bfloat16", 5e-3), ("int8", 1.5e-2)])
def test_every_precision_is_near_the_exact_matmul(hardware, rows, precision, tolerance):
    x = np.random.default_rng(rows).standard_normal((rows, 64)).astype(np.float32)
    found = matmul(XlaBackend(hardware, precision), x, KERNEL)
    assert found.dtype == np.float32
    assert error(found, x.astype(np.float64) @ KERNEL.T) < tolerance


def test_a_row_of_zeros_survives_int8():
    assert not np.asarray(matmul(XlaBackend(AVX2, "int8"), np.zeros((3, 64), np.float32), KERNEL)).any()


@pytest.mark.parametrize("hardware", [AVX2, VNNI], ids=["signed", "unsigned"])
@pytest.mark.parametrize("rows", [1, 7])
def test_int8_withstands_a_shared_mean_and_a_few_very_large_inputs(hardware, rows):
    backend, sizes = XlaBackend(hardware, "int8"), np.where(np.arange(64) % 16 == 0, 200, 1).astype(np.float32)
    x, kernel = np.random.default_rng(rows).standard_normal((rows, 64)).astype(np.float32) * sizes, KERNEL / sizes
    assert error(matmul(backend, x, kernel), x @ kernel.T) < 1.5e-2
    table = kernel + 50 / sizes
    logits = jax.jit(backend.output_layer)(x, backend.convert_output_kernel(table), None)
    exact = x @ table.T.astype(np.float64)
    mean = exact.mean(axis=1, keepdims=True)
    assert error(logits - mean, exact - mean) < 1.5e-2


@pytest.mark.parametrize("hardware", [BFLOAT16_AND_VNNI, GPU], ids=str)
@pytest.mark.parametrize("rows", [1, 20, 300])
def test_bfloat16_gradients_are_near_the_exact_ones(hardware, rows):
    random = np.random.default_rng(rows)
    x, cotangent = (random.standard_normal((rows, size)).astype(np.float32) for size in (64, 48))
    gradients = jax.jit(lambda *operands: jax.vjp(XlaBackend(hardware, "bfloat16").matmul, *operands)[1](cotangent))
    grad_x, grad_kernel = gradients(x, KERNEL)
    assert error(grad_x, cotangent @ KERNEL) < 1e-2
    assert error(grad_kernel, cotangent.T @ x) < 1e-2


@pytest.mark.parametrize(
    ("backend", "tolerance"), [(XlaBackend(AVX2, "float32"), 1e-6), (XlaBackend(GPU, "bfloat16"), 1e-2)]
)
def test_attention_is_near_the_plain_definition(backend, tolerance):
    random = np.random.default_rng(0)
    heads = random.standard_normal((3, 2, 9, 3, 8), np.float32)
    mask = Mask(random.random((2, 1, 9, 9)) < 0.6, random.standard_normal((3, 9, 9), np.float32))
    found, plain = (
        jax.jit(attention, static_argnums=4)(*heads, mask, True)[0]
        for attention in (backend.operations.attention, dot_product_attention)
    )
    assert error(found, np.asarray(plain)) < tolerance

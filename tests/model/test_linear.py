import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.model import int8
from transformer.model.int8 import quantize, quantize_table
from transformer.model.linear import project, project_to_columns

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.standard_normal((48, 64)).astype(np.float32)


def error(found, exact):
    return np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact)


@pytest.fixture(params=[False, True], ids=["signed", "unsigned"])
def either_processor(request, monkeypatch):
    """Both forms of the 8-bit product work on any CPU, though only one is fast."""
    monkeypatch.setattr(int8, "has_vnni", lambda: request.param)


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [(jnp.asarray, 1e-6), (lambda kernel: jnp.asarray(kernel, jnp.bfloat16), 5e-3), (quantize, 1.5e-2)],
)
def test_every_precision_is_near_the_exact_product(rows, convert, tolerance):
    x = np.random.default_rng(rows).standard_normal((rows, 64)).astype(np.float32)
    exact, found = x.astype(np.float64) @ KERNEL.T, jax.jit(project)(x, convert(KERNEL))
    assert found.dtype == np.float32
    assert error(found, exact) < tolerance


def test_a_row_of_zeros_survives_int8():
    assert not np.asarray(jax.jit(project)(np.zeros((3, 64), np.float32), quantize(KERNEL))).any()


@pytest.mark.usefixtures("either_processor")
@pytest.mark.parametrize("rows", [1, 7])
def test_int8_withstands_a_shared_mean_and_a_few_very_large_inputs(rows):
    sizes = np.where(np.arange(64) % 16 == 0, 200, 1).astype(np.float32)
    x, kernel = np.random.default_rng(rows).standard_normal((rows, 64)).astype(np.float32) * sizes, KERNEL / sizes
    # Unjitted, since a compiled function would keep the other processor's form.
    assert error(project(x, quantize.__wrapped__(kernel)), x @ kernel.T) < 1.5e-2
    table = kernel + 50 / sizes
    logits, exact = project_to_columns(x, quantize_table.__wrapped__(table)), table.astype(np.float64) @ x.T
    assert error(logits - exact.mean(axis=0), exact - exact.mean(axis=0)) < 1.5e-2


@pytest.mark.parametrize("rows", [1, 20, 300])
def test_bfloat16_gradients_are_near_the_exact_ones(rows):
    random = np.random.default_rng(rows)
    x, cotangent = (random.standard_normal((rows, size)).astype(np.float32) for size in (64, 48))
    gradients = jax.jit(lambda *operands: jax.vjp(project, *operands)[1](cotangent))
    by_x, by_kernel = gradients(x, KERNEL.astype(jnp.bfloat16))
    assert error(by_x, cotangent @ KERNEL) < 1e-2
    assert error(by_kernel, cotangent.T @ x) < 1e-2

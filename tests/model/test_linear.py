import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.model.linear import project, quantize

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.standard_normal((48, 64)).astype(np.float32)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [(jnp.asarray, 1e-6), (lambda kernel: jnp.asarray(kernel, jnp.bfloat16), 5e-3), (quantize, 1.5e-2)],
)
def test_every_precision_is_near_the_exact_product(rows, convert, tolerance):
    x = np.random.default_rng(rows).standard_normal((rows, 64)).astype(np.float32)
    exact, found = x.astype(np.float64) @ KERNEL.T, jax.jit(project)(x, convert(KERNEL))
    assert found.dtype == np.float32
    assert np.linalg.norm(found - exact) / np.linalg.norm(exact) < tolerance


def test_a_row_of_zeros_survives_int8():
    assert not np.asarray(jax.jit(project)(np.zeros((3, 64), np.float32), quantize(KERNEL))).any()

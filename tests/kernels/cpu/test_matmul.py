"""The native matmul against numpy's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

# The error is relative to the norms of a row and of an output's weights. Without VNNI, weights have 7 bits.
TOLERANCE = {"float32": 2e-6, "int8": 0.03}
# (rows, inputs, outputs), just below and above the sizes of a word, a vector, a tile and a panel.
SHAPES = [(1, 1, 1), (2, 3, 17), (5, 16, 64), (7, 67, 65), (13, 130, 15), (31, 257, 300)]
WORTH_EIGHT_THREADS = 23, 261, 1100


def operands(random, rows, inputs, outputs):
    return random.standard_normal((rows, inputs), np.float32), random.standard_normal((outputs, inputs), np.float32)


def mostly_zero(x):
    """As after a ReLU. Few enough are left that most words of four bytes are zero too."""
    return np.maximum(x - 1.7, 0)


def matmul(backend, x, kernel, live=None):
    return np.asarray(backend.matmul(x, backend.convert_kernel(kernel), live))


def assert_is_matmul(backend, found, x, kernel):
    x, kernel = x.astype(float), kernel.astype(float)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=1))
    allowed = TOLERANCE[backend.precision] * sizes * min(1, 4 / np.sqrt(x.shape[1]))
    assert found.shape == allowed.shape
    assert (np.abs(found - x @ kernel.T) <= allowed).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_signed_unsigned_and_sparse_rows(backend, random, shape):
    signed, kernel = operands(random, *shape)
    for x in (signed, np.abs(signed), mostly_zero(signed), np.zeros_like(signed)):
        assert_is_matmul(backend, matmul(backend, x, kernel), x, kernel)


@pytest.mark.parametrize("sparse", [False, True])
def test_dead_rows_get_zeros_and_change_no_other(backend, random, sparse):
    x, kernel = operands(random, *SHAPES[-1])
    x = mostly_zero(x) if sparse else x
    whole = matmul(backend, x, kernel)
    for count in (*range(14), len(x)):  # Every size of the last tile.
        live = random.permutation(len(x)) < count
        found = matmul(backend, np.where(live[:, None], x, np.nan), kernel, live)
        np.testing.assert_array_equal(found, np.where(live[:, None], whole, 0))


def test_a_few_outliers_do_not_cost_the_other_inputs_their_precision(backend, random):
    x, kernel = operands(random, 9, 1027, 70)
    kernel[:35, [1, 6, 515, 1024]] = 0  # These outputs see only the small inputs.
    huge = x.copy()
    huge[:, [1, 6, 515, 1024]] = [-900, 400, 2000, -150]
    found = matmul(backend, huge, kernel)
    assert_is_matmul(backend, found, huge, kernel)
    assert_is_matmul(backend, found[:, :35], x, kernel[:35])


def test_a_dense_neighbour_changes_no_sparse_row(backend, random):
    dense, kernel = operands(random, *SHAPES[-1])
    sparse = mostly_zero(dense)
    mixed = np.vstack([dense[:1], sparse[1:]])
    np.testing.assert_array_equal(matmul(backend, mixed, kernel)[1:], matmul(backend, sparse, kernel)[1:])


def test_more_rows_than_are_multiplied_at_once(backend, random):
    x, kernel = operands(random, 141, 4099, 19)
    live = random.random(len(x)) < 0.8
    assert_is_matmul(backend, matmul(backend, x, kernel, live), x * live[:, None], kernel)


def test_rows_and_outputs_of_very_different_sizes(backend, random):
    x, kernel = operands(random, *SHAPES[-1])
    x *= np.logspace(-12, 12, len(x), dtype=np.float32)[:, None]
    kernel *= np.logspace(-2, 0, len(kernel), dtype=np.float32)[:, None]
    kernel[5], kernel[:, 7] = 0, 0
    found = matmul(backend, x, kernel)
    assert not found[:, 5].any()
    assert_is_matmul(backend, found, x, kernel)


def test_the_largest_bytes_do_not_saturate(backend):
    rows, inputs, outputs = SHAPES[-1]
    x, kernel = np.ones((rows, inputs), np.float32), np.ones((outputs, inputs), np.float32)
    x[::2], kernel[::2] = -1, -1
    weight = 1
    if backend.precision == "int8":  # It is rounded to the largest integer that the instruction set's sums allow.
        packed = backend.convert_kernel(kernel)
        weight = packed.values[0, 0, 1, 0] * packed.output_scale[1] * packed.input_scale[0]
        assert abs(weight - 1) < 0.04
    np.testing.assert_allclose(matmul(backend, x, kernel), weight * x @ kernel.T, rtol=1e-4)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_non_finite_input_spoils_its_own_row_only(backend, random, number):
    dense, kernel = operands(random, *SHAPES[-1])
    for x in (dense, mostly_zero(dense)):
        clean = matmul(backend, x, kernel)
        x[0, 0] = x[1, -1] = number
        found = matmul(backend, x, kernel)
        assert not np.isfinite(found[:2]).any()
        np.testing.assert_array_equal(found[2:], clean[2:])


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_non_finite_weight_is_not_hidden(backend, random, number):
    x, kernel = operands(random, *SHAPES[-1])
    kernel[70, 3] = number
    assert not np.isfinite(matmul(backend, x, kernel)[:, 70]).any()


@pytest.mark.parametrize("threads", [3, 8])
def test_the_result_is_bitwise_the_same_with_more_threads(backend, random, threads):
    dense, kernel = operands(random, *WORTH_EIGHT_THREADS)
    live = random.random(len(dense)) < 0.8
    for x in (dense, mostly_zero(dense)):
        found = matmul(backend.with_threads(threads), x, kernel, live)
        assert_is_matmul(backend, found, x * live[:, None], kernel)
        np.testing.assert_array_equal(found, matmul(backend, x, kernel, live))


def test_several_callers_may_each_use_several_threads(backend, random):
    x, kernel = operands(random, *WORTH_EIGHT_THREADS)
    packed, inputs = backend.convert_kernel(kernel), [np.roll(x, shift, axis=0) for shift in range(40)]
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda x: np.asarray(backend.with_threads(3).matmul(x, packed)), inputs))
    np.testing.assert_array_equal(found, [backend.matmul(x, packed) for x in inputs])

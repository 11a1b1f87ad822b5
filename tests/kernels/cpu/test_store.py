"""Native writes to the cache against numpy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.cpu import attention
from transformer.kernels.cpu.library import Library

PAGES, ENTRIES, HEADS = 5, 6, (3, 8)
END = PAGES * ENTRIES
pytestmark = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
_store = jax.jit(attention.store, static_argnums=0)


def assert_stores(library, pages, entries, runs):
    expected = pages.reshape(END, *HEADS).copy()
    for entry, run in zip(entries, runs, strict=True):
        if 0 <= entry <= END - len(run):
            expected[entry : entry + len(run)] = run.astype(pages.dtype)
    given = jnp.array(pages)
    found = np.asarray(_store(library, given, np.int32(entries), runs))
    np.testing.assert_array_equal(np.float32(found), np.float32(expected).reshape(pages.shape))
    np.testing.assert_array_equal(given, pages)  # It wasn't donated.


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("length", [1, 4, ENTRIES])
def test_runs_are_written_and_those_outside_are_dropped(instructions, random, dtype, length, threads):
    pages = random.standard_normal((PAGES, ENTRIES, *HEADS)).astype(dtype)
    entries = [END - length, 0, 10, END - length + 1, END, 2**31 - 1, -1]
    runs = random.standard_normal((len(entries), length, *HEADS), np.float32)
    assert_stores(Library(instructions, threads), pages, entries, runs)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_ties_and_non_finite_numbers_are_rounded_as_numpy_rounds_them(instructions, dtype):
    ties, nans = [0x3F808000, 0x3F818000, 0xBF808000, 0x3F808001], [0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]
    largest_and_infinite = [0x7F7FFFFF, 0xFF7FFFFF, 0x7F800000, 0xFF800000]
    runs = np.resize(np.uint32([*ties, *nans, *largest_and_infinite]).view(np.float32), (1, 1, *HEADS))
    assert_stores(Library(instructions), np.zeros((PAGES, ENTRIES, *HEADS), dtype), [7], runs)

"""Native writes to the cache against numpy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from transformer.kernels.cpu import decoding
from transformer.kernels.cpu.library import Library

PAGES, ENTRIES, HEADS, DEPTH = 5, 6, 3, 24
END = PAGES * ENTRIES
_store = jax.jit(decoding.store, static_argnums=0)


def numbers_in(pages):
    """Read the pages as (entries, heads, depth). source/entries.h gives the layout."""
    entries = np.asarray(pages).reshape(END, -1)
    numbers = entries[:, : HEADS * DEPTH].reshape(END, HEADS, DEPTH)
    if entries.dtype == np.float32:
        return numbers
    return numbers * entries[:, HEADS * DEPTH :].copy().view(np.float32)[:, :HEADS, None]


def filled(library, dtype, numbers):
    empty = jnp.array(decoding.empty_pages(dtype, PAGES, ENTRIES, HEADS, DEPTH))
    return _store(library, empty, np.zeros(1, np.int32), numbers[None])


def assert_holds(pages, expected):
    half_a_step = np.abs(expected).max(axis=-1, keepdims=True) / 127 * 0.501 if pages.dtype == np.int8 else 0
    assert (np.abs(numbers_in(pages) - expected) <= half_a_step).all()


@pytest.fixture(params=[np.float32, np.int8])
def dtype(request):
    return request.param


@pytest.fixture
def numbers(random):
    return random.standard_normal((END, HEADS, DEPTH), np.float32)


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("length", [1, 4, ENTRIES])
def test_runs_are_written_and_those_outside_are_dropped(instructions, random, numbers, dtype, length, threads):
    library, expected = Library(instructions, threads), numbers.copy()
    inside, outside = [END - length, 0, 10], [END - length + 1, END, 2**31 - 1, -1]
    runs = random.standard_normal((len(inside + outside), length, HEADS, DEPTH), np.float32)
    for entry, run in zip(inside, runs, strict=False):
        expected[entry : entry + length] = run
    before = filled(library, dtype, numbers)
    assert_holds(_store(library, before, np.int32(inside + outside), runs), expected)
    assert_holds(before, numbers)  # It wasn't donated.


def test_each_head_keeps_its_own_precision(instructions, numbers, dtype):
    numbers *= np.float32([1e-20, 0, 1e20])[:, None]
    assert_holds(filled(Library(instructions), dtype, numbers), numbers)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_non_finite_number_spoils_its_own_head_only(instructions, numbers, dtype, number):
    numbers[7, 1, -1] = number
    found = numbers_in(filled(Library(instructions), dtype, numbers))
    assert np.argwhere(~np.isfinite(found).all(axis=-1)).tolist() == [[7, 1]]

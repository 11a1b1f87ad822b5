"""Native attention, over rows and over pages, against equation 1 in numpy."""

import jax
import numpy as np
import pytest

from transformer.kernels.attention import PagedMask
from transformer.kernels.cpu import decoding
from transformer.kernels.cpu.library import Library
from transformer.model.masks import Mask

# (heads, head width). They cover counts below and above a vector of 8 heads, and each code path for the width.
HEADS = [(1, 8), (3, 32), (8, 64), (17, 40)]
WORTH_EIGHT_THREADS = 9, 24
ROWS, QUERIES, KEYS = 3, 13, 21
SLOTS, BEAMS, PAGES, ENTRIES = 13, 3, 29, 5
_row_attention = jax.jit(decoding.row_attention, static_argnums=(0, 6))


@jax.jit(static_argnames=("library", "dtype", "scaled"))
def _paged_attention(library, dtype, live, queries, keys, values, mask, scaled):
    empty, starts = decoding.empty_pages(dtype, *keys.shape), np.arange(PAGES, dtype=np.int32) * ENTRIES
    pages = [decoding.store(library, empty, starts, each) for each in (keys, values)]
    return decoding.paged_attention(library, live, queries, *pages, mask, scaled)


def attend(query, keys, values, bias, scaled):
    """Attend with one query over the keys that it sees. The bias is (heads, keys)."""
    if not len(keys):
        return np.zeros_like(query)
    scores = np.einsum("hd,khd->hk", query, keys.astype(float)) / (query.shape[-1] ** 0.5 if scaled else 1) + bias
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), values.astype(float))


class Rows:
    """Some queries are dead, one sees nothing, and one key is seen by none."""

    def __init__(self, random, heads, depth):
        self.queries = random.standard_normal((ROWS, QUERIES, heads, depth), np.float32)
        self.keys, self.values = random.standard_normal((2, ROWS, KEYS, heads, depth), np.float32)
        self.bias = random.standard_normal((heads, QUERIES, KEYS), np.float32)
        self.live, self.visible = random.random((ROWS, QUERIES)) < 0.8, random.random((ROWS, 1, QUERIES, KEYS)) < 0.5
        self.visible[0, 0, 0] = self.visible[..., 4] = False
        self.unseen = np.s_[:, 4]

    def found(self, library, scaled):
        mask = Mask(self.visible, self.bias)
        return _row_attention(library, self.live, self.queries, self.keys, self.values, mask, scaled)[0]

    def expected(self, scaled):
        out = np.zeros_like(self.queries)
        for row, query in np.argwhere(self.live):
            seen = np.broadcast_to(self.visible, (ROWS, 1, QUERIES, KEYS))[row, 0, query]
            bias = 0 if self.bias is None else self.bias[:, query, seen]
            out[row, query] = attend(
                self.queries[row, query], self.keys[row, seen], self.values[row, seen], bias, scaled
            )
        return out


class Pages:
    """Some beams are dead, one slot has no page, and some pages have no owner."""

    dtype = np.float32

    def __init__(self, random, heads, depth):
        self.queries = random.standard_normal((SLOTS, BEAMS, heads, depth), np.float32)
        self.keys, self.values = random.standard_normal((2, PAGES, ENTRIES, heads, depth), np.float32)
        self.bias = random.standard_normal((heads, PAGES, ENTRIES), np.float32)
        self.live, self.visible = random.random((SLOTS, BEAMS)) < 0.8, random.random((PAGES, BEAMS, ENTRIES)) < 0.5
        self.owner = random.integers(1, SLOTS, PAGES, np.int32)
        self.unseen = np.s_[3::7]
        self.owner[self.unseen] = SLOTS

    def found(self, library, scaled):
        mask = PagedMask(self.owner, self.visible, self.bias)
        return _paged_attention(library, self.dtype, self.live, self.queries, self.keys, self.values, mask, scaled)[0]

    def expected(self, scaled):
        out = np.zeros_like(self.queries)
        for slot, beam in np.argwhere(self.live):
            seen = np.broadcast_to(self.visible, (PAGES, BEAMS, ENTRIES))[:, beam] & (self.owner == slot)[:, None]
            bias = 0 if self.bias is None else self.bias[:, seen]
            out[slot, beam] = attend(self.queries[slot, beam], self.keys[seen], self.values[seen], bias, scaled)
        return out


class Int8Pages(Pages):
    """Their values are exact in int8, so they must meet float32's tolerance."""

    dtype = np.int8

    def __init__(self, random, heads, depth):
        super().__init__(random, heads, depth)
        for numbers in (self.keys, self.values):
            scale = np.abs(numbers).max(axis=-1, keepdims=True) / 127
            numbers[:] = np.rint(numbers / scale) * scale


@pytest.fixture(params=[Rows, Pages, Int8Pages])
def make_case(request, random):
    return lambda heads=WORTH_EIGHT_THREADS: request.param(random, *heads)


def assert_equals_plain(case, instructions, threads=1, scaled=True, tolerance=2e-5):
    found = case.found(Library(instructions, threads), scaled)
    np.testing.assert_allclose(found, case.expected(scaled), atol=tolerance)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_any_number_of_heads_and_depth(instructions, make_case, heads):
    assert_equals_plain(make_case(heads), instructions)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_threads_share_the_queries(instructions, make_case, threads):
    assert_equals_plain(make_case(), instructions, threads)


def test_no_bias_no_scale_and_one_mask_for_all(instructions, make_case):
    case = make_case()
    case.bias, case.visible = None, case.visible[:1] if isinstance(case, Rows) else case.visible[:, :1]
    assert_equals_plain(case, instructions, scaled=False)


@pytest.mark.parametrize("mask", ["live", "visible"])
def test_an_empty_mask_gives_zeros(instructions, make_case, mask):
    case = make_case()
    getattr(case, mask)[:] = False
    assert not np.any(case.found(Library(instructions), True))


def test_equal_scores_and_scores_far_apart(instructions, make_case):
    case = make_case()
    case.queries[0::2], case.bias[:] = 0, -300
    case.queries[1::2] *= 100
    assert_equals_plain(case, instructions, tolerance=1e-3)


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_what_is_dead_or_unseen_is_never_read(instructions, make_case, number):
    case = make_case()
    case.queries[~case.live] = case.keys[case.unseen] = case.values[case.unseen] = number
    assert_equals_plain(case, instructions)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("corrupted", ["queries", "keys", "values"])
def test_a_nan_reaches_only_the_heads_that_see_it(instructions, make_case, corrupted):
    case = make_case()
    getattr(case, corrupted)[:, 1, 2] = np.nan
    assert np.isnan(case.expected(True)).any()
    assert_equals_plain(case, instructions)

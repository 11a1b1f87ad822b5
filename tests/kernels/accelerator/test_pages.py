"""The accelerators' paged cache against equation 1, and against writing one entry at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.hardware import GPU, TPU
from transformer.engine.block_manager import PageTable
from transformer.engine.shapes import PAGE
from transformer.kernels.accelerator import decoding
from transformer.kernels.attention import PagedMask
from transformer.model.attention import dot_product_attention
from transformer.model.masks import Mask

SLOTS, HEADS, DEPTH = 4, 3, 8
# Slot 1 has no page, slot 2's are out of order, and two pages have no owner.
TABLE = PageTable(np.array([2, 0, SLOTS, 2, 3, 2, SLOTS, 0]), np.array([2, 0, 0, 0, 0, 1, 1, 1]) * PAGE)
PAGES = len(TABLE.owner)


@pytest.mark.parametrize(
    ("beams", "dtype", "tolerance"), [(1, np.float32, 1e-5), (3, jnp.bfloat16, 0.03), (5, np.float32, 1e-5)]
)
def test_attention_equals_the_plain_definition(beams, dtype, tolerance):
    random, entries = np.random.default_rng(0), PAGE * beams
    queries = random.standard_normal((SLOTS, beams, HEADS, DEPTH), np.float32)
    keys, values = random.standard_normal((2, PAGES, HEADS, entries, DEPTH), np.float32)
    bias = random.standard_normal((HEADS, PAGES, entries), np.float32)
    visible = random.random((PAGES, beams, entries)) < 0.5
    visible[0] = False  # A page that its slot hasn't reached yet.

    def in_one_row(stored):
        return np.broadcast_to(stored.swapaxes(1, 2).reshape(-1, HEADS, DEPTH), (SLOTS, PAGES * entries, HEADS, DEPTH))

    seen = visible.swapaxes(0, 1) & (np.arange(SLOTS)[:, None] == TABLE.owner)[:, None, :, None]
    whole = Mask(seen.reshape(SLOTS, 1, beams, -1), bias.reshape(HEADS, 1, -1))
    expected = np.array(jax.jit(dot_product_attention)(queries, in_one_row(keys), in_one_row(values), whole)[0])
    expected[1] = 0

    @jax.jit
    def attend(keys, values):
        mask = PagedMask(TABLE.owner, visible, bias, TABLE.owned(SLOTS, 4 * PAGE))
        return decoding.paged_attention(GPU, jnp.asarray(queries), keys, values, mask, scaled=True)[0]

    keys[TABLE.owner == SLOTS] = values[TABLE.owner == SLOTS] = np.nan
    np.testing.assert_allclose(attend(keys.astype(dtype), values.astype(dtype)), expected, atol=tolerance)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(
    ("store", "page"),
    [
        (functools.partial(decoding.store, GPU), [5, 5, PAGES, 0]),
        (functools.partial(decoding.store, TPU), [5, 5, PAGES, 0]),
        (decoding.store_aligned, [5, 7, PAGES, 0]),
    ],
    ids=["gpu", "tpu", "tpu apart"],
)
def test_runs_are_written_where_they_belong_and_nowhere_else(store, page, length):
    random, first = np.random.default_rng(0), np.array([2, PAGE - 1, 1, 0]) * length
    stored = random.standard_normal((2, PAGES, HEADS, PAGE * length, DEPTH), np.float32)
    new = random.standard_normal((2, len(page), length, HEADS, DEPTH), np.float32)
    found = np.array(jax.jit(store)(tuple(stored), np.array(page), first, tuple(new)))
    for run, entry in np.ndindex(len(page), length):
        if page[run] < PAGES:
            stored[:, page[run], :, first[run] + entry] = new[:, run, entry]
    np.testing.assert_array_equal(found, stored)

"""Attention that reads only what each query can see. A query that isn't live, or sees nothing, gets zeros."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from transformer.kernels.cpu.library import Library
from transformer.kernels.pages import PagedMask
from transformer.model.attention import Heads
from transformer.model.masks import Mask
from transformer.rounding import round_up

DEPTH_MULTIPLE = HEADS_IN_A_VECTOR = 8
Pages = Shaped[Array, "pages entries size"]  # source/entries.h describes an entry.


def row_attention(
    library: Library,
    live: Bool[Array, "batch queries"] | None,
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Mask,
    scaled: bool,
) -> tuple[Heads, None]:
    live = jnp.ones(queries.shape[:2], bool) if live is None else live
    return library.call("row_attention", _like(queries), *row_operands(queries, keys, values, mask, scaled), live), None


def row_operands(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> tuple[Any, ...]:
    visible = jnp.broadcast_to(mask.visible, (len(queries), 1, queries.shape[1], keys.shape[1]))
    return queries, keys, values, _scale(queries, scaled), visible, _heads_last(mask.bias)


def paged_attention(
    library: Library,
    live: Bool[Array, "slots beams"],
    queries: Heads,
    keys: Pages,
    values: Pages,
    mask: PagedMask,
    scaled: bool,
) -> tuple[Heads, None]:
    arrays = queries, keys, values, _scale(queries, scaled), live, mask.owner, mask.visible, _heads_last(mask.bias)
    return library.call("paged_attention", _like(queries), *arrays), None


def empty_pages(dtype: Any, count: int, entries: int, heads: int, depth: int) -> np.ndarray:
    scales = 4 * round_up(heads, HEADS_IN_A_VECTOR) if dtype == np.int8 else 0
    return np.broadcast_to(np.zeros((), dtype), (count, entries, heads * depth + scales))


def store(library: Library, pages: Pages, entries: Int[Array, " runs"], runs: Heads) -> Pages:
    """Write each run in place, from its entry on, counting through the pages. Those past the end are dropped."""
    return library.call("store", _like(pages), pages, runs, entries, input_output_aliases={0: 0})


def _scale(queries: Heads, scaled: bool) -> np.ndarray:
    return np.array([queries.shape[-1] ** -0.5 if scaled else 1], np.float32)


def _heads_last(bias: Array | None) -> Any:
    if bias is None:
        return np.zeros(0, np.float32)
    return jnp.pad(jnp.moveaxis(bias, 0, -1), ((0, 0), (0, 0), (0, -len(bias) % HEADS_IN_A_VECTOR)))


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)

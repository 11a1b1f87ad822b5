"""XLA's attention over whole rows, and its paged attention over the KV cache on a CPU.

The cache is divided into pages, each of which belongs to one slot. engine/block_manager.py allocates them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import einsum
from transformer.model.attention import MASKED, Heads, Weights, repeat_kv
from transformer.model.config import ModelConfig
from transformer.model.masks import Mask
from transformer.model.positions import Rotation

# Each layout puts the longer axis last in the result of the matmul that reads it.
Keys = Float[Array, "pages heads depth entries"]
Values = Float[Array, "pages heads entries depth"]


def row_attention(
    hardware: Hardware, dtype: Any, queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool
) -> tuple[Heads, Weights]:
    """`dot_product_attention` with matmuls in `dtype`. It scales the queries, which are fewer than the scores."""
    keys, values = repeat_kv(queries, keys, values)
    if scaled:
        queries = queries * queries.shape[-1] ** -0.5
    scores = einsum(hardware, "bqhd,bkhd->bhqk", queries, keys.astype(dtype))
    if mask.bias is not None:
        scores = scores + mask.bias
    weights = jax.nn.softmax(jnp.where(mask.visible, scores, MASKED))
    return einsum(hardware, "bhqk,bkhd->bqhd", weights, values.astype(dtype)), weights


class PagedMask(NamedTuple):
    """The counterpart of the model's Mask for a paged cache."""

    owner: Int[Array, " pages"]  # Each page's slot. A free page holds the number of slots.
    visible: Bool[Array, "pages beams entries"]
    bias: Float[Array, "heads pages entries"] | None = None
    owned: Int[Array, "slots max_pages"] | None = None  # The block table: each slot's pages, padded out of range.
    rotation: Rotation | None = None


def by_key_value_head(multiply: Callable[[Array, Array], Array], each_head: Array, stored: Array) -> Array:
    """Multiply (pages, heads, beams, …) by pages that may have fewer heads. A group's heads then count as beams."""
    pages, heads, beams, size = each_head.shape
    return multiply(each_head.reshape(pages, stored.shape[1], -1, size), stored).reshape(pages, heads, beams, -1)


def empty_pages(config: ModelConfig, dtype: Any, pages: int, entries: int) -> tuple[Keys, Values]:
    values: Any = np.broadcast_to(np.zeros((), dtype), (pages, config.key_value_heads, entries, config.head_width))
    return values.swapaxes(2, 3), values


def paged_attention(
    hardware: Hardware, queries: Heads, keys: Keys, values: Values, mask: PagedMask, scaled: bool
) -> tuple[Heads, None]:
    """`dot_product_attention` for queries of (slots, beams, heads, depth), each over the pages of its slot."""
    owner, slots = mask.owner, len(queries)
    if scaled:
        queries = queries * queries.shape[-1] ** -0.5
    scores = by_key_value_head(partial(einsum, hardware, "phbd,phde->phbe"), queries.swapaxes(1, 2)[owner], keys)
    if mask.bias is not None:
        scores = scores + mask.bias.swapaxes(0, 1)[:, :, None]
    scores = jnp.where(mask.visible[:, None], scores, MASKED)
    # The softmax runs over all the pages of one owner.
    maxima = jax.ops.segment_max(scores.max(axis=-1), owner, slots + 1)
    exponentials = jnp.exp(scores - maxima[owner][..., None])
    totals = jax.ops.segment_sum(exponentials.sum(axis=-1), owner, slots + 1)
    weights = exponentials / totals[owner][..., None]
    page_outputs = by_key_value_head(partial(einsum, hardware, "phbe,phed->phbd"), weights, values)
    return jax.ops.segment_sum(page_outputs, owner, slots).swapaxes(1, 2), None


def store(
    stored: tuple[Keys, Values], page: Int[Array, " runs"], first: Int[Array, " runs"], new: tuple[Heads, Heads]
) -> tuple[Keys, Values]:
    """Write runs of consecutive keys and values to their pages, from entry `first` on.

    A run whose page is out of range is dropped.
    """
    (keys, values), (new_keys, new_values) = stored, new
    zero = jnp.zeros_like(page)
    return (
        _write(keys, jnp.stack([page, zero, zero, first], axis=1), new_keys.transpose(0, 2, 3, 1)),
        scatter_runs(values, page, first, new_values),
    )


def scatter_runs(stored: Values, page: Int[Array, " runs"], first: Int[Array, " runs"], new: Heads) -> Values:
    zero = jnp.zeros_like(page)
    return _write(stored, jnp.stack([page, zero, first, zero], axis=1), new.swapaxes(1, 2))


def _write(stored: Array, starts: Int[Array, "blocks 4"], blocks: Array) -> Array:
    # XLA does a scatter in place if it has these plain dimension numbers.
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
    return jax.lax.scatter(stored, starts, blocks[:, None].astype(stored.dtype), axes, mode="drop")

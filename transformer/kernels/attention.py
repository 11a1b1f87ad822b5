"""Attention over whole rows, and paged attention over the KV cache on a CPU."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import einsum
from transformer.model.attention import MASKED, Heads, Weights
from transformer.model.config import ModelConfig
from transformer.model.masks import Mask

# Each has its long axis last in the product that reads it.
Keys = Float[Array, "pages heads depth entries"]
Values = Float[Array, "pages heads entries depth"]


# Attention over whole rows, in the precision that suits the hardware.


def attention(
    hardware: Hardware, dtype: Any, queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool
) -> tuple[Heads, Weights]:
    """`dot_product_attention`, with products of `dtype`. The queries are scaled, being fewer than the scores."""
    if scaled:
        queries = queries * queries.shape[-1] ** -0.5
    scores = einsum(hardware, "bqhd,bkhd->bhqk", queries, keys.astype(dtype))
    if mask.bias is not None:
        scores = scores + mask.bias
    weights = jax.nn.softmax(jnp.where(mask.visible, scores, MASKED))
    return einsum(hardware, "bhqk,bkhd->bqhd", weights, values.astype(dtype)), weights


# Attention over a cache in pages, in the form that XLA compiles for a CPU. decoding/engine/ says whose each is.


class PagedMask(NamedTuple):
    """What the model's Mask is for whole rows."""

    owner: Int[Array, " pages"]  # A slot, or the number of slots for none.
    visible: Bool[Array, "pages beams entries"]
    bias: Float[Array, "heads pages entries"] | None = None
    owned: Int[Array, "slots most"] | None = None  # Each slot's pages, in order, and then indices past the end.


def empty_pages(config: ModelConfig, dtype: Any, pages: int, entries: int) -> tuple[Keys, Values]:
    values: Any = np.broadcast_to(np.zeros((), dtype), (pages, config.heads, entries, config.head_width))
    return values.swapaxes(2, 3), values


def paged_attention(
    hardware: Hardware, queries: Heads, keys: Keys, values: Values, mask: PagedMask, scaled: bool
) -> tuple[Heads, None]:
    """`dot_product_attention` for queries of (slots, beams, heads, depth), each over the pages of its slot."""
    owner, slots = mask.owner, len(queries)
    if scaled:
        queries = queries * queries.shape[-1] ** -0.5
    scores = einsum(hardware, "phbd,phde->phbe", queries.swapaxes(1, 2)[owner], keys)
    if mask.bias is not None:
        scores = scores + mask.bias.swapaxes(0, 1)[:, :, None]
    scores = jnp.where(mask.visible[:, None], scores, MASKED)
    # The softmax runs over all the pages of one owner.
    highest = jax.ops.segment_max(scores.max(axis=-1), owner, slots + 1)
    exponentials = jnp.exp(scores - highest[owner][..., None])
    totals = jax.ops.segment_sum(exponentials.sum(axis=-1), owner, slots + 1)
    by_page = einsum(hardware, "phbe,phed->phbd", exponentials / totals[owner][..., None], values)
    return jax.ops.segment_sum(by_page, owner, slots).swapaxes(1, 2), None


def store(
    stored: tuple[Keys, Values], page: Int[Array, " runs"], first: Int[Array, " runs"], new: tuple[Heads, Heads]
) -> tuple[Keys, Values]:
    """Write runs of keys and values to their pages, from entry `first` on. Pages past the end are dropped."""
    (keys, values), (new_keys, new_values) = stored, new
    zero = jnp.zeros_like(page)
    return (
        _write(keys, jnp.stack([page, zero, zero, first], axis=1), new_keys.transpose(0, 2, 3, 1)),
        scattered(values, page, first, new_values),
    )


def scattered(stored: Values, page: Int[Array, " runs"], first: Int[Array, " runs"], new: Heads) -> Values:
    zero = jnp.zeros_like(page)
    return _write(stored, jnp.stack([page, zero, first, zero], axis=1), new.swapaxes(1, 2))


def _write(stored: Array, corners: Int[Array, "blocks 4"], blocks: Array) -> Array:
    # XLA does a scatter of this plain form in place.
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
    return jax.lax.scatter(stored, corners, blocks[:, None].astype(stored.dtype), axes, mode="drop")

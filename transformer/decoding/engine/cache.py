"""The cached keys and values on a device, in pages, and attention over them.

A slot has just the pages that it needs. So attention costs what the sentences' mean length costs, and one
compiled shape serves short and long ones alike. Beams are never copied: a page holds every beam's entries, and
a mask says which are each beam's ancestors. Only the host's ledger decides whose a page is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.hardware import Hardware
from transformer.kernels.products import einsum
from transformer.model.attention import MASKED, Heads

PAGE = 16  # Positions in a page.
# Each has its long axis last in the product that reads it. Entry e is position e // beams, from beam e % beams.
Keys = Float[Array, "pages heads depth entries"]
Values = Float[Array, "pages heads entries depth"]
Visible = Bool[Array, "pages beams entries"]


class PageTable(NamedTuple):
    owner: Int[Array, " pages"]  # A slot, or the number of slots for none.
    start: Int[Array, " pages"]  # The position of the page's first entry.

    def distances(self, positions: Int[Array, " slots"], beams: int) -> Int[Array, "pages entries"]:
        """Each entry's position, minus its owner's."""
        return (self.start - positions[self.owner])[:, None] + jnp.arange(PAGE * beams) // beams

    def page_at(self, positions: Int[Array, " slots"], wanted: Bool[Array, " slots"]) -> Int[Array, " slots"]:
        """The page that holds each wanted slot's position. For the others, an index past the end."""
        owns = wanted[:, None] & (self.owner == jnp.arange(len(positions))[:, None])
        holds = owns & (self.start == (positions - positions % PAGE)[:, None])
        return jnp.where(holds, jnp.arange(len(self.owner)), len(self.owner)).min(axis=1)


class PagedMask(NamedTuple):
    """What the model's Mask is for whole rows."""

    owner: Int[Array, " pages"]
    visible: Visible
    bias: Float[Array, "heads pages entries"] | None = None


def with_newest(visible: Visible, distances: Int[Array, "pages entries"]) -> Visible:
    """Each beam sees its own new entry. Whatever a page's last owner left beyond that is hidden."""
    _, beams, entries = visible.shape
    own = jnp.arange(entries) % beams == jnp.arange(beams)[:, None]
    return jnp.where(distances[:, None] < 0, visible, (distances[:, None] == 0) & own)


def inherited(visible: Visible, table: PageTable, parents: Int[Array, "slots beams"]) -> Visible:
    """Each beam sees what its parent saw."""
    return jnp.take_along_axis(visible, parents[table.owner][:, :, None], axis=1)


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
        _write(values, jnp.stack([page, zero, first, zero], axis=1), new_values.swapaxes(1, 2)),
    )


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _write(stored: Array, corners: Int[Array, "blocks 4"], blocks: Array) -> Array:
    # XLA does a scatter of this plain form in place.
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
    return jax.lax.scatter(stored, corners, blocks[:, None].astype(stored.dtype), axes, mode="drop")

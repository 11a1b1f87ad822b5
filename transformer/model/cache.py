"""The keys and values that decoding keeps, in pages that all the sentences being decoded share.

A slot holds one sentence and its beams, and owns just the pages that it has filled. So attention costs
what the sentences' mean length costs, and one compiled shape serves short and long ones alike. Beams are
never copied: a page holds every beam's entries, and a mask says which are each beam's ancestors.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.model.attention import MASKED, Heads
from transformer.model.linear import product

PAGE = 16  # Positions in a page.
# Each has its long axis last in the product that reads it.
Keys = Float[Array, "pages heads depth entries"]
Values = Float[Array, "pages heads entries depth"]


class PageTable(NamedTuple):
    """Who owns each page and what they may see in it. Entry e is position e // beams, from beam e % beams."""

    owner: Int[Array, " pages"]  # A slot, or the number of slots for none.
    start: Int[Array, " pages"]  # The position of the page's first entry.
    visible: Bool[Array, "pages beams entries"]

    def claim(
        self, positions: Int[Array, " slots"], running: Bool[Array, " slots"]
    ) -> tuple["PageTable", Int[Array, " slots"]]:
        """Find each running slot the page for its position. Where there is none, the index is past the end."""
        slots, (pages, beams, entries) = jnp.arange(len(positions)), self.visible.shape
        starts = positions - positions % PAGE
        holds = running[:, None] & (self.owner == slots[:, None]) & (self.start == starts[:, None])
        needs, free = running & ~holds.any(axis=1), self.owner == len(slots)
        # The nth slot in need takes the nth free page.
        takes = needs[:, None] & free & (jnp.cumsum(needs)[:, None] == jnp.cumsum(free))
        page = jnp.where(holds | takes, jnp.arange(pages), pages).min(axis=1)

        newest = jnp.arange(entries) == _entries(positions, beams)[:, :, None]
        visible = self.visible & ~takes.any(axis=0)[:, None, None]
        table = PageTable(
            self.owner.at[page].set(slots, mode="drop"),
            self.start.at[page].set(starts, mode="drop"),
            visible.at[page].set(visible[page] | newest, mode="drop"),
        )
        return table, page

    def follow(self, parents: Int[Array, "slots beams"], running: Bool[Array, " slots"]) -> "PageTable":
        """Let each beam see what its parent saw, and free the pages of slots that have finished."""
        visible = jnp.take_along_axis(self.visible, parents[self.owner][:, :, None], axis=1)
        return PageTable(jnp.where(running[self.owner], self.owner, len(running)), self.start, visible)

    def key_minus_query(self, positions: Int[Array, " slots"]) -> Int[Array, "pages entries"]:
        _, beams, entries = self.visible.shape
        return (self.start - positions[self.owner])[:, None] + jnp.arange(entries) // beams


class Cache(NamedTuple):
    """Keys and values for each decoder layer: of the source, and of what has been written so far."""

    source_table: PageTable
    source: list[tuple[Keys, Values]]
    written_table: PageTable
    written: list[tuple[Keys, Values]]


class PagedMemory(NamedTuple):
    """One layer's pages, as attention sees them in one step. Queries are (slots, beams, heads, depth)."""

    table: PageTable
    keys: Keys
    values: Values
    positions: Int[Array, " slots"]
    bias: Float[Array, "pages heads 1 entries"] | None = None
    current_page: Any = None

    def holding(self, keys: Heads, values: Heads) -> Self:
        first = self.positions % PAGE * keys.shape[1]
        keys, values = store((self.keys, self.values), self.current_page, first, (keys, values))
        return self._replace(keys=keys, values=values)

    def weights(self, queries: Heads) -> Float[Array, "pages heads beams entries"]:
        owner, slots = self.table.owner, len(self.positions)
        scores = product("phbd,phde->phbe", queries.swapaxes(1, 2)[owner], self.keys)
        if self.bias is not None:
            scores = scores + self.bias
        scores = jnp.where(self.table.visible[:, None], scores, MASKED)
        # The softmax runs over all the pages of one owner.
        highest = jax.ops.segment_max(scores.max(axis=-1), owner, slots + 1)
        exponentials = jnp.exp(scores - highest[owner][..., None])
        totals = jax.ops.segment_sum(exponentials.sum(axis=-1), owner, slots + 1)
        return exponentials / totals[owner][..., None]

    def mix(self, weights: Float[Array, "pages heads beams entries"]) -> Heads:
        by_page = product("phbe,phed->phbd", weights, self.values)
        return jax.ops.segment_sum(by_page, self.table.owner, len(self.positions)).swapaxes(1, 2)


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


def _write(stored: Array, corners: Int[Array, "blocks 4"], blocks: Array) -> Array:
    # XLA does a scatter of this plain form in place.
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
    return jax.lax.scatter(stored, corners, blocks[:, None].astype(stored.dtype), axes, mode="drop")


def _entries(positions: Int[Array, " slots"], beams: int) -> Int[Array, "slots beams"]:
    return (positions % PAGE * beams)[:, None] + jnp.arange(beams)

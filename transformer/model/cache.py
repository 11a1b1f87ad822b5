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
from transformer.model.linear import large_by_small, product

PAGE = 16  # Positions in a page.
Stored = Float[Array, "pages heads entries depth"]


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
    source: list[tuple[Stored, Stored]]
    written_table: PageTable
    written: list[tuple[Stored, Stored]]


class PagedMemory(NamedTuple):
    """One layer's pages, as attention sees them in one step. Queries are (slots, beams, heads, depth)."""

    table: PageTable
    keys: Stored
    values: Stored
    positions: Int[Array, " slots"]
    bias: Float[Array, "pages heads 1 entries"] | None = None
    current_page: Any = None

    def holding(self, keys: Heads, values: Heads) -> Self:
        place = self.current_page[:, None], _entries(self.positions, beams=keys.shape[1])
        return self._replace(keys=store(self.keys, *place, keys), values=store(self.values, *place, values))

    def weights(self, queries: Heads) -> Float[Array, "pages heads beams entries"]:
        owner, slots = self.table.owner, len(self.positions)
        scores = large_by_small("phed,phbd->pheb", self.keys, queries.swapaxes(1, 2)[owner]).swapaxes(2, 3)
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


def store(stored: Stored, page: Int[Array, "..."], entry: Int[Array, "..."], new: Heads) -> Stored:
    """Write vectors to their pages. Those whose page is past the end are dropped."""
    _, heads, entries, depth = stored.shape
    # As a scatter of whole rows, which XLA does in place.
    rows = (page[..., None] * heads + jnp.arange(heads)) * entries + entry[..., None]
    flat = stored.reshape(-1, depth).at[rows.ravel()].set(new.reshape(-1, depth).astype(stored.dtype), mode="drop")
    return flat.reshape(stored.shape)


def _entries(positions: Int[Array, " slots"], beams: int) -> Int[Array, "slots beams"]:
    return (positions % PAGE * beams)[:, None] + jnp.arange(beams)

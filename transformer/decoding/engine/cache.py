"""The cached keys and values on a device, in pages.

A slot has just the pages that it needs. So attention costs what the sentences' mean length costs, and one
compiled shape serves short and long ones alike. Beams are never copied: a page holds every beam's entries, and
a mask says which are each beam's ancestors. Only the host's ledger decides whose a page is.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

PAGE = 16  # Positions in a page.
# Entry e of a page is position e // beams, from beam e % beams.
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

    def owned(self, slots: int, longest: int) -> Int[Array, "slots most"]:
        """Each slot's pages in order, and then indices past the end. No slot has more than `longest` positions."""
        pages = len(self.owner)
        unused = jnp.full((slots, min(pages_for(longest), pages)), pages)
        return unused.at[self.owner, self.start // PAGE].set(jnp.arange(pages), mode="drop")


def with_newest(visible: Visible, distances: Int[Array, "pages entries"]) -> Visible:
    """Each beam sees its own new entry. Whatever a page's last owner left beyond that is hidden."""
    _, beams, entries = visible.shape
    own = jnp.arange(entries) % beams == jnp.arange(beams)[:, None]
    return jnp.where(distances[:, None] < 0, visible, (distances[:, None] == 0) & own)


def inherited(visible: Visible, table: PageTable, parents: Int[Array, "slots beams"]) -> Visible:
    """Each beam sees what its parent saw."""
    return jnp.take_along_axis(visible, parents[table.owner][:, :, None], axis=1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)

"""The paged KV cache: its page tables, the arrays sent to and from a device in each round, and the block manager.

A slot has only the pages that it needs. So attention's cost follows the mean length, and one compiled shape serves both
short and long sentences. Beam search never copies the cache: a page holds the entries of all the beams, and a mask
says which entries are each beam's ancestors.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from transformer.data.batching import pack_lists
from transformer.engine.request import Hypothesis, Request, RequestItem
from transformer.engine.shapes import PAGE, EncoderShape, Occupancy, RunnerShape, pages_for
from transformer.search.options import SearchOptions
from transformer.search.state import Finished, Sentence, Slots, SlotSettings, slot_settings

# Which cache entries each beam attends to. Entry e of a page was written at position e // beams, by beam e % beams.
Visible = Bool[Array, "pages beams entries"]
Tree = TypeVar("Tree")

LOOK_AHEAD = 48  # How far down the queue to look for sentences that fill the encoder's rows.


class PageTable(NamedTuple):
    """The inverse of a block table: it maps each page to its slot."""

    owner: Int[Array, " pages"]  # A page that is in no slot has the number of slots here.
    start: Int[Array, " pages"]  # The position of the page's first entry.

    def distances(self, positions: Int[Array, " slots"], beams: int) -> Int[Array, "pages entries"]:
        """Each entry's position, relative to the current position of the slot that owns it."""
        return (self.start - positions[self.owner])[:, None] + jnp.arange(PAGE * beams) // beams

    def page_at(self, positions: Int[Array, " slots"], wanted: Bool[Array, " slots"]) -> Int[Array, " slots"]:
        """The page that holds each `wanted` slot's position. Other slots get an out-of-range index."""
        owns = wanted[:, None] & (self.owner == jnp.arange(len(positions))[:, None])
        holds = owns & (self.start == (positions - positions % PAGE)[:, None])
        return jnp.where(holds, jnp.arange(len(self.owner)), len(self.owner)).min(axis=1)

    def owned(self, slots: int, max_length: int) -> Int[Array, "slots max_pages"]:
        """The block table: each slot's pages in order, padded with an out-of-range index."""
        pages = len(self.owner)
        unused = jnp.full((slots, min(pages_for(max_length), pages)), pages)
        return unused.at[self.owner, self.start // PAGE].set(jnp.arange(pages), mode="drop")


def with_new_entry(visible: Visible, distances: Int[Array, "pages entries"]) -> Visible:
    """Let each beam see its own new entry. Later entries are stale ones from the page's last owner, and are hidden."""
    _, beams, entries = visible.shape
    is_own = jnp.arange(entries) % beams == jnp.arange(beams)[:, None]
    return jnp.where(distances[:, None] < 0, visible, (distances[:, None] == 0) & is_own)


def reorder_beams(visible: Visible, table: PageTable, parents: Int[Array, "slots beams"]) -> Visible:
    """Let each beam see the entries that its parent saw."""
    return jnp.take_along_axis(visible, parents[table.owner][:, :, None], axis=1)


class StepInputs(NamedTuple):
    scans: Any  # The maximum number of scans in this round.
    starts: Any  # Whether each slot begins a new sentence.
    room: Any  # How many output tokens fit in each slot's pages. It is 0 for an idle slot.
    source_length: Any
    settings: SlotSettings
    source_table: PageTable
    target_table: PageTable


class StepOutputs(NamedTuple):
    running: Any
    position: Any
    finished: Finished

    @classmethod
    def of(cls, slots: Slots) -> "StepOutputs":
        return cls(slots.running, slots.position, slots.finished)


def idle_inputs(shape: RunnerShape, constrained: bool = False) -> StepInputs:
    def table(pages: int) -> PageTable:
        return PageTable._make([np.full(pages, shape.slots, np.int32), np.zeros(pages, np.int32)])

    return StepInputs(
        scans=np.zeros((), np.int32),
        starts=np.zeros(shape.slots, bool),
        room=np.zeros(shape.slots, np.int32),
        source_length=np.zeros(shape.slots, np.int32),
        settings=slot_settings(
            [Sentence([], max_new_tokens=0)] * shape.slots, [SearchOptions()] * shape.slots, shape.length, constrained
        ),
        source_table=table(shape.source_pages),
        target_table=table(shape.target_pages),
    )


def pack_arrays(tree: Any) -> Any:
    """Pack a tree of booleans and 32-bit numbers into one int32 array, since each transfer has a fixed cost."""
    leaves = jax.tree.leaves(tree)
    parts = [(leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32)).ravel() for leaf in leaves]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else jnp.concatenate(parts)


def unpack_arrays(packed: Any, like: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(like)
    parts, first = [], 0
    for leaf in leaves:
        part = packed[first : first + math.prod(leaf.shape)].reshape(leaf.shape)
        parts.append(part != 0 if leaf.dtype == bool else part.view(leaf.dtype))
        first += part.size
    return jax.tree.unflatten(structure, parts)


@dataclass(eq=False)
class Allocation:
    """The pages that one sentence holds on a device."""

    item: RequestItem
    source_pages: list[int]
    target_pages: list[int] = field(default_factory=list)


class OldIndices(NamedTuple):
    """After a migration, the old index of each slot and page in use. The fields follow the runner's `State`."""

    slots: list[int]
    source_pages: list[int]
    target_pages: list[int]


class PageAllocator:
    """Allocates the lowest free pages first, so that floating-point results don't depend on earlier requests."""

    def __init__(self, table: Any, no_owner: int) -> None:
        self._table, self._no_owner = table, no_owner
        self.free = list(range(len(table.owner)))

    def allocate(self, count: int) -> list[int]:
        return [heapq.heappop(self.free) for _ in range(count)]

    def assign(self, pages: list[int], slot: int) -> None:
        for number, page in enumerate(pages):
            self._table.owner[page], self._table.start[page] = slot, number * PAGE

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._table.owner[page] = self._no_owner
            heapq.heappush(self.free, page)


class BlockManager:
    """The host's record of one device's slots and pages. Nothing else assigns them.

    A sentence is first encoded into source pages. It is then `ready` until it gets a slot, and `running` after that.
    """

    def __init__(self, shape: RunnerShape, constrained: bool) -> None:
        self.shape, self._constrained = shape, constrained
        self.ready: deque[Allocation] = deque()
        self.running: dict[int, Allocation] = {}  # The keys are slots.
        self._inputs: Any = idle_inputs(shape, constrained)
        self._source = PageAllocator(self._inputs.source_table, shape.slots)
        self._target = PageAllocator(self._inputs.target_table, shape.slots)
        self.position = np.zeros(shape.slots, np.int32)

    def __len__(self) -> int:
        return len(self.ready) + len(self.running)

    @property
    def idle_slots(self) -> int:
        """The slots left once every ready sentence has one. It is negative if some have to wait."""
        return self.shape.slots - len(self)

    @property
    def free_source_pages(self) -> int:
        return len(self._source.free)

    @property
    def occupancy(self) -> Occupancy:
        shape = self.shape
        source, target = shape.source_pages - len(self._source.free), shape.target_pages - len(self._target.free)
        return Occupancy(1, len(self.running), source, target, int(self.position.max()) + 1)

    @property
    def out_of_pages(self) -> bool:
        """Whether every running slot has filled its pages, and no page is free."""
        return bool(self.running) and not self._target.free and bool((self.position >= self._inputs.room).all())

    def encoder_inputs(self, waiting: deque[RequestItem], max_sentences: int, encoder: EncoderShape) -> np.ndarray:
        """Pack as many waiting sentences as fit in the encoder's rows and the free pages, and mark them as ready."""
        rows: list[list[list[int]]] = [[] for _ in range(encoder.rows)]
        room = [encoder.length] * encoder.rows
        page = np.full(encoder, self.shape.source_pages, np.int32)
        skipped: list[RequestItem] = []
        while waiting and max_sentences and len(skipped) < LOOK_AHEAD:
            item = waiting.popleft()
            length = len(item.sentence.ids)
            row = next((row for row, left in enumerate(room) if left >= length), None)
            if row is None or pages_for(length) > self.free_source_pages:
                skipped.append(item)
                continue
            pages = self._source.allocate(pages_for(length))
            page[row, encoder.length - room[row] :][:length] = [pages[index // PAGE] for index in range(length)]
            rows[row].append(item.sentence.ids)
            room[row] -= length
            self.ready.append(Allocation(item, pages))
            item.request.encoded = True
            max_sentences -= 1
        waiting.extendleft(reversed(skipped))
        return np.stack([*pack_lists(rows, encoder.length), page])

    def step_inputs(self, scans: int) -> np.ndarray:
        """Allocate pages, give free slots to ready sentences, and return the packed StepInputs for a round."""
        self._reserve_pages(self.shape.scan_steps)
        # Some pages are left for the running sentences, which would otherwise have to wait for the new ones.
        spare_pages = len(self._target.free) - len(self.running) // 4
        count = max(min(spare_pages, len(self.ready)), 0)
        self.ready = deque(sorted(self.ready, key=lambda allocation: allocation.item.request.started))
        starting = {slot: self.ready.popleft() for slot in np.flatnonzero(self._inputs.room == 0)[:count].tolist()}
        starts = np.zeros(self.shape.slots, bool)
        for slot, allocation in starting.items():
            allocation.target_pages = self._target.allocate(1)
            allocation.item.request.started = starts[slot] = True
        self._assign_slots(starting)
        if scans > 1:
            self._reserve_pages(scans * self.shape.scan_steps)
        return pack_arrays(self._inputs._replace(scans=np.array(scans, np.int32), starts=starts))

    def collect(self, outputs: StepOutputs) -> int:
        """Store the finished sentences' results in their requests, and free their slots. Returns their number."""
        running = self._inputs.room > 0
        self.position[running] = outputs.position[running]
        slots = np.flatnonzero(running & ~outputs.running)
        tokens, *numbers = (part[slots] for part in outputs.finished)
        for slot, *columns in zip(slots.tolist(), tokens, *(part.tolist() for part in numbers), strict=True):
            item = self.running[slot].item
            item.request.results[item.sentence_index] = [
                Hypothesis(ids[:length].tolist(), log_prob, rank)
                for ids, length, log_prob, rank in zip(*columns, strict=True)
                if rank != -np.inf
            ][: item.request.options.n_best]
            self._free(slot)
        return len(slots)

    def abort(self, requests: set[Request]) -> None:
        """Free the slots and pages of these requests."""
        for slot in [slot for slot, allocation in self.running.items() if allocation.item.request in requests]:
            self._free(slot)
        for allocation in list(self.ready):
            if allocation.item.request in requests:
                self.ready.remove(allocation)
                self._source.release(allocation.source_pages)

    def migrate_from(self, old: "BlockManager") -> OldIndices:
        """Move another block manager's sentences into the first slots and pages of this one, which is empty."""
        old_indices = OldIndices(list(old.running), [], [])

        def reallocate(allocation: Allocation) -> Allocation:
            old_indices.source_pages.extend(allocation.source_pages)
            old_indices.target_pages.extend(allocation.target_pages)
            source = self._source.allocate(len(allocation.source_pages))
            target = self._target.allocate(len(allocation.target_pages))
            return Allocation(allocation.item, source, target)

        self._assign_slots(dict(enumerate(map(reallocate, old.running.values()))))
        self.position[: len(old.running)] = old.position[old_indices.slots]
        self.ready.extend(map(reallocate, old.ready))
        return old_indices

    def _assign_slots(self, by_slot: dict[int, Allocation]) -> None:
        if not by_slot:
            return
        self.running |= by_slot
        slots, items = np.array(list(by_slot)), [allocation.item for allocation in by_slot.values()]
        sentences, options = [item.sentence for item in items], [item.request.options for item in items]
        settings = slot_settings(sentences, options, self.shape.length, self._constrained)
        for array, entries in zip(*map(jax.tree.leaves, (self._inputs.settings, settings)), strict=True):
            array[slots] = entries
        for slot, allocation in by_slot.items():
            self._inputs.source_length[slot] = len(allocation.item.sentence.ids)
            self._source.assign(allocation.source_pages, slot)
            self._assign_target_pages(slot)

    def _reserve_pages(self, steps: int) -> None:
        """Give each running slot the pages for `steps` more tokens, until no page is free."""
        inputs = self._inputs
        needed = np.minimum(np.minimum(self.position + steps, inputs.settings.max_new_tokens), self.shape.length)
        for slot in np.flatnonzero((inputs.room > 0) & (inputs.room < needed)).tolist():
            missing = pages_for(needed[slot] - inputs.room[slot])
            self.running[slot].target_pages += self._target.allocate(min(missing, len(self._target.free)))
            self._assign_target_pages(slot)

    def _assign_target_pages(self, slot: int) -> None:
        pages = self.running[slot].target_pages
        self._target.assign(pages, slot)
        self._inputs.room[slot] = min(len(pages) * PAGE, self.shape.length)

    def _free(self, slot: int) -> None:
        allocation = self.running.pop(slot)
        self._source.release(allocation.source_pages)
        self._target.release(allocation.target_pages)
        self._inputs.room[slot] = self.position[slot] = 0

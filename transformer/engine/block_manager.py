"""The paged KV cache."""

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

# Entry e of a page is position e // beams, from beam e % beams.
Visible = Bool[Array, "pages beams entries"]

Message = TypeVar("Message")

LOOK_AHEAD = 48  # How far down the queue to look for sentences that fill the encoder's rows.


# What a caller asks of the engine, and what it gets back.


# The cached keys and values on a device, in pages.
# A slot has just the pages that it needs. So attention costs what the sentences' mean length costs, and one
# compiled shape serves short and long ones alike. Beams are never copied: a page holds every beam's entries, and
# a mask says which are each beam's ancestors. Only the host's ledger decides whose a page is.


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


def with_new_entry(visible: Visible, distances: Int[Array, "pages entries"]) -> Visible:
    """Each beam sees its own new entry. Whatever a page's last owner left beyond that is hidden."""
    _, beams, entries = visible.shape
    own = jnp.arange(entries) % beams == jnp.arange(beams)[:, None]
    return jnp.where(distances[:, None] < 0, visible, (distances[:, None] == 0) & own)


def reorder_beams(visible: Visible, table: PageTable, parents: Int[Array, "slots beams"]) -> Visible:
    """Each beam sees what its parent saw."""
    return jnp.take_along_axis(visible, parents[table.owner][:, :, None], axis=1)


# What the host and a device tell each other in a round. Each array sent has a fixed cost, so a message is one.


class StepInputs(NamedTuple):
    scans: Any  # The most in this round.
    starts: Any  # For each slot: whether it begins a new sentence.
    room: Any  # For each slot: how many output tokens its pages hold. An idle slot has none.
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


def pack_arrays(message: Any) -> Any:
    """A tree of booleans and 32-bit numbers as one array of int32, on the host or on a device."""
    leaves = jax.tree.leaves(message)
    words = [(leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32)).ravel() for leaf in leaves]
    return np.concatenate(words) if isinstance(words[0], np.ndarray) else jnp.concatenate(words)


def unpack_arrays(words: Any, like: Message) -> Message:
    leaves, structure = jax.tree.flatten(like)
    parts, first = [], 0
    for leaf in leaves:
        part = words[first : first + math.prod(leaf.shape)].reshape(leaf.shape)
        parts.append(part != 0 if leaf.dtype == bool else part.view(leaf.dtype))
        first += part.size
    return jax.tree.unflatten(structure, parts)


# The host's account of one device: which sentence has which slot, and which pages. Nothing else hands them out.


@dataclass(eq=False)
class Allocation:
    """A sentence on the device."""

    item: RequestItem
    source_pages: list[int]
    target_pages: list[int] = field(default_factory=list)


class Origins(NamedTuple):
    """Where a ledger's first slots and pages were in the one that it took over from."""

    slots: list[int]
    source_pages: list[int]
    target_pages: list[int]


class PageAllocator:
    """The lowest free ones go first, so that rounding never depends on what an empty pool held before."""

    def __init__(self, table: Any, nobody: int) -> None:
        self._table, self._nobody = table, nobody
        self.free = list(range(len(table.owner)))

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self.free) for _ in range(count)]

    def assign(self, pages: list[int], slot: int) -> None:
        for number, page in enumerate(pages):
            self._table.owner[page], self._table.start[page] = slot, number * PAGE

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._table.owner[page] = self._nobody
            heapq.heappush(self.free, page)


class BlockManager:
    """A sentence is first encoded into source pages, where it is *ready* until it has a slot and is *working*."""

    def __init__(self, shape: RunnerShape, constrained: bool) -> None:
        self.shape, self._constrained = shape, constrained
        self.ready: deque[Allocation] = deque()
        self.running: dict[int, Allocation] = {}  # By slot.
        self._inputs: Any = idle_inputs(shape, constrained)
        self._source = PageAllocator(self._inputs.source_table, shape.slots)
        self._target = PageAllocator(self._inputs.target_table, shape.slots)
        self.position = np.zeros(shape.slots, np.int32)

    def __len__(self) -> int:
        return len(self.ready) + len(self.running)

    @property
    def idle_slots(self) -> int:
        """Those that no ready sentence is there to take."""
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
        """Whether every working slot has filled its pages, and there are no more."""
        return bool(self.running) and not self._target.free and bool((self.position >= self._inputs.room).all())

    def encoder_inputs(self, waiting: deque[RequestItem], most: int, encoder: EncoderShape) -> np.ndarray:
        """Take as many waiting sentences as the encoder's rows and the free pages hold."""
        rows: list[list[list[int]]] = [[] for _ in range(encoder.rows)]
        room = [encoder.length] * encoder.rows
        page = np.full(encoder, self.shape.source_pages, np.int32)
        passed_over: list[RequestItem] = []
        while waiting and most and len(passed_over) < LOOK_AHEAD:
            item = waiting.popleft()
            length = len(item.sentence.ids)
            row = next((row for row, left in enumerate(room) if left >= length), None)
            if row is None or pages_for(length) > self.free_source_pages:
                passed_over.append(item)
                continue
            pages = self._source.take(pages_for(length))
            page[row, encoder.length - room[row] :][:length] = [pages[place // PAGE] for place in range(length)]
            rows[row].append(item.sentence.ids)
            room[row] -= length
            self.ready.append(Allocation(item, pages))
            item.request.encoded = True
            most -= 1
        waiting.extendleft(reversed(passed_over))
        return np.stack([*pack_lists(rows, encoder.length), page])

    def step_inputs(self, scans: int) -> np.ndarray:
        """Hand out pages, and free slots to ready sentences. Returns the message for a round of `scans` scans."""
        self._make_room(self.shape.scan_steps)
        # Some pages are left for the sentences under way, which would otherwise wait for the newcomers.
        spare_pages = len(self._target.free) - len(self.running) // 4
        count = max(min(spare_pages, len(self.ready)), 0)
        self.ready = deque(sorted(self.ready, key=lambda allocation: allocation.item.request.started))
        starting = {slot: self.ready.popleft() for slot in np.flatnonzero(self._inputs.room == 0)[:count].tolist()}
        starts = np.zeros(self.shape.slots, bool)
        for slot, allocation in starting.items():
            allocation.target_pages = self._target.take(1)
            allocation.item.request.started = starts[slot] = True
        self._seat(starting)
        if scans > 1:
            self._make_room(scans * self.shape.scan_steps)
        return pack_arrays(self._inputs._replace(scans=np.array(scans, np.int32), starts=starts))

    def collect(self, outputs: StepOutputs) -> int:
        """Give the sentences that have finished to their callers, and free their slots. Returns their number."""
        running = self._inputs.room > 0
        self.position[running] = outputs.position[running]
        slots = np.flatnonzero(running & ~outputs.running)
        tokens, *numbers = (part[slots] for part in outputs.finished)
        for slot, *found in zip(slots.tolist(), tokens, *(part.tolist() for part in numbers), strict=True):
            item = self.running[slot].item
            item.request.results[item.place] = [
                Hypothesis(ids[:length].tolist(), log_prob, rank)
                for ids, length, log_prob, rank in zip(*found, strict=True)
                if rank != -np.inf
            ][: item.request.options.n_best]
            self._free(slot)
        return len(slots)

    def drop(self, requests: set[Request]) -> None:
        """Free what is held for these."""
        for slot in [slot for slot, allocation in self.running.items() if allocation.item.request in requests]:
            self._free(slot)
        for allocation in list(self.ready):
            if allocation.item.request in requests:
                self.ready.remove(allocation)
                self._source.give_back(allocation.source_pages)

    def take_over(self, old: "BlockManager") -> Origins:
        """Put another ledger's sentences in the first slots and pages of this one, which is empty."""
        origins = Origins(list(old.running), [], [])

        def moved(allocation: Allocation) -> Allocation:
            origins.source_pages.extend(allocation.source_pages)
            origins.target_pages.extend(allocation.target_pages)
            source, target = (
                self._source.take(len(allocation.source_pages)),
                self._target.take(len(allocation.target_pages)),
            )
            return Allocation(allocation.item, source, target)

        self._seat(dict(enumerate(map(moved, old.running.values()))))
        self.position[: len(old.running)] = old.position[origins.slots]
        self.ready.extend(map(moved, old.ready))
        return origins

    def _seat(self, by_slot: dict[int, Allocation]) -> None:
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
            self._assign_written(slot)

    def _make_room(self, steps: int) -> None:
        """Give each working slot the pages for that many more tokens, as far as there are any."""
        inputs = self._inputs
        needed = np.minimum(np.minimum(self.position + steps, inputs.settings.max_new_tokens), self.shape.length)
        for slot in np.flatnonzero((inputs.room > 0) & (inputs.room < needed)).tolist():
            missing = pages_for(needed[slot] - inputs.room[slot])
            self.running[slot].target_pages += self._target.take(min(missing, len(self._target.free)))
            self._assign_written(slot)

    def _assign_written(self, slot: int) -> None:
        pages = self.running[slot].target_pages
        self._target.assign(pages, slot)
        self._inputs.room[slot] = min(len(pages) * PAGE, self.shape.length)

    def _free(self, slot: int) -> None:
        allocation = self.running.pop(slot)
        self._source.give_back(allocation.source_pages)
        self._target.give_back(allocation.target_pages)
        self._inputs.room[slot] = self.position[slot] = 0

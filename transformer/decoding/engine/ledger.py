"""The host's account of one device: which sentence has which slot, and which pages. Nothing else hands them out."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.data.packing import pack_lists
from transformer.decoding.engine.cache import PAGE, pages_for
from transformer.decoding.engine.calls import Call, Hypothesis, Job
from transformer.decoding.engine.messages import Report, idle_orders, sealed
from transformer.decoding.engine.shapes import EncoderShape, PoolShape, Use
from transformer.decoding.search.settings import slot_settings

LOOK_AHEAD = 48  # How far down the queue to look for sentences that fill the encoder's rows.


@dataclass(eq=False)
class Work:
    """A sentence on the device."""

    job: Job
    source_pages: list[int]
    written_pages: list[int] = field(default_factory=list)


class Origins(NamedTuple):
    """Where a ledger's first slots and pages were in the one that it took over from."""

    slots: list[int]
    source_pages: list[int]
    written_pages: list[int]


class Pages:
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


class Ledger:
    """A sentence is first encoded into source pages, where it is *ready* until it has a slot and is *working*."""

    def __init__(self, shape: PoolShape, constrained: bool) -> None:
        self.shape, self._constrained = shape, constrained
        self.ready: deque[Work] = deque()
        self.working: dict[int, Work] = {}  # By slot.
        self._orders: Any = idle_orders(shape, constrained)
        self._source = Pages(self._orders.source_table, shape.slots)
        self._written = Pages(self._orders.written_table, shape.slots)
        self.position = np.zeros(shape.slots, np.int32)

    def __len__(self) -> int:
        return len(self.ready) + len(self.working)

    @property
    def idle_slots(self) -> int:
        """Those that no ready sentence is there to take."""
        return self.shape.slots - len(self)

    @property
    def free_source_pages(self) -> int:
        return len(self._source.free)

    @property
    def use(self) -> Use:
        shape = self.shape
        source, written = shape.source_pages - len(self._source.free), shape.written_pages - len(self._written.free)
        return Use(1, len(self.working), source, written, int(self.position.max()) + 1)

    @property
    def out_of_pages(self) -> bool:
        """Whether every working slot has filled its pages, and there are no more."""
        return bool(self.working) and not self._written.free and bool((self.position >= self._orders.room).all())

    def take_arrivals(self, waiting: deque[Job], most: int, encoder: EncoderShape) -> np.ndarray:
        """Take as many waiting sentences as the encoder's rows and the free pages hold."""
        rows: list[list[list[int]]] = [[] for _ in range(encoder.rows)]
        room = [encoder.length] * encoder.rows
        page = np.full(encoder, self.shape.source_pages, np.int32)
        passed_over: list[Job] = []
        while waiting and most and len(passed_over) < LOOK_AHEAD:
            job = waiting.popleft()
            length = len(job.sentence.ids)
            row = next((row for row, left in enumerate(room) if left >= length), None)
            if row is None or pages_for(length) > self.free_source_pages:
                passed_over.append(job)
                continue
            pages = self._source.take(pages_for(length))
            page[row, encoder.length - room[row] :][:length] = [pages[place // PAGE] for place in range(length)]
            rows[row].append(job.sentence.ids)
            room[row] -= length
            self.ready.append(Work(job, pages))
            job.call.admitted = True
            most -= 1
        waiting.extendleft(reversed(passed_over))
        return np.stack([*pack_lists(rows, encoder.length), page])

    def give_orders(self, scans: int) -> np.ndarray:
        """Hand out pages, and free slots to ready sentences. Returns the message for a round of `scans` scans."""
        self._make_room(self.shape.scan_steps)
        # Some pages are left for the sentences under way, which would otherwise wait for the newcomers.
        spare_pages = len(self._written.free) - len(self.working) // 4
        count = max(min(spare_pages, len(self.ready)), 0)
        self.ready = deque(sorted(self.ready, key=lambda work: work.job.call.begun))
        starting = {slot: self.ready.popleft() for slot in np.flatnonzero(self._orders.room == 0)[:count].tolist()}
        starts = np.zeros(self.shape.slots, bool)
        for slot, work in starting.items():
            work.written_pages = self._written.take(1)
            work.job.call.begun = starts[slot] = True
        self._seat(starting)
        if scans > 1:
            self._make_room(scans * self.shape.scan_steps)
        return sealed(self._orders._replace(scans=np.array(scans, np.int32), starts=starts))

    def collect(self, report: Report) -> int:
        """Give the sentences that have finished to their callers, and free their slots. Returns their number."""
        working = self._orders.room > 0
        self.position[working] = report.position[working]
        slots = np.flatnonzero(working & ~report.running)
        tokens, *numbers = (part[slots] for part in report.finished)
        for slot, *found in zip(slots.tolist(), tokens, *(part.tolist() for part in numbers), strict=True):
            job = self.working[slot].job
            job.call.found[job.place] = [
                Hypothesis(ids[:length].tolist(), log_prob, rank)
                for ids, length, log_prob, rank in zip(*found, strict=True)
                if rank != -np.inf
            ][: job.call.options.n_best]
            self._free(slot)
        return len(slots)

    def drop(self, calls: set[Call]) -> None:
        """Free what is held for these."""
        for slot in [slot for slot, work in self.working.items() if work.job.call in calls]:
            self._free(slot)
        for work in list(self.ready):
            if work.job.call in calls:
                self.ready.remove(work)
                self._source.give_back(work.source_pages)

    def take_over(self, old: "Ledger") -> Origins:
        """Put another ledger's sentences in the first slots and pages of this one, which is empty."""
        origins = Origins(list(old.working), [], [])

        def moved(work: Work) -> Work:
            origins.source_pages.extend(work.source_pages)
            origins.written_pages.extend(work.written_pages)
            source, written = self._source.take(len(work.source_pages)), self._written.take(len(work.written_pages))
            return Work(work.job, source, written)

        self._seat(dict(enumerate(map(moved, old.working.values()))))
        self.position[: len(old.working)] = old.position[origins.slots]
        self.ready.extend(map(moved, old.ready))
        return origins

    def _seat(self, by_slot: dict[int, Work]) -> None:
        if not by_slot:
            return
        self.working |= by_slot
        slots, jobs = np.array(list(by_slot)), [work.job for work in by_slot.values()]
        sentences, options = [job.sentence for job in jobs], [job.call.options for job in jobs]
        settings = slot_settings(sentences, options, self.shape.length, self._constrained)
        for array, entries in zip(*map(jax.tree.leaves, (self._orders.settings, settings)), strict=True):
            array[slots] = entries
        for slot, work in by_slot.items():
            self._orders.source_length[slot] = len(work.job.sentence.ids)
            self._source.assign(work.source_pages, slot)
            self._assign_written(slot)

    def _make_room(self, steps: int) -> None:
        """Give each working slot the pages for that many more tokens, as far as there are any."""
        orders = self._orders
        needed = np.minimum(np.minimum(self.position + steps, orders.settings.cap), self.shape.length)
        for slot in np.flatnonzero((orders.room > 0) & (orders.room < needed)).tolist():
            missing = pages_for(needed[slot] - orders.room[slot])
            self.working[slot].written_pages += self._written.take(min(missing, len(self._written.free)))
            self._assign_written(slot)

    def _assign_written(self, slot: int) -> None:
        pages = self.working[slot].written_pages
        self._written.assign(pages, slot)
        self._orders.room[slot] = min(len(pages) * PAGE, self.shape.length)

    def _free(self, slot: int) -> None:
        work = self.working.pop(slot)
        self._source.give_back(work.source_pages)
        self._written.give_back(work.written_pages)
        self._orders.room[slot] = self.position[slot] = 0

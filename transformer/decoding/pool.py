"""The host's account of one device: which sentence has which slot, and which source pages."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transformer.data.packing import pack_lists
from transformer.decoding.programs import Arrivals, Orders, PoolShape, Report
from transformer.model.cache import PAGE

LOOK_AHEAD = 48  # How far down the queue to look for sentences that fill the encoder's rows.


class Sentence(NamedTuple):
    ids: list[int]
    cap: int  # The most tokens to write.
    key: tuple[int, int] = (0, 0)  # For sampling.


class Hypothesis(NamedTuple):
    ids: list[int]  # With end-of-sentence, unless the cap came first.
    log_prob: float
    rank: float


Job = tuple[int, Sentence]  # With its place in the input.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pool:
    """A sentence is first encoded into free source pages, where it is ready until a slot is free."""

    def __init__(self, shape: PoolShape) -> None:
        self.shape = shape
        self.ready: deque[tuple[Job, list[int]]] = deque()
        self.working: dict[int, tuple[Job, list[int]]] = {}  # By slot.
        self._free_source_pages = list(range(shape.source_pages))
        self._free_written_pages = shape.written_pages
        self._owner = np.full(shape.source_pages, shape.slots, np.int32)
        self._filled = np.zeros(shape.source_pages, np.int32)

    @property
    def idle_slots(self) -> int:
        """Those that no ready sentence is there to take."""
        return self.shape.slots - len(self.working) - len(self.ready)

    @property
    def source_room(self) -> int:
        return len(self._free_source_pages)

    def take_arrivals(self, waiting: deque[Job], most: int) -> Arrivals:
        """Take as many waiting sentences as the encoder's rows and the free pages hold."""
        shape = self.shape
        rows: list[list[list[int]]] = [[] for _ in range(shape.encoder_rows)]
        room = [shape.encoder_length] * shape.encoder_rows
        page = np.full((shape.encoder_rows, shape.encoder_length), shape.source_pages, np.int32)
        passed_over: list[Job] = []
        while waiting and most and len(passed_over) < LOOK_AHEAD:
            job = waiting.popleft()
            length = len(job[1].ids)
            row = next((row for row, left in enumerate(room) if left >= length), None)
            if row is None or pages_for(length) > self.source_room:
                passed_over.append(job)
                continue
            pages = [self._free_source_pages.pop() for _ in range(pages_for(length))]
            self._filled[pages] = np.minimum(length - PAGE * np.arange(len(pages)), PAGE)
            page[row, shape.encoder_length - room[row] :][:length] = np.repeat(pages, PAGE)[:length]
            rows[row].append(job[1].ids)
            room[row] -= length
            self.ready.append((job, pages))
            most -= 1
        waiting.extendleft(reversed(passed_over))
        return Arrivals(pack_lists(rows, shape.encoder_length), page)

    def give_orders(self) -> Orders:
        """Move ready sentences into free slots."""
        cap, key = np.zeros(self.shape.slots, np.int32), np.zeros((self.shape.slots, 2), np.uint32)
        # Some pages are left for the sentences under way, which would otherwise wait for the newcomers.
        spare_pages = max(self._free_written_pages - len(self.working) // 4, 0)
        free = [slot for slot in range(self.shape.slots) if slot not in self.working]
        for slot in free[: min(spare_pages, len(self.ready))]:
            (_, sentence), pages = self.working[slot] = self.ready.popleft()
            cap[slot], key[slot] = sentence.cap, sentence.key
            self._owner[pages] = slot
        return Orders(cap, key, self._owner, self._filled)

    def collect(self, report: Report) -> Iterator[tuple[int, list[Hypothesis]]]:
        """Free the slots that have finished, and give their results."""
        self._free_written_pages = int(report.free_pages)
        for slot in [slot for slot in self.working if not report.running[slot]]:
            (index, _), pages = self.working.pop(slot)
            self._owner[pages] = self.shape.slots
            self._free_source_pages += pages
            found = zip(*(field[slot] for field in report.finished), strict=True)
            yield (
                index,
                [
                    Hypothesis(tokens[:length].tolist(), float(log_prob), float(rank))
                    for tokens, length, log_prob, rank in found
                    if rank != -np.inf
                ],
            )

    def __len__(self) -> int:
        return len(self.ready) + len(self.working)

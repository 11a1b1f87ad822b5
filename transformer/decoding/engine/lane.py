"""Serves the calls of one kind of search: it orders their sentences, and keeps their pool at a fitting size."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from transformer.decoding.engine.cache import pages_for
from transformer.decoding.engine.calls import Call, Job
from transformer.decoding.engine.pool import Pool
from transformer.decoding.engine.shapes import (
    FEWEST_SLOTS,
    EncoderShape,
    PoolShape,
    choose_shapes,
    default_slots,
    round_steps,
    starting_order,
)
from transformer.decoding.search.settings import Search
from transformer.inference.placed import PlacedModel

# A call that finds every slot taken, and sees none freed for this many steps, has slots added for it.
PATIENCE_STEPS = 64


class Lane:
    def __init__(self, model: PlacedModel, search: Search, batch_size: int | None, fitting_slots: float) -> None:
        """`fitting_slots` is the most that a device's memory is known to allow."""
        self._model, self._search = model, search
        self._usual_slots = int(min(batch_size or default_slots(model.network, search.beam), fitting_slots))
        self._most_slots = self._usual_slots if batch_size else fitting_slots
        self.slots = 1  # Of the last pool that was asked for.
        self._calls: list[Call] = []
        self._waiting: deque[Job] = deque()
        self._pool: Pool | None = None
        self._encoder = EncoderShape(0, 0)
        self._steps_without_result = 0

    def finish_round(self) -> int:
        """Returns how many sentences were answered."""
        answered = self._pool.finish_round() if self._pool else 0
        if answered:
            self._steps_without_result = 0
        return answered

    def start_round(self, calls: list[Call], crowded: bool) -> None:
        """`calls` are the open ones of this kind. `crowded` says that there are others, or have just been."""
        before, self._calls = self._calls, calls
        if any(call.abandoned and len(call.found) < len(call.sentences) for call in before):
            self._drop_unwanted()
        if new := [call for call in calls if call not in before]:
            self._welcome(new, crowded)
        if not calls:
            return
        pool = self._with_room()
        pool.admit(self._waiting, self._encoder)
        steps = round_steps(self._model.network, crowded)
        refills = self._waiting or any(ledger.idle_slots < 0 for ledger in pool.ledgers)
        scans = 1 if refills else max(steps // pool.shape.scan_steps, 1)
        pool.start_round(scans)
        self._steps_without_result += scans * pool.shape.scan_steps

    def _drop_unwanted(self) -> None:
        self._waiting = deque(job for job in self._waiting if job.call.is_open)
        for ledger in self._pool.ledgers if self._pool else ():
            ledger.drop_unwanted()

    def _welcome(self, new: list[Call], crowded: bool) -> None:
        unanswered = {call: call.unanswered() for call in self._calls}
        lengths = _lengths(list(itertools.chain(*unanswered.values())))
        devices = len(self._model.devices)
        wanted, encoder = choose_shapes(self._model.network, lengths, devices, self._usual_slots, crowded)
        if self._pool is None or not crowded:
            # A caller who is alone always gets the same shapes for the same sentences, and so the same rounding.
            self._encoder = encoder
            self._resize(wanted)
        elif not self._pool.shape.can_stand_for(wanted) or encoder.length > self._encoder.length:
            self._encoder = encoder
            self._resize(wanted.holding(self._pool.use, encoder))

        queues: dict[Call, list[Job]] = defaultdict(list)
        for job in self._waiting:
            queues[job.call].append(job)
        for call in new:
            order = starting_order(_lengths(unanswered[call]), wanted.slots * wanted.devices)
            queues[call] = [unanswered[call][index] for index in order]
        # The calls take turns, and those that haven't begun go first.
        turns = itertools.zip_longest(*(queues[call] for call in sorted(self._calls, key=lambda call: call.begun)))
        self._waiting = deque(job for turn in turns for job in turn if job)

    def _with_room(self) -> Pool:
        """The pool, after growing it if a sentence or a call would otherwise be held up."""
        assert self._pool is not None
        shape, use = self._pool.shape, self._pool.use
        if any(ledger.out_of_pages for ledger in self._pool.ledgers):
            shape = replace(shape, written_pages=2 * shape.written_pages)
        if use.length > shape.length:
            shape = replace(shape, length=2 * shape.length)
        if shape != self._pool.shape:
            # Each size is compiled, so those are skipped that a minimum length is sure to outgrow.
            sure = max(call.options.min_length for call in self._calls)
            shape = shape.holding(use._replace(written_pages=pages_for(sure), length=sure), self._encoder)
        held_up = self._steps_without_result >= PATIENCE_STEPS and not all(call.begun for call in self._calls)
        if held_up and shape.slots < self._most_slots:
            shape = replace(shape, slots=shape.slots + FEWEST_SLOTS).holding(use, self._encoder)
            self._steps_without_result = 0
        return self._resize(shape)

    def _resize(self, shape: PoolShape) -> Pool:
        if shape.slots > self._most_slots:
            shape = replace(shape, slots=int(self._most_slots))
        if self._pool is None or self._pool.shape != shape:
            # An empty pool is let go before the next is made.
            old, self._pool, self.slots = self._pool or None, None, shape.slots
            self._pool = Pool(self._model, self._search, shape, old)
        return self._pool


def _lengths(jobs: list[Job]) -> np.ndarray:
    return np.array([len(job.sentence.ids) for job in jobs])

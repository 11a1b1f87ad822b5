"""Serves the calls of one kind of search: it orders their sentences, and keeps their pool at a fitting size."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from transformer.engine.block_manager import Call, Job
from transformer.engine.model import PlacedModel
from transformer.engine.runner import Pool
from transformer.engine.shapes import EncoderShape, PoolShape, choose_shapes, pages_for, round_steps, starting_order
from transformer.search.state import Search

PATIENCE_STEPS = 64


class Lane:
    def __init__(self, model: PlacedModel, search: Search, most_slots: int) -> None:
        self._model, self._search, self._most_slots = model, search, most_slots
        self._calls: list[Call] = []
        self._waiting: deque[Job] = deque()
        self._pool: Pool | None = None
        self._encoder = EncoderShape(0, 0)
        self._steps_without_result = 0
        # If memory runs out: the slots of the last pool that was asked for, and the calls that were to move into it.
        self.slots = 1
        self.moving: set[Call] = set()

    def finish_round(self) -> int:
        """Returns how many sentences were answered."""
        answered = 0 if self._pool is None else self._pool.finish_round()
        if answered:
            self._steps_without_result = 0
        return answered

    def start_round(self, calls: list[Call], crowded: bool) -> None:
        """`calls` are all that the lane now serves. `crowded` says that there are other callers, or have just been."""
        before, self._calls = set(self._calls), calls
        if gone := {call for call in before.difference(calls) if len(call.found) < len(call.sentences)}:
            self._drop(gone)
        if new := [call for call in calls if call not in before]:
            self._welcome(new, crowded)
        pool = self._with_room()
        pool.admit(self._waiting, self._encoder)
        refills = self._waiting or any(ledger.idle_slots < 0 for ledger in pool.ledgers)
        scans = max(round_steps(self._model.network, crowded, bool(refills)) // pool.shape.scan_steps, 1)
        pool.start_round(scans)
        self._steps_without_result += scans * pool.shape.scan_steps

    def held_up(self) -> list[Call]:
        """The calls that have found every slot taken by a long output."""
        return [call for call in self._calls if not call.begun] if self._steps_without_result > PATIENCE_STEPS else []

    def _drop(self, calls: set[Call]) -> None:
        self._waiting = deque(job for job in self._waiting if job.call not in calls)
        for ledger in () if self._pool is None else self._pool.ledgers:
            ledger.drop(calls)

    def _welcome(self, new: list[Call], crowded: bool) -> None:
        queues: dict[Call, list[Job]] = defaultdict(list)
        for job in self._waiting:
            queues[job.call].append(job)
        queues |= {call: call.unanswered() for call in new}
        on_devices = [] if self._pool is None else self._pool.jobs()
        lengths, devices = _lengths([*on_devices, *itertools.chain(*queues.values())]), len(self._model.devices)
        wanted, encoder = choose_shapes(self._model.network, lengths, devices, self._most_slots, crowded)
        self._fit(wanted, encoder, crowded)

        for call in new:
            order = starting_order(_lengths(queues[call]), wanted.slots * wanted.devices)
            queues[call] = [queues[call][index] for index in order]
        # The calls take turns, and those that haven't begun go first.
        turns = itertools.zip_longest(*(queues[call] for call in sorted(self._calls, key=lambda call: call.begun)))
        self._waiting = deque(job for turn in turns for job in turn if job)

    def _fit(self, wanted: PoolShape, encoder: EncoderShape, crowded: bool) -> None:
        if self._pool is None or not crowded:
            # What the pool was before must not change a lone caller's rounding.
            shape = wanted
        elif not self._pool.shape.is_enough_for(wanted) or encoder.length > self._encoder.length:
            shape = replace(wanted, slots=max(wanted.slots, self._pool.shape.slots)).holding(self._pool.use, encoder)
        elif self._pool.shape.is_wasteful_for(wanted) and wanted.can_hold(self._pool.use, encoder):
            shape = wanted
        else:
            return
        self._encoder = encoder
        self._resize(shape)

    def _with_room(self) -> Pool:
        """The pool, after growing it if an output would otherwise be held up."""
        assert self._pool is not None
        shape, use = self._pool.shape, self._pool.use
        out_of_pages = any(ledger.out_of_pages for ledger in self._pool.ledgers)
        if not out_of_pages and use.length <= shape.length:
            return self._pool
        # Each size is compiled, so those are skipped that a minimum length is sure to outgrow.
        sure = max(call.options.min_length for call in self._calls)
        pages = max(shape.written_pages + out_of_pages, pages_for(sure))
        return self._resize(
            shape.holding(use._replace(written_pages=pages, length=max(use.length, sure)), self._encoder)
        )

    def _resize(self, shape: PoolShape) -> Pool:
        if self._pool is None or self._pool.shape != shape:
            self.slots, self.moving = shape.slots, set() if self._pool is None else self._pool.working_calls()
            # An empty pool is let go before the next is made.
            old, self._pool = self._pool if self._pool is not None and self._pool.jobs() else None, None
            self._pool = Pool(self._model, self._search, shape, old)
        return self._pool


def _lengths(jobs: list[Job]) -> np.ndarray:
    return np.array([len(job.sentence.ids) for job in jobs])

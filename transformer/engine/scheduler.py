"""Serves the calls of one kind of search: it orders their sentences, and keeps their pool at a fitting size."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from transformer.engine.block_manager import Request, RequestItem
from transformer.engine.model import DeviceModel
from transformer.engine.runner import ModelRunner
from transformer.engine.shapes import EncoderShape, RunnerShape, choose_shapes, pages_for, round_steps, starting_order
from transformer.search.state import SearchConfig

PATIENCE_STEPS = 64


class Scheduler:
    def __init__(self, model: DeviceModel, search: SearchConfig, most_slots: int) -> None:
        self._model, self._search, self._most_slots = model, search, most_slots
        self._requests: list[Request] = []
        self._waiting: deque[RequestItem] = deque()
        self._runner: ModelRunner | None = None
        self._encoder = EncoderShape(0, 0)
        self._steps_without_result = 0
        # If memory runs out: the slots of the last pool that was asked for, and the calls that were to move into it.
        self.slots = 1
        self.moving: set[Request] = set()

    def finish_round(self) -> int:
        """Returns how many sentences were answered."""
        answered = 0 if self._runner is None else self._runner.finish_round()
        if answered:
            self._steps_without_result = 0
        return answered

    def start_round(self, requests: list[Request], concurrent: bool) -> None:
        """`calls` are all that the lane now serves. `crowded` says that there are other callers, or have just been."""
        before, self._requests = set(self._requests), requests
        if gone := {request for request in before.difference(requests) if len(request.found) < len(request.sentences)}:
            self._drop(gone)
        if new := [request for request in requests if request not in before]:
            self._welcome(new, concurrent)
        runner = self._with_room()
        runner.admit(self._waiting, self._encoder)
        refills = self._waiting or any(manager.idle_slots < 0 for manager in runner.block_managers)
        scans = max(round_steps(self._model.model_def, concurrent, bool(refills)) // runner.shape.scan_steps, 1)
        runner.start_round(scans)
        self._steps_without_result += scans * runner.shape.scan_steps

    def held_up(self) -> list[Request]:
        """The calls that have found every slot taken by a long output."""
        return (
            [request for request in self._requests if not request.begun]
            if self._steps_without_result > PATIENCE_STEPS
            else []
        )

    def _drop(self, requests: set[Request]) -> None:
        self._waiting = deque(item for item in self._waiting if item.request not in requests)
        for manager in () if self._runner is None else self._runner.block_managers:
            manager.drop(requests)

    def _welcome(self, new: list[Request], concurrent: bool) -> None:
        queues: dict[Request, list[RequestItem]] = defaultdict(list)
        for item in self._waiting:
            queues[item.request].append(item)
        queues |= {request: request.unanswered() for request in new}
        on_devices = [] if self._runner is None else self._runner.items()
        lengths, devices = _lengths([*on_devices, *itertools.chain(*queues.values())]), len(self._model.devices)
        wanted, encoder = choose_shapes(self._model.model_def, lengths, devices, self._most_slots, concurrent)
        self._fit(wanted, encoder, concurrent)

        for request in new:
            order = starting_order(_lengths(queues[request]), wanted.slots * wanted.devices)
            queues[request] = [queues[request][index] for index in order]
        # The calls take turns, and those that haven't begun go first.
        turns = itertools.zip_longest(
            *(queues[request] for request in sorted(self._requests, key=lambda request: request.begun))
        )
        self._waiting = deque(item for turn in turns for item in turn if item)

    def _fit(self, wanted: RunnerShape, encoder: EncoderShape, concurrent: bool) -> None:
        if self._runner is None or not concurrent:
            # What the pool was before must not change a lone caller's rounding.
            shape = wanted
        elif not self._runner.shape.is_enough_for(wanted) or encoder.length > self._encoder.length:
            shape = replace(wanted, slots=max(wanted.slots, self._runner.shape.slots)).holding(
                self._runner.use, encoder
            )
        elif self._runner.shape.is_wasteful_for(wanted) and wanted.can_hold(self._runner.use, encoder):
            shape = wanted
        else:
            return
        self._encoder = encoder
        self._resize(shape)

    def _with_room(self) -> ModelRunner:
        """The pool, after growing it if an output would otherwise be held up."""
        assert self._runner is not None
        shape, use = self._runner.shape, self._runner.use
        out_of_pages = any(manager.out_of_pages for manager in self._runner.block_managers)
        if not out_of_pages and use.length <= shape.length:
            return self._runner
        # Each size is compiled, so those are skipped that a minimum length is sure to outgrow.
        sure = max(request.options.min_length for request in self._requests)
        pages = max(shape.target_pages + out_of_pages, pages_for(sure))
        return self._resize(
            shape.holding(use._replace(target_pages=pages, length=max(use.length, sure)), self._encoder)
        )

    def _resize(self, shape: RunnerShape) -> ModelRunner:
        if self._runner is None or self._runner.shape != shape:
            self.slots, self.moving = shape.slots, set() if self._runner is None else self._runner.running_requests()
            # An empty pool is let go before the next is made.
            old, self._runner = self._runner if self._runner is not None and self._runner.items() else None, None
            self._runner = ModelRunner(self._model, self._search, shape, old)
        return self._runner


def _lengths(items: list[RequestItem]) -> np.ndarray:
    return np.array([len(item.sentence.ids) for item in items])

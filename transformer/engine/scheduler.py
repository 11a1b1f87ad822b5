"""The scheduler orders the sentences of requests that share a batch, and keeps their model runner at a fitting size."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from transformer.engine.device_model import DeviceModel
from transformer.engine.request import Request, RequestItem
from transformer.engine.runner import ModelRunner
from transformer.engine.shapes import (
    EncoderShape,
    Occupancy,
    RunnerShape,
    choose_shapes,
    pages_for,
    round_steps,
    starting_order,
)
from transformer.search.state import SearchConfig

STARVATION_TOKENS = 64  # A request is starved if it has no slot, and no sentence has finished for this many tokens.


class Scheduler:
    def __init__(
        self, model: DeviceModel, search: SearchConfig, max_slots: int, max_devices: int, is_short_of_memory: bool
    ) -> None:
        self._model, self._search, self._max_slots, self._max_devices = model, search, max_slots, max_devices
        self._is_short_of_memory = is_short_of_memory
        self._requests: list[Request] = []
        self._waiting: deque[RequestItem] = deque()
        self._runner: ModelRunner | None = None
        self._encoder = EncoderShape(0, 0)
        self._steps_without_result = 0
        # If memory runs out, the engine needs the size of the newest runner, and the requests that were moving into it.
        self.slots = self.devices = 1
        self.migrating: set[Request] = set()

    def finish_round(self) -> int:
        """Wait for the devices, and return how many sentences they have finished."""
        finished = 0 if self._runner is None else self._runner.finish_round()
        if finished:
            self._steps_without_result = 0
        return finished

    def start_round(self, requests: list[Request], concurrent: bool) -> None:
        """`requests` are all that this scheduler now serves. `concurrent` says that several callers are active."""
        before, self._requests = set(self._requests), requests
        if aborted := {each for each in before.difference(requests) if len(each.results) < len(each.sentences)}:
            self._remove(aborted)
        if new := [request for request in requests if request not in before]:
            self._add(new, concurrent)
        runner = self._grow_if_full()
        runner.admit(self._waiting, self._encoder)
        # A negative count means that more sentences are encoded than there are slots.
        refills = self._waiting or any(manager.idle_slots < 0 for manager in runner.block_managers)
        scans = max(round_steps(self._model.model_def, concurrent, bool(refills)) // runner.shape.scan_steps, 1)
        runner.start_round(scans)
        self._steps_without_result += scans * runner.shape.scan_steps

    def starved_requests(self) -> list[Request]:
        """The requests that can't start because long outputs hold every slot."""
        if self._steps_without_result <= STARVATION_TOKENS:
            return []
        return [request for request in self._requests if not request.started]

    def _remove(self, requests: set[Request]) -> None:
        self._waiting = deque(item for item in self._waiting if item.request not in requests)
        for manager in () if self._runner is None else self._runner.block_managers:
            manager.abort(requests)

    def _add(self, new: list[Request], concurrent: bool) -> None:
        queues: dict[Request, list[RequestItem]] = defaultdict(list)
        for item in self._waiting:
            queues[item.request].append(item)
        queues |= {request: request.remaining() for request in new}

        on_devices = [] if self._runner is None else self._runner.items()
        lengths = _lengths([*on_devices, *itertools.chain(*queues.values())])
        wanted, encoder = choose_shapes(self._model.model_def, lengths, self._max_devices, self._max_slots, concurrent)
        if self._model.model_def.is_sharded:
            wanted = replace(wanted, devices=len(self._model.devices))
        if self._is_short_of_memory:
            # Growing later would hold two caches at once, and would find that a size doesn't fit only after much work.
            min_length = max(request.options.min_length for request in self._requests)
            pages = min(wanted.slots, -(-len(lengths) // wanted.devices)) * pages_for(min_length)
            wanted = wanted.grown_for(Occupancy(wanted.devices, wanted.slots, 0, pages, min_length), encoder)
        self._reshape(wanted, encoder, concurrent)

        for request in new:
            order = starting_order(_lengths(queues[request]), wanted.slots * wanted.devices)
            queues[request] = [queues[request][index] for index in order]
        # The requests are served round-robin, and those that haven't started go first.
        by_priority = sorted(self._requests, key=lambda request: request.started)
        turns = itertools.zip_longest(*(queues[request] for request in by_priority))
        self._waiting = deque(item for turn in turns for item in turn if item)

    def _reshape(self, wanted: RunnerShape, encoder: EncoderShape, concurrent: bool) -> None:
        runner = self._runner
        if runner is None or not concurrent:
            # Rounding depends on the shape, and a lone caller's results must not depend on earlier requests.
            shape = wanted
        elif not runner.shape.is_enough_for(wanted) or encoder.length > self._encoder.length:
            shape = replace(wanted, slots=max(wanted.slots, runner.shape.slots)).grown_for(runner.occupancy, encoder)
        elif runner.shape.is_wasteful_for(wanted) and wanted.can_hold(runner.occupancy, encoder):
            shape = wanted
        else:
            return
        del runner  # An empty runner must be freed before the next is made.
        self._encoder = encoder
        self._resize(shape)

    def _grow_if_full(self) -> ModelRunner:
        """The runner, after growing it if an output would otherwise have no room for its next token."""
        assert self._runner is not None
        shape, occupancy = self._runner.shape, self._runner.occupancy
        out_of_pages = any(manager.out_of_pages for manager in self._runner.block_managers)
        if not out_of_pages and occupancy.length <= shape.length:
            return self._runner
        # Each size must be compiled, so the sizes that a minimum length is sure to outgrow are skipped.
        min_length = max(request.options.min_length for request in self._requests)
        pages = max(shape.target_pages + out_of_pages, pages_for(min_length))
        needed = occupancy._replace(target_pages=pages, length=max(occupancy.length, min_length))
        return self._resize(shape.grown_for(needed, self._encoder))

    def _resize(self, shape: RunnerShape) -> ModelRunner:
        if self._runner is None or self._runner.shape != shape:
            self.slots, self.devices = shape.slots, shape.devices
            self.migrating = set() if self._runner is None else self._runner.running_requests()
            # An empty runner is freed before the next is made.
            old, self._runner = self._runner if self._runner is not None and self._runner.items() else None, None
            self._runner = ModelRunner(self._model, self._search, shape, old)
        return self._runner


def _lengths(items: list[RequestItem]) -> np.ndarray:
    return np.array([len(item.sentence.ids) for item in items])

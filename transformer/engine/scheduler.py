"""The scheduler orders the sentences of requests that share a batch, and keeps their model runner at a fitting size."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from transformer.engine.device_model import DeviceModel
from transformer.engine.fixed_shapes import FixedShape, smallest_shape
from transformer.engine.queue import SentenceQueue
from transformer.engine.request import Request
from transformer.engine.runner import ModelRunner, RoundResults
from transformer.engine.shapes import (
    EncoderShape,
    Occupancy,
    RunnerShape,
    choose_shapes,
    pages_for,
    round_steps,
)
from transformer.search.state import SearchConfig

STARVATION_TOKENS = 64  # A request is starved if it has no slot, and no sentence has finished for this many tokens.
SHRINK_AFTER = 32  # A change of shape copies the cache, so a smaller one must be enough this many times in a row.
MANY_RESULTS = 32  # Storing this many takes long enough that the devices should get their next round first.


class Scheduler:
    def __init__(
        self,
        model: DeviceModel,
        search: SearchConfig,
        max_slots: int,
        max_devices: int,
        is_short_of_memory: bool,
        fixed_shapes: Sequence[FixedShape] = (),
    ) -> None:
        """With `fixed_shapes`, the runner takes only those shapes, unless its outputs outgrow the last."""
        self._model, self._search, self._max_slots, self._max_devices = model, search, max_slots, max_devices
        self._is_short_of_memory = is_short_of_memory
        self._fixed_shapes, self._shape_index, self._times_too_large = fixed_shapes, 0, 0
        self._queue = SentenceQueue(search)
        self._unstored: RoundResults | None = None
        self._runner: ModelRunner | None = None
        self._encoder = EncoderShape(0, 0)
        self._steps_without_result = 0
        # If memory runs out, the engine needs the size of the newest runner, and the requests that were moving into it.
        self.slots = self.devices = 1
        self.migrating: set[Request] = set()

    @property
    def _requests(self) -> Collection[Request]:
        return self._queue.requests.values()

    def finish_round(self) -> bool:
        """Wait for the devices, and return whether any request has new results."""
        stored = self._store_results()
        if self._runner is not None and (results := self._runner.finish_round()):
            self._unstored, self._steps_without_result = results, 0
            # A lone request with sentences still in the queue can't end in this round.
            if len(results.records) < MANY_RESULTS or len(self._requests) > 1 or not self._queue:
                return self._store_results()
        return stored

    def start_round(self, requests: list[Request], concurrent: bool) -> bool:
        """`requests` are all that this scheduler now serves. `concurrent` says that several callers are active.

        Returns whether any request has new results, which were held back from the last round.
        """
        before, self._queue.requests = self._queue.requests, {request.number: request for request in requests}
        ended = before.keys() - self._queue.requests.keys()
        if aborted := [number for number in ended if len(before[number].results) < len(before[number].sentences)]:
            self.remove(aborted)
        if new := [request for request in requests if request.number not in before]:
            self._add(new, concurrent)
        runner = self._grow_if_full()
        runner.admit(self._encoder)
        refills = bool(self._queue or runner.blocks.loads.max() > runner.shape.slots)
        is_watched = concurrent or any(request.streams for request in requests)
        scans = max(round_steps(self._model.model_def, is_watched, refills) // runner.shape.scan_steps, 1)
        runner.start_round(scans)
        self._steps_without_result += scans * runner.shape.scan_steps
        if self._unstored:
            # About as many will finish again. The devices encode their successors while the host reads this round.
            runner.admit(self._encoder, ahead=len(self._unstored.records) // runner.shape.devices)
        return self._store_results()

    def starved_requests(self) -> list[Request]:
        """The requests that can't start because long outputs hold every slot."""
        if self._steps_without_result <= STARVATION_TOKENS:
            return []
        return [request for request in self._requests if not request.started]

    def _store_results(self) -> bool:
        results, self._unstored = self._unstored, None
        if results:
            results.store(self._queue.requests)
        return results is not None

    def remove(self, numbers: list[int]) -> None:
        """Drop these requests' sentences, wherever they are."""
        self._unstored = None  # Results are held back only for a lone request, which is therefore one of these.
        self._queue.remove(numbers)
        if self._runner is not None:
            self._runner.blocks.abort(numbers)

    def _add(self, new: list[Request], concurrent: bool) -> None:
        self._queue.add(new)
        on_devices = [] if self._runner is None else [self._runner.blocks.source_lengths()]
        lengths = np.concatenate([*on_devices, self._queue.lengths], dtype=np.int64)
        if self._fixed_shapes:
            wanted = self._use_fixed_shape(lengths, concurrent).shape
            return self._queue.arrange(set(new), wanted.slots * wanted.devices)
        wanted, encoder = choose_shapes(self._model.model_def, lengths, self._max_devices, self._max_slots, concurrent)
        if self._model.model_def.is_sharded:
            wanted = replace(wanted, devices=len(self._model.devices))
        if self._is_short_of_memory:
            # Growing later would hold two caches at once, and would find that a size doesn't fit only after much work.
            min_length = max(request.options.min_length for request in self._requests)
            pages = min(wanted.slots, -(-len(lengths) // wanted.devices)) * pages_for(min_length)
            wanted = wanted.grown_for(Occupancy(wanted.devices, wanted.slots, 0, pages, min_length), encoder)
        self._reshape(wanted, encoder, concurrent)
        self._queue.arrange(set(new), wanted.slots * wanted.devices)

    def _use_fixed_shape(self, lengths: np.ndarray, concurrent: bool) -> ModelRunner:
        occupancy = self._runner.blocks.occupancy if self._runner else Occupancy(1, 0, 0, 0, 0)
        index = smallest_shape(self._fixed_shapes, max(len(lengths), 1 + concurrent), lengths.max(), occupancy)
        self._times_too_large = self._times_too_large + 1 if index < self._shape_index else 0
        if self._runner and (index == self._shape_index or (concurrent and 0 < self._times_too_large < SHRINK_AFTER)):
            return self._runner
        return self._take_fixed_shape(index, occupancy)

    def _take_fixed_shape(self, index: int, needed: Occupancy) -> ModelRunner:
        self._shape_index, (shape, self._encoder) = index, self._fixed_shapes[index]
        return self._resize(shape.grown_for(needed, self._encoder))

    def _reshape(self, wanted: RunnerShape, encoder: EncoderShape, concurrent: bool) -> None:
        runner = self._runner
        if runner is None or not concurrent:
            # Rounding depends on the shape, and a lone caller's results must not depend on earlier requests.
            shape = wanted
        elif not runner.shape.is_enough_for(wanted) or encoder.length > self._encoder.length:
            shape = replace(wanted, slots=max(wanted.slots, runner.shape.slots)).grown_for(
                runner.blocks.occupancy, encoder
            )
        elif runner.shape.is_wasteful_for(wanted) and wanted.can_hold(runner.blocks.occupancy, encoder):
            shape = wanted
        else:
            return
        del runner  # An empty runner must be freed before the next is made.
        self._encoder = encoder
        self._resize(shape)

    def _grow_if_full(self) -> ModelRunner:
        """The runner, after growing it if an output would otherwise have no room for its next token."""
        assert self._runner is not None
        shape, occupancy = self._runner.shape, self._runner.blocks.occupancy
        out_of_pages = self._runner.blocks.out_of_pages
        if not out_of_pages and occupancy.length <= shape.length:
            return self._runner
        # Each size must be compiled, so the sizes that a minimum length is sure to outgrow are skipped.
        min_length = max(request.options.min_length for request in self._requests)
        pages = max(shape.target_pages + out_of_pages, pages_for(min_length))
        needed = occupancy._replace(target_pages=pages, length=max(occupancy.length, min_length))
        if larger := self._fixed_shapes[self._shape_index + 1 :]:
            return self._take_fixed_shape(
                self._shape_index + 1 + smallest_shape(larger, 1, self._encoder.length, needed), needed
            )
        return self._resize(shape.grown_for(needed, self._encoder))

    def _resize(self, shape: RunnerShape) -> ModelRunner:
        if self._runner is None or self._runner.shape != shape:
            self.slots, self.devices = shape.slots, shape.devices
            self.migrating = set() if self._runner is None else self._runner.running_requests()
            # An empty runner is freed before the next is made.
            old, self._runner = (
                self._runner if self._runner is not None and self._runner.blocks.loads.any() else None,
                None,
            )
            self._runner = ModelRunner(self._model, self._search, shape, self._queue, old)
        return self._runner

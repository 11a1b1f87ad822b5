"""The engine: a queue of requests, and the step that decodes them together by continuous batching.

It has no thread of its own. A server calls `add_request` from any thread, and `step` in a loop. `generate` is the
blocking form: one of the threads that are waiting runs the steps for all of them, and hands over when it is done.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import NamedTuple

import jax

from transformer.engine.device_model import DeviceModel
from transformer.engine.fixed_shapes import FixedShape, fixed_shapes_for
from transformer.engine.request import Hypothesis, Request
from transformer.engine.scheduler import Scheduler
from transformer.engine.shapes import SMALL_BATCH, default_slots
from transformer.errors import TransformerError, is_out_of_memory
from transformer.parallel.devices import check_not_forked
from transformer.search.options import SearchOptions
from transformer.search.state import SearchConfig, Sentence, SpecialTokens
from transformer.terminal import note, plural

MAX_QUEUED_SENTENCES = 65_536
# Requests from several threads don't always overlap. So more are expected until this many in a row have come alone.
REQUESTS_UNTIL_ALONE = 3
BATCHING_DELAY_SECONDS = 0.0005


class QueueFull(TransformerError):
    """The request was not added. It may be sent again once others have finished."""


class SchedulerKey(NamedTuple):
    """Requests with the same key share a scheduler, and so a batch."""

    search: SearchConfig
    batch_size: int | None
    express: bool = False  # A small second batch, for short requests that long outputs would hold up.


class BatchLimit(NamedTuple):
    slots: int  # On each device.
    devices: int


class Engine:
    def __init__(self, model: DeviceModel, special: SpecialTokens, max_queued: int = MAX_QUEUED_SENTENCES) -> None:
        self.model, self.special, self.max_queued = model, special, max_queued
        self.has_run_out_of_memory = False  # If so, a batch may be smaller than its caller asked for.
        self._changed = threading.Condition()  # It guards the next four attributes.
        self._requests: dict[Request, SchedulerKey] = {}
        self._unreported: list[Request] = []  # Those from `add_request` that `step` has not yet returned.
        self._lone_requests = REQUESTS_UNTIL_ALONE
        self._is_stepping = False
        # Only the thread that is stepping uses these.
        self._schedulers: dict[SchedulerKey, Scheduler] = {}
        self._fixed_shapes: dict[SchedulerKey, list[FixedShape]] = {}
        self._limits: dict[int, BatchLimit] = {}  # By beam width. They are set when memory runs out.
        self._unannounced: set[int] = set()  # The beam widths whose new limit has not yet been found to fit.
        self._may_be_interrupted = False  # Whether a signal handler of the stepping caller may raise an error.

    def add_request(
        self,
        sentences: Sequence[Sentence],
        options: SearchOptions,
        word_edges: bytes | None = None,
        streams: bool = False,
    ) -> Request:
        """Queue the sentences, or raise QueueFull. With `word_edges`, the search follows their constraints."""
        check_not_forked()
        if len(sentences) > self.max_queued:
            raise TransformerError(f"A request has {len(sentences):,} sentences, and the limit is {self.max_queued:,}.")
        with self._changed:
            if (queued := self.queued_sentences()) + len(sentences) > self.max_queued:
                raise QueueFull(f"The queue holds {queued:,} sentences, and its limit is {self.max_queued:,}.")
            self._enqueue(request := Request(sentences, options, streams=streams), word_edges)
            self._unreported.append(request)
        return request

    def queued_sentences(self) -> int:
        return sum(len(each.sentences) - len(each.results) for each in self._unreported if each.unfinished)

    def warm_up(
        self,
        options: SearchOptions,
        word_edges: bytes | None,
        max_source: int,
        max_output: int,
        are_long: bool,
        is_usual: bool,
    ) -> None:
        """Compile fixed shapes for this search, which then uses only those. `fixed_shapes_for` explains the sizes."""
        key = SchedulerKey(SearchConfig.of(options, self.special, word_edges), options.batch_size)
        slots = self._default_slots(key) if is_usual or key.batch_size else min(self._default_slots(key), SMALL_BATCH)
        fixed_shapes = fixed_shapes_for(
            self.model.model_def, len(self.model.devices), slots, max_source, max_output, are_long
        )
        fixed_shapes = fixed_shapes if is_usual else fixed_shapes[-1:]
        if len(self._fixed_shapes.get(key, ())) >= len(fixed_shapes):
            return
        with self._turn_to_step(until=lambda: False):
            for fixed in fixed_shapes:
                scheduler = Scheduler(self.model, key.search, slots, fixed.runner.devices, False, [fixed])
                request = Request([Sentence([self.special.end], max_new_tokens=1)], options)
                while request.unfinished:
                    scheduler.start_round([request], concurrent=False)
                    scheduler.finish_round()
            self._fixed_shapes[key] = fixed_shapes
            self._schedulers.pop(key, None)

    def abort_request(self, request: Request) -> None:
        """No more work is done for it, and other requests get its slots and pages."""
        # No lock is taken, since the garbage collector may bring a thread here at any moment by closing `generate`.
        request.aborted = True

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has yet to return a request from `add_request`."""
        return any(not request.aborted for request in self._unreported)

    def step(self) -> list[Request]:
        """Collect the devices' results and give them more work. Returns the requests that have finished or failed."""
        with self._turn_to_step(until=lambda: False):
            self._may_be_interrupted = False
            self._collect()
            self._launch()
        with self._changed:
            ended = [request for request in self._unreported if not request.unfinished]
            if ended:
                reported = set(ended)
                self._unreported = [request for request in self._unreported if request not in reported]
        return [request for request in ended if not request.aborted]

    def generate(
        self, sentences: Sequence[Sentence], options: SearchOptions, word_edges: bytes | None = None
    ) -> Generator[list[Hypothesis], None, None]:
        """Yield each sentence's hypotheses, in order. The devices keep working while the caller handles them.

        The queue's limit doesn't apply, since a caller that blocks can't pile requests up.
        """
        with contextlib.closing(self.generate_batches(sentences, options, word_edges)) as batches:
            for batch in batches:
                yield from batch

    def generate_batches(
        self, sentences: Sequence[Sentence], options: SearchOptions, word_edges: bytes | None = None
    ) -> Generator[list[list[Hypothesis]], None, None]:
        """Like `generate`, but yields at once all the next sentences that have finished."""
        check_not_forked()
        request = Request(sentences, options, paused=True)
        with self._changed:
            self._enqueue(request, word_edges)
        try:
            index = 0
            while index < len(sentences):
                if index not in request.results:
                    self._wait_for(request, index)
                finished = itertools.takewhile(request.results.__contains__, itertools.count(index))
                batch = list(map(request.results.__getitem__, finished))
                index += len(batch)
                yield batch
        finally:
            self.abort_request(request)

    def _enqueue(self, request: Request, word_edges: bytes | None) -> None:
        self._lone_requests = 0 if self._unfinished() else self._lone_requests + 1
        forced = max(map(len, {sentence.forced for sentence in request.sentences}), default=0)
        search = SearchConfig.of(request.options, self.special, word_edges, forced)
        self._requests[request] = SchedulerKey(search, request.options.batch_size)

    def _wait_for(self, request: Request, index: int) -> None:
        def is_ready() -> bool:
            return index in request.results or request.error is not None

        request.paused = False
        try:
            with self._turn_to_step(until=is_ready):
                while not is_ready():
                    self._may_be_interrupted = threading.current_thread() is threading.main_thread()
                    self._collect()
                    # If this request is done, the next thread launches. By then this one may be back with more.
                    if request.unfinished:
                        self._launch()
        finally:
            request.paused = True
        if index not in request.results and request.error:
            raise request.error

    @contextlib.contextmanager
    def _turn_to_step(self, until: Callable[[], bool]) -> Iterator[None]:
        """Wait until no other thread is stepping, or until the steps of another have made `until` true."""
        check_not_forked()
        has_turn = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: until() or not self._is_stepping)
                if not until():
                    self._is_stepping = has_turn = True
            yield
        finally:
            if has_turn:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()

    def _collect(self) -> None:
        for key, scheduler in list(self._schedulers.items()):
            with self._recovering(key):
                self._notify_if(scheduler.finish_round())

    def _notify_if(self, has_results: bool) -> None:
        if has_results:
            with self._changed:
                self._changed.notify_all()

    def _launch(self) -> None:
        requests, concurrent = self._gather_requests()
        if not requests:
            return
        # An idle scheduler frees its cache only now, since the next request is often like the last.
        keys = dict.fromkeys(requests.values())
        self._schedulers = {key: self._schedulers.get(key) or self._new_scheduler(key) for key in keys}
        for key, scheduler in list(self._schedulers.items()):
            batch = [request for request in requests if requests[request] == key]
            if not all(request.paused for request in batch):
                with self._recovering(key):
                    self._notify_if(scheduler.start_round(batch, concurrent))
                    self._announce_limit(key.search.beam)
                self._move_to_express(key, scheduler.starved_requests())

    def _move_to_express(self, key: SchedulerKey, requests: list[Request]) -> None:
        """A second batch takes more memory, so there is none where the caller or the memory has set a limit."""
        short = [request for request in requests if len(request.sentences) <= SMALL_BATCH]
        if short and key.batch_size is None and key.search.beam not in self._limits and key not in self._fixed_shapes:
            self._schedulers[key].remove([request.number for request in short])
            with self._changed:
                self._requests |= dict.fromkeys(short, key._replace(express=True))

    def _gather_requests(self) -> tuple[dict[Request, SchedulerKey], bool]:
        """The unfinished requests, and whether several callers are active.

        Threads that were answered together come back together, so an idle engine waits briefly while more arrive.
        """
        seen = 0
        while True:
            with self._changed:
                requests, concurrent = self._unfinished(), self._lone_requests < REQUESTS_UNTIL_ALONE
            if not concurrent or len(requests) <= seen or any(request.started for request in requests):
                return requests, concurrent
            seen = len(requests)
            time.sleep(BATCHING_DELAY_SECONDS)

    def _unfinished(self) -> dict[Request, SchedulerKey]:
        self._requests = {request: key for request, key in self._requests.items() if request.unfinished}
        return dict(self._requests)

    def _new_scheduler(self, key: SchedulerKey) -> Scheduler:
        beam, slots = key.search.beam, self._default_slots(key)
        limit = self._limits.get(beam, BatchLimit(slots, len(self.model.devices)))
        slots = min(slots, limit.slots, SMALL_BATCH if key.express else slots)
        fixed_shapes = () if beam in self._limits else self._fixed_shapes.get(key, ())
        return Scheduler(self.model, key.search, slots, limit.devices, beam in self._limits, fixed_shapes)

    def _default_slots(self, key: SchedulerKey) -> int:
        return key.batch_size or default_slots(self.model.model_def, key.search.beam, self.model.free_bytes)

    @contextlib.contextmanager
    def _recovering(self, key: SchedulerKey) -> Iterator[None]:
        """Drop a scheduler that is interrupted. The next step makes a new one for its unfinished sentences."""
        try:
            yield
        except BaseException as error:
            scheduler = self._schedulers.pop(key)
            if not isinstance(error, Exception):
                raise
            # With sharded weights, the other devices may be waiting inside the program, so none can start another.
            if is_out_of_memory(error) and not self.model.model_def.is_sharded:
                self._shrink_batch(key, scheduler)
            elif self._may_be_interrupted and not isinstance(error, jax.errors.JaxRuntimeError):
                # It may be from a signal handler, such as a timeout's, and so meant for this caller alone.
                # If it is a fault of the batch, the other callers will meet it in their own steps.
                raise
            else:
                self._fail(key, error)

    def _shrink_batch(self, key: SchedulerKey, scheduler: Scheduler) -> None:
        beam = key.search.beam
        self.has_run_out_of_memory = True
        self._unannounced.add(beam)
        if scheduler.slots > 1:
            self._limits[beam] = BatchLimit(scheduler.slots // 2, len(self.model.devices))
        elif scheduler.devices > 1 and self.model.model_def.backend.hardware.is_cpu:  # CPU devices share one memory.
            self._limits[beam] = BatchLimit(1, 1)
        else:
            # One sentence was too large, which says nothing about how many others fit.
            self._limits.pop(beam, None)
            advice = "One sentence doesn't fit in the device's memory. Lower --beam, --min-length or --max-length."
            self._fail(key, TransformerError(advice), only=scheduler.migrating)

    def _announce_limit(self, beam: int) -> None:
        if beam in self._unannounced and (limit := self._limits.get(beam)):
            where = " on each device" * (limit.devices > 1)
            note(f"Out of device memory. Going on with {plural(limit.slots, 'sentence')} at a time{where}.")
        self._unannounced.discard(beam)

    def _fail(self, key: SchedulerKey, error: Exception, only: Collection[Request] = ()) -> None:
        with self._changed:
            requests = [request for request, its_key in self._unfinished().items() if its_key == key]
            for request in [request for request in requests if request in only] or requests:
                request.error = error
            self._changed.notify_all()

"""The engine's open queue. Calls may come at any time and from any thread, and they share the devices.

The engine has no thread of its own. One of the callers who are waiting runs the rounds for them all, and when its
own answer has come, another takes over.
"""

import contextlib
import threading
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import NamedTuple

from transformer.decoding.options import DecodeOptions
from transformer.engine.block_manager import Hypothesis, Request
from transformer.engine.model import DeviceModel
from transformer.engine.scheduler import Scheduler
from transformer.engine.shapes import SMALL_BATCH, default_slots
from transformer.errors import TransformerError, is_out_of_memory
from transformer.search.state import SearchConfig, Sentence, SpecialTokens
from transformer.terminal import note

# Threads' calls don't always overlap, so the engine expects company until this many in a row have come alone.
REQUESTS_UNTIL_ALONE = 3
GATHERING_SECONDS = 0.0005


class SchedulerKey(NamedTuple):
    """Calls of one kind share a lane."""

    search: SearchConfig
    batch_size: int | None
    overtaking: bool = False  # A small lane, for short calls that long outputs were holding up.


class Engine:
    def __init__(self, model: DeviceModel, special: SpecialTokens) -> None:
        self._model, self.special = model, special
        self._news = threading.Condition()  # Guards the next three.
        self._requests: dict[Request, SchedulerKey] = {}
        self._lone_calls = REQUESTS_UNTIL_ALONE
        self._someone_runs = False
        # Only the caller who runs the rounds touches these.
        self._schedulers: dict[SchedulerKey, Scheduler] = {}
        self._fitting_slots: dict[int, int] = {}  # By beam width, once memory has run out.

    def run(
        self, sentences: Sequence[Sentence], options: DecodeOptions, word_edges: bytes | None = None
    ) -> Generator[list[Hypothesis], None, None]:
        """Each sentence's hypotheses, in order. The devices work on while the caller deals with them.

        With `word_edges`, the search follows the sentences' constraints.
        """
        request = Request(sentences, options)
        with self._news:
            self._lone_calls = 0 if self._unfinished() else self._lone_calls + 1
            self._requests[request] = SchedulerKey(
                SearchConfig.of(options, self.special, word_edges), options.batch_size
            )
        try:
            for place in range(len(sentences)):
                if place not in request.found:
                    self._wait_for(request, place)
                yield request.found[place]
        finally:
            # No lock is taken, since the garbage collector may bring a thread here at any moment.
            request.abandoned = True

    def _wait_for(self, request: Request, place: int) -> None:
        def settled() -> bool:
            return place in request.found or request.error is not None

        runs, request.awaited = False, True
        try:
            with self._news:
                self._news.wait_for(lambda: settled() or not self._someone_runs)
                if not settled():
                    self._someone_runs = runs = True
            while not settled():
                self._finish_round()
                # Whoever is still waiting starts the next round, by when this thread may be back with more.
                if request.is_open:
                    self._start_round()
        finally:
            request.awaited = False
            if runs:
                with self._news:
                    self._someone_runs = False
                    self._news.notify_all()
        if place not in request.found and request.error:
            raise request.error

    def _finish_round(self) -> None:
        answered = 0
        for key, scheduler in list(self._schedulers.items()):
            with self._recovering(key):
                answered += scheduler.finish_round()
        if answered:
            with self._news:
                self._news.notify_all()

    def _start_round(self) -> None:
        requests, concurrent = self._gathered_calls()
        # Idle lanes give up their pools only now, since the next call is often like the last.
        self._schedulers = {
            key: self._schedulers.get(key) or self._new_scheduler(key) for key in dict.fromkeys(requests.values())
        }
        for key, scheduler in list(self._schedulers.items()):
            own = [request for request in requests if requests[request] == key]
            # A stream that its caller has put aside keeps its place, but takes no time from the others.
            if any(request.awaited for request in own):
                with self._recovering(key):
                    scheduler.start_round(own, concurrent)
                self._let_overtake(key, scheduler.held_up())

    def _let_overtake(self, key: SchedulerKey, requests: list[Request]) -> None:
        """A second pool is for short calls only, and not where the caller or the memory has set a limit."""
        if requests and key.batch_size is None and key.search.beam not in self._fitting_slots:
            with self._news:
                self._requests |= {
                    request: key._replace(overtaking=True)
                    for request in requests
                    if len(request.sentences) <= SMALL_BATCH
                }

    def _gathered_calls(self) -> tuple[dict[Request, SchedulerKey], bool]:
        """The open calls, and whether there is company. Threads that were answered together come back together."""
        known = 0
        while True:
            with self._news:
                requests, concurrent = self._unfinished(), self._lone_calls < REQUESTS_UNTIL_ALONE
            if not concurrent or len(requests) <= known or any(request.begun for request in requests):
                return requests, concurrent
            known = len(requests)
            time.sleep(GATHERING_SECONDS)

    def _unfinished(self) -> dict[Request, SchedulerKey]:
        self._requests = {request: key for request, key in self._requests.items() if request.is_open}
        return dict(self._requests)

    def _new_scheduler(self, key: SchedulerKey) -> Scheduler:
        beam = key.search.beam
        slots = key.batch_size or default_slots(self._model.model_def, beam)
        limits = self._fitting_slots.get(beam, slots), SMALL_BATCH if key.overtaking else slots
        return Scheduler(self._model, key.search, min(slots, *limits))

    @contextlib.contextmanager
    def _recovering(self, key: SchedulerKey) -> Iterator[None]:
        """A lane that is cut short is dropped. The next round makes another, for the sentences still unanswered."""
        try:
            yield
        except Exception as error:
            scheduler, beam = self._schedulers.pop(key), key.search.beam
            if not is_out_of_memory(error):
                self._fail(key, error)
            elif scheduler.slots > 1:
                self._fitting_slots[beam] = scheduler.slots // 2
                note(f"Out of device memory. Going on with {scheduler.slots // 2} sentences at a time.")
            else:
                # The fault was with one sentence, and says nothing of how many others fit.
                self._fitting_slots.pop(beam, None)
                advice = "One sentence doesn't fit in the device's memory. Lower --beam or --max-length."
                self._fail(key, TransformerError(advice), only=scheduler.moving)
        except BaseException:
            del self._schedulers[key]
            raise

    def _fail(self, key: SchedulerKey, error: Exception, only: Collection[Request] = ()) -> None:
        with self._news:
            requests = [request for request, its_key in self._unfinished().items() if its_key == key]
            for request in [request for request in requests if request in only] or requests:
                request.error = error
            self._news.notify_all()

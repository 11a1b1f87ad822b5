"""The engine's open queue. Calls may come at any time and from any thread, and they share the devices.

The engine has no thread of its own. One of the callers who are waiting runs the rounds for them all, and when its
own answer has come, another takes over.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence

from transformer.decoding.engine.calls import Call, Hypothesis
from transformer.decoding.engine.lane import Lane
from transformer.decoding.options import DecodeOptions
from transformer.decoding.search.settings import Search, Sentence, SpecialTokens
from transformer.errors import TransformerError, is_out_of_memory
from transformer.inference.placed import PlacedModel
from transformer.terminal import note

Kind = tuple[Search, int | None]  # With the batch size.
# Threads' calls don't always overlap, so the engine expects company until this many in a row have come alone.
CALLS_TO_BE_ALONE = 3
GATHERING_SECONDS = 0.0005


class Engine:
    def __init__(self, model: PlacedModel, special: SpecialTokens) -> None:
        self._model, self.special = model, special
        self._news = threading.Condition()  # Guards the next three.
        self._calls: dict[Call, Kind] = {}
        self._lone_calls = CALLS_TO_BE_ALONE
        self._someone_runs = False
        # Only the caller who runs the rounds touches these.
        self._lanes: dict[Kind, Lane] = {}
        self._fitting_slots: dict[int, float] = defaultdict(lambda: math.inf)  # By beam width.

    def run(self, sentences: Sequence[Sentence], options: DecodeOptions) -> Generator[list[Hypothesis], None, None]:
        """Each sentence's hypotheses, in order. The devices work on while the caller deals with them."""
        call = Call(sentences, options)
        with self._news:
            self._lone_calls = 0 if self._open_calls() else self._lone_calls + 1
            self._calls[call] = Search.of(options, self.special), options.batch_size
        try:
            for place in range(len(sentences)):
                if place not in call.found:
                    self._wait_for(call, place)
                yield call.found[place]
        finally:
            # No lock is taken, since the garbage collector may bring a thread here at any moment.
            call.abandoned = True

    def _wait_for(self, call: Call, place: int) -> None:
        def settled() -> bool:
            return place in call.found or call.error is not None

        runs = False
        try:
            with self._news:
                self._news.wait_for(lambda: settled() or not self._someone_runs)
                if not settled():
                    self._someone_runs = runs = True
            while not settled():
                self._finish_round()
                # Whoever is still waiting starts the next round, by when this thread may be back with more.
                if call.is_open:
                    self._start_round()
        finally:
            if runs:
                with self._news:
                    self._someone_runs = False
                    self._news.notify_all()
        if place not in call.found and call.error:
            raise call.error

    def _finish_round(self) -> None:
        answered = 0
        for kind, lane in list(self._lanes.items()):
            with self._recovering(kind):
                answered += lane.finish_round()
        if answered:
            with self._news:
                self._news.notify_all()

    def _start_round(self) -> None:
        calls, crowded = self._gathered_calls()
        kinds = dict.fromkeys(calls.values())
        # Idle lanes give up their pools only now, since the next call is often like the last.
        self._lanes = {kind: self._lanes.get(kind) or self._new_lane(*kind) for kind in kinds}
        for kind in kinds:
            with self._recovering(kind):
                self._lanes[kind].start_round([call for call in calls if calls[call] == kind], crowded)

    def _gathered_calls(self) -> tuple[dict[Call, Kind], bool]:
        """The open calls, and whether there is company. Threads that were answered together come back together."""
        known = 0
        while True:
            with self._news:
                calls, crowded = self._open_calls(), self._lone_calls < CALLS_TO_BE_ALONE
            if not crowded or len(calls) <= known or any(call.begun for call in calls):
                return calls, crowded
            known = len(calls)
            time.sleep(GATHERING_SECONDS)

    def _open_calls(self) -> dict[Call, Kind]:
        self._calls = {call: kind for call, kind in self._calls.items() if call.is_open}
        return dict(self._calls)

    def _new_lane(self, search: Search, batch_size: int | None) -> Lane:
        return Lane(self._model, search, batch_size, self._fitting_slots[search.beam])

    @contextlib.contextmanager
    def _recovering(self, kind: Kind) -> Iterator[None]:
        """A lane that is cut short is dropped. The next round makes another, for the sentences still unanswered."""
        try:
            yield
        except Exception as error:
            slots, beam = self._lanes.pop(kind).slots, kind[0].beam
            if not is_out_of_memory(error):
                self._fail(kind, error)
            elif slots > 1:
                self._fitting_slots[beam] = slots // 2
                note(f"Out of device memory. Going on with {slots // 2} sentences at a time.")
            else:
                # The fault was with one sentence, and says nothing of how many others fit.
                self._fitting_slots.pop(beam, None)
                advice = "One sentence doesn't fit in the device's memory. Lower --beam or --max-length."
                self._fail(kind, TransformerError(advice))
        except BaseException:
            del self._lanes[kind]
            raise

    def _fail(self, kind: Kind, error: Exception) -> None:
        with self._news:
            for call, its_kind in self._open_calls().items():
                if its_kind == kind:
                    call.error = error
            self._news.notify_all()

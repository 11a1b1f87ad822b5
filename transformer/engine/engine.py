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
from transformer.engine.block_manager import Call, Hypothesis
from transformer.engine.model import PlacedModel
from transformer.engine.scheduler import Lane
from transformer.engine.shapes import SMALL_CROWD, default_slots
from transformer.errors import TransformerError, is_out_of_memory
from transformer.search.state import Search, Sentence, SpecialTokens
from transformer.terminal import note

# Threads' calls don't always overlap, so the engine expects company until this many in a row have come alone.
CALLS_TO_BE_ALONE = 3
GATHERING_SECONDS = 0.0005


class Kind(NamedTuple):
    """Calls of one kind share a lane."""

    search: Search
    batch_size: int | None
    overtaking: bool = False  # A small lane, for short calls that long outputs were holding up.


class Engine:
    def __init__(self, model: PlacedModel, special: SpecialTokens) -> None:
        self._model, self.special = model, special
        self._news = threading.Condition()  # Guards the next three.
        self._calls: dict[Call, Kind] = {}
        self._lone_calls = CALLS_TO_BE_ALONE
        self._someone_runs = False
        # Only the caller who runs the rounds touches these.
        self._lanes: dict[Kind, Lane] = {}
        self._fitting_slots: dict[int, int] = {}  # By beam width, once memory has run out.

    def run(
        self, sentences: Sequence[Sentence], options: DecodeOptions, word_edges: bytes | None = None
    ) -> Generator[list[Hypothesis], None, None]:
        """Each sentence's hypotheses, in order. The devices work on while the caller deals with them.

        With `word_edges`, the search follows the sentences' constraints.
        """
        call = Call(sentences, options)
        with self._news:
            self._lone_calls = 0 if self._open_calls() else self._lone_calls + 1
            self._calls[call] = Kind(Search.of(options, self.special, word_edges), options.batch_size)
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

        runs, call.awaited = False, True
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
            call.awaited = False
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
        # Idle lanes give up their pools only now, since the next call is often like the last.
        self._lanes = {kind: self._lanes.get(kind) or self._new_lane(kind) for kind in dict.fromkeys(calls.values())}
        for kind, lane in list(self._lanes.items()):
            own = [call for call in calls if calls[call] == kind]
            # A stream that its caller has put aside keeps its place, but takes no time from the others.
            if any(call.awaited for call in own):
                with self._recovering(kind):
                    lane.start_round(own, crowded)
                self._let_overtake(kind, lane.held_up())

    def _let_overtake(self, kind: Kind, calls: list[Call]) -> None:
        """A second pool is for short calls only, and not where the caller or the memory has set a limit."""
        if calls and kind.batch_size is None and kind.search.beam not in self._fitting_slots:
            with self._news:
                self._calls |= {
                    call: kind._replace(overtaking=True) for call in calls if len(call.sentences) <= SMALL_CROWD
                }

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

    def _new_lane(self, kind: Kind) -> Lane:
        beam = kind.search.beam
        slots = kind.batch_size or default_slots(self._model.network, beam)
        limits = self._fitting_slots.get(beam, slots), SMALL_CROWD if kind.overtaking else slots
        return Lane(self._model, kind.search, min(slots, *limits))

    @contextlib.contextmanager
    def _recovering(self, kind: Kind) -> Iterator[None]:
        """A lane that is cut short is dropped. The next round makes another, for the sentences still unanswered."""
        try:
            yield
        except Exception as error:
            lane, beam = self._lanes.pop(kind), kind.search.beam
            if not is_out_of_memory(error):
                self._fail(kind, error)
            elif lane.slots > 1:
                self._fitting_slots[beam] = lane.slots // 2
                note(f"Out of device memory. Going on with {lane.slots // 2} sentences at a time.")
            else:
                # The fault was with one sentence, and says nothing of how many others fit.
                self._fitting_slots.pop(beam, None)
                advice = "One sentence doesn't fit in the device's memory. Lower --beam or --max-length."
                self._fail(kind, TransformerError(advice), only=lane.moving)
        except BaseException:
            del self._lanes[kind]
            raise

    def _fail(self, kind: Kind, error: Exception, only: Collection[Call] = ()) -> None:
        with self._news:
            calls = [call for call, its_kind in self._open_calls().items() if its_kind == kind]
            for call in [call for call in calls if call in only] or calls:
                call.error = error
            self._news.notify_all()

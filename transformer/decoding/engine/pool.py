"""The slots and pages of all the devices, and the rounds that are run on them."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from transformer.decoding.engine.calls import Call, Job
from transformer.decoding.engine.ledger import Ledger
from transformer.decoding.engine.messages import Report, opened
from transformer.decoding.engine.programs import State, empty_state, encoding_program, round_program
from transformer.decoding.engine.shapes import FEWEST_SLOTS, EncoderShape, PoolShape, Use
from transformer.decoding.search.settings import Search
from transformer.devices import distribute
from transformer.inference.placed import PlacedModel
from transformer.process import release_freed_memory


class Pool:
    def __init__(self, model: PlacedModel, search: Search, shape: PoolShape, old: "Pool | None" = None) -> None:
        """The sentences of the `old` pool go on in this one from where they are, each on the same device."""
        self.shape, self.ledgers = shape, [Ledger(shape, search.is_constrained) for _ in range(shape.devices)]
        self._devices, self._weights = model.devices[: shape.devices], model.weights_on(shape.devices)
        network = model.network.on(shape.devices)
        self._encode = encoding_program(network, self._devices)
        self._run_round = round_program(network, search, shape, self._devices)
        empty = empty_state(network, search, shape)
        self.state = jax.tree.map(self._filled, empty) if old is None else self._moved(empty, old)
        self._like_a_report = Report.of(empty.slots)
        self._reports: jax.Array | None = None
        # Loading and compiling leave gaps in the heap, which matter only beside a large cache.
        self._untidy = shape.slots > FEWEST_SLOTS

    def jobs(self) -> list[Job]:
        return [work.job for ledger in self.ledgers for work in (*ledger.ready, *ledger.working.values())]

    def working_calls(self) -> set[Call]:
        return {work.job.call for ledger in self.ledgers for work in ledger.working.values()}

    @property
    def use(self) -> Use:
        most = Use(*map(max, zip(*(ledger.use for ledger in self.ledgers), strict=True)))
        return most._replace(devices=self.shape.devices if any(self.ledgers[1:]) else 1)

    def admit(self, waiting: deque[Job], encoder: EncoderShape) -> None:
        """Encode waiting sentences, for as long as that is worth it."""
        while waiting and self._worth_encoding(waiting, encoder):
            before, share = len(waiting), -(-len(waiting) // len(self.ledgers))
            # The emptiest device chooses first, or a trickle of sentences would all queue for the same one.
            by_load = sorted(self.ledgers, key=len)
            arrivals = {id(ledger): ledger.take_arrivals(waiting, share, encoder) for ledger in by_load}
            if len(waiting) == before:
                break
            stacked = np.stack([arrivals[id(ledger)] for ledger in self.ledgers])
            self.state = self.state._replace(source=self._encode(self._weights, self.state.source, stacked))

    def start_round(self, scans: int) -> None:
        """Returns at once, so that the host can work while the devices do."""
        orders = np.stack([ledger.give_orders(scans) for ledger in self.ledgers])
        slots, source, written = self.state
        slots, written, self._reports = self._run_round(self._weights, source, slots, written, orders)
        self.state = State(slots, source, written)
        if self._untidy:
            release_freed_memory()
            self._untidy = False

    def finish_round(self) -> int:
        """Wait for the round under way, if there is one. Returns how many sentences it finished."""
        if self._reports is None:
            return 0
        reports, self._reports = np.asarray(self._reports), None
        by_device = zip(self.ledgers, reports, strict=True)
        return sum(ledger.collect(opened(report, self._like_a_report)) for ledger, report in by_device)

    def _worth_encoding(self, waiting: deque[Job], encoder: EncoderShape) -> bool:
        """All devices encode at once, so one with a few idle slots waits until the others have room too."""
        if not waiting[0].call.admitted:
            return True  # So that it is there to take the next free slot.
        if all(ledger.idle_slots <= 0 for ledger in self.ledgers):
            return False
        full_load = all(ledger.free_source_pages >= encoder.pages for ledger in self.ledgers)
        return full_load or not all(self.ledgers) or not waiting[0].call.begun

    def _moved(self, empty: State, old: "Pool") -> State:
        origins = [ledger.take_over(before) for ledger, before in zip(self.ledgers, old.ledgers, strict=False)]
        # State's parts are in the same order as the origins'.
        parts = zip(empty, old.state, zip(*origins, strict=True), strict=True)
        return State(
            *(jax.tree.map(functools.partial(self._filled, origins=each), part, before) for part, before, each in parts)
        )

    def _filled(self, empty: np.ndarray, old: Any = None, origins: Sequence[list[int]] = ()) -> jax.Array:
        """An array for all the devices. Its first entries on each are the old one's at `origins`."""
        array = np.stack([empty] * len(self._devices))
        for new, before, places in zip(array, np.asarray(old) if origins else (), origins, strict=False):
            shared = tuple(slice(size) for size in np.minimum(new.shape[1:], before.shape[1:]))
            new[(slice(len(places)), *shared)] = before[(places, *shared)]
        return distribute(array, self._devices)

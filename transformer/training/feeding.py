"""Prepares each step's batch while the devices work on the one before."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from transformer.data.batches import Position, training_rows
from transformer.data.preparation import Prepared
from transformer.data.streams import chunked, prefetched
from transformer.training.run.plan import Plan
from transformer.training.step.state import DeviceState
from transformer.training.step.step import Feed
from transformer.training.step.tuning import passes
from transformer.training.throughput import Work, step_work


class Fed(NamedTuple):
    step: int
    feed: Feed
    work: Work
    position: Position  # After this step.


def feeds(
    state: DeviceState, data: Prepared, plan: Plan, seed: int, accumulate: int, done: int, position: Position
) -> Generator[Fed, None, None]:
    store, shape = data.store, plan.row_shape
    cost = passes(state.settings.tuning, state.settings.model)

    def prepare(numbered: tuple[int, list[tuple[Any, Position]]]) -> Fed:
        step, batch = numbered
        rows = [row for row, _ in batch]
        seeds = np.random.default_rng([seed, step, 0, 1]).integers(2**32, size=len(rows), dtype=np.uint32)
        feed = state.feed(store, rows, shape, seeds, accumulate)
        pairs = np.concatenate(rows)
        places = feed.dropout_seeds.size // len(state.local) * len(state.devices) * sum(shape)
        lengths = store.source.lengths[pairs], store.target.lengths[pairs]
        return Fed(step, feed, step_work(state.settings.model, *lengths, places, cost), batch[-1][1])

    batches = chunked(training_rows(store, data.shares, shape, seed, position), plan.rows)
    return prefetched(zip(range(done + 1, plan.steps + 1), batches, strict=False), prepare)

"""Prepares each step's batch while the devices work on the one before."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from transformer.data.batches import Position, training_rows
from transformer.data.streams import chunked, prefetched
from transformer.training.plan import Plan
from transformer.training.preparation import Prepared
from transformer.training.step import Feed
from transformer.training.throughput import Work, step_work
from transformer.training.trainer import Trainer


class Fed(NamedTuple):
    step: int
    feed: Feed
    work: Work
    position: Position  # After this step.


def feeds(
    trainer: Trainer, data: Prepared, plan: Plan, seed: int, accumulate: int, done: int, position: Position
) -> Generator[Fed, None, None]:
    store, shape = data.store, plan.row_shape

    def prepare() -> Iterator[Fed]:
        batches = chunked(training_rows(store, data.shares, shape, seed, position), plan.rows)
        for step, batch in zip(range(done + 1, plan.steps + 1), batches, strict=False):
            rows = [row for row, _ in batch]
            keys = np.random.default_rng([seed, step, 0, 1]).integers(2**32, size=len(rows), dtype=np.uint32)
            feed = trainer.feed(store, rows, shape, keys, accumulate)
            pairs = np.concatenate(rows)
            places = feed.dropout_keys.size // len(trainer.local) * len(trainer.devices) * sum(shape)
            lengths = store.source.lengths[pairs], store.target.lengths[pairs]
            yield Fed(step, feed, step_work(trainer.settings.model.config, *lengths, places), batch[-1][1])

    return prefetched(prepare())

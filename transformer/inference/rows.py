"""Runs a program over packed pairs, and gives each pair its own part of the result."""

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from transformer.data.batches import rows_of
from transformer.data.packing import Batch, RowShape
from transformer.data.store import TokenStore
from transformer.errors import TransformerError, is_out_of_memory
from transformer.inference.placed import PlacedModel
from transformer.inference.weights import Weights
from transformer.rounding import power_of_two
from transformer.terminal import note

SHORTEST_ROW = 64


def by_target_token(
    model: PlacedModel,
    pairs: TokenStore,
    program: Callable[[Weights, Batch], jax.Array],
    shortest_row: int = SHORTEST_ROW,
) -> Iterator[tuple[int, np.ndarray]]:
    """Each pair's index, and what the program gave for its target's tokens."""
    if not len(pairs):
        return
    devices = len(model.devices)
    length = power_of_two(max(pairs.source.lengths.max(), pairs.target.lengths.max(), shortest_row))
    shape = RowShape(length, length)

    def run(rows: list[list[int]], each: int) -> np.ndarray:
        batch = pairs.batch(rows + [[]] * (each * devices - len(rows)), shape, model.network.config.start_id)
        by_device = jax.tree.map(lambda leaf: leaf.reshape(devices, each, length), batch)
        return np.concatenate(np.asarray(program(model.weights, by_device)))

    waiting = iter(rows_of(pairs, np.arange(len(pairs)), shape))
    each = max(model.scoring_tokens // length, 1)  # Rows for each device.
    while rows := list(itertools.islice(waiting, each * devices)):
        try:
            results = run(rows, each)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if each == 1:
                longest = max(pairs.source.lengths.max(), pairs.target.lengths.max())
                raise TransformerError(f"A line of {longest:,} tokens doesn't fit in the device's memory.") from error
            waiting, each = itertools.chain(rows, waiting), each // 2
            model.scoring_tokens = each * length
            note(f"Out of device memory. Going on with {model.scoring_tokens:,} tokens at a time.")
            continue
        for row, result in zip(rows, results, strict=False):
            yield from zip(row, np.split(result, np.cumsum(pairs.target.lengths[row])), strict=False)

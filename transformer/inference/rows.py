"""Runs a program over packed pairs, and gives each pair its own part of the result."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from transformer.data.batches import rows_of
from transformer.data.packing import Batch, RowShape, power_of_two
from transformer.data.store import TokenStore
from transformer.data.streams import chunked
from transformer.inference.placed import PlacedModel
from transformer.inference.weights import Weights

SHORTEST_ROW = 64


def by_target_token(
    model: PlacedModel, pairs: TokenStore, program: Callable[[Weights, Batch], jax.Array]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each pair's index, and what the program gave for its target's tokens."""
    if not len(pairs):
        return
    devices, network = len(model.devices), model.network
    length = power_of_two(max(pairs.source.lengths.max(), pairs.target.lengths.max(), SHORTEST_ROW))
    shape = RowShape(length, length)
    count = max(network.kernels.hardware.sizes.scoring_tokens // length, 1) * devices
    for rows in chunked(rows_of(pairs, np.arange(len(pairs)), shape), count):
        batch = pairs.batch(rows + [[]] * (count - len(rows)), shape, network.config.start_id)
        by_device = jax.tree.map(lambda leaf: leaf.reshape(devices, -1, length), batch)
        results = np.concatenate(np.asarray(program(model.weights, by_device)))
        for row, result in zip(rows, results, strict=False):
            yield from zip(row, np.split(result, np.cumsum(pairs.target.lengths[row])), strict=False)

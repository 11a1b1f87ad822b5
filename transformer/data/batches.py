"""The seeded, endless order in which training sees the corpus."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transformer.data.packing import RowShape, assign_rows
from transformer.data.store import TokenStore
from transformer.rounding import round_up

BLOCK_PAIRS = 8192
SENTENCES_IN_A_ROW = 3  # Fewer leave gaps; more make attention, which spans the row, cost more.
# Accelerators work on tiles. Every machine rounds to them, so that a run is the same wherever it begins.
SMALL_TILE, LARGE_TILE = 16, 64
# Rows may be longer than they must, to bring the two sides into proportion. Attention then costs more.
MOST_STRETCH, COST_OF_STRETCHING = 1.5, 0.1


class Position(NamedTuple):
    """The next row to be read. With the seed, this is all the state that the data has."""

    epoch: int = 0
    block: int = 0
    row: int = 0


class Share(NamedTuple):
    """One of the corpora that lie end to end in a store."""

    pairs: int
    weight: float  # How often an epoch holds each pair.


def choose_row_shape(store: TokenStore) -> RowShape:
    """Rows of whole tiles that hold the longest sentences, in the proportion of the two languages' mean lengths."""
    sides = store.source.lengths, store.target.lengths
    means, longest = [float(side.mean()) for side in sides], [int(side.max()) for side in sides]
    fewest = max(SENTENCES_IN_A_ROW, *(most / mean for most, mean in zip(longest, means, strict=True)))
    tile = LARGE_TILE if fewest * min(means) > 2 * LARGE_TILE else SMALL_TILE

    def lengths(mean: float, most: int) -> range:
        least = max(SENTENCES_IN_A_ROW * mean - 1e-6, most)
        return range(round_up(least, tile), round_up(MOST_STRETCH * fewest * mean, tile) + 1, tile)

    def cost(shape: RowShape) -> float:
        """Places for each sentence, when the side that fills first leaves the rest of the other empty."""
        sentences = min(length / mean for length, mean in zip(shape, means, strict=True))
        return sum(shape) / sentences * (1 + COST_OF_STRETCHING * sentences / fewest)

    return min(itertools.starmap(RowShape, itertools.product(*map(lengths, means, longest))), key=cost)


def epoch_order(shares: Sequence[Share], seed: int, epoch: int) -> np.ndarray:
    """Shuffled indices. A weight of 2.5 gives each pair twice, and a new half of them a third time."""
    random = np.random.default_rng([seed, epoch])
    parts, first = [], 0
    for pairs, weight in shares:
        whole, rest = divmod(math.ceil(pairs * weight), pairs)
        parts += [np.arange(first, first + pairs)] * whole
        parts.append(first + random.choice(pairs, rest, replace=False))
        first += pairs
    order = np.concatenate(parts)
    random.shuffle(order)
    return order


def rows_of(store: TokenStore, pairs: np.ndarray, shape: RowShape) -> list[list[int]]:
    rows = assign_rows(store.source.lengths[pairs], store.target.lengths[pairs], shape)
    indices = pairs.tolist()
    return [[indices[place] for place in row] for row in rows]


def rows_in_epoch(store: TokenStore, shares: Sequence[Share], shape: RowShape) -> int:
    """An estimate, from how one block packs."""
    order = epoch_order(shares, seed=0, epoch=0)
    block = order[:BLOCK_PAIRS]
    return math.ceil(len(rows_of(store, block, shape)) * len(order) / len(block))


def training_rows(
    store: TokenStore, shares: Sequence[Share], shape: RowShape, seed: int, start: Position
) -> Iterator[tuple[list[int], Position]]:
    """Each row's pairs, with the position from which to go on after it."""
    first_epoch, first_block, first_row = start
    for epoch in itertools.count(first_epoch):
        order = epoch_order(shares, seed, epoch)
        for block in range(first_block, math.ceil(len(order) / BLOCK_PAIRS)):
            rows = rows_of(store, order[block * BLOCK_PAIRS :][:BLOCK_PAIRS], shape)
            # Packing sorts by length, which batches must not inherit.
            shuffled = np.random.default_rng([seed, epoch, block + 1]).permutation(len(rows)).tolist()
            for row in range(first_row, len(rows)):
                yield rows[shuffled[row]], Position(epoch, block, row + 1)
            first_row = 0
        first_block = 0

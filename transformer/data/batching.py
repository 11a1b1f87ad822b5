"""Packs sentence pairs into rows of one shape, and gives them to training in a seeded order."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from transformer.data.store import TokenStore

BLOCK_PAIRS = 8192
SENTENCES_IN_A_ROW = 3  # Fewer leave gaps; more make attention, which spans the row, cost more.
# Accelerators work on tiles. Every machine rounds to them, so that a run is the same wherever it begins.
SMALL_TILE, LARGE_TILE = 16, 64
# Rows may be longer than they must, to bring the two sides into proportion. Attention then costs more.
MAX_STRETCH, COST_OF_STRETCHING = 1.5, 0.1


# Rounding sizes up, so that few shapes are compiled.


def round_up(number: float, multiple: int) -> int:
    return int(-(-number // multiple) * multiple)


def power_of_two(at_least: float) -> int:
    return 1 << max(round_up(at_least, 1) - 1, 0).bit_length()


# Packs sentence pairs into rows of one shape, so that little is padding and one compiled step serves.


class Packed(NamedTuple):
    """Rows that each hold several sentences, end to end. Every array is (rows, length)."""

    tokens: Any
    segments: Any  # The sentence's number in its row, from 1. Padding is 0.
    positions: Any  # Counted from 0 in each sentence.


class Batch(NamedTuple):
    source: Packed
    target: Packed  # The decoder's input: the start token, then the labels but for the last.
    labels: Any
    mask: Any  # True where a label is real, and not padding.


class RowShape(NamedTuple):
    source: int
    target: int


def assign_rows(source_lengths: np.ndarray, target_lengths: np.ndarray, shape: RowShape) -> list[list[int]]:
    """The indices of the pairs in each row. A row keeps taking the longest target that still fits."""
    # For each target length, the waiting pairs and their source lengths, by rising source length.
    pairs: list[list[int]] = [[] for _ in range(shape.target + 1)]
    sources: list[list[int]] = [[] for _ in range(shape.target + 1)]
    order = np.argsort(source_lengths, kind="stable")
    columns = order.tolist(), source_lengths[order].tolist(), target_lengths[order].tolist()
    for pair, source, target in zip(*columns, strict=True):
        pairs[target].append(pair)
        sources[target].append(source)

    rows = []
    for longest in range(shape.target, 0, -1):
        while pairs[longest]:
            row = [pairs[longest].pop()]
            source_room, target_room = shape.source - sources[longest].pop(), shape.target - longest
            target = min(longest, target_room)
            while target > 0:
                waiting = sources[target]
                if not waiting or waiting[0] > source_room:
                    target -= 1
                    continue
                # Taking source room in proportion lets both sides fill up together.
                place = max(bisect_right(waiting, source_room * target // target_room) - 1, 0)
                row.append(pairs[target].pop(place))
                source_room -= waiting.pop(place)
                target_room -= target
                target = min(target, target_room)
            rows.append(row)
    return rows


def pack(tokens: np.ndarray, lengths: np.ndarray, counts: Sequence[int], row_length: int) -> Packed:
    """Lay sentences out in rows. `tokens` holds them end to end, and row r takes the next `counts[r]`."""
    row = np.repeat(np.arange(len(counts)), counts)
    first_in_row = (np.cumsum(counts) - counts)[row]
    starts = np.cumsum(lengths) - lengths
    positions = positions_within(lengths)
    places = np.repeat(row * row_length + starts - starts[first_in_row], lengths) + positions
    segments = np.repeat(np.arange(len(lengths)) - first_in_row + 1, lengths)
    rows = np.zeros((3, len(counts) * row_length), np.int32)
    rows[:, places] = tokens, segments, positions
    return Packed(*rows.reshape(3, len(counts), row_length))


def pack_lists(rows: Sequence[Sequence[Sequence[int]]], row_length: int) -> Packed:
    """Lay out rows that are given as lists of sentences."""
    sentences = [sentence for row in rows for sentence in row]
    tokens = np.array([token for sentence in sentences for token in sentence], np.int32)
    lengths = np.array([len(sentence) for sentence in sentences], np.int64)
    return pack(tokens, lengths, [len(row) for row in rows], row_length)


def teacher_forced(source: Packed, target: Packed, start_id: int) -> Batch:
    """The decoder reads the target one place late, so that each position predicts its own token."""
    shifted = np.where(target.positions == 0, start_id, np.roll(target.tokens, 1, axis=-1))
    return Batch(source, target._replace(tokens=shifted.astype(np.int32)), target.tokens, target.segments > 0)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


# The seeded, endless order in which training sees the corpus.


class Position(NamedTuple):
    """The next row to be read. With the seed, this is all the state that the data has."""

    epoch: int = 0
    block: int = 0
    row: int = 0


class CorpusWeight(NamedTuple):
    """One of the corpora that lie end to end in a store."""

    pairs: int
    weight: float  # How often an epoch holds each pair.


def choose_row_shape(store: "TokenStore") -> RowShape:
    """Rows of whole tiles that hold the longest sentences, in the proportion of the two languages' mean lengths."""
    sides = store.source.lengths, store.target.lengths
    means, longest = [float(side.mean()) for side in sides], [int(side.max()) for side in sides]
    fewest = max(SENTENCES_IN_A_ROW, *(most / mean for most, mean in zip(longest, means, strict=True)))
    tile = LARGE_TILE if fewest * min(means) > 2 * LARGE_TILE else SMALL_TILE

    def lengths(mean: float, most: int) -> range:
        least = max(SENTENCES_IN_A_ROW * mean - 1e-6, most)
        return range(round_up(least, tile), round_up(MAX_STRETCH * fewest * mean, tile) + 1, tile)

    def cost(shape: RowShape) -> float:
        """Places for each sentence, when the side that fills first leaves the rest of the other empty."""
        sentences = min(length / mean for length, mean in zip(shape, means, strict=True))
        return sum(shape) / sentences * (1 + COST_OF_STRETCHING * sentences / fewest)

    return min(itertools.starmap(RowShape, itertools.product(*map(lengths, means, longest))), key=cost)


def epoch_order(shares: Sequence[CorpusWeight], seed: int, epoch: int) -> np.ndarray:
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


def rows_of(store: "TokenStore", pairs: np.ndarray, shape: RowShape) -> list[list[int]]:
    rows = assign_rows(store.source.lengths[pairs], store.target.lengths[pairs], shape)
    indices = pairs.tolist()
    return [[indices[place] for place in row] for row in rows]


def rows_in_epoch(store: "TokenStore", shares: Sequence[CorpusWeight], shape: RowShape) -> int:
    """An estimate, from how one block packs."""
    order = epoch_order(shares, seed=0, epoch=0)
    block = order[:BLOCK_PAIRS]
    return math.ceil(len(rows_of(store, block, shape)) * len(order) / len(block))


def training_rows(
    store: "TokenStore", shares: Sequence[CorpusWeight], shape: RowShape, seed: int, start: Position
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

"""Packs sentence pairs into rows, and yields the rows to training in a seeded, endless order.

All rows have one shape and hold several sentences, so there is little padding and the step is compiled only once.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from transformer.data.store import TokenStore

BLOCK_PAIRS = 8192  # An epoch is packed in blocks of this many pairs.
MIN_SENTENCES_PER_ROW = 3  # Fewer leave more padding. More make attention, which spans the row, cost more.
# Accelerators work on tiles. Every machine rounds to them, so that a run is the same wherever it begins.
SMALL_TILE, LARGE_TILE = 16, 64
# Rows may be longer than necessary, so that both sides fill up together. Attention then costs more.
MAX_STRETCH, STRETCH_COST = 1.5, 0.1


class Packed(NamedTuple):
    """Rows that each hold several sentences, end to end. Every array is (rows, length)."""

    tokens: Any
    segments: Any  # These number the sentences of a row from 1. Padding is 0.
    positions: Any  # These count from 0 in each sentence.


class Batch(NamedTuple):
    source: Packed
    target: Packed  # This is the decoder's input: the start token, then all the labels but the last.
    labels: Any
    mask: Any  # It is true where a label is not padding.


class RowShape(NamedTuple):
    """The length of a row on each side, in tokens."""

    source: int
    target: int


class Position(NamedTuple):
    """The next row to read. Together with the seed, this is all the state of the data loader."""

    epoch: int = 0
    block: int = 0
    row: int = 0


class CorpusWeight(NamedTuple):
    """The size and the sampling weight of one of the corpora that are concatenated in a store."""

    pairs: int
    weight: float  # Each pair occurs this many times in an epoch, on average.


def round_up(number: float, multiple: int) -> int:
    return int(-(-number // multiple) * multiple)


def power_of_two(at_least: float) -> int:
    """Round up to a power of two, so that few different shapes are compiled."""
    return 1 << max(round_up(at_least, 1) - 1, 0).bit_length()


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def pack(tokens: np.ndarray, lengths: np.ndarray, counts: Sequence[int], row_length: int) -> Packed:
    """Lay sentences out in rows. `tokens` holds them end to end, and row r takes the next `counts[r]`."""
    row = np.repeat(np.arange(len(counts)), counts)
    first_in_row = (np.cumsum(counts) - counts)[row]
    starts = np.cumsum(lengths) - lengths
    positions = positions_within(lengths)
    offsets = np.repeat(row * row_length + starts - starts[first_in_row], lengths) + positions
    segments = np.repeat(np.arange(len(lengths)) - first_in_row + 1, lengths)
    rows = np.zeros((3, len(counts) * row_length), np.int32)
    rows[:, offsets] = tokens, segments, positions
    return Packed(*rows.reshape(3, len(counts), row_length))


def pack_lists(rows: Sequence[Sequence[Sequence[int]]], row_length: int) -> Packed:
    """Lay out rows that are given as lists of sentences."""
    sentences = [sentence for row in rows for sentence in row]
    tokens = np.array([token for sentence in sentences for token in sentence], np.int32)
    lengths = np.array([len(sentence) for sentence in sentences], np.int64)
    return pack(tokens, lengths, [len(row) for row in rows], row_length)


def teacher_forcing_batch(source: Packed, target: Packed, start_id: int) -> Batch:
    """Shift the target right by one to make the decoder's input, so that each position predicts the next token."""
    shifted = np.where(target.positions == 0, start_id, np.roll(target.tokens, 1, axis=-1))
    return Batch(source, target._replace(tokens=shifted.astype(np.int32)), target.tokens, target.segments > 0)


def choose_row_shape(store: "TokenStore") -> RowShape:
    """Choose row lengths that are whole tiles, fit the longest sentences, and match the ratio of the mean lengths."""
    sides = store.source.lengths, store.target.lengths
    means, longest = [float(side.mean()) for side in sides], [int(side.max()) for side in sides]
    min_sentences = max(
        MIN_SENTENCES_PER_ROW, *(max_length / mean for max_length, mean in zip(longest, means, strict=True))
    )
    tile = LARGE_TILE if min_sentences * min(means) > 2 * LARGE_TILE else SMALL_TILE

    def candidate_lengths(mean: float, max_length: int) -> range:
        min_length = max(MIN_SENTENCES_PER_ROW * mean - 1e-6, max_length)
        return range(round_up(min_length, tile), round_up(MAX_STRETCH * min_sentences * mean, tile) + 1, tile)

    def cost(shape: RowShape) -> float:
        """Estimate the positions that a pair uses, including the padding on the side that fills more slowly."""
        sentences = min(length / mean for length, mean in zip(shape, means, strict=True))
        return sum(shape) / sentences * (1 + STRETCH_COST * sentences / min_sentences)

    return min(itertools.starmap(RowShape, itertools.product(*map(candidate_lengths, means, longest))), key=cost)


def one_pair_row_shape(store: "TokenStore") -> RowShape:
    """Pairs of equal length need no packing, and attention costs least with one in each row."""
    return RowShape(*(round_up(side.lengths.max(), SMALL_TILE) for side in (store.source, store.target)))


def assign_rows(source_lengths: np.ndarray, target_lengths: np.ndarray, shape: RowShape) -> list[list[int]]:
    """Return the indices of the pairs in each row. A row keeps taking the longest target that still fits."""
    # For each target length, list the unassigned pairs and their source lengths, shortest source first.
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
                candidates = sources[target]
                if not candidates or candidates[0] > source_room:
                    target -= 1
                    continue
                # Taking source room in proportion lets both sides fill up together.
                index = max(bisect_right(candidates, source_room * target // target_room) - 1, 0)
                row.append(pairs[target].pop(index))
                source_room -= candidates.pop(index)
                target_room -= target
                target = min(target, target_room)
            rows.append(row)
    return rows


def pack_into_rows(store: "TokenStore", pairs: np.ndarray, shape: RowShape) -> list[list[int]]:
    """Assign these pairs to rows, and return the indices in the store of the pairs in each row."""
    rows = assign_rows(store.source.lengths[pairs], store.target.lengths[pairs], shape)
    indices = pairs.tolist()
    return [[indices[index] for index in row] for row in rows]


def epoch_order(weights: Sequence[CorpusWeight], seed: int, epoch: int) -> np.ndarray:
    """Return an epoch's shuffled pair indices. A weight of 2.5 gives each pair twice, and a random half once more."""
    rng = np.random.default_rng([seed, epoch])
    parts, first = [], 0
    for pairs, weight in weights:
        repeats, remainder = divmod(math.ceil(pairs * weight), pairs)
        parts += [np.arange(first, first + pairs)] * repeats
        parts.append(first + rng.choice(pairs, remainder, replace=False))
        first += pairs
    order = np.concatenate(parts)
    rng.shuffle(order)
    return order


def rows_in_epoch(store: "TokenStore", weights: Sequence[CorpusWeight], shape: RowShape) -> int:
    """Estimate the number of rows in an epoch by packing one block."""
    order = epoch_order(weights, seed=0, epoch=0)
    block = order[:BLOCK_PAIRS]
    return math.ceil(len(pack_into_rows(store, block, shape)) * len(order) / len(block))


def training_rows(
    store: "TokenStore", weights: Sequence[CorpusWeight], shape: RowShape, seed: int, start: Position
) -> Iterator[tuple[list[int], Position]]:
    """Yield each row's pairs, with the position from which to resume after that row."""
    first_epoch, first_block, first_row = start
    for epoch in itertools.count(first_epoch):
        order = epoch_order(weights, seed, epoch)
        for block in range(first_block, math.ceil(len(order) / BLOCK_PAIRS)):
            rows = pack_into_rows(store, order[block * BLOCK_PAIRS :][:BLOCK_PAIRS], shape)
            # Packing sorts by length, which batches must not inherit.
            shuffled = np.random.default_rng([seed, epoch, block + 1]).permutation(len(rows)).tolist()
            for row in range(first_row, len(rows)):
                yield rows[shuffled[row]], Position(epoch, block, row + 1)
            first_row = 0
        first_block = 0

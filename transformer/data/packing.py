"""Packs sentence pairs into rows of one shape, so that little is padding and one compiled step serves."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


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

"""Reads a file twice: once to find its faults and its length, and once to work on it."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import msgspec

from transformer.data.streams import chunked
from transformer.errors import TransformerError

Row = TypeVar("Row")
BLOCK_ROWS = 256


class CheckedRows(Generic[Row]):
    """Gives only rows that are as the first reading found them."""

    def __init__(self, read: Callable[[], Iterator[Row]], name: str) -> None:
        self._read, self._name = read, name
        self.count = 0
        self._checksums = []
        for block in chunked(read(), BLOCK_ROWS):
            self.count += len(block)
            self._checksums.append(_checksum(block))

    def between(self, first: int, stop: int) -> Iterator[Row]:
        # Reading on to the end finds a file that has grown.
        return itertools.islice(self._again(), first, stop if stop < self.count else None)

    def _again(self) -> Iterator[Row]:
        for block, checksum in itertools.zip_longest(chunked(self._read(), BLOCK_ROWS), self._checksums):
            if block is None or _checksum(block) != checksum:
                raise TransformerError(f"{self._name}: changed while it was being read, so the output is not whole.")
            yield from block


def _checksum(rows: list[Row]) -> int:
    return zlib.crc32(msgspec.json.encode(rows))

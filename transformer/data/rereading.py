"""Reads a command's input. A file is read twice: once to find its faults and its length, and once to work on it."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import msgspec

from transformer.data.lines import display_name, is_stream
from transformer.data.streams import chunked
from transformer.errors import TransformerError

Row = TypeVar("Row", covariant=True)
BLOCK_ROWS = 256


class Reading(Protocol[Row]):
    """One pass over the input, such as a Table."""

    @property
    def rows(self) -> Iterator[Row]: ...

    @property
    def remarks(self) -> Callable[[str], list[str]]: ...


class InputRows(Generic[Row]):
    """Of a file, it gives only rows that are as the first reading found them. `contents` is what is compared."""

    def __init__(
        self, paths: Sequence[str], read: Callable[[], Reading[Row]], contents: Callable[[Row], object] | None = None
    ) -> None:
        self._name, self._read, self._contents = " and ".join(map(display_name, paths)), read, contents
        self.count: int | None = None  # A stream's isn't known.
        self._first_reading: Reading[Row] | None = None
        self._checksums: list[int] = []
        if not any(map(is_stream, paths)):
            self._first_reading, self.count = read(), 0
            for block in chunked(self._first_reading.rows, BLOCK_ROWS):
                self.count += len(block)
                self._checksums.append(self._checksum(block))

    def between(self, first: int = 0, stop: int | None = None) -> Iterator[Row]:
        # Reading on to the end finds a file that has grown.
        rows = self._streamed() if self.count is None else self._again()
        return itertools.islice(rows, first, None if stop == self.count else stop)

    def warnings(self) -> list[str]:
        """Once the rows have been read."""
        return self._first_reading.remarks(self._name) if self._first_reading else []

    def _streamed(self) -> Iterator[Row]:
        self._first_reading = self._read()
        yield from self._first_reading.rows

    def _again(self) -> Iterator[Row]:
        for block, checksum in itertools.zip_longest(chunked(self._read().rows, BLOCK_ROWS), self._checksums):
            if block is None or self._checksum(block) != checksum:
                raise TransformerError(f"{self._name}: changed while it was being read, so the output is not whole.")
            yield from block

    def _checksum(self, rows: list[Row]) -> int:
        return zlib.crc32(msgspec.json.encode(list(map(self._contents, rows)) if self._contents else rows))

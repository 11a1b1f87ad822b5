"""Writes an output so that an interrupted decode can be continued, and finds how much of one can be kept."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from transformer.decoding.files.output import Output
from transformer.decoding.files.record import KEPT, Record, record_path, write_record
from transformer.errors import TransformerError
from transformer.terminal import note


class Block(NamedTuple):
    checksum: int
    end: int  # In bytes.


def is_begun(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


class ResumableOutput:
    """Adds the checksum of each `block` lines to the record. There is no `record` if the input can't be read again.

    Only whole windows are kept, since a line's rounding may depend on the lines that are decoded with it. A window's
    size depends on the devices, but is always a multiple of the block's, which doesn't.

    With --keep-format, each "line" is an entry, which may hold any line breaks. So the record says where blocks end.
    """

    def __init__(
        self, output: Output, path: Path, record: Record | None, block: int, window: int, before: Record | None
    ) -> None:
        self._output, self._path, self._block = output, path, block
        self._record = record if output.is_file else None
        self._blocks = _kept(path, block, window, before) if before else []
        self._size = self._blocks[-1].end if self._blocks else 0
        self.lines, self._checksum = len(self._blocks) * block, 0
        # In this order, no record ever vouches for lines that aren't its own.
        if self._record:
            self._write_record()
        elif output.is_file:
            record_path(path).unlink(missing_ok=True)
        output.cut(self._size)

    def write(self, line: bytes) -> None:
        self._output.write(line)
        self.lines, self._checksum = self.lines + 1, zlib.crc32(line, self._checksum)
        self._size += len(line)
        if self._record and self.lines % self._block == 0:
            self._blocks.append(Block(self._checksum, self._size))
            self._checksum = 0
            self._output.confirm()
            self._write_record()

    def _write_record(self) -> None:
        assert self._record
        ends = {"ends": [block.end for block in self._blocks]} if self._record["format"] == KEPT else {}
        write_record(self._path, self._record | {"windows": [block.checksum for block in self._blocks], **ends})


def _kept(path: Path, block: int, window: int, before: Record) -> list[Block]:
    """The blocks that can stay."""
    found = list(_blocks_at(path, before.get("ends", [])) if before["format"] == KEPT else _blocks(path, block))
    recorded = before.get("windows")
    if recorded is None:
        if found:
            note(f"{path}: an earlier release began it, so the lines that it already holds can't be checked.")
        recorded = [checksum for checksum, _ in found]
    kept = found[: len(recorded)]
    for index, (checksum, _) in enumerate(kept):
        if checksum != recorded[index]:
            raise TransformerError(
                f"{path}: can't be resumed, since lines {index * block + 1:,} to {(index + 1) * block:,} are not "
                "as this decode wrote them. Leave out --resume to start again."
            )
    return kept[: len(kept) - len(kept) % (window // block)]


def _blocks(path: Path, block: int) -> Iterator[Block]:
    with path.open("rb") as file:
        checksum = 0
        for count, line in enumerate(file, 1):
            checksum = zlib.crc32(line, checksum)
            if count % block == 0 and line.endswith(b"\n"):
                yield Block(checksum, file.tell())
                checksum = 0


def _blocks_at(path: Path, ends: list[int]) -> Iterator[Block]:
    with path.open("rb") as file:
        for end in ends:
            checksum = zlib.crc32(file.read(end - file.tell()))
            if file.tell() < end:
                return
            yield Block(checksum, end)

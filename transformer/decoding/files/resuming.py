"""Writes an output so that an interrupted decode can be continued, and finds how much of one can be kept."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from transformer.decoding.files.output import Output
from transformer.decoding.files.record import Record, record_path, write_record
from transformer.errors import TransformerError
from transformer.terminal import note


def is_begun(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


class ResumableOutput:
    """Adds the checksum of each `block` lines to the record. There is no `record` if the input can't be read again.

    Only whole windows are kept, since a line's rounding may depend on the lines that are decoded with it. A window's
    size depends on the devices, but is always a multiple of the block's, which doesn't.
    """

    def __init__(
        self, output: Output, path: Path, record: Record | None, block: int, window: int, before: Record | None
    ) -> None:
        self._output, self._path, self._block = output, path, block
        self._record = record if output.is_file else None
        self._checksums, size = _kept(path, block, window, before) if before else ([], 0)
        self.lines, self._checksum = len(self._checksums) * block, 0
        # In this order, no record ever vouches for lines that aren't its own.
        if self._record:
            self._write_record()
        elif output.is_file:
            record_path(path).unlink(missing_ok=True)
        output.cut(size)

    def write(self, line: bytes) -> None:
        self._output.write(line)
        self.lines, self._checksum = self.lines + 1, zlib.crc32(line, self._checksum)
        if self._record and self.lines % self._block == 0:
            self._checksums.append(self._checksum)
            self._checksum = 0
            self._output.confirm()
            self._write_record()

    def _write_record(self) -> None:
        assert self._record
        write_record(self._path, self._record | {"windows": self._checksums})


def _kept(path: Path, block: int, window: int, before: Record) -> tuple[list[int], int]:
    """The checksums of the blocks that can stay, and their size in bytes."""
    found, recorded = list(_blocks(path, block)), before.get("windows")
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
    kept = kept[: len(kept) - len(kept) % (window // block)]
    return recorded[: len(kept)], kept[-1][1] if kept else 0


def _blocks(path: Path, block: int) -> Iterator[tuple[int, int]]:
    """Each whole block's checksum, and where it ends."""
    with path.open("rb") as file:
        checksum = 0
        for count, line in enumerate(file, 1):
            checksum = zlib.crc32(line, checksum)
            if count % block == 0 and line.endswith(b"\n"):
                yield checksum, file.tell()
                checksum = 0

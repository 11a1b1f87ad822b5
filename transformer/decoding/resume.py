"""Resuming an interrupted decode."""

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import msgspec

from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.files import STDOUT, Output, atomic_writer, write_json
from transformer.formats.lines import canonical_encoding, fingerprint, is_stream

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator


VERSION = 2
Record = dict[str, Any]
KEPT = "kept"  # As the format, and not as a new field, so that earlier releases refuse to go on with it.
LONGEST_NAME = 255 - len("..resume.json.partial")  # In bytes.


# The hidden file beside an output that says how it was made, so that only the same decode goes on with it.


def record_path(output: Path) -> Path:
    """Beside the file itself, by whatever link it is named."""
    output = output.resolve()
    spelt = os.fsencode(output.name)
    name = output.name if len(spelt) <= LONGEST_NAME else hashlib.sha256(spelt).hexdigest()
    return output.with_name(f".{name}.resume.json")


def make_record(reading: dict[str, Any], model: "Translator", options: DecodeOptions) -> Record:
    """All that decides the output. `reading` describes the input, and how it is read and written."""
    from transformer.storage.params import checksum  # --help needs no JAX.

    described = [
        checksum(model.device_model.lazy_params()),
        model.tokenizer.identity(),
        model.config,
        model.generation_config,
    ]
    record = {"version": VERSION, "model": described, "precision": model.precision, **reading, **asdict(options)}
    return _as_json(record)


def write_record(output: Path, record: Record) -> None:
    write_json(record_path(output), record)


def read_record(output: Path) -> Record:
    path = record_path(output)
    try:
        record = json.loads(path.read_bytes())
        weights, tokenizer, config, generation_config = record["model"]
        record["model"] = [weights, tokenizer, dict(config), dict(generation_config)]
        record["encoding"] = canonical_encoding(record["encoding"])
        # An option that has been added since the record was written stood at its default then.
        record = _as_json({**asdict(DecodeOptions()), **record})
        known = record.get("version") == VERSION and record["precision"] in ("float32", "bfloat16", "int8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TransformerError(
            f"{output}: can't be resumed without {path.name}, which says how it was made."
        ) from error
    if not known:
        raise TransformerError(
            f"{output}: another release began it, so it can't be resumed. Leave out --resume to start again."
        )
    return record


def check_same(output: Path, before: Record, now: Record) -> None:
    params, tokenizer, *configs = now["model"]
    # A later release may have added fields to the configs of the same model.
    configs = [{name: new.get(name) for name in old} for old, new in zip(before["model"][2:], configs, strict=True)]
    now = now | {"model": [params, tokenizer, *configs]}
    if changed := [name.replace("_", " ") for name in now if before.get(name) != now[name]]:
        raise TransformerError(
            f"{output}: can't be resumed, since these have changed: {', '.join(changed)}. "
            "Restore them, or leave out --resume to start again."
        )


def _as_json(record: Record) -> Record:
    return msgspec.json.decode(msgspec.json.encode(record))


# Writes an output so that an interrupted decode can be continued, and finds how much of one can be kept.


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
    recorded = before.get("windows", [])
    kept = found[: len(recorded)]
    for index, block_found in enumerate(kept):
        if block_found.checksum != recorded[index]:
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


# For a format that is valid only when it is whole: the entries go to a hidden draft, and the output is made last.


def can_be_replaced(output: str) -> bool:
    return output not in (STDOUT, "/dev/stdout") and not is_stream(output)


class Draft:
    """It can be resumed like any output, and its lock keeps a second command away."""

    def __init__(self, output: str) -> None:
        self._output = Path(output).resolve()
        self.path = self._output.with_name(f".{self._output.name}.draft")

    def was_finished(self) -> bool:
        return not self.path.exists() and is_begun(self._output)

    def check_finished(self, record: Record) -> None:
        if record.get("whole") != fingerprint(str(self._output)):
            raise TransformerError(
                f"{self._output}: can't be resumed, since it is not as this decode wrote it. "
                "Leave out --resume to start again."
            )

    def finish(self, assemble: Callable[[IO[bytes], IO[bytes]], None], record: Record | None) -> None:
        """A `record` is left beside the output, by which --resume will know that nothing remains to be done."""
        with self.path.open("rb") as written, atomic_writer(self._output) as output:
            assemble(written, output)
            with contextlib.suppress(OSError):
                shutil.copymode(self._output, output.name)
        if record:
            write_record(self._output, record | {"whole": fingerprint(str(self._output))})
        else:
            record_path(self._output).unlink(missing_ok=True)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        record_path(self.path).unlink(missing_ok=True)

"""Resumes an interrupted decode.

A hidden JSON file beside the output, the *record*, holds the decode's settings and the checksums of the rows that it
has written. Only a decode with the same settings may continue the output, and only after rows that still match.
The record of a finished output also holds the checksum of the whole file, so that resuming leaves it alone.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import msgspec
import platformdirs

from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.files import STDOUT, Output, atomic_writer, draft_path, prune_cache, sidecar_path, write_json
from transformer.formats.lines import canonical_encoding, fingerprint, is_stream

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator

Record = dict[str, Any]

VERSION = 2
# --keep-format is recorded as a value of "format", not as a new field, so that earlier releases refuse to resume it.
KEEP_FORMAT = "kept"
MAX_CACHED_RECORD_BYTES = 2**22


def record_path(output: Path) -> Path:
    """Symbolic links are followed, so that an output has one record whichever name is used for it."""
    return sidecar_path(output.resolve(), "resume.json")


def _cached_record_path(output: Path) -> Path:
    """Where the record of a finished document goes, unless --resume asks for one beside it."""
    name = hashlib.sha256(os.fsencode(output.resolve())).hexdigest()
    return platformdirs.user_cache_path("transformer") / "records" / name


def make_record(input_settings: dict[str, Any], model: "Translator", options: DecodeOptions) -> Record:
    """Describe everything that determines the output."""
    from transformer.storage.params import checksum  # It is imported late, so that --help needs no JAX.

    params = checksum(model.device_model.lazy_params())
    identity = [params, model.tokenizer.identity(), model.config, model.generation_config]
    record = {"version": VERSION, "model": identity, "precision": model.precision, **input_settings, **asdict(options)}
    return _as_json(record)


def write_record(output: Path, record: Record) -> None:
    write_json(record_path(output), record, like=output)


def read_record(output: Path) -> Record:
    path = record_path(output)
    try:
        record = json.loads((path if path.exists() else _cached_record_path(output)).read_bytes())
        params, tokenizer, config, generation_config = record["model"]
        record["model"] = [params, tokenizer, dict(config), dict(generation_config)]
        record["encoding"] = canonical_encoding(record["encoding"])
        is_supported = record.get("version") == VERSION and record["precision"] in ("float32", "bfloat16", "int8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TransformerError(
            f"{output}: can't be resumed without {path.name}, which says how it was made."
        ) from error
    if not is_supported:
        raise TransformerError(
            f"{output}: another release began it, so it can't be resumed. Leave out --resume to start again."
        )
    return record


def precision_to_load(requested: str, previous: Record | None) -> str:
    """A resumed decode keeps its precision, since auto may choose another on this machine, or in this release."""
    return previous["precision"] if previous and requested == "auto" else requested


def changed_settings(previous: Record, current: Record) -> list[str]:
    """An option that is newer than the previous record takes its default there."""
    previous = _as_json({**asdict(DecodeOptions()), **previous})
    params, tokenizer, *configs = current["model"]
    # A later release may have added fields to the configs of the same model.
    configs = [_fields_of(old, new) for old, new in zip(previous["model"][2:], configs, strict=True)]
    current = current | {"model": [params, tokenizer, *configs], "task": previous["task"] and current["task"]}
    return [name.replace("_", " ") for name in current if previous.get(name) != current[name]]


def check_unchanged(output: Path, previous: Record, current: Record) -> None:
    if changed := changed_settings(previous, current):
        raise TransformerError(
            f"{output}: can't be resumed, since these have changed: {', '.join(changed)}. "
            "Restore them, or leave out --resume to start again."
        )


def _fields_of(old: Any, new: Any) -> Any:
    """Leave out of `new` the fields that `old` lacks, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _fields_of(value, new.get(name)) for name, value in old.items()}
    return new


def _as_json(record: Record) -> Record:
    return msgspec.json.decode(msgspec.json.encode(record))


class Block(NamedTuple):
    checksum: int
    end: int  # The offset in bytes of the end of the block's last row.


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


class ResumableOutput:
    """Writes rows, and records a checksum for each block of them. `record` is None if the input can't be read again.

    A decode resumes at the start of a window, since floating-point results depend slightly on which rows share one.
    A window's size depends on the devices, but it is always a multiple of the block's size, which doesn't.

    With --keep-format, a row is an entry, which may contain line breaks. So the record also says where blocks end.
    """

    def __init__(
        self,
        output: Output,
        path: Path,
        record: Record | None,
        block_rows: int,
        window_rows: int,
        previous: Record | None,
    ) -> None:
        self._output, self._path, self._block_rows = output, path, block_rows
        self._record = record if output.is_file else None
        self._blocks = _reusable_blocks(path, block_rows, window_rows, previous) if previous else []
        self._size = self._blocks[-1].end if self._blocks else 0
        self.rows, self._checksum = len(self._blocks) * block_rows, 0
        self._was_finished = bool(previous and "whole" in previous)
        if previous and self._was_finished and previous["whole"] == _checksum_of(path):
            self.rows = previous["rows"]
            return
        if previous:
            output.start_at(self._size)  # The rows of an unfinished window stay while they are decoded again.
        else:
            # The record is replaced before the file is cut, so that an old record never describes new rows.
            if self._record:
                self._write_record()
            elif output.is_file:
                record_path(path).unlink(missing_ok=True)
            output.truncate(0)
        if self._record:
            output.on_complete = lambda: self._write_record(rows=self.rows, whole=_checksum_of(path))

    def write(self, row: bytes) -> None:
        if self._was_finished and self._output.would_overwrite(row):  # Someone has edited the finished output.
            raise _edited_error(self._path, f"line {self.rows + 1:,} is not as this decode wrote it")
        self.rows, self._checksum = self.rows + 1, zlib.crc32(row, self._checksum)
        self._size += len(row)
        if self._record and self.rows % self._block_rows == 0:
            # A block is recorded before its last row is written, so that a kill leaves no whole block unrecorded.
            self._blocks.append(Block(self._checksum, self._size))
            self._checksum = 0
            self._output.sync()
            self._write_record()
        self._output.write(row)

    def _write_record(self, **finished: Any) -> None:
        assert self._record
        ends = {"ends": [block.end for block in self._blocks]} if self._record["format"] == KEEP_FORMAT else {}
        checksums = [block.checksum for block in self._blocks]
        write_record(self._path, self._record | {"windows": checksums, **ends, **finished})


def _checksum_of(path: Path) -> str:
    return fingerprint(str(path.resolve()))


def _edited_error(path: Path, reason: str) -> TransformerError:
    return TransformerError(f"{path}: can't be resumed, since {reason}. Leave out --resume to start again.")


def _reusable_blocks(path: Path, block_rows: int, window_rows: int, previous: Record) -> list[Block]:
    """The blocks at the start of the file that were recorded, and that make up whole windows."""
    has_entries = previous["format"] == KEEP_FORMAT
    blocks = list(_read_blocks_at(path, previous.get("ends", [])) if has_entries else _read_blocks(path, block_rows))
    checksums = previous.get("windows", [])
    blocks = blocks[: len(checksums)]
    for index, block in enumerate(blocks):
        if block.checksum != checksums[index]:
            lines = f"lines {index * block_rows + 1:,} to {(index + 1) * block_rows:,}"
            raise _edited_error(path, f"{lines} are not as this decode wrote them")
    return blocks[: len(blocks) - len(blocks) % (window_rows // block_rows)]


def _read_blocks(path: Path, block_rows: int) -> Iterator[Block]:
    with path.open("rb") as file:
        checksum = 0
        for count, line in enumerate(file, 1):
            checksum = zlib.crc32(line, checksum)
            if count % block_rows == 0 and line.endswith(b"\n"):
                yield Block(checksum, file.tell())
                checksum = 0


def _read_blocks_at(path: Path, ends: list[int]) -> Iterator[Block]:
    with path.open("rb") as file:
        for end in ends:
            checksum = zlib.crc32(file.read(end - file.tell()))
            if file.tell() < end:
                return
            yield Block(checksum, end)


def can_be_replaced(output: str) -> bool:
    return output not in (STDOUT, "/dev/stdout") and not is_stream(output)


class Draft:
    """A hidden file that collects the entries of a format that is valid only when complete. The output is made last.

    A draft is resumed like any output, and its lock keeps other commands from writing the same output.
    """

    def __init__(self, output: str) -> None:
        self._output = Path(output).resolve()
        self.path = draft_path(self._output)

    def was_finished(self) -> bool:
        return not self.path.exists() and has_content(self._output)

    def check_finished(self, record: Record) -> None:
        if record.get("whole") != _checksum_of(self._output):
            raise _edited_error(self._output, "it is not as this decode wrote it")

    def finish(self, assemble: Callable[[IO[bytes], IO[bytes]], None], record: Record | None) -> None:
        """Write the output. If a `record` is given, it is left beside the output to tell --resume that it is done.

        Otherwise the draft's record goes to the user's cache, since a document's folder is often published as it is.
        """
        with self.path.open("rb") as draft, atomic_writer(self._output) as output:
            assemble(draft, output)
        finished = {"whole": _checksum_of(self._output)}
        if record:
            return write_record(self._output, record | finished)
        record_path(self._output).unlink(missing_ok=True)
        cached = _cached_record_path(self._output)
        with contextlib.suppress(OSError, TransformerError):  # The output is whole without it.
            cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(cached, read_record(self.path) | finished, like=self._output)
            prune_cache(cached.parent, MAX_CACHED_RECORD_BYTES)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        record_path(self.path).unlink(missing_ok=True)

"""The output folder of a folder's decode, on a disk or behind an fsspec URL. Workers share nothing else.

    .transformer/settings.json              the model and the options
    .transformer/parts/KEY/FIRST-STOP       the translations of some texts of an unfinished file
    .transformer/done/NAME.json             a finished file's key, size and totals
    _SUCCESS                                the totals of all files

A key stands for the settings and for one version of an input file. Every file here appears whole, or not at all, and
any worker may repeat any step. So there are no locks, and a worker may be killed at any moment.
"""

import contextlib
import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
from fsspec.implementations.local import LocalFileSystem

from transformer.decoding.folder_input import SourceFile, filesystem_of
from transformer.decoding.results import Translation
from transformer.decoding.resume import Record, changed_settings
from transformer.errors import TransformerError, os_errors_for
from transformer.files import atomic_writer, temporary_folder
from transformer.formats.lines import display_name, remote_errors
from transformer.terminal import plural

SUCCESS = "_SUCCESS"
STATE = ".transformer"
SETTINGS, PARTS, DONE = f"{STATE}/settings.json", f"{STATE}/parts", f"{STATE}/done"


class Totals(msgspec.Struct):
    files: int = 0
    lines: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    flags: dict[str, int] = {}

    @classmethod
    def of_file(cls, translations: Iterable[Translation]) -> "Totals":
        totals = cls(files=1, flags=(flags := Counter[str]()))
        for each in translations:
            totals.lines += 1
            totals.input_tokens += each.input_tokens
            totals.output_tokens += each.output_tokens
            flags.update(each.flags or None)
        return totals

    def __add__(self, other: "Totals") -> "Totals":
        counts = (getattr(self, name) + getattr(other, name) for name in self.__struct_fields__[:-1])
        return Totals(*counts, flags=Counter(self.flags) + Counter(other.flags))  # type: ignore[misc]

    def __str__(self) -> str:
        flags = "; ".join(f"{flag} on {count:,}" for flag, count in self.flags.items())
        return (
            f"{plural(self.files, 'file')}, {plural(self.lines, 'line')}, {self.input_tokens:,} input tokens, "
            f"{self.output_tokens:,} output tokens. Flags: {flags or 'none'}."
        )


class Finished(msgspec.Struct):
    key: str
    size: int  # The output's, in bytes.
    totals: Totals


class OutputFolder:
    def __init__(self, url: str) -> None:
        self.name, self._url = display_name(url), url
        with os_errors_for(self.name), remote_errors(url):
            self._filesystem, root = filesystem_of(url)
            is_file = self._filesystem.isfile(root)
        if is_file:
            raise TransformerError(f"{self.name}: is a file, but this input needs a folder for --output.")
        self._is_local = isinstance(self._filesystem, LocalFileSystem)
        self._root = Path(root).expanduser().resolve().as_posix() if self._is_local else root.rstrip("/")
        self._stored_settings = b""

    def read_settings(self) -> Record | None:
        """Return the settings of the work that the folder holds, which the keys then stand for."""
        self._stored_settings = self._read(SETTINGS) or b""
        try:
            return msgspec.json.decode(self._stored_settings, type=Record) if self._stored_settings else None
        except msgspec.DecodeError as error:
            raise TransformerError(f"{self.name}: its {SETTINGS} is damaged. Choose another --output.") from error

    def check_unused(self, sources: Sequence[SourceFile]) -> None:
        """Refuse to overwrite files that no decode of ours has written."""
        present = self._sizes("")
        if SETTINGS not in present and (taken := [each.name for each in sources if each.name in present]):
            if self.read_settings():  # Another worker began during the listing.
                return
            raise TransformerError(f"{self.name}: already has {display_name(taken[0])}. Choose another --output.")

    def claim(self, settings: Record) -> None:
        """Store the settings, or refuse them if the folder holds work that was done with others."""
        previous = self.read_settings()
        if not previous or (changed_settings(previous, settings) and not (self._sizes(DONE) or self._sizes(PARTS))):
            self._write(SETTINGS, msgspec.json.format(msgspec.json.encode(settings)), staging=STATE)
        if changed := changed_settings(self.read_settings() or settings, settings):
            raise TransformerError(
                f"{self.name}: was begun with other settings: {', '.join(changed)}. "
                "Restore them. Files that need other settings must go to another --output."
            )

    def finished(self, sources: Sequence[SourceFile]) -> dict[SourceFile, Finished]:
        """The records of the files whose outputs were finished from their present inputs, and are still there."""
        listed = self._sizes(DONE)
        paths = {each: self._path(name) for each in sources if (name := self._record_name(each)) in listed}
        with self._errors():
            stored = self._filesystem.cat_ranges(list(paths.values()), None, None, on_error="raise") if paths else []
        records = zip(paths, (msgspec.json.decode(each, type=Finished) for each in stored), strict=True)
        sizes = self._sizes("")
        found = {each: record for each, record in records if record.key == self._key(each) and each.name in sizes}
        if edited := [each.name for each, record in found.items() if record.size != sizes[each.name]]:
            self._remove(SUCCESS)
            raise TransformerError(
                f"{self.name}: {display_name(edited[0])} was changed after it was written. "
                "Move it away, and it will be decoded again."
            )
        return found

    def count_finished(self) -> int:
        return len(self._sizes(DONE))

    def is_finished(self, source: SourceFile) -> bool:
        stored = self._read(self._record_name(source))
        is_current = stored and msgspec.json.decode(stored, type=Finished).key == self._key(source)
        with self._errors():
            return bool(is_current) and self._filesystem.exists(self._path(source.name))

    def parts(self, source: SourceFile) -> list[range]:
        """The indices of the texts in each saved part, in order. Parts may overlap, if workers did."""
        names = (re.search(r"/(\d+)-(\d+)$", name) for name in self._sizes(self._parts_name(source)))
        return [range(*bounds) for bounds in sorted((int(name[1]), int(name[2])) for name in names if name)]

    def save_part(self, source: SourceFile, first: int, translations: list[Translation]) -> None:
        name = f"{self._parts_name(source)}/{first}-{first + len(translations)}"
        self._write(name, msgspec.msgpack.encode(translations))

    def read_parts(self, source: SourceFile, parts: Iterable[range]) -> Iterator[Translation]:
        """Yield each text's translation once. The parts must have no gaps."""
        done = 0
        for part in parts:
            if part.stop > done:
                name = f"{self._parts_name(source)}/{part.start}-{part.stop}"
                try:
                    yield from msgspec.msgpack.decode(self._read(name) or b"", type=list[Translation])[
                        done - part.start :
                    ]
                except msgspec.DecodeError as error:
                    self._remove(name)
                    raise TransformerError(f"{self.name}: {name} was damaged or removed.") from error
                done = part.stop

    def record_finished(self, source: SourceFile, totals: Totals) -> None:
        with self._errors():
            size = self._filesystem.size(self._path(source.name))
        self._write(self._record_name(source), msgspec.json.encode(Finished(self._key(source), size, totals)))

    def remove_parts(self, source: SourceFile) -> None:
        self._remove(self._parts_name(source))

    def mark_incomplete(self) -> None:
        self._remove(SUCCESS)

    def mark_complete(self, finished: dict[SourceFile, Finished]) -> Totals:
        totals = sum((record.totals for record in finished.values()), Totals())
        flagged = {
            display_name(each.name): flags for each, record in finished.items() if (flags := record.totals.flags)
        }
        report = msgspec.structs.asdict(totals) | {"flags_by_file": flagged}
        with contextlib.suppress(TransformerError):  # A worker that repeats another's work may be adding to them.
            self._remove(PARTS)
        self._write(SUCCESS, msgspec.json.format(msgspec.json.encode(report)) + b"\n", staging=STATE)
        return totals

    @contextlib.contextmanager
    def writer(self, name: str, staging: str = PARTS) -> Iterator[IO[bytes]]:
        """Yield a file that gets its name once it is whole. Until then it is in the folder `staging`."""
        path, staged = self._path(name), self._path(f"{staging}/{os.urandom(8).hex()}.partial")
        # An object store has no folders, and shows an object only once it is whole.
        is_object_store = self._filesystem.async_impl
        with self._errors():
            for each in () if is_object_store else (staged, path):
                self._filesystem.makedirs(posixpath.dirname(each), exist_ok=True)
        if self._is_local:
            with atomic_writer(Path(path), partial=Path(staged)) as file:
                yield file
            return
        with temporary_folder() as local:
            with os_errors_for(local), open(local / "file", "xb") as file:
                yield file
            with self._errors():
                self._filesystem.put_file(str(local / "file"), path if is_object_store else staged)
                if not is_object_store:
                    self._filesystem.mv(staged, path)

    def _write(self, name: str, contents: bytes, staging: str = PARTS) -> None:
        with self.writer(name, staging) as file:
            file.write(contents)

    def _read(self, name: str) -> bytes | None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._path(name))
        return None

    def _remove(self, name: str) -> None:
        # Another worker may be removing the same files.
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if self._filesystem.exists(self._path(name)):
                self._filesystem.rm(self._path(name), recursive=True)

    def _sizes(self, folder: str) -> dict[str, int]:
        """The size of each file below one of our folders, by its path inside the output folder."""
        with self._errors():
            found: dict[str, Any] = self._filesystem.find(self._path(folder), detail=True)
        return {path[len(self._root) :].lstrip("/"): info["size"] for path, info in found.items()}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _key(self, source: SourceFile) -> str:
        return _digest(self._stored_settings + os.fsencode(f"{source.name}\0{source.size}\0{source.version}"))

    def _parts_name(self, source: SourceFile) -> str:
        return f"{PARTS}/{self._key(source)}"

    def _record_name(self, source: SourceFile) -> str:
        return f"{DONE}/{_digest(os.fsencode(source.name))}.json"

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        with os_errors_for(self.name), remote_errors(self._url):
            self._filesystem.invalidate_cache()  # Other workers change the folder.
            yield


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]

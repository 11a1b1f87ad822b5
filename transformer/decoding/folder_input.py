"""The input of a folder's decode: its files, each worker's share of them, and each file's texts and output."""

import contextlib
import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import fsspec

from transformer.decoding.files import DecodedRow, FileOptions, format_entry, format_line
from transformer.decoding.results import Translation
from transformer.errors import TransformerError, os_errors_for
from transformer.formats.columns import ReadOptions
from transformer.formats.detect import FORMATS, detect_format, input_format, read_sources
from transformer.formats.lines import InputFile, display_name, remote_errors
from transformer.formats.paths import is_folder, is_pattern, list_files, relative_parts, without_compression
from transformer.formats.writers import compressing, output_suffix
from transformer.iterators import chunked_by_size

# File systems have different names for what changes when a file is rewritten.
VERSION_FIELDS = ("etag", "ETag", "mtime", "LastModified", "last_modified", "modificationTime", "modify", "created")
# A block is the unit in which workers share a file. Its size depends only on the file's, so that all workers agree.
BLOCKS_PER_FILE, MAX_BLOCK_CHARACTERS, CHARACTERS_PER_LINE = 128, 2**18, 64
GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples, modulo 1, fall evenly into any interval.


class SourceFile(NamedTuple):
    path: str
    name: str  # The output's path inside the output folder.
    size: int
    version: str


class Share(NamedTuple):
    """A worker's part of a file, as an interval within 0 to 1."""

    file: SourceFile
    start: float
    stop: float

    def has_block(self, index: int) -> bool:
        return self.start <= (0.5 + index * GOLDEN_RATIO) % 1 < self.stop


def find_sources(files: FileOptions) -> list[SourceFile]:
    """List the input's files, and name their outputs. An output folder inside the input is not input."""
    root = re.split(r"[^/]*[*?\[]", files.input.replace(os.sep, "/"))[0] or "." if is_pattern(files.input) else None
    root = files.input if is_folder(files.input) else root
    paths, output = list_files([files.input]), _real_folder(files.output)
    if root and output != _real_folder(root) and output.startswith(_real_folder(root)):
        paths = [path for path in paths if not _real_folder(os.path.dirname(path)).startswith(output)]
    if not paths:
        raise TransformerError(f"{display_name(files.input)}: holds no files.")
    names = [_output_name("/".join(parts), files) for parts in relative_parts(paths, root)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise TransformerError(f"Two input files would both be written to {display_name(repeated[0])}. Rename one.")
    if inputs := set(map(_real_folder, paths)) & {_real_folder(output + name) for name in names}:
        raise TransformerError(f"{display_name(min(inputs)[:-1])}: is an input, which an output would overwrite.")
    return [SourceFile(path, name, *_size_and_version(path)) for path, name in zip(paths, names, strict=True)]


def filesystem_of(path: str) -> tuple[Any, str]:
    """fsspec alone would take a local name with :: in it for a chain of URLs."""
    return fsspec.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)


def _real_folder(path: str) -> str:
    path = path.removeprefix("file://")
    return (path if "://" in path else os.path.realpath(os.path.expanduser(path)).replace(os.sep, "/")).rstrip(
        "/"
    ) + "/"


def _output_name(name: str, files: FileOptions) -> str:
    """An output that has another format than its input gets that format's suffix too, as in a.csv.txt.gz."""
    name = name.partition("?")[0] if "://" in files.input else name
    stem, kind = without_compression(name), FORMATS.get(output_suffix(name))
    if files.format == "jsonl":
        added = "" if output_suffix(name) == ".jsonl" else ".jsonl"
    else:
        added = ".txt" if kind and (files.format or not kind.writable) else ""
    return stem + added + name[len(stem) :]


def _size_and_version(path: str) -> tuple[int, str]:
    """A file that can't be examined is still listed, so that it fails alone when it is read."""
    with contextlib.suppress(OSError, TransformerError), remote_errors(path):
        filesystem, name = filesystem_of(path)
        info = filesystem.info(name)
        return info["size"] or 0, next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), "")
    return 0, ""


def shares_of(sources: Sequence[SourceFile], index: int, count: int) -> list[Share]:
    """Lay the files end to end, and cut them into `count` equal lengths. `index` counts from 1."""
    sizes = [max(source.size, 1) * count for source in sources]  # They are scaled, so that the cuts are whole numbers.
    first, last = (sum(sizes) // count * each for each in (index - 1, index))
    return [
        Share(source, max(first - end + size, 0) / size, min(last - end + size, size) / size)
        for source, size, end in zip(sources, sizes, itertools.accumulate(sizes), strict=True)
        if first < end and end - size < last
    ]


class Document:
    """An input file in its format. It is read twice: once for its texts, and once more to write its output."""

    def __init__(self, source: SourceFile, files: FileOptions, encoding: str | None, reading: ReadOptions) -> None:
        self.source, self._files, self._reading = source, files, reading
        self._file = InputFile(source.path, encoding)
        kind = None if files.format else input_format(self._file, files.columns, reading)
        keeps_format = kind and kind.writable
        self.format = detect_format(source.path, files.columns, encoding, "", reading) if keeps_format else None
        self.notes: list[str] = []  # They are complete once the texts have been read.

    def blocks(self) -> Iterator[list[str]]:
        size = min(self.source.size // BLOCKS_PER_FILE, MAX_BLOCK_CHARACTERS)
        return chunked_by_size(self._texts(), lambda text: len(text) + CHARACTERS_PER_LINE, size)

    def _texts(self) -> Iterator[str]:
        if self.format:
            yield from (text for entry in self.format.entries() for text in entry.texts if text.strip())
            self.notes = self.format.notes()
        else:
            table = read_sources(self._file, self._files.columns, 1, self._reading)
            yield from (text for (text,) in table.rows)
            self.notes = table.notes(self._file.name)

    def write(self, translations: Iterator[Translation], output: IO[bytes]) -> Iterator[Translation]:
        """Write the whole output, and yield each record's translation on the way."""
        name = self.source.name
        if name.lower().endswith(".zip") and self.format and not output_suffix(name):
            name = f"{without_compression(name)}{self._file.suffix}.zip"  # This names the file inside the archive.
        with contextlib.ExitStack() as stack:
            file = written = stack.enter_context(compressing(output, name))
            if self.format and self.format.assembles:
                with os_errors_for(tempfile.gettempdir()):
                    written = stack.enter_context(tempfile.TemporaryFile())
            for row in self._rows(translations):
                written.write(row.output)
                if row.translation:
                    yield row.translation
            if self.format and self.format.assembles:
                written.seek(0)
                self.format.assemble(written, file, 0)
        if next(translations, None) or _size_and_version(self.source.path) != self.source[2:]:
            raise self._changed_error()

    def _rows(self, translations: Iterator[Translation]) -> Iterator[DecodedRow]:
        if not self.format:
            yield from (DecodedRow(0, each, format_line(each, self._files.format)) for each in translations)
            return
        for entry in self.format.entries():
            count = sum(1 for text in entry.texts if text.strip())
            if len(own := list(itertools.islice(translations, count))) < count:
                raise self._changed_error()
            yield format_entry(entry, own)

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return self.format.options(overrides) if self.format else overrides

    def _changed_error(self) -> TransformerError:
        return TransformerError(f"{self._file.name}: changed while it was being decoded.")

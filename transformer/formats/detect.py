"""Format detection, and the ways in which commands read their input."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec

from transformer.errors import TransformerError
from transformer.formats.base import Format, Reader, Record, Table, select_fields, text_fields
from transformer.formats.delimited import FIRST_ROWS, SEPARATORS, Csv, Tsv, csv_rows, read_tsv
from transformer.formats.json import JsonLines, json_format, json_records
from transformer.formats.lines import (
    InputFile,
    canonical_encoding,
    display_name,
    is_stream,
)
from transformer.formats.parquet import Parquet, parquet_records
from transformer.formats.po import Po
from transformer.formats.subtitles import Srt, WebVtt
from transformer.formats.translation_memory import Tmx, Xliff
from transformer.streams import chunked

FORMATS = {
    suffix: kind for kind in (Csv, Tsv, JsonLines, Parquet, Po, Srt, WebVtt, Tmx, Xliff) for suffix in kind.suffixes
}
WRITABLE = {suffix: kind for suffix, kind in FORMATS.items() if kind.writable}
JSON = JsonLines.suffixes
SPREADSHEETS = (".xlsx", ".xls", ".ods")

# Without a table's suffix, this share of a file's lines must look like pairs: sentences may hold a tab.
PLAINLY_MOST = 0.8


Row = TypeVar("Row", covariant=True)
BLOCK_ROWS = 256


# Which reader a file's suffix calls for.


def reader_for(file: InputFile) -> Reader | None:
    """None, if the suffix is no table's."""
    if file.suffix in SPREADSHEETS:
        raise TransformerError(f"{file.name}: spreadsheets can't be read. Save it as CSV or TSV.")
    return FORMATS[file.suffix].read if file.suffix in FORMATS else None


# Reads the two sides of a corpus from a file each, and refuses a file that holds both.


def read_sides(files: Sequence[InputFile]) -> list[Iterator[str]]:
    sides = [_texts(file) for file in files]
    heads = [list(itertools.islice(side, FIRST_ROWS)) for side in sides]
    for file, head in zip(files, heads, strict=True):
        if (file.suffix == ".tsv" and _is_tsv_table(head)) or (
            file.suffix == ".csv" and _is_csv_table(head, file.name)
        ):
            raise _not_a_side(file)
    if all(map(_is_plainly_pairs, heads)):
        raise _not_a_side(files[0])
    return [itertools.chain(head, rest) for head, rest in zip(heads, sides, strict=True)]


def records_of(file: InputFile) -> Iterator[Record]:
    return parquet_records(file) if file.suffix in Parquet.suffixes else json_records(file)


def _texts(file: InputFile) -> Iterator[str]:
    if _is_lines(file):
        return file.lines()
    if file.suffix not in (*JSON, ".parquet"):
        raise _not_a_side(file)
    records, ahead = itertools.tee(records_of(file))
    first = next((record for _, record in itertools.islice(ahead, FIRST_ROWS) if record), {})
    if len(text_fields(first)) > 1:
        raise _not_a_side(file)
    return (text for (text,) in select_fields(records, file.name, None, 1).rows)


def _is_lines(file: InputFile) -> bool:
    """Plain text may have a format's suffix by chance, as when .po stands for a language."""
    if file.suffix in JSON:
        return not file.opening().startswith(("{", "["))
    if file.suffix in Po.suffixes:
        return not file.opening().startswith(("#", "msgid", "msgctxt"))
    return file.suffix in (".tsv", ".csv") or reader_for(file) is None


def _not_a_side(file: InputFile) -> TransformerError:
    return TransformerError(
        f"{file.name}: is a table, but two files are read as the sources and their targets, line by line. "
        "Give one file of pairs at a time, or join them. To train on several, give each a [[corpus]] in --config."
    )


def _is_tsv_table(lines: Sequence[str]) -> bool:
    return _share([_filled(line.split("\t")) > 1 for line in lines if line.strip()]) > 0.5


def _is_csv_table(lines: Sequence[str], path: str) -> bool:
    """A sentence's comma has a space after it. With spaces, only commas that divide every line alike make a table."""
    for separator in SEPARATORS:
        widths = _widths(lines, separator, path)
        unspaced = _widths([line.replace(separator + " ", " ") for line in lines], separator, path)
        if _share([width > 1 for width in unspaced]) > 0.5 or (len(set(widths)) == 1 and widths[0] > 1):
            return True
    return False


def _is_plainly_pairs(lines: Sequence[str]) -> bool:
    """Whether tabs divide words from words, and not just an indent or a number from its sentence."""
    rows = [line.split("\t") for line in lines if line.strip()]
    worded = [sum(any(map(str.isalpha, cell)) for cell in cells) > 1 for cells in rows]
    return len(rows) > 1 and _share(worded) >= PLAINLY_MOST


def _widths(lines: Sequence[str], separator: str, path: str) -> list[int]:
    return [width for _, cells in csv_rows(lines, separator, path, strict=False) if (width := _filled(cells))]


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _share(answers: Sequence[bool]) -> float:
    return sum(answers) / len(answers) if answers else 0.0


# The two ways in which every command reads text: as pairs, or as single lines.


def read_pairs(paths: Sequence[str], columns: Sequence[str] | None = None, encoding: str | None = None) -> Table:
    """Two aligned files, or one file of pairs, which is TSV unless its suffix says otherwise."""
    files = [InputFile(path, encoding) for path in paths]
    if len(files) == 2:
        return Table(None, aligned(paths, read_sides(files)))
    (file,) = files
    return (reader_for(file) or read_tsv)(file, columns, 2)


def read_column(path: str, column: str | None = None, encoding: str | None = None) -> Table:
    """The lines of a text file, or one column of a table: the first, unless another is chosen."""
    file = InputFile(path, encoding)
    reader = reader_for(file)
    if reader is None and not column:
        return Table(None, ((line,) for line in file.lines()))
    return (reader or read_tsv)(file, [column] if column else None, 1)


def is_table(path: str) -> bool:
    return reader_for(InputFile(path)) is not None


def aligned(paths: Sequence[str], files: Sequence[Iterator[str]]) -> Iterator[tuple[str, ...]]:
    """Line n of every file together. Their lengths must agree, but for blank lines at the end."""
    counts = [0] * len(files)
    uneven = False
    for lines in itertools.zip_longest(*files):
        counts = [count + (line is not None) for count, line in zip(counts, lines, strict=True)]
        if None not in lines:
            yield lines
        elif any(line and line.strip() for line in lines):
            uneven = True
    if uneven:
        found = ", ".join(f"{display_name(path)} has {n:,} lines" for path, n in zip(paths, counts, strict=True))
        raise TransformerError(f"The files aren't aligned: {found}.")


def format_of(path: str, column: str | None, encoding: str | None) -> Format:
    file = InputFile(path, canonical_encoding(encoding) or None)  # utf-8-sig would hide the BOM.
    kind: type[Format] | None = WRITABLE.get(file.suffix)
    if file.suffix in JSON and not is_stream(path):
        kind = json_format(file, column)
    elif kind is None and reader_for(file) is None and column:
        kind = Tsv
    if kind is None:
        raise TransformerError(
            f"{file.name}: --keep-format goes by the input's suffix, and takes {', '.join(WRITABLE)}. "
            "Plain lines don't need it."
        )
    if is_stream(path) and not kind.grows:
        raise TransformerError(f"--keep-format needs a file for --input, to keep {kind.name}.")
    return kind(file, column)


def check_suffix(kept: Format, output: str) -> None:
    suffix = Path(output).suffix.lower()
    if suffix in (*FORMATS, *SPREADSHEETS) and suffix not in kept.suffixes:
        raise TransformerError(
            f"{output}: --keep-format writes the input's own format, which is {kept.name}. "
            f"End the name in {kept.suffixes[0]}."
        )


def suggests_a_format(output: str, form: str) -> bool:
    """Whether the output's name promises more than it gets without --keep-format."""
    suffix = Path(output).suffix.lower()
    return suffix in WRITABLE and not (form == "jsonl" and suffix in JSON)


# Reads a command's input. A file is read twice: once to find its faults and its length, and once to work on it.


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

"""Format detection, and the ways in which commands read their input."""

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, Protocol, TypeVar

import msgspec

from transformer.errors import TransformerError
from transformer.formats import translation_memory
from transformer.formats.base import BOM, Format, Record, Table, choose_columns, select_fields, text_fields
from transformer.formats.delimited import FIRST_ROWS, SEPARATORS, Csv, Tsv, csv_rows, read_csv, read_tsv
from transformer.formats.json import JsonArray, JsonLines, JsonStrings, json_array_records, json_lines_records
from transformer.formats.lines import (
    MAX_LINE_CHARACTERS,
    InputFile,
    canonical_encoding,
    check_text,
    display_name,
    is_stream,
)
from transformer.formats.parquet import Parquet, parquet_records
from transformer.formats.po import Po, read_po
from transformer.formats.subtitles import Srt, WebVtt
from transformer.formats.translation_memory import FIRST_UNITS, Element, Unit, elements, pieces, read_tmx, read_xliff
from transformer.streams import chunked

JSON = (".jsonl", ".ndjson", ".json")
PO = (".po", ".pot")
XLIFF = (".xlf", ".xliff")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
Reader = Callable[[InputFile, Sequence[str] | None, int], Table]  # Takes --columns, and how many columns to read.

# Without a table's suffix, this share of a file's lines must look like pairs: sentences may hold a tab.
PLAINLY_MOST = 0.8

# Goes up whenever a file that was accepted would give other rows, since a run must go on over the same data.
READING_RULES = 2

BY_SUFFIX = {suffix: kind for kind in (Csv, Tsv, JsonLines, Parquet, Po, Srt, WebVtt) for suffix in kind.suffixes}

Row = TypeVar("Row", covariant=True)
BLOCK_ROWS = 256


# Which reader a file's suffix calls for.


def records_of(file: InputFile) -> Iterator[Record]:
    if file.suffix == ".parquet":
        return parquet_records(file)
    return json_array_records(file) if file.opening().startswith("[") else json_lines_records(file)


def read_records(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_fields(records_of(file), file.name, columns, count)


READERS: dict[str, Reader] = {
    ".tsv": read_tsv,
    ".csv": read_csv,
    ".parquet": read_records,
    ".tmx": read_tmx,
    **dict.fromkeys(JSON, read_records),
    **dict.fromkeys(PO, read_po),
    **dict.fromkeys(XLIFF, read_xliff),
}


def reader_for(file: InputFile) -> Reader | None:
    """None, if the suffix is no table's."""
    if file.suffix in SPREADSHEETS:
        raise TransformerError(f"{file.name}: spreadsheets can't be read. Save it as CSV or TSV.")
    return READERS.get(file.suffix)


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
    if file.suffix in PO:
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


def read_pairs(
    paths: Sequence[str], columns: Sequence[str] | None = None, encoding: str | None = None, rules: int = READING_RULES
) -> Table:
    """Two aligned files, or one file of pairs, which is TSV unless its suffix says otherwise."""
    if rules == 1:
        return _read_by_first_rules(paths, columns, encoding)
    if rules != READING_RULES:
        raise TransformerError(f"This version has no reading rules {rules}. Was the run begun by a newer one?")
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


def _read_by_first_rules(paths: Sequence[str], columns: Sequence[str] | None, encoding: str | None) -> Table:
    files = [FirstRulesFile(path, encoding) for path in paths]
    if len(files) == 2:
        return Table(None, aligned(paths, [file.lines() for file in files]))
    (file,) = files
    return read_table(file, columns)


# Which format an input has, and whether the output's name fits it.
KNOWN_SUFFIXES = {*BY_SUFFIX, *READERS, *SPREADSHEETS}


def format_of(path: str, column: str | None, encoding: str | None) -> Format:
    file = InputFile(path, canonical_encoding(encoding) or None)  # utf-8-sig would hide the BOM.
    kind: type[Format] | None = BY_SUFFIX.get(file.suffix)
    if file.suffix in JSON and not is_stream(path):
        kind = _kind_of_json(file, column)
    elif kind is None and reader_for(file) is None and column:
        kind = Tsv
    if kind is None:
        raise TransformerError(
            f"{file.name}: --keep-format goes by the input's suffix, and takes {', '.join(BY_SUFFIX)}. "
            "Plain lines don't need it."
        )
    if is_stream(path) and not kind.grows:
        raise TransformerError(f"--keep-format needs a file for --input, to keep {kind.name}.")
    return kind(file, column)


def check_suffix(kept: Format, output: str) -> None:
    suffix = Path(output).suffix.lower()
    if suffix in KNOWN_SUFFIXES and suffix not in kept.suffixes:
        raise TransformerError(
            f"{output}: --keep-format writes the input's own format, which is {kept.name}. "
            f"End the name in {kept.suffixes[0]}."
        )


def suggests_a_format(output: str, form: str) -> bool:
    """Whether the output's name promises more than it gets without --keep-format."""
    suffix = Path(output).suffix.lower()
    return suffix in BY_SUFFIX and not (form == "jsonl" and suffix in JSON)


def _kind_of_json(file: InputFile, column: str | None) -> type[Format]:
    pieces = (piece.removeprefix(BOM).strip() for piece in file.pieces(MAX_LINE_CHARACTERS))
    lines = list(itertools.islice(filter(None, pieces), 2))
    opening = "".join(lines)
    if opening.startswith("["):
        return JsonArray if re.match(r"\[\s*[{\]]", opening) or file.suffix != ".json" else JsonStrings
    if file.suffix != ".json" or not lines:
        return JsonLines
    # One object on one line is a row only if a column is chosen.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(lines[0]), dict) and (column or len(lines) > 1):
            return JsonLines
    return JsonStrings


# Reading rules 1, where they differ from today's. A run that began under them must go on over the same pairs.


class FirstRulesFile(InputFile):
    """A URL's query is part of its name, and markup and CR line ends before an LF are text."""

    @property
    def stored_name(self) -> PurePosixPath:
        return PurePosixPath(self.path.lower())

    def lines(self) -> Iterator[str]:
        return self.split_at_lf()


def read_table(file: FirstRulesFile, columns: Sequence[str] | None) -> Table:
    """The suffixes of PO and XLIFF mean TSV, like any unknown one."""
    differing = {".tmx": _read_tmx, **dict.fromkeys(PO + XLIFF, read_tsv)}
    return (differing.get(file.suffix) or reader_for(file) or read_tsv)(file, columns, 2)


def _read_tmx(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    """Each column is exactly one language tag, and a formatting code leaves no space."""
    units = map(
        _source_first,
        translation_memory.tmx_units(
            elements(file, "TMX", translation_memory.ELEMENTS, any_root=True), file.name, _joined
        ),
    )
    head = list(itertools.islice(units, FIRST_UNITS))
    if not head:
        return Table(None, iter([]))
    names = choose_columns(columns, list(dict.fromkeys(tag for unit in head for tag in unit)), count, file.name)
    return Table(names, (tuple(unit.get(name) or "" for name in names) for unit in itertools.chain(head, units)))


def _source_first(unit: Unit) -> dict[str, str | None]:
    return dict(sorted(unit.texts.items(), key=lambda item: item[0] != unit.source_tag))


def _joined(segment: Element, where: str) -> str:
    return check_text("".join(filter(None, pieces(segment, where))), where)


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

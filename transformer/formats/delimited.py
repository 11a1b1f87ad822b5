"""CSV and TSV."""

import csv
import functools
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from transformer.errors import TransformerError, os_errors_for
from transformer.formats.base import (
    Entry,
    Format,
    NewColumns,
    RecordedFile,
    Table,
    are_numbers,
    find_name,
    line_end,
    new_bom,
    unchanged_entry,
    with_prefix,
)
from transformer.formats.lines import InputFile, check_text
from transformer.terminal import Occurrences, error_excerpt, excerpt, excerpts

if TYPE_CHECKING:
    pass


FIRST_ROWS = 50  # The header and the separator are looked for in these.
SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab"}
Row = tuple[int, list[str]]  # The line number and the cells.
# The csv module ends a row at a lone CR, so this stands in for it. Decoded text never holds a surrogate.
HIDDEN_CR = "\ud800"

# Some spreadsheets trim a cell first, and those for East Asia also take the full-width signs.
FORMULA = r"[\t\r]|\s*[=+\-@＝＋－＠]"

BREAKS = re.compile(r"[\t\r\n]+")


# Reads TSV and CSV.


def read_tsv(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_cells(file.name, *split_tsv(file), columns, count)


def read_csv(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_cells(file.name, *split_csv(file, columns), columns, count)


def select_cells(path: str, separator: str, rows: Iterator[Row], columns: Sequence[str] | None, count: int) -> Table:
    """It takes the rows up to any header at once, and after that one for each that it gives."""
    return _Selection(path, separator).table(rows, columns, count)


def split_tsv(file: InputFile) -> tuple[str, Iterator[Row]]:
    """TSV has no quoting: sentences often begin with a quotation mark."""
    return "\t", ((number, line.split("\t")) for number, line in enumerate(file.lines(), 1))


def split_csv(file: InputFile, columns: Sequence[str] | None) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows."""
    lines = file.lines()
    first = list(itertools.islice(lines, FIRST_ROWS))
    if first and first[0].lower().startswith("sep=") and len(first[0]) == len("sep=;"):  # Excel's hint.
        separator, first[0] = first[0][-1], ""
    else:
        separator = _separator(first, file.name, columns)
    return separator, csv_rows(itertools.chain(first, lines), separator, file.name)


def csv_rows(lines: Iterable[str], separator: str, path: str, strict: bool = True) -> Iterator[Row]:
    hidden = (line.replace("\r", HIDDEN_CR) + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=separator, strict=strict, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield (
                number,
                [check_text(cell.replace(HIDDEN_CR, "\r"), f"{path}, line {number}") for cell in cells],
            )
            number = reader.line_num + 1
    except csv.Error as error:
        raise TransformerError(
            f"{path}, line {number}: not valid CSV ({error_excerpt(error)}). Check its quotes."
        ) from error


def _separator(lines: list[str], path: str, columns: Sequence[str] | None) -> str:
    """The one that reveals the named header, or else divides the most rows evenly."""
    even_rows = {}
    for separator in SEPARATORS:
        rows = [cells for _, cells in csv_rows(lines, separator, path, strict=False)]
        widths = [len(cells) for cells in rows if len(cells) > 1]
        even_rows[separator] = max(map(widths.count, widths), default=0)
        named = columns and not are_numbers(columns)
        if columns and named and any(len(cells) > 1 and _places(columns, cells, path) for cells in rows):
            return separator
    best, second = sorted(even_rows, key=lambda separator: -even_rows[separator])[:2]
    if even_rows[best] and even_rows[best] == even_rows[second]:
        raise TransformerError(
            f"{path}: its separator could be the {SEPARATORS[best]} or the {SEPARATORS[second]}. "
            "Add a header, and name it in --columns."
        )
    return best


def _places(names: Sequence[str], header: list[str], path: str) -> list[int] | None:
    places = [place for name in names if (place := find_name(name, header, path)) is not None]
    return places if len(places) == len(names) else None


def _has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


class _Selection:
    """Takes the chosen cells from each row, and keeps count of the rows that don't fit the first."""

    def __init__(self, path: str, separator: str) -> None:
        self._path, self._separator = path, separator
        self._separator_name = SEPARATORS.get(separator, f'"{excerpt(separator)}"')
        self._skipped: Counter[str] = Counter()
        self._above_header, self._wider, self._narrower = Occurrences(), Occurrences(), Occurrences()
        self._all_quoted: bool | None = None  # None until a row is seen.

    def table(self, rows: Iterator[Row], columns: Sequence[str] | None, count: int) -> Table:
        if columns is None or are_numbers(columns):
            numbers = [int(column) for column in columns] if columns else range(1, count + 1)
            if 0 in numbers:
                raise TransformerError("--columns counts from 1.")
            header, names, places = None, None, [number - 1 for number in numbers]
        else:
            header, places = self._find_header(rows, columns)
            names = tuple(header[place].strip() for place in places)
        return Table(names, self._cells(rows, places, header), self._skipped, self._warnings)

    def _find_header(self, rows: Iterator[Row], columns: Sequence[str]) -> tuple[list[str], list[int]]:
        first: list[str] = []
        for number, cells in itertools.islice(rows, FIRST_ROWS):
            if places := _places(columns, cells, self._path):
                return cells, places
            if _has_text(cells):
                first = first or cells
                self._above_header.add(number)
        found = f"Its first row holds: {excerpts(first)}" if first else "Its first rows are blank"
        raise TransformerError(
            f"{self._path}: no header row has {' and '.join(map(excerpt, columns))}. {found}. "
            "--columns also takes numbers."
        )

    def _cells(self, rows: Iterator[Row], places: list[int], header: list[str] | None) -> Iterator[tuple[str, ...]]:
        needed, first = max(places) + 1, header
        # Tables of sentences without a header often have a note on only some of their rows.
        may_be_uneven = header is None and self._separator == "\t"
        for number, cells in rows:
            if not _has_text(cells):
                yield ("",) * len(places)
                continue
            if len(cells) < needed:
                raise TransformerError(
                    f"{self._path}, line {number}: has {len(cells)} of {needed} columns, with the "
                    f"{self._separator_name} as separator. "
                    "If it is a title, remove it or name the header's columns with --columns."
                )
            first = first or cells
            # A stray separator shifts the cells after it, and would silently pair the wrong text.
            if len(cells) > len(first) and _has_text(cells[len(first) :]):
                if not may_be_uneven:
                    raise TransformerError(
                        f"{self._path}, line {number}: has {len(cells)} columns, but the first row has {len(first)}. "
                        f"Is there an unquoted {self._separator_name} in its text, or a title above the header?"
                    )
                self._wider.add(number)
            elif header is None and len(cells) < len(first) and _has_text(first[len(cells) :]):
                self._narrower.add(number)
            chosen = tuple(cells[place] for place in places)
            if not _has_text(chosen):
                self._skipped["with text only in other columns"] += 1
            elif self._all_quoted is not False:
                self._all_quoted = len(cells) > 1 and all(
                    text.startswith('"') and text.endswith('"') for text in chosen
                )
            yield chosen

    def _warnings(self) -> list[str]:
        stray = f"A stray {self._separator_name}"
        findings = [
            (self._above_header, "above the header", "What stands there is taken for a title, and is not read."),
            (self._wider, "wider than the first", f"{stray} in a row makes the wrong cells its text."),
            (self._narrower, "narrower than the first", f"{stray} in the first row makes the wrong cells its text."),
        ]
        warnings = [
            f"{self._path} has {rows.describe('row', quality)}. {meaning}"
            for rows, quality, meaning in findings
            if rows.count
        ]
        if self._all_quoted and self._separator == "\t":
            warnings.append(f"{self._path} has quotes around every text. TSV keeps them; name it .csv to drop them.")
        return warnings


# CSV and TSV: each row gains two cells at its end.


class Csv(Format):
    name, suffixes, grows, has_shards = "CSV", (".csv",), True, True
    read = staticmethod(read_csv)
    _formula = re.compile(FORMULA)

    def __init__(self, file: InputFile, column: str | None) -> None:
        super().__init__(file, column)
        self._separator = ""
        self._width = 0  # Of the widest row. Others are filled up, so that the new cells make columns.

    def entries(self) -> Iterator[Entry]:
        entries = self._rows()
        for first in entries:
            yield first._replace(write=with_prefix(new_bom(self.file, first.original), first.write))
            yield from entries

    def _rows(self) -> Iterator[Entry]:
        file = RecordedFile(self.file.path, self.file.encoding)
        self._separator, rows = self._split(file)
        taken: deque[tuple[int, list[str], str]] = deque()

        def watched() -> Iterator[Row]:
            for number, cells in rows:
                taken.append((number, cells, file.take(1 + sum(cell.count("\n") for cell in cells))))
                yield number, cells

        table = select_cells(file.name, self._separator, watched(), self.columns, 1)
        if table.names:
            # The header is the last row that was taken so far. Any others are its title.
            _, names, header = taken.pop()
            if any("\r" in name for name in names):
                raise TransformerError(f"{file.name}: its lines end in CR alone. Save it with LF or CRLF.")
            title = "".join(original for *_, original in taken)
            taken.clear()
            self._width = max(self._width, len(names))
            yield Entry(1, title + header, (), with_prefix(title, functools.partial(self._header, header, names)))
        for text in self._texts(table):
            number, cells, original = taken.pop()
            self._width = max(self._width, len(cells))
            if cells in ([], [""]) and '"' not in original:
                yield unchanged_entry(number, original)
            else:
                yield Entry(number, original, [text], functools.partial(self._row, original, len(cells)))

    def _header(self, original: str, names: list[str], *_: list[str]) -> str:
        new = NewColumns()
        new.avoid(names)
        return self._extended(original, len(names), new.names())

    def _row(self, original: str, width: int, translations: list[str], flags: list[str]) -> str:
        text = translations[0].replace("\n", line_end(original))
        if self._formula.match(text):
            text = "'" + text
            flags.append("formula")
        return self._extended(original, width, [text, " ".join(flags)])

    def _extended(self, original: str, width: int, cells: list[str]) -> str:
        row = original.rstrip("\r\n")
        return row + self._separator * (self._width - width + 1) + self._joined(cells) + original[len(row) :]

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return split_csv(file, self.columns)

    def _joined(self, cells: list[str]) -> str:
        row = io.StringIO()
        # Readers may drop the spaces that an unquoted cell begins with.
        indented = cells[0].startswith(" ")
        writer = csv.writer(row, delimiter=self._separator, quoting=csv.QUOTE_ALL if indented else csv.QUOTE_MINIMAL)
        writer.writerow(cells)
        return row.getvalue().removesuffix("\r\n")


class Tsv(Csv):
    name, suffixes = "TSV", (".tsv",)
    read = staticmethod(read_tsv)
    _formula = re.compile(f'"?({FORMULA})')  # TSV has no quoting, but spreadsheets take quotes off all the same.

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return split_tsv(file)

    def _joined(self, cells: list[str]) -> str:
        return "\t".join(re.sub("[\t\r]", " ", cell) for cell in cells)


# The two files of TSV that cleaning writes.


class TsvWriter:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.mended = 0  # Rows in which a tab or a line break became a space.

    def write(self, rows: Sequence[Sequence[str]]) -> None:
        if not rows:
            return
        text = _as_tsv(rows)
        if "\r" in text or text.count("\t") + text.count("\n") > len(rows) * len(rows[0]):
            self.mended += sum(any(map(BREAKS.search, row)) for row in rows)
            text = _as_tsv([[BREAKS.sub(" ", cell) for cell in row] for row in rows])
        with os_errors_for(self._name):
            self._file.write(text.encode())
            self._file.flush()  # So that a full disk is found before either file takes its place.


def _as_tsv(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map("\t".join, rows)) + "\n"

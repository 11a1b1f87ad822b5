"""CSV and TSV.

Reading selects columns by number, or by name if there is a header. Writing back adds two cells to the end of each row:
the translation and its flags.
"""

import csv
import functools
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from transformer.errors import TransformerError, os_errors_for
from transformer.formats.base import (
    AddedColumns,
    Entry,
    Format,
    RecordingFile,
    Table,
    are_numbers,
    bom_to_add,
    find_name,
    line_ending,
    unchanged_entry,
    with_prefix,
)
from transformer.formats.lines import InputFile, check_text, cr_only_error
from transformer.terminal import Occurrences, error_excerpt, excerpt, excerpts

HEAD_ROWS = 50  # The header and the separator are detected from this many rows.
SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab"}
# The csv module ends a row at a lone CR, so this replaces it during parsing. Decoded text never holds a surrogate.
CR_PLACEHOLDER = "\ud800"
# A spreadsheet would run a cell that begins like this. Some trim the cell first, or accept the full-width signs too.
FORMULA = r"[\t\r]|\s*[=+\-@＝＋－＠]"
TABS_AND_NEWLINES = re.compile(r"[\t\r\n]+")

Row = tuple[int, list[str]]  # A row is its line number and its cells.


def read_csv(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return _CellSelector(file.name, *split_csv(file, columns)).table(columns, count)


def read_tsv(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return _CellSelector(file.name, *_split_tsv(file)).table(columns, count)


def split_csv(file: InputFile, columns: Sequence[str] | None) -> tuple[str, Iterator[Row]]:
    """Return the detected separator and the rows."""
    lines = file.lines()
    head = list(itertools.islice(lines, HEAD_ROWS))
    if head and head[0].lower().startswith("sep=") and len(head[0]) == len("sep=;"):  # Excel writes this hint.
        separator, head[0] = head[0][-1], ""
    else:
        separator = _detect_separator(head, file.name, columns)
    return separator, csv_rows(itertools.chain(head, lines), separator, file.name)


def _split_tsv(file: InputFile) -> tuple[str, Iterator[Row]]:
    """Return the separator and the rows. TSV has no quoting, since sentences often begin with a quotation mark."""
    return "\t", ((number, line.split("\t")) for number, line in enumerate(file.lines(), 1))


def csv_rows(lines: Iterable[str], separator: str, path: str, strict: bool = True) -> Iterator[Row]:
    masked = (line.replace("\r", CR_PLACEHOLDER) + "\n" for line in lines)
    reader = csv.reader(masked, delimiter=separator, strict=strict, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, [check_text(cell.replace(CR_PLACEHOLDER, "\r"), f"{path}, line {number}") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise TransformerError(
            f"{path}, line {number}: not valid CSV ({error_excerpt(error)}). Check its quotes."
        ) from error


def _detect_separator(lines: list[str], path: str, columns: Sequence[str] | None) -> str:
    """Pick the separator that reveals the named header, or else the one that splits the most rows evenly."""
    even_rows = {}
    for separator in SEPARATORS:
        rows = [cells for _, cells in csv_rows(lines, separator, path, strict=False)]
        widths = [len(cells) for cells in rows if len(cells) > 1]
        even_rows[separator] = max(map(widths.count, widths), default=0)
        named = columns and not are_numbers(columns)
        if columns and named and any(len(cells) > 1 and _column_indices(columns, cells, path) for cells in rows):
            return separator
    best, second = sorted(even_rows, key=lambda separator: -even_rows[separator])[:2]
    if even_rows[best] and even_rows[best] == even_rows[second]:
        raise TransformerError(
            f"{path}: its separator could be the {SEPARATORS[best]} or the {SEPARATORS[second]}. "
            "Add a header, and name it in --columns."
        )
    return best


def _column_indices(names: Sequence[str], header: list[str], path: str) -> list[int] | None:
    indices = [index for name in names if (index := find_name(name, header, path)) is not None]
    return indices if len(indices) == len(names) else None


def _has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


class _CellSelector:
    """Selects the wanted cells of each row, and counts the rows whose width differs from the first row's."""

    def __init__(self, path: str, separator: str, rows: Iterator[Row]) -> None:
        self._path, self._separator, self._rows = path, separator, rows
        self._separator_name = SEPARATORS.get(separator, f'"{excerpt(separator)}"')
        self._skipped: Counter[str] = Counter()
        self._above_header, self._wider, self._narrower = Occurrences(), Occurrences(), Occurrences()
        self._all_quoted: bool | None = None  # It is None until a row has been seen.

    def table(self, columns: Sequence[str] | None, count: int) -> Table:
        """Consume the rows up to any header now, and later exactly one for each row of the table. Csv relies on it."""
        if columns is None or are_numbers(columns):
            numbers = [int(column) for column in columns] if columns else range(1, count + 1)
            if 0 in numbers:
                raise TransformerError("--columns counts from 1.")
            header, names, indices = None, None, [number - 1 for number in numbers]
        else:
            header, indices = self._find_header(columns)
            names = tuple(header[index].strip() for index in indices)
        return Table(names, self._select(indices, header), self._skipped, self._warnings)

    def _find_header(self, columns: Sequence[str]) -> tuple[list[str], list[int]]:
        first: list[str] = []
        for number, cells in itertools.islice(self._rows, HEAD_ROWS):
            if indices := _column_indices(columns, cells, self._path):
                return cells, indices
            if _has_text(cells):
                first = first or cells
                self._above_header.add(number)
        found = f"Its first row holds: {excerpts(first)}" if first else "Its first rows are blank"
        raise TransformerError(
            f"{self._path}: no header row has {' and '.join(map(excerpt, columns))}. {found}. "
            "--columns also takes numbers."
        )

    def _select(self, indices: list[int], header: list[str] | None) -> Iterator[tuple[str, ...]]:
        needed, first = max(indices) + 1, header
        # Tables of sentences without a header often have a note on only some of their rows.
        may_be_uneven = header is None and self._separator == "\t"
        for number, cells in self._rows:
            if not _has_text(cells):
                yield ("",) * len(indices)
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
            selected = tuple(cells[index] for index in indices)
            if not _has_text(selected):
                self._skipped["with text only in other columns"] += 1
            elif self._all_quoted is not False:
                self._all_quoted = len(cells) > 1 and all(
                    text.startswith('"') and text.endswith('"') for text in selected
                )
            yield selected

    def _warnings(self) -> list[str]:
        stray = f"A stray {self._separator_name}"
        findings = [
            (self._above_header, "above the header", "Such rows are treated as a title, and are not read."),
            (self._wider, "wider than the first", f"{stray} in a row shifts text into the wrong column."),
            (self._narrower, "narrower than the first", f"{stray} in the first row shifts text into the wrong column."),
        ]
        warnings = [
            f"{self._path} has {rows.describe('row', description)}. {explanation}"
            for rows, description, explanation in findings
            if rows.count
        ]
        if self._all_quoted and self._separator == "\t":
            warnings.append(f"{self._path} has quotes around every text. TSV keeps them; name it .csv to drop them.")
        return warnings


class Csv(Format):
    name, suffixes, appendable, shardable = "CSV", (".csv",), True, True
    read = staticmethod(read_csv)
    _formula = re.compile(FORMULA)

    def __init__(self, file: InputFile, column: str | None) -> None:
        super().__init__(file, column)
        self._separator = ""
        self._width = 0  # Shorter rows are padded to the widest one, so that the added cells line up.

    def entries(self) -> Iterator[Entry]:
        entries = self._row_entries()
        for first in entries:
            yield first._replace(write=with_prefix(bom_to_add(self.file, first.original), first.write))
            yield from entries

    def _row_entries(self) -> Iterator[Entry]:
        file = RecordingFile(self.file.path, self.file.encoding)
        self._separator, rows = self._split(file)
        consumed: deque[tuple[int, list[str], str]] = deque()

        def recorded_rows() -> Iterator[Row]:
            for number, cells in rows:
                consumed.append((number, cells, file.take(1 + sum(cell.count("\n") for cell in cells))))
                yield number, cells

        table = _CellSelector(file.name, self._separator, recorded_rows()).table(self.columns, 1)
        if table.names:
            # The header is the last row that has been consumed. Any rows above it are a title.
            _, names, header = consumed.pop()
            if any("\r" in name for name in names):
                raise cr_only_error(file.name)
            title = "".join(original for *_, original in consumed)
            consumed.clear()
            self._width = max(self._width, len(names))
            yield Entry(1, title + header, (), with_prefix(title, functools.partial(self._write_header, header, names)))
        for text in self._texts(table):
            number, cells, original = consumed.pop()
            self._width = max(self._width, len(cells))
            if cells in ([], [""]) and '"' not in original:
                yield unchanged_entry(number, original)
            else:
                yield Entry(number, original, [text], functools.partial(self._write_row, original, len(cells)))

    def _write_header(self, original: str, names: list[str], *_: list[str]) -> str:
        added = AddedColumns()
        added.avoid(names)
        return self._append_cells(original, len(names), added.names())

    def _write_row(self, original: str, width: int, translations: list[str], flags: list[str]) -> str:
        text = translations[0].replace("\n", line_ending(original))
        if self._formula.match(text):
            text = "'" + text
            flags.append("formula")
        return self._append_cells(original, width, [text, " ".join(flags)])

    def _append_cells(self, original: str, width: int, cells: list[str]) -> str:
        row = original.rstrip("\r\n")
        return row + self._separator * (self._width - width + 1) + self._join_cells(cells) + original[len(row) :]

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return split_csv(file, self.columns)

    def _join_cells(self, cells: list[str]) -> str:
        row = io.StringIO()
        # Readers may drop the spaces that an unquoted cell begins with.
        indented = cells[0].startswith(" ")
        writer = csv.writer(row, delimiter=self._separator, quoting=csv.QUOTE_ALL if indented else csv.QUOTE_MINIMAL)
        writer.writerow(cells)
        return row.getvalue().removesuffix("\r\n")


class Tsv(Csv):
    name, suffixes = "TSV", (".tsv",)
    read = staticmethod(read_tsv)
    _formula = re.compile(f'"?({FORMULA})')  # TSV has no quoting, but spreadsheets still strip quotes.

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return _split_tsv(file)

    def _join_cells(self, cells: list[str]) -> str:
        return "\t".join(re.sub("[\t\r]", " ", cell) for cell in cells)


class TsvWriter:
    """Writes a new TSV file, for `transformer clean`."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.altered_rows = 0  # This counts the rows in which a tab or a line break became a space.

    def write(self, rows: Sequence[Sequence[str]]) -> None:
        if not rows:
            return
        text = _as_tsv(rows)
        if "\r" in text or text.count("\t") + text.count("\n") > len(rows) * len(rows[0]):
            self.altered_rows += sum(any(map(TABS_AND_NEWLINES.search, row)) for row in rows)
            text = _as_tsv([[TABS_AND_NEWLINES.sub(" ", cell) for cell in row] for row in rows])
        with os_errors_for(self._name):
            self._file.write(text.encode())
            self._file.flush()  # A full disk must be noticed before either output replaces its old file.


def _as_tsv(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map("\t".join, rows)) + "\n"

"""CSV and TSV.

Reading splits the lines into cells, and grid.py selects among them. Writing back adds cells to the end of each row: the
translations and their flags.
"""

import csv
import functools
import io
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from transformer.errors import TransformerError
from transformer.formats.base import (
    Entry,
    Format,
    RecordingFile,
    Table,
    bom_to_add,
    line_ending,
    unchanged_entry,
    with_prefix,
)
from transformer.formats.columns import HEAD_ROWS, NO_OPTIONS, ReadOptions, are_numbers
from transformer.formats.grid import SEPARATORS, CellSelector, Row, column_indices
from transformer.formats.lines import MAX_LINE_CHARACTERS, InputFile, check_text, cr_only_error, is_stream
from transformer.terminal import error_excerpt

# The csv module ends a row at a lone CR, so this replaces it during parsing. Decoded text never holds a surrogate.
CR_PLACEHOLDER = "\ud800"
# A spreadsheet would run a cell that begins like this. Some trim the cell first, or accept the full-width signs too.
FORMULA = r"[\t\r]|\s*[=+\-@＝＋－＠]"
TABS_AND_NEWLINES = re.compile(r"[\t\r\n]+")
QUOTED_CELL = re.compile(r'"((?:[^"]++|"")*+)"')
TSV_CELL = re.compile(r'\t("(?:[^"]++|"")*+"(?=\t|\Z)|[^\t]*)')
OPEN_CELL = re.compile(r'"(?:[^"\t]++|"")*+')
# In Chinese dialogue, one speaker's closing mark touches the next one's opening mark. That is no escaped quote.
NEEDS_QUOTING = re.compile(r'[\t\n]|(?<![.!?。！？…])""|""(?!\w)')
MAX_CELL_LINES = 100  # A quoted cell of TSV may run over this many lines.


def read_csv(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    return CellSelector(file, *split_csv(file, columns)).table(columns, count, options)


def read_tsv(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    return CellSelector(file, *_split_tsv(file, columns), is_tsv=True).table(columns, count, options)


def split_csv(file: InputFile, columns: Sequence[str] | None) -> tuple[str, Iterator[Row]]:
    """Return the detected separator and the rows."""
    lines = file.lines()
    head = list(itertools.islice(lines, HEAD_ROWS))
    if head and head[0].lower().startswith("sep=") and len(head[0]) == len("sep=;"):  # Excel writes this hint.
        separator, head[0] = head[0][-1], ""
    else:
        separator = _detect_separator(head, file.name, columns)
    return separator, csv_rows(itertools.chain(head, lines), separator, file.name)


def _split_tsv(file: InputFile, columns: Sequence[str] | None) -> tuple[str, Iterator[Row]]:
    """Return the separator and the rows. A stream with --columns may wait for the answer to each line."""
    return "\t", _tsv_rows(file.lines(), may_read_ahead=not (columns and is_stream(file.path)))


def _tsv_rows(lines: Iterator[str], may_read_ahead: bool) -> Iterator[Row]:
    """A corpus has no quoting, and its sentences often begin with a quotation mark, so the csv module can't read it.

    But Excel and pandas quote a cell that needs it, and R quotes every text. Only such quotes are removed.
    """
    number = 0
    for line in lines:  # Blank lines are no evidence, and there may be any number of them.
        if line.strip():
            lines = itertools.chain([line], lines)
            break
        yield (number := number + 1), line.split("\t")
    ahead = deque(itertools.islice(lines, HEAD_ROWS * may_read_ahead))
    texts = [cell for line in ahead for cell in line.split("\t") if any(map(str.isalpha, cell))]
    all_quoted = len(texts) > 2 and all(map(QUOTED_CELL.fullmatch, texts))
    tabs = ahead[0].count("\t") if ahead else 0
    while (row := ahead.popleft() if ahead else next(lines, None)) is not None:
        number += 1
        if '"' not in row:
            yield number, row.split("\t")
            continue
        while may_read_ahead and OPEN_CELL.fullmatch(last := row.rpartition("\t")[2]):
            ahead.extend(itertools.islice(lines, max(MAX_CELL_LINES - len(ahead), 0)))
            if not (count := _continuation_lines(row, last, ahead, tabs)):
                break
            row = "\n".join([row, *(ahead.popleft() for _ in range(count))])
        cells = row.split("\t")
        # A quotation may begin in a source and end in its target, so only a row that is too wide has a quoted tab.
        if len(cells) > tabs + 1 > 1 and len(joined := TSV_CELL.findall(f"\t{row}")) == tabs + 1:
            cells = joined
        # A program that quotes leaves no quotation mark outside a quoted cell.
        is_quoted = all(QUOTED_CELL.fullmatch(cell) for cell in cells if '"' in cell)
        yield number, [_unquote(cell, all_quoted) for cell in cells] if is_quoted else cells
        number += row.count("\n")


def _continuation_lines(row: str, cell: str, following: Iterable[str], tabs: int) -> int:
    """Count the lines that close a row's last cell, which is quoted. It is 0 if the quotation mark is only text.

    A quotation in a corpus may also close on a later line, but then both lines have the `tabs` of a whole row.
    """
    for count, line in enumerate(following, 1):
        cell += "\n" + line.partition("\t")[0]
        if len(row) + len(cell) > MAX_LINE_CHARACTERS:
            break
        if "\t" in line or not OPEN_CELL.fullmatch(cell):
            are_rows = row.count("\t") == line.count("\t") >= tabs
            return count if QUOTED_CELL.fullmatch(cell) and not are_rows else 0
    return 0


def _unquote(cell: str, all_quoted: bool) -> str:
    match = QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match and (all_quoted or NEEDS_QUOTING.search(match[1])) else cell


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
        if columns and named and any(len(cells) > 1 and column_indices(columns, cells, path) for cells in rows):
            return separator
    best, second = sorted(even_rows, key=lambda separator: -even_rows[separator])[:2]
    if even_rows[best] and even_rows[best] == even_rows[second]:
        raise TransformerError(
            f"{path}: its separator could be the {SEPARATORS[best]} or the {SEPARATORS[second]}. "
            "Add a header, and name it in --columns."
        )
    return best


class Csv(Format):
    name, suffixes, appendable, shardable = "CSV", (".csv",), True, True
    read = staticmethod(read_csv)
    formula = re.compile(FORMULA)

    _separator = ""
    _width = 0  # Shorter rows are padded to the widest one, so that the added cells line up.

    def entries(self) -> Iterator[Entry]:
        file = RecordingFile(self.file.path, self.file.encoding)
        entries = self._row_entries(file)
        for first in entries:
            yield first._replace(write=with_prefix(bom_to_add(file, first.original), first.write))
            yield from entries

    def _row_entries(self, file: RecordingFile) -> Iterator[Entry]:
        self._separator, rows = self._split(file)
        consumed: deque[tuple[int, list[str], str]] = deque()

        def recorded_rows() -> Iterator[Row]:
            for number, cells in rows:
                consumed.append((number, cells, file.take(1 + sum(cell.count("\n") for cell in cells))))
                yield number, cells

        selector = CellSelector(file, self._separator, recorded_rows(), isinstance(self, Tsv))
        table = self._track(selector.table(self.columns, 1, self.read_options))
        if names := selector.header:
            *above, header = (consumed.popleft()[2] for _ in range(selector.rows_before))
            if any("\r" in name for name in names):
                raise cr_only_error(file.name)
            title = "".join(above)
            self._width = max(self._width, len(names))
            self.added_columns.avoid(names)
            yield Entry(1, title + header, (), with_prefix(title, functools.partial(self._write_header, header, names)))
        for texts in table.rows:
            number, cells, original = consumed.popleft()
            self._width = max(self._width, len(cells))
            if cells in ([], [""]) and '"' not in original:
                yield unchanged_entry(number, original)
            else:
                yield Entry(number, original, texts, functools.partial(self._write_row, original, len(cells)))

    def _write_header(self, original: str, names: list[str], *_: list[str]) -> str:
        return self._append_cells(original, len(names), self.added_columns.names())

    def _write_row(self, original: str, width: int, translations: list[str], flags: list[str]) -> str:
        cells = [self.as_text(text.replace("\n", line_ending(original))) for text in translations]
        if any(map(self.formula.match, translations)):
            flags.append("formula")
        return self._append_cells(original, width, [*cells, " ".join(flags)])

    def _append_cells(self, original: str, width: int, cells: list[str]) -> str:
        row = original.rstrip("\r\n")
        padding = self._separator * (self._width - width + 1)
        return row + padding + self.join_cells(cells, self._separator) + original[len(row) :]

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return split_csv(file, self.columns)

    @classmethod
    def as_text(cls, cell: str) -> str:
        """Keep a spreadsheet from running the cell as a formula."""
        return "'" + cell if cls.formula.match(cell) else cell

    @staticmethod
    def join_cells(cells: Sequence[str], separator: str = ",") -> str:
        row = io.StringIO()
        # Readers may drop the spaces that an unquoted cell begins with.
        indented = any(cell.startswith(" ") for cell in cells)
        writer = csv.writer(row, delimiter=separator, quoting=csv.QUOTE_ALL if indented else csv.QUOTE_MINIMAL)
        writer.writerow(cells)
        return row.getvalue().removesuffix("\r\n")


class Tsv(Csv):
    name, suffixes = "TSV", (".tsv",)
    read = staticmethod(read_tsv)
    formula = re.compile(f'"?({FORMULA})')  # We write TSV without quoting, but spreadsheets strip quotes.

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return _split_tsv(file, self.columns)

    @staticmethod
    def join_cells(cells: Sequence[str], separator: str = "\t") -> str:
        return separator.join(TABS_AND_NEWLINES.sub(" ", cell) for cell in cells)

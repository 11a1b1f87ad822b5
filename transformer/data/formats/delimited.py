"""Reads TSV and CSV."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence

from transformer.data.formats.columns import Table, are_numbers, find_name
from transformer.data.lines import check_text, display_name, read_lines
from transformer.errors import TransformerError

FIRST_ROWS = 50  # The header and the separator are looked for in these.
Row = tuple[int, list[str]]  # The line number and the cells.
# The csv module ends a row at a lone CR, so this stands in for it. Decoded text never holds a surrogate.
HIDDEN_CR = "\ud800"


def read_tsv(path: str, columns: Sequence[str] | None, count: int, encoding: str | None) -> Table:
    """TSV has no quoting: sentences often begin with a quotation mark."""
    rows = ((number, line.split("\t")) for number, line in enumerate(read_lines(path, encoding), 1))
    return _select(rows, display_name(path), columns, count, separator="\t")


def read_csv(path: str, columns: Sequence[str] | None, count: int, encoding: str | None) -> Table:
    lines = read_lines(path, encoding)
    first = list(itertools.islice(lines, FIRST_ROWS))
    if first and first[0].lower().startswith("sep=") and len(first[0]) == len("sep=;"):  # Excel's hint.
        separator, first[0] = first[0][-1], ""
    else:
        separator = _separator(first, path, columns)
    return _select(_csv_rows(itertools.chain(first, lines), separator, path), path, columns, count, separator)


def _csv_rows(lines: Iterable[str], separator: str, path: str, strict: bool = True) -> Iterator[Row]:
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
        raise TransformerError(f"{path}, line {number}: not valid CSV ({error}). Check its quotes.") from error


def _separator(lines: list[str], path: str, columns: Sequence[str] | None) -> str:
    """The one that reveals the named header, or else divides the most rows evenly."""
    even_rows = {}
    for separator in ",;\t":
        rows = [cells for _, cells in _csv_rows(lines, separator, path, strict=False)]
        widths = [len(cells) for cells in rows if len(cells) > 1]
        even_rows[separator] = max(map(widths.count, widths), default=0)
        named = columns and not are_numbers(columns)
        if columns and named and any(len(cells) > 1 and _places(columns, cells, path) for cells in rows):
            return separator
    best, second = sorted(even_rows, key=lambda separator: -even_rows[separator])[:2]
    if even_rows[best] and even_rows[best] == even_rows[second]:
        raise TransformerError(
            f"{path}: its separator could be {best!r} or {second!r}. Add a header, and name it in --columns."
        )
    return best


def _places(names: Sequence[str], header: list[str], path: str) -> list[int] | None:
    places = [place for name in names if (place := find_name(name, header, path)) is not None]
    return places if len(places) == len(names) else None


def _select(rows: Iterator[Row], path: str, columns: Sequence[str] | None, count: int, separator: str) -> Table:
    if columns is None or are_numbers(columns):
        numbers = [int(column) for column in columns] if columns else range(1, count + 1)
        if 0 in numbers:
            raise TransformerError("--columns counts from 1.")
        return Table(None, _cells(rows, [number - 1 for number in numbers], path, separator, width=None))
    first: list[str] = []
    for _, cells in itertools.islice(rows, FIRST_ROWS):
        if places := _places(columns, cells, path):
            names = tuple(cells[place].strip() for place in places)
            return Table(names, _cells(rows, places, path, separator, len(cells)))
        first = first if any(first) else cells
    raise TransformerError(
        f"{path}: no header row has {' and '.join(columns)}. Its first row is {str(first)[:200]}. "
        "--columns also takes numbers."
    )


def _cells(
    rows: Iterator[Row], places: list[int], path: str, separator: str, width: int | None
) -> Iterator[tuple[str, ...]]:
    needed = max(places) + 1
    for number, cells in rows:
        if not any(map(str.strip, cells)):
            yield ("",) * len(places)
            continue
        if len(cells) < needed:
            raise TransformerError(
                f"{path}, line {number}: has {len(cells)} of {needed} columns, separated by {separator!r}. "
                "If it is a title, remove it or name the header's columns with --columns."
            )
        if width is None and separator != "\t":
            width = len(cells)
        # A stray separator shifts the cells after it, and would silently pair the wrong text.
        if width is not None and any(map(str.strip, cells[width:])):
            raise TransformerError(
                f"{path}, line {number}: has {len(cells)} columns, but the first row has {width}. "
                f"Is there an unquoted {separator!r} in its text, or a title above the header?"
            )
        yield tuple(cells[place] for place in places)

"""Reads a table of cells, from CSV, TSV or a spreadsheet: finds its header, and selects its columns."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformer.errors import TransformerError
from transformer.formats.base import Table
from transformer.formats.columns import HEAD_ROWS, Column, ColumnChooser, ReadOptions, are_numbers, one_column_error
from transformer.formats.lines import InputFile, check_text, is_stream
from transformer.formats.names import NAME, column_values, find_name, header_evidence
from transformer.terminal import Occurrences, excerpt, excerpts

SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab"}
MAX_TITLE_ROWS = 10  # Unless --columns names it, the header is looked for in this many rows.

Row = tuple[int, list[str]]  # A row is its line number and its cells.


class Value(str):
    """The text of a spreadsheet's number, which other formats can take as a number again."""

    value: Any


def column_indices(names: Sequence[str], header: list[str], path: str) -> list[int] | None:
    indices = [index for name in names if (index := find_name(name, header, path)) is not None]
    return indices if len(indices) == len(names) else None


def has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


class CellSelector:
    """Selects the wanted cells of each row, and counts the rows whose width differs from the first row's."""

    def __init__(self, file: InputFile, separator: str | None, rows: Iterator[Row], is_tsv: bool = False) -> None:
        """A spreadsheet has no separator, and its rows may have any width."""
        self._file, self._path, self._separator, self._rows, self._is_tsv = file, file.name, separator, rows, is_tsv
        self._separator_name = SEPARATORS.get(separator or "", f'"{excerpt(separator or "")}"')
        self.header: list[str] | None = None
        self.rows_before = 0  # The table's rows come after this many, the last of which is the header.
        self._head: list[Row] = []
        self._blanks = 0  # Blank rows at the start are only counted, since there may be any number of them.
        self._cells: list[str] = []
        self._keys: list[str] = []  # These name the cells in a record.
        self._indices: dict[str, int] = {}
        self._skipped: Counter[str] = Counter()
        self._above_header, self._wider, self._narrower = Occurrences(), Occurrences(), Occurrences()
        self._doubts: list[str] = []

    def table(self, columns: Sequence[str] | None, count: int, options: ReadOptions) -> Table:
        """The table has exactly one row for each row of the file after `rows_before`."""
        for row in self._rows:
            if has_text(row[1]):
                self._head.append(row)
                break
            self._blanks += 1
        if not (columns and is_stream(self._file.path)):  # A stream may wait for the answer to its first row.
            self._head += itertools.islice(self._rows, HEAD_ROWS - 1)
        self._find_header(columns, options)
        pairs = count == 2
        chosen = self._choose(columns, pairs, options)
        if self.header:
            keys = [name.strip() for name in self.header]
            self._keys = [
                f"column_{number}" if name in keys[: number - 1] else name for number, name in enumerate(keys, 1)
            ]
        elif not any(column.build for column in chosen):
            roles = ("source", "target") if pairs else ("source",) if len(chosen) == 1 else ()
            numbered = {int(column.name): name for column, name in zip(chosen, roles, strict=False)}
            self._keys = [numbered.get(number, f"column_{number}") for number in range(1, max(numbered, default=0) + 1)]
        names = tuple(column.name for column in chosen) if self.header else None
        return Table(names, self._select(chosen), self._skipped, self._warnings, self._record)

    def _find_header(self, columns: Sequence[str] | None, options: ReadOptions) -> None:
        index = None
        if columns and not are_numbers(columns):
            if (index := self._row_with(columns)) is None:
                found = f"Its first row holds: {excerpts(self._head[0][1])}" if self._head else "It is blank"
                raise TransformerError(
                    f"{self._path}: no header row has {' and '.join(map(excerpt, columns))}. {found}. "
                    "--columns also takes numbers."
                )
        elif options.template and not are_numbers(options.template.fields):
            index = self._row_with(options.template.fields)
        if index is None:
            index = self._detect_header(may_refuse=not columns and not options.template)
        if index is not None:
            for number, cells in self._head[:index]:
                if has_text(cells):
                    self._above_header.add(number)
            self.header, self.rows_before = self._head[index][1], self._blanks + index + 1
            self._head, self._blanks = self._head[index + 1 :], 0

    def _row_with(self, names: Sequence[str]) -> int | None:
        for index in range(HEAD_ROWS):
            self._head += itertools.islice(self._rows, int(index == len(self._head)))
            if index < len(self._head) and column_indices(names, self._head[index][1], self._path):
                return index
        return None

    def _detect_header(self, may_refuse: bool) -> int | None:
        rows = [cells for _, cells in self._head]
        widths = [sum(1 for cell in cells if cell.strip()) for cells in rows]
        evidence = {}
        for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
            # What is above a header is narrower than it, or set apart by a blank row, or names groups of its columns.
            is_grouped = index == 1 and not self._is_tsv and all(NAME.fullmatch(cell) for cell in rows[0] if cell)
            if not index or is_grouped or not widths[index - 1] or max(widths[:index]) < widths[index]:
                found = header_evidence(cells, rows[index + 1 :], headers_are_usual=not self._is_tsv and not index)
                is_title = 2 * widths[index] <= max(widths) and 0 in widths[index : index + 2]
                evidence[index] = 0 if is_title and widths[index] == 1 else found
        best = max(evidence, key=evidence.__getitem__, default=0)
        if evidence.get(best, 0) >= 1:
            return best
        if evidence.get(best) and may_refuse:
            doubt = (
                f"{self._path}, line {self._head[best][0]} ({excerpts(rows[best])}) could be a header or text. "
                "Give --columns with names if it is a header, and with numbers if it is text."
            )
            if not self._is_tsv:
                raise TransformerError(doubt)
            self._doubts.append(f"{doubt} It is read as text.")
        return None

    def _choose(self, columns: Sequence[str] | None, pairs: bool, options: ReadOptions) -> tuple[Column, ...]:
        rows = [cells for _, cells in self._head if has_text(cells)]
        numbers = [int(column) for column in columns] if columns and are_numbers(columns) else []
        if 0 in numbers:
            raise TransformerError("--columns counts from 1.")
        header = [name.strip() for name in self.header or ()]
        width = max(map(len, [header, *rows]))
        if pairs and width == 1 and not options.template:
            raise one_column_error(self._path)
        if self._separator and (header or rows):
            width = len(header) or max(len(rows[0]), 1 + pairs)  # `_select` deals with the wider rows.
        # A column is known by its name, or else by its number.
        self._indices = {
            (name if name and not name.isdecimal() and header.index(name) == index else str(index + 1)): index
            for index, name in enumerate(header + [""] * (max(width, 1 + pairs) - len(header)))
        }
        labels = dict(enumerate(self._indices))
        if columns and not numbers:
            numbers = [index + 1 for index in column_indices(columns, header, self._path) or ()]
        named = [labels.get(number - 1, str(number)) for number in numbers]
        self._indices |= {name: number - 1 for name, number in zip(named, numbers, strict=True)}
        sample = {label: column_values(rows, index) for index, label in labels.items()}
        if header:
            sample = {label: values for label, values in sample.items() if values or not label.isdecimal()} or sample
        chooser = ColumnChooser(self._path, sample, pairs, options, (), bool(header), self._is_tsv and not header)
        chosen = chooser.choose(named)
        self._doubts += chooser.warnings(chosen)
        return chosen

    def _select(self, chosen: Sequence[Column]) -> Iterator[tuple[str, ...]]:
        indices = [self._indices[name] for column in chosen for name in column.fields]
        needed, first, blank = max(indices) + 1, self.header, ("",) * len(chosen)
        is_built = any(column.build for column in chosen)
        yield from itertools.repeat(blank, self._blanks)
        for number, cells in itertools.chain(self._head, self._rows):
            self._cells = cells
            if not (cells and cells[0].strip()) and not has_text(cells):
                yield blank
                continue
            if not self._separator:
                cells = cells + [""] * (needed - len(cells))
            elif len(cells) != len(first := first or cells) or len(cells) < needed:
                self._check_width(number, cells, first, needed)
            selected = self._build(chosen, cells, number) if is_built else tuple(map(cells.__getitem__, indices))
            if not selected[0].strip() and not has_text(selected):
                self._skipped["with text only in other columns"] += 1
            yield selected

    def _build(self, chosen: Sequence[Column], cells: list[str], number: int) -> tuple[str, ...]:
        record, where = dict(zip(self._indices, cells, strict=False)), f"{self._path}, line {number}"
        return tuple(
            check_text(column.build(record, where), where) if column.build else cells[self._indices[column.name]]
            for column in chosen
        )

    def _check_width(self, number: int, cells: list[str], first: list[str], needed: int) -> None:
        if len(cells) < needed:
            raise TransformerError(
                f"{self._path}, line {number}: has {len(cells)} of {needed} columns, with the "
                f"{self._separator_name} as separator. "
                "If it is a title, remove it or name the header's columns with --columns."
            )
        # A stray separator shifts the cells after it, and would silently pair the wrong text.
        if has_text(cells[len(first) :]):
            # Tables of sentences without a header often have a note on only some of their rows.
            if self.header or self._separator != "\t":
                raise TransformerError(
                    f"{self._path}, line {number}: has {len(cells)} columns, but the first row has {len(first)}. "
                    f"Is there an unquoted {self._separator_name} in its text, or a title above the header?"
                )
            self._wider.add(number)
        elif not self.header and has_text(first[len(cells) :]):
            self._narrower.add(number)

    def _record(self) -> dict[str, Any]:
        cells: Sequence[Any] = self._cells
        if len(cells) > len(self._keys):
            self._keys += [f"column_{number}" for number in range(len(self._keys) + 1, len(cells) + 1)]
        if not self._separator:
            cells = [cell.value if isinstance(cell, Value) else cell for cell in cells]
        return dict(zip(self._keys, cells, strict=False))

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
        return self._doubts + warnings

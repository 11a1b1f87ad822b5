"""CSV and TSV: each row gains two cells at its end."""

import csv
import functools
import io
import re
from collections import deque
from collections.abc import Iterator

from transformer.data.formats.delimited import Row, select_cells, split_csv, split_tsv
from transformer.data.formats.line_ends import ends_in_cr
from transformer.data.lines import InputFile
from transformer.decoding.files.kept.entries import Entry, Format, RecordedFile, after, line_end, new_bom, unchanged
from transformer.decoding.files.kept.new_columns import NewColumns

# Some spreadsheets trim a cell first, and those for East Asia also take the full-width signs.
FORMULA = r"[\t\r]|\s*[=+\-@＝＋－＠]"


class Csv(Format):
    name, suffixes, grows, has_shards = "CSV", (".csv",), True, True
    _formula = re.compile(FORMULA)

    def __init__(self, file: InputFile, column: str | None) -> None:
        super().__init__(file, column)
        self._separator = ""
        self._width = 0  # Of the widest row. Others are filled up, so that the new cells make columns.

    def entries(self) -> Iterator[Entry]:
        entries = self._rows()
        for first in entries:
            yield first._replace(write=after(new_bom(self.file, first.original), first.write))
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
            if any("\r" in name for name in names):  # An LF within a cell hid this from the reader.
                raise ends_in_cr(file.name)
            title = "".join(original for *_, original in taken)
            taken.clear()
            self._width = max(self._width, len(names))
            yield Entry(1, title + header, (), after(title, functools.partial(self._header, header, names)))
        for text in self._texts(table):
            number, cells, original = taken.pop()
            self._width = max(self._width, len(cells))
            if cells in ([], [""]) and '"' not in original:
                yield unchanged(number, original)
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
    _formula = re.compile(f'"?({FORMULA})')  # TSV has no quoting, but spreadsheets take quotes off all the same.

    def _split(self, file: InputFile) -> tuple[str, Iterator[Row]]:
        return split_tsv(file)

    def _joined(self, cells: list[str]) -> str:
        return "\t".join(re.sub("[\t\r]", " ", cell) for cell in cells)

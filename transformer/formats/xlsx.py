"""Excel workbooks.

openpyxl reads the cells. Writing back adds cells to the sheets' XML and copies every other part of the file, since
openpyxl would drop charts, pictures and the results of formulas when it saves a workbook.
"""

import contextlib
import functools
import io
import itertools
import json
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from lxml import etree

from transformer.errors import TransformerError
from transformer.formats.base import AddedColumns, Entry, Format, Table
from transformer.formats.columns import HEAD_ROWS, NO_OPTIONS, ReadOptions
from transformer.formats.grid import CellSelector, Row, Value, has_text
from transformer.formats.json import to_json
from transformer.formats.lines import InputFile, check_text
from transformer.terminal import error_excerpt, excerpt, excerpts

# A workbook is held in memory. Each XML element and attribute is a node, and a cell has about five.
MAX_BYTES, MAX_NODES = 200_000_000, 4_000_000
MAX_STYLE_NODES = 400_000  # openpyxl makes a large object of each node outside the sheets and their strings.
MAX_CELLS = 20_000_000  # This includes the empty cells between others, which a file leaves out.
MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767  # These are Excel's own limits.
ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
NEEDS_ESCAPE = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]")


@dataclass
class _Sheet:
    title: str
    part: str  # This is the name of its XML file in the archive.
    selector: CellSelector
    table: Table


def read_xlsx(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    return _join_tables(*_read_sheets(file, _read_archive(file), columns, count, options))


def _read_archive(file: InputFile) -> bytes:
    with file.open_bytes() as binary:
        contents = binary.read(MAX_BYTES + 1)
    too_large = TransformerError(f"{file.name}: is too large to hold in memory. Save it as CSV, or split it.")
    if len(contents) > MAX_BYTES:
        raise too_large
    with _workbook_errors(file), zipfile.ZipFile(io.BytesIO(contents)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise too_large
        nodes: Counter[bool] = Counter()
        for name in archive.namelist():
            if (part := archive.read(name))[:100].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n\t").startswith(b"<"):
                is_styles = name.endswith(("styles.xml", "workbook.xml", ".rels", "[Content_Types].xml"))
                nodes[is_styles] += part.count(b"<") - part.count(b"</") + part.count(b'="') + part.count(b"='")
        if nodes[False] > MAX_NODES or nodes[True] > MAX_STYLE_NODES:
            raise too_large
    return contents


@contextlib.contextmanager
def _workbook_errors(file: InputFile) -> Iterator[None]:
    """openpyxl raises errors of many types for a damaged file, and warns of the features that it doesn't read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (TransformerError, MemoryError):
        raise
    except Exception as error:
        raise TransformerError(
            f"{file.name}: not a valid XLSX workbook, or it has a password ({error_excerpt(error)})."
        ) from error


def _read_sheets(
    file: InputFile, contents: bytes, columns: Sequence[str] | None, count: int, options: ReadOptions
) -> tuple[list[_Sheet], list[str]]:
    """Read the main sheet, and any others that have its columns. Also return a warning that names the rest."""
    import openpyxl  # It is slow to import.

    with _workbook_errors(file):
        workbook = openpyxl.load_workbook(io.BytesIO(contents), read_only=True, data_only=True, keep_links=False)
    results: dict[str, _Sheet | TransformerError] = {}
    sizes = {}
    for sheet in (each for each in workbook.worksheets if each.sheet_state == "visible"):
        rows = _rows(file, sheet)
        head = list(itertools.islice(rows, HEAD_ROWS))
        if size := sum(1 for _, cells in head for cell in cells if cell.strip()):
            sizes[sheet.title] = min(2, max(sum(map(bool, cells)) for _, cells in head)), size
        elif not any(has_text(cells) for _, cells in _rows(file, sheet)):
            continue
        selector = CellSelector(file, None, itertools.chain(head, rows))
        try:
            part = sheet._worksheet_path  # noqa: SLF001 (openpyxl has no public name for it.)
            results[sheet.title] = _Sheet(sheet.title, part, selector, selector.table(columns, count, options))
        except TransformerError as error:
            results[sheet.title] = error
    if not results:
        raise TransformerError(f"{file.name}: has no visible sheet with text.")
    # The main sheet is the largest, so that a sheet of notes is passed over. Named columns also tell the two apart.
    named = [title for title, result in results.items() if columns and isinstance(result, _Sheet)]
    main = results[max(named or results, key=lambda title: sizes.get(title, (0, 0)))]
    if isinstance(main, TransformerError):
        raise main
    sheets = [
        each
        for each in results.values()
        if each is main or (isinstance(each, _Sheet) and main.table.names and each.table.names == main.table.names)
    ]
    unread = [title for title in results if title not in [sheet.title for sheet in sheets]]
    warning = (
        f"{file.name} has sheets without the columns of {excerpt(main.title)}, which are not read: {excerpts(unread)}."
    )
    return sheets, [warning] * bool(unread)


def _rows(file: InputFile, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    values, cells = sheet.iter_rows(values_only=True), 0
    for number in itertools.count(1):
        with _workbook_errors(file):
            row = next(values, None)
        if row is None:
            return
        if (cells := cells + len(row)) > MAX_CELLS or number > MAX_ROWS:
            raise TransformerError(f"{file.name}: its sheet {excerpt(sheet.title)} is too large. Save it as CSV.")
        yield number, ["" if value is None else _cell_text(value, file, number) for value in row]


def _cell_text(value: Any, file: InputFile, number: int) -> str:
    if isinstance(value, str):
        text = ESCAPED.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
        return check_text(text, f"{file.name}, row {number}")
    text = Value(value)
    text.value = value
    return text


def _join_tables(sheets: list[_Sheet], notes: list[str]) -> Table:
    current, skipped = sheets[0].table, Counter[str]()

    def rows() -> Iterator[tuple[str, ...]]:
        nonlocal current
        for sheet in sheets:
            current = sheet.table
            yield from current.rows
            skipped.update(current.skipped)

    def all_warnings() -> list[str]:
        return [*notes, *(warning for sheet in sheets for warning in sheet.table.warnings())]

    return Table(current.names, rows(), skipped, all_warnings, lambda: current.record() if current.record else {})


class Xlsx(Format):
    name, suffixes, assembles, is_text = "XLSX", (".xlsx", ".xlsm"), True, False
    read = staticmethod(read_xlsx)

    def entries(self) -> Iterator[Entry]:
        sheets, notes = _read_sheets(self.file, _read_archive(self.file), self.columns, 1, self.read_options)
        self._track(joined := _join_tables(sheets, notes))
        for sheet in sheets:
            header_row = sheet.selector.rows_before
            if header := sheet.selector.header:
                names = AddedColumns()
                names.sources = self.added_columns.sources
                names.avoid(header)
                yield Entry(header_row, "", (), functools.partial(_write_cells, sheet.part, header_row, names.names()))
            for number, texts in enumerate(sheet.table.rows, header_row + 1):
                if has_text(texts):
                    yield Entry(
                        number, "\0".join(texts), texts, functools.partial(_write_cells, sheet.part, number, None)
                    )
            joined.skipped.update(sheet.table.skipped)

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        added: defaultdict[str, dict[int, list[str]]] = defaultdict(dict)
        for part, number, cells in map(json.loads, written):
            added[part][number] = cells
        with zipfile.ZipFile(io.BytesIO(_read_archive(self.file))) as source, zipfile.ZipFile(output, "w") as copy:
            for member in source.infolist():
                contents = source.read(member)
                if member.filename in added:
                    with _workbook_errors(self.file):
                        contents = _with_cells(contents, added[member.filename], self.file.name)
                copy.writestr(member, contents)


def _write_cells(part: str, number: int, names: list[str] | None, translations: list[str], flags: list[str]) -> str:
    return to_json([part, number, names or [*translations, " ".join(flags)]]) + "\n"


def cell_string(text: str, where: str) -> str:
    """Escape the characters that XML forbids, as Excel does."""
    if len(text) > MAX_CELL_CHARACTERS:
        raise TransformerError(
            f"{where}: has a text of over {MAX_CELL_CHARACTERS:,} characters, which XLSX can't hold."
        )
    return NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _with_cells(xml: bytes, added: dict[int, list[str]], name: str) -> bytes:
    """Add cells of text to the right of the sheet's last value. Such a cell is never a formula or a number."""
    from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter

    sheet = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, no_network=True))
    rows, namespace = sheet.find("{*}sheetData"), sheet.tag.removesuffix("worksheet")

    def columns(row: Any) -> Iterator[tuple[int, Any]]:
        column = 0
        for cell in row.findall("{*}c"):
            yield (column := coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1), cell

    # A merged cell would hide any text that is put under it.
    merged = [coordinate_to_tuple(each.get("ref").split(":")[-1])[1] for each in sheet.iterfind(".//{*}mergeCell")]
    width = max(itertools.chain(merged, (column for row in rows for column, cell in columns(row) if len(cell))))
    number, last = 0, width + max(map(len, added.values()))
    if last > MAX_COLUMNS:
        raise TransformerError(f"{name}: has no room for more columns.")
    for row in rows.iterfind("{*}row"):
        number = int(row.get("r", number + 1))
        row.attrib.pop("spans", None)  # It is an optional hint of the row's width.
        cells = dict(columns(row))
        for column, text in enumerate(added.get(number, ()), width + 1):
            if column not in cells:  # A cell that has only a style is filled, and keeps it.
                cells[column] = etree.Element(namespace + "c")
                row.insert(sorted(cells).index(column), cells[column])
            cells[column].attrib.update({"r": f"{get_column_letter(column)}{number}", "t": "inlineStr"})
            string = etree.SubElement(etree.SubElement(cells[column], namespace + "is"), namespace + "t")
            string.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
            string.text = cell_string(text, f"{name}, row {number}")
    for dimension in sheet.iterfind("{*}dimension"):
        widest = max(column for row in rows for column, _ in columns(row))
        dimension.set("ref", f"A1:{get_column_letter(widest)}{number}")
    return etree.tostring(sheet, xml_declaration=True, encoding="UTF-8", standalone=True)

"""Writes records as a new table in the format that the output's suffix names, and compresses outputs."""

import bz2
import contextlib
import functools
import gzip
import itertools
import json
import lzma
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from transformer.errors import TransformerError
from transformer.files import COMPRESSIONS
from transformer.formats.base import Entry, Format, Reader, added_values, null_fields
from transformer.formats.columns import ReadOptions
from transformer.formats.delimited import Csv, Tsv
from transformer.formats.json import JsonArray, JsonLines, to_json
from transformer.formats.lines import STDIN, InputFile, display_name
from transformer.formats.parquet import ROW_GROUP_SIZE, Parquet, import_parquet
from transformer.formats.xlsx import MAX_ROWS, Xlsx, cell_string
from transformer.iterators import chunked
from transformer.terminal import error_excerpt

TABLE_FORMATS: dict[str, type[Format]] = {
    suffix: kind for kind in (Csv, Tsv, JsonLines, JsonArray, Parquet) for suffix in kind.suffixes
} | {".xlsx": Xlsx}

Fields = dict[str, Any]
Records = Callable[[], Iterator[Fields]]  # A writer may need two passes, the first to find the columns.


def output_suffix(name: str) -> str:
    """The suffix under any compression: ".tsv" for KEPT.TSV.GZ."""
    path = Path(name.lower())
    return Path(path.stem).suffix if is_compressed(name) else path.suffix


def is_compressed(name: str) -> bool:
    return Path(name).suffix.lower() in COMPRESSIONS


@contextlib.contextmanager
def compressing(file: IO[bytes], name: str) -> Iterator[Any]:
    """Compress as the suffix of `name` says. No time is stored, so that the same contents give the same bytes."""
    suffix = Path(name).suffix.lower()
    with contextlib.ExitStack() as stack:
        if suffix == ".zip":
            member = zipfile.ZipInfo(Path(name).stem)
            member.compress_type = zipfile.ZIP_DEFLATED
            yield stack.enter_context(
                stack.enter_context(zipfile.ZipFile(file, "w")).open(member, "w", force_zip64=True)
            )
        elif suffix == ".gz":
            yield stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        else:
            yield (
                stack.enter_context((bz2 if suffix == ".bz2" else lzma).open(file, "wb"))
                if is_compressed(name)
                else file
            )


def check_destination(name: str, input_path: str, option: str = "--output") -> None:
    """Refuse an output that has no folder, or that would overwrite the input."""
    output = Path(name)
    if output.is_dir() or not output.parent.is_dir():
        raise TransformerError(f"{display_name(name)}: {option} must be a file in a folder that exists.")
    with contextlib.suppress(OSError):
        # Standard input may have been redirected from the same file.
        input_status = os.fstat(0) if input_path == STDIN else os.stat(os.path.expanduser(input_path))
        if output.is_file() and os.path.samestat(input_status, output.stat()):
            raise TransformerError(f"{output}: is also the input, which the output would overwrite.")


def check_writable(kind: type[Format], name: str) -> None:
    """Find what would stop the output from being written, before the work that fills it."""
    if not kind.is_text and is_compressed(name):
        raise TransformerError(f"{name}: {kind.name} is compressed already. End the name in {kind.suffixes[0]}.")
    if kind is Parquet:
        import_parquet("Writing Parquet")


def flatten(record: Fields) -> Fields:
    """Give each of the texts in a `translation` object a column of its own."""
    nested = record.get("translation")
    return (
        {name: value for name, value in record.items() if value is not nested} | nested
        if isinstance(nested, dict)
        else record
    )


def cell_text(name: str, value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    is_flags = name.startswith("flags") and isinstance(value, list) and all(isinstance(each, str) for each in value)
    return " ".join(value) if is_flags else to_json(value)


def write_table(
    kind: type[Format],
    records: Records,
    output: IO[bytes],
    name: str,
    first: Sequence[str] = (),
    last: Sequence[str] = (),
    header: bool = True,
    for_spreadsheet: bool = False,
) -> None:
    """The columns named in `first` and `last` go there. `for_spreadsheet` keeps CSV's cells from being formulas."""
    if kind is JsonLines:
        output.writelines(to_json(record).encode() + b"\n" for record in records())
    elif kind is JsonArray:
        separators = itertools.chain([b"\n"], itertools.repeat(b",\n"))
        output.write(b"[")
        output.writelines(
            before + to_json(record).encode() for before, record in zip(separators, records(), strict=False)
        )
        output.write(b"\n]\n")
    elif kind is Parquet:
        _write_parquet(records, output, name)
    else:
        found = dict.fromkeys(column for record in records() for column in flatten(record))
        first = [column for column in first if column in found or not found]
        columns = [*first, *(column for column in found if column not in (*first, *last)), *last]
        rows = ([fields.get(column) for column in columns] for fields in map(flatten, records()))
        all_rows: Iterable[list[Any]] = itertools.chain([columns] * header, rows)
        if issubclass(kind, Csv):
            _write_delimited(kind, columns, all_rows, output, for_spreadsheet)
        else:
            _write_xlsx(columns, all_rows, output, name)


def _write_delimited(
    kind: type[Csv], columns: list[str], rows: Iterable[list[Any]], output: IO[bytes], for_spreadsheet: bool
) -> None:
    for row in rows:
        if for_spreadsheet:
            row = [kind.as_text(value) if isinstance(value, str) else value for value in row]
        output.write(kind.join_cells(list(map(cell_text, columns, row))).encode(errors="backslashreplace") + b"\n")


def _write_xlsx(columns: list[str], rows: Iterable[list[Any]], output: IO[bytes], name: str) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def cell(column: str, value: Any) -> Any:
        # Excel keeps only 15 digits of a number, which would change a long id.
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
            return value
        text = WriteOnlyCell(sheet, cell_string(cell_text(column, value), name))
        text.data_type = "s"  # Otherwise a text that begins with = would be a formula.
        return text

    try:
        for number, row in enumerate(rows, 1):
            if number > MAX_ROWS:
                raise TransformerError(f"{name}: XLSX can't hold more than {MAX_ROWS:,} rows. Name it .csv.")
            sheet.append(list(map(cell, columns, row)))
    finally:
        workbook.save(output)  # This also removes the temporary file that holds the rows.


def _write_parquet(records: Records, output: IO[bytes], name: str) -> None:
    import pyarrow as arrow
    from pyarrow import parquet

    try:
        schemas = [arrow.schema(arrow.infer_type(chunk)) for chunk in chunked(records(), ROW_GROUP_SIZE)]
        schema = arrow.unify_schemas(schemas or [arrow.schema([])], promote_options="permissive")
        with parquet.ParquetWriter(output, schema) as writer:
            for chunk in chunked(records(), ROW_GROUP_SIZE):
                writer.write_table(arrow.Table.from_pylist(chunk, schema))
    except (arrow.ArrowException, OverflowError, UnicodeError) as error:
        raise TransformerError(
            f"{name}: Parquet needs one type for each field ({error_excerpt(error)}). Name it .jsonl."
        ) from error


def spooled_records(spool: IO[bytes]) -> Iterator[Fields]:
    spool.seek(0)
    return map(json.loads, spool)


class Converted(Format):
    """An input that decoding writes as a table of another format. Each record keeps its fields."""

    shardable = True

    def __init__(
        self,
        file: InputFile,
        columns: Sequence[str] | None,
        options: ReadOptions,
        reader: Reader,
        kind: type[Format],
        output: str,
    ) -> None:
        super().__init__(file, columns, options)
        check_writable(kind, output)
        self._reader, self._kind, self._output = reader, kind, output
        self.name = kind.name
        self.appendable, self.assembles, self.is_text = kind is JsonLines, kind is not JsonLines, kind.is_text

    def entries(self) -> Iterator[Entry]:
        table = self._track(self._reader(self.file, self.columns, 1, self.read_options))
        for number, (texts, record) in enumerate(table.with_records(), 1):
            # A blank line of a text file keeps its place, but a table's blank row is not a record.
            if not table.record or any(value not in ("", None) for value in record.values()):
                self.added_columns.avoid(record)
                write = functools.partial(self._write_record, record, null_fields(table, record))
                yield Entry(number, to_json(record), texts, write)

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        records, added = functools.partial(spooled_records, written), self.added_columns.names()
        write_table(self._kind, records, output, self._output, last=added, for_spreadsheet=True)

    def _write_record(self, record: Fields, nulls: list[bool], translations: list[str], flags: list[str]) -> str:
        if issubclass(self._kind, Csv) and any(map(self._kind.formula.match, translations)):
            flags.append("formula")
        added = zip(self.added_columns.names(), added_values(nulls, translations, flags), strict=True)
        return to_json(record | dict(added)) + "\n"

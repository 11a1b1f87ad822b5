"""Which reader a file's suffix calls for."""

from collections.abc import Callable, Iterator, Sequence

from transformer.data.formats.columns import Table
from transformer.data.formats.delimited import read_csv, read_tsv
from transformer.data.formats.json_array import json_array_records
from transformer.data.formats.json_lines import json_lines_records
from transformer.data.formats.parquet import parquet_records
from transformer.data.formats.po import read_po
from transformer.data.formats.records import Record, select_fields
from transformer.data.formats.tmx import read_tmx
from transformer.data.formats.xliff import read_xliff
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

JSON = (".jsonl", ".ndjson", ".json")
PO = (".po", ".pot")
XLIFF = (".xlf", ".xliff")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
Reader = Callable[[InputFile, Sequence[str] | None, int], Table]  # Takes --columns, and how many columns to read.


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

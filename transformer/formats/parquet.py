"""Parquet.

Reading selects text columns. Writing back adds columns for the translations and their flags, and copies the others as
Arrow arrays, so that they keep their types.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from transformer.errors import TransformerError, import_extra
from transformer.formats.base import Entry, Format, Record, Table, added_values, choose_fields, field_table, null_fields
from transformer.formats.columns import HEAD_ROWS, NO_OPTIONS, ReadOptions
from transformer.formats.json import to_json
from transformer.formats.lines import InputFile
from transformer.formats.prompts import CHAT_FIELDS
from transformer.terminal import error_excerpt

ROW_GROUP_SIZE = 16_384
# This maps the codec named in a file's metadata to pyarrow's name for it. Any other codec becomes snappy.
CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


def import_parquet(purpose: str) -> Any:
    return import_extra("pyarrow.parquet", "parquet", purpose)


def read_parquet(
    file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS
) -> Table:
    head = list(itertools.islice(parquet_records(file, batch_size=HEAD_ROWS), HEAD_ROWS))
    chosen, warnings = choose_fields(head, file.name, columns, count, options)
    needed = {name for column in chosen for name in column.fields}
    if head and not needed <= head[0][1].keys():
        needed |= {"translation", "system", *CHAT_FIELDS}  # The chosen texts are nested in one of these.
    return field_table(parquet_records(file, None if options.whole_records else needed), chosen, warnings, options)


def parquet_records(file: InputFile, names: Collection[str] | None = None, batch_size: int = 4096) -> Iterator[Record]:
    """Yield the rows, with only the columns in `names` if it is given."""
    parquet, name = import_parquet("Reading Parquet"), file.name
    with file.open_bytes() as binary:
        try:
            source = parquet.ParquetFile(binary)
            columns = names and [column for column in source.schema_arrow.names if column in names]
            batches = source.iter_batches(batch_size, columns=columns or None)
            rows = itertools.chain.from_iterable(map(_python_rows, batches))
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        except ValueError as error:
            raise TransformerError(f"{name}: not valid Parquet: {error_excerpt(error)}") from error


def _python_rows(batch: Any) -> Iterator[dict[str, Any]]:
    columns = [column.cast(_python_type(column.type)).to_pylist() for column in batch.columns]
    names = batch.schema.names
    return (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


def _python_type(kind: Any) -> Any:
    """Times are read as text, since Python's own types hold neither nanoseconds nor every year."""
    import pyarrow as arrow

    if arrow.types.is_struct(kind):
        return arrow.struct([field.with_type(_python_type(field.type)) for field in kind])
    if arrow.types.is_map(kind):
        return arrow.map_(_python_type(kind.key_type), _python_type(kind.item_type))
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind) or arrow.types.is_fixed_size_list(kind):
        return arrow.large_list(_python_type(kind.value_type))
    return arrow.string() if arrow.types.is_temporal(kind) else kind


class Parquet(Format):
    name, suffixes, assembles, shardable, is_text = "Parquet", (".parquet",), True, True, False
    read = staticmethod(read_parquet)

    def entries(self) -> Iterator[Entry]:
        table = self._track(read_parquet(self.file, self.columns, 1, self.read_options))
        for number, (texts, record) in enumerate(table.with_records(), 1):
            yield Entry(number, "\0".join(texts), texts, functools.partial(_write_cells, null_fields(table, record)))

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        import pyarrow as arrow

        self.added_columns.avoid(column_names(self.file))
        *names, flags = self.added_columns.names()
        added = dict.fromkeys(names, arrow.string()) | {flags: arrow.list_(arrow.string())}
        copy_rows([self.file], output, enumerate(map(json.loads, written), first), added)


def _write_cells(nulls: list[bool], translations: list[str], flags: list[str]) -> str:
    return to_json(added_values(nulls, translations, flags)) + "\n"


def column_names(file: InputFile) -> list[str]:
    return _schema(file).names


def have_one_schema(files: Sequence[InputFile]) -> bool:
    first, *others = map(_schema, files)
    return all(map(first.equals, others))


def _schema(file: InputFile) -> Any:
    with file.open_bytes() as binary:
        return import_parquet("Reading Parquet").read_schema(binary)


def copy_rows(
    files: Sequence[InputFile], output: IO[bytes], rows: Iterable[tuple[int, Sequence[Any]]], added: Mapping[str, Any]
) -> None:
    """Copy some rows, each of which is given by its index and its added cells. `added` has those cells' Arrow types.

    The files have one schema, and their rows are counted as those of one table.
    """
    import pyarrow as arrow
    from pyarrow import parquet

    def all_batches() -> Generator[Any, None, None]:
        for file in files:
            with file.open_bytes() as binary:
                yield from parquet.ParquetFile(binary).iter_batches(batch_size=ROW_GROUP_SIZE)

    with files[0].open_bytes() as binary:
        first = parquet.ParquetFile(binary)
        schema, codec = first.schema_arrow, _codec(first.metadata)
    for name, kind in added.items():
        schema = schema.append(arrow.field(name, kind))
    batch, start, end = None, 0, 0

    def start_of_batch(row: tuple[int, Sequence[Any]]) -> tuple[int, Any]:
        nonlocal batch, start, end
        while row[0] >= end:
            batch = next(batches)
            start, end = end, end + len(batch)
        return start, batch

    with (
        contextlib.closing(all_batches()) as batches,
        parquet.ParquetWriter(output, schema, compression=codec) as writer,
    ):
        for (offset, taken_from), group in itertools.groupby(rows, start_of_batch):
            indices, cells = zip(*group, strict=True)
            columns = taken_from.take([index - offset for index in indices]).columns
            columns += map(arrow.array, zip(*cells, strict=True), added.values())
            writer.write_batch(arrow.record_batch(columns, schema=schema))


def _codec(metadata: Any) -> str:
    name = metadata.row_group(0).column(0).compression if metadata.num_row_groups else ""
    return CODECS.get(name, "snappy")

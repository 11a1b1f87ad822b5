"""Parquet.

Reading selects text columns. Writing back adds two columns, the translation and its flags, and copies the others as
Arrow arrays, so that they keep their types.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from transformer.errors import TransformerError, import_extra
from transformer.formats.base import AddedColumns, Entry, Format, Record, Table, is_null, select_fields
from transformer.formats.lines import InputFile
from transformer.terminal import error_excerpt

ROW_GROUP_SIZE = 16_384
# This maps the codec named in a file's metadata to pyarrow's name for it. Any other codec becomes snappy.
CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


def read_parquet(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_fields(parquet_records(file), file.name, columns, count)


def parquet_records(file: InputFile) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    name = file.name
    with file.open_bytes() as binary:
        try:
            batches = parquet.ParquetFile(binary).iter_batches(batch_size=4096)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        except ValueError as error:
            raise TransformerError(f"{name}: not valid Parquet: {error_excerpt(error)}") from error


class Parquet(Format):
    name, suffixes, shardable, is_text = "Parquet", (".parquet",), True, False
    read = staticmethod(read_parquet)

    def entries(self) -> Iterator[Entry]:
        records, records_copy = itertools.tee(parquet_records(self.file))
        table = select_fields(records, self.file.name, self.columns, 1)
        for number, (text, (_, record)) in enumerate(zip(self._texts(table), records_copy, strict=True), 1):
            null = not table.names or is_null(record, table.names[0])
            yield Entry(number, text, [text], functools.partial(_write_cells, null))

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        import pyarrow as arrow
        from pyarrow import parquet

        with self.file.open_bytes() as binary:
            source, added_columns = parquet.ParquetFile(binary), AddedColumns()
            schema, types = source.schema_arrow, [arrow.string(), arrow.list_(arrow.string())]
            added_columns.avoid(schema.names)
            for name, kind in zip(added_columns.names(), types, strict=True):
                schema = schema.append(arrow.field(name, kind))
            with parquet.ParquetWriter(output, schema, compression=_codec(source.metadata)) as writer:
                for batch in _batches_from(source, first):
                    cells = [json.loads(line) for line in itertools.islice(written, len(batch))]
                    if not cells:
                        break
                    added = map(arrow.array, zip(*cells, strict=True), types)
                    writer.write_batch(arrow.record_batch([*batch[: len(cells)].columns, *added], schema=schema))


def _write_cells(null: bool, translations: list[str], flags: list[str]) -> str:
    """Parquet can't be appended to, so an entry writes its new cells as a line of JSON, which `assemble` reads."""
    return json.dumps([None if null else translations[0], flags], ensure_ascii=False) + "\n"


def _batches_from(source: Any, first: int) -> Iterator[Any]:
    """Yield the record batches from row `first` on."""
    for batch in source.iter_batches(batch_size=ROW_GROUP_SIZE):
        if first < len(batch):
            yield batch[first:]
        first = max(first - len(batch), 0)


def _codec(metadata: Any) -> str:
    name = metadata.row_group(0).column(0).compression if metadata.num_row_groups else ""
    return CODECS.get(name, "snappy")

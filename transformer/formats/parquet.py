"""Parquet."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from transformer.errors import TransformerError, import_extra
from transformer.formats.base import Entry, Format, NewColumns, Record, Table, is_null, select_fields
from transformer.formats.lines import InputFile
from transformer.terminal import error_excerpt

GROUP_ROWS = 16_384
# By the name in a file's metadata. Others get pyarrow's default.
CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


# Reads Parquet.


def parquet_records(file: InputFile) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    name = file.name
    with file.open_bytes() as stored:
        try:
            batches = parquet.ParquetFile(stored).iter_batches(batch_size=4096)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        except ValueError as error:
            raise TransformerError(f"{name}: not valid Parquet: {error_excerpt(error)}") from error


# Parquet: two more columns. The others are copied as Arrow's arrays, so their types stay.


def read_parquet(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_fields(parquet_records(file), file.name, columns, count)


class Parquet(Format):
    name, suffixes, has_shards, is_text = "Parquet", (".parquet",), True, False
    read = staticmethod(read_parquet)

    def entries(self) -> Iterator[Entry]:
        records, again = itertools.tee(parquet_records(self.file))
        table = select_fields(records, self.file.name, self.columns, 1)
        for number, (text, (_, record)) in enumerate(zip(self._texts(table), again, strict=True), 1):
            null = not table.names or is_null(record, table.names[0])
            yield Entry(number, text, [text], functools.partial(_cells, null))

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        import pyarrow as arrow
        from pyarrow import parquet

        with self.file.open_bytes() as stored:
            source, new = parquet.ParquetFile(stored), NewColumns()
            schema, types = source.schema_arrow, [arrow.string(), arrow.list_(arrow.string())]
            new.avoid(schema.names)
            for name, kind in zip(new.names(), types, strict=True):
                schema = schema.append(arrow.field(name, kind))
            with parquet.ParquetWriter(output, schema, compression=_codec(source.metadata)) as writer:
                for batch in _batches_from(source, first):
                    cells = [json.loads(line) for line in itertools.islice(written, len(batch))]
                    if not cells:
                        break
                    added = map(arrow.array, zip(*cells, strict=True), types)
                    writer.write_batch(arrow.record_batch([*batch[: len(cells)].columns, *added], schema=schema))


def _cells(null: bool, translations: list[str], flags: list[str]) -> str:
    return json.dumps([None if null else translations[0], flags], ensure_ascii=False) + "\n"


def _batches_from(source: Any, first: int) -> Iterator[Any]:
    for batch in source.iter_batches(batch_size=GROUP_ROWS):
        if first < len(batch):
            yield batch[first:]
        first = max(first - len(batch), 0)


def _codec(metadata: Any) -> str:
    found = metadata.row_group(0).column(0).compression if metadata.num_row_groups else ""
    return CODECS.get(found, "snappy")

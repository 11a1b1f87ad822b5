"""Reads Parquet."""

import itertools
from collections.abc import Iterator, Sequence

from transformer.data.formats.columns import Table
from transformer.data.formats.records import Record, select_fields
from transformer.data.lines import open_bytes
from transformer.errors import TransformerError, first_line, import_extra


def read_parquet(path: str, columns: Sequence[str] | None, count: int, encoding: str | None) -> Table:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")

    def records() -> Iterator[Record]:
        with open_bytes(path) as file:
            try:
                batches = parquet.ParquetFile(file).iter_batches(batch_size=4096)
                rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
                yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
            except ValueError as error:
                raise TransformerError(f"{path}: not valid Parquet: {first_line(error)}") from error

    return select_fields(records(), path, columns, count)

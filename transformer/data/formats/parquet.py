"""Reads Parquet."""

import itertools
from collections.abc import Iterator

from transformer.data.formats.records import Record
from transformer.data.formats.wording import reason
from transformer.data.lines import InputFile
from transformer.errors import TransformerError, import_extra


def parquet_records(file: InputFile) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    name = file.name
    with file.open_bytes() as stored:
        try:
            batches = parquet.ParquetFile(stored).iter_batches(batch_size=4096)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
        except ValueError as error:
            raise TransformerError(f"{name}: not valid Parquet: {reason(error)}") from error

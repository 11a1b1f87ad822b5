"""Reads JSON Lines and Parquet, whose records are flat or hold a `translation` object."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from transformer.data.columns import Table, choose
from transformer.data.lines import check_text, open_bytes, read_lines
from transformer.errors import TransformerError, first_line, import_extra

Record = tuple[str, dict[str, Any]]  # Where it stands, and its fields. A blank line has none.


def read_json_lines(path: str, columns: Sequence[str] | None, count: int, encoding: str | None) -> Table:
    def records() -> Iterator[Record]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            where = f"{path}, line {number}"
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                raise TransformerError(f"{where}: not valid JSON. Each line must be one object.") from error
            if not isinstance(record, dict):
                raise TransformerError(f"{where}: not a JSON object. Each line must be one object.")
            yield where, record

    return _select(records(), path, columns, count)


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

    return _select(records(), path, columns, count)


def _select(records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int) -> Table:
    head = []
    for where, record in records:
        head.append((where, record))
        if record:
            break
    else:
        return Table(None, iter([("",) * count] * len(head)))
    fields = _fields(head[-1][1])
    names = choose(columns, [name for name in fields if isinstance(fields[name], str | None)], count, path)
    return Table(names, (_texts(*record, names) for record in itertools.chain(head, records)))


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    nested = record.get("translation")
    return nested if isinstance(nested, dict) else record


def _texts(where: str, record: dict[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    fields = _fields(record)
    for name in names:
        if record and not (name in fields and isinstance(fields[name], str | None)):
            raise TransformerError(f"{where}: has no text field {name!r}.")
    return tuple(check_text(fields.get(name) or "", where) for name in names)

"""Reads JSON Lines."""

import json
from collections.abc import Iterator, Sequence

from transformer.data.formats.columns import Table
from transformer.data.formats.records import Record, select_fields
from transformer.data.lines import read_lines
from transformer.errors import TransformerError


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

    return select_fields(records(), path, columns, count)

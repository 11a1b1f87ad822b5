"""Reads JSON Lines."""

import json
from collections.abc import Iterator

from transformer.data.formats.records import Record
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

SHAPES = "Each line must be one object, or else the whole file one array of objects."


def json_lines_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, line in enumerate(file.lines(), 1):
        where = f"{name}, line {number}"
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise TransformerError(f"{where}: not valid JSON by itself. {SHAPES}") from error
        if not isinstance(record, dict):
            raise TransformerError(f"{where}: not a JSON object. {SHAPES}")
        yield where, record

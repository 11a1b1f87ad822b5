"""Takes the chosen fields from records, which are flat or hold a `translation` object."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from transformer.data.formats.columns import Table, choose
from transformer.data.formats.wording import shown
from transformer.data.lines import check_text
from transformer.errors import TransformerError

Record = tuple[str, dict[str, Any]]  # Where it stands, and its fields. A blank line has none.


def select_fields(records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int) -> Table:
    blank = ("",) * count
    leading_blanks = 0
    for first in records:
        if first[1]:
            break
        leading_blanks += 1
    else:
        return Table(None, itertools.repeat(blank, leading_blanks))
    names = choose(columns, text_fields(first[1]), count, path)
    skipped: Counter[str] = Counter()

    def rows() -> Iterator[tuple[str, ...]]:
        yield from itertools.repeat(blank, leading_blanks)
        for where, record in itertools.chain([first], records):
            texts = _texts(where, record, names) if record else blank
            if record and not any(map(str.strip, texts)):
                skipped["with no text in the chosen fields"] += 1
            yield texts

    return Table(names, rows(), skipped)


def text_fields(record: dict[str, Any]) -> list[str]:
    return [name for name, value in _fields(record).items() if isinstance(value, str | None)]


def is_null(record: dict[str, Any], name: str) -> bool:
    return _fields(record)[name] is None


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    nested = record.get("translation")
    return nested if isinstance(nested, dict) else record


def _texts(where: str, record: dict[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    fields = _fields(record)
    for name in names:
        if not (name in fields and isinstance(fields[name], str | None)):
            raise TransformerError(f"{where}: has no text field '{shown(name)}'.")
    return tuple(check_text(fields[name] or "", where) for name in names)

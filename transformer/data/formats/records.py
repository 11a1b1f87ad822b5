"""Takes the chosen fields from records, which are flat or hold a `translation` object."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from transformer.data.formats.columns import Table, choose
from transformer.data.lines import check_text
from transformer.errors import TransformerError

Record = tuple[str, dict[str, Any]]  # Where it stands, and its fields. A blank line has none.


def select_fields(records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int) -> Table:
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

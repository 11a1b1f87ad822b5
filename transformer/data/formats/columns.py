"""Finds the columns that `--columns` means."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformer.errors import TransformerError


class Table(NamedTuple):
    """What every reader gives: the chosen columns' names, if the file has names, and their text by row."""

    names: tuple[str, ...] | None
    rows: Iterator[tuple[str, ...]]


def are_numbers(columns: Sequence[str]) -> bool:
    return all(column.isdecimal() for column in columns)


def find_name(name: str, available: Sequence[str], path: str) -> int | None:
    """Names match in any letter case, and a language matches its one regional tag: zh finds zh-CN."""
    wanted, known = _folded(name), [_folded(other) for other in available]
    found = [place for place, other in enumerate(known) if other == wanted]
    found = found or [place for place, other in enumerate(known) if other.partition("-")[0] == wanted]
    if len(found) > 1:
        choices = " or ".join(available[place] for place in found)
        raise TransformerError(f"{path}: --columns {name} could mean {choices}. Be exact, or use numbers.")
    return found[0] if found else None


def choose(columns: Sequence[str] | None, available: Sequence[str], count: int, path: str) -> tuple[str, ...]:
    """The `count` fields to read from a file whose fields have names."""
    listed = ", ".join(available) or "none"
    if columns is None:
        if len(available) < count or len(available) > 2:
            raise TransformerError(f"{path}: its text fields are {listed}. Choose {count} with --columns.")
        return tuple(available[:count])
    chosen = []
    for column in columns:
        place = int(column) - 1 if column.isdecimal() else find_name(column, available, path)
        if place is None or not 0 <= place < len(available):
            raise TransformerError(f"{path}: has no column {column}. Its text fields are {listed}.")
        chosen.append(available[place])
    return tuple(chosen)


def _folded(name: str) -> str:
    return name.strip().casefold().replace("_", "-")

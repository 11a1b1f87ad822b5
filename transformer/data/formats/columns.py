"""The table that every reader gives, and the columns that `--columns` means."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from transformer.data.formats.wording import listed, shown
from transformer.errors import TransformerError


@dataclass(frozen=True)
class Table:
    """The chosen columns of a file. `skipped` and `warnings` are complete once `rows` is exhausted."""

    names: tuple[str, ...] | None
    """The chosen columns' names, if the file has names."""
    rows: Iterator[tuple[str, ...]]
    """Their text, for each row or unit of the file. One that was skipped is blank."""
    skipped: Counter[str] = field(default_factory=Counter)
    """How many were skipped, by a reason that reads well after "skipped 3"."""
    warnings: Callable[[], list[str]] = field(default=list)
    """Gives whole sentences about what may have been misread or was left out."""

    def remarks(self, name: str) -> list[str]:
        """Both, as lines for the user."""
        skipped = [f"{name}: skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        return [f"Warning: {remark}" for remark in (*skipped, *self.warnings())]


def are_numbers(columns: Sequence[str]) -> bool:
    return all(column.isdecimal() for column in columns)


def folded(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def find_name(name: str, available: Sequence[str], path: str) -> int | None:
    """Names match in any letter case, and a language matches its one regional tag: zh finds zh-CN."""
    wanted, known = folded(name), [folded(other) for other in available]
    found = [place for place, other in enumerate(known) if other == wanted]
    found = found or [place for place, other in enumerate(known) if other.partition("-")[0] == wanted]
    if len(found) > 1:
        raise ambiguous(name, [available[place] for place in found], path)
    return found[0] if found else None


def choose(columns: Sequence[str] | None, available: Sequence[str], count: int, path: str) -> tuple[str, ...]:
    """The `count` fields to read from a file whose fields have names."""
    if columns is None:
        if len(available) < count or len(available) > 2:
            raise TransformerError(f"{path}: its text fields are {listed(available)}. Choose {count} with --columns.")
        return tuple(available[:count])
    chosen = []
    for column in columns:
        place = int(column) - 1 if column.isdecimal() else find_name(column, available, path)
        if place is None or not 0 <= place < len(available):
            raise no_column(column, available, path)
        chosen.append(available[place])
    return tuple(chosen)


def no_column(column: str, available: Sequence[str], path: str) -> TransformerError:
    return TransformerError(f"{path}: has no column {shown(column)}. Its text fields are {listed(available)}.")


def ambiguous(column: str, candidates: Sequence[str], where: str) -> TransformerError:
    choices = " or ".join(map(shown, candidates))
    return TransformerError(f"{where}: --columns {shown(column)} could mean {choices}. Be exact, or use numbers.")

"""Tells a file whose lines end in CR from a line that happens to hold a CR."""

import itertools
from collections.abc import Iterator

from transformer.errors import TransformerError

LINES_AHEAD = 20  # A line that is followed by so many blank ones counts as the last.


def ends_in_cr(name: str) -> TransformerError:
    return TransformerError(f"{name}: its lines end in CR alone. Save it with LF or CRLF.")


def refuse_cr_ends(lines: Iterator[str], name: str) -> Iterator[str]:
    """The same lines. Editors add a last LF to a file of CR line ends, which makes all of it one line."""
    for line in lines:
        if not line.strip():
            yield line
            continue
        ahead = []
        if _could_be_several(line):
            ahead = _up_to_text(lines)
            if not any(map(str.strip, ahead)):
                raise ends_in_cr(name)
        lines = itertools.chain([line], ahead, lines)
        break
    for line in lines:
        if "\r" in line and _is_several_rows(line):
            raise ends_in_cr(name)
        yield line


def _parts(line: str) -> list[str]:
    return [part for part in line.split("\r") if part.strip()]


def _could_be_several(line: str) -> bool:
    parts = _parts(line)
    if len(parts) != 2:
        return len(parts) > 2
    # If only one half has a separator, the CR is within a cell.
    first, second = (any(separator in part for separator in "\t,;") for part in parts)
    return first == second


def _is_several_rows(line: str) -> bool:
    """True of a table with CR line ends that was joined to another file."""
    parts = _parts(line)
    return len(parts) > 2 and all("\t" in part.strip() for part in parts)


def _up_to_text(lines: Iterator[str]) -> list[str]:
    taken = []
    for line in itertools.islice(lines, LINES_AHEAD):
        taken.append(line)
        if line.strip():
            break
    return taken

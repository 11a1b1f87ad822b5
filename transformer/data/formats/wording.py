"""Puts text from a user's file into messages, where it must not be able to drive the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transformer.errors import first_line
from transformer.terminal import escaped

MAX_CHARACTERS = 80
MAX_LISTED = 10
MAX_LINE_NUMBERS = 5


def shown(text: str) -> str:
    """Escaped, and cut short if it is long."""
    return escaped(text[:MAX_CHARACTERS]) + ("…" if len(text) > MAX_CHARACTERS else "")


def listed(texts: Sequence[str]) -> str:
    more = ", …" if len(texts) > MAX_LISTED else ""
    return ", ".join(map(shown, texts[:MAX_LISTED])) + more if texts else "none"


def reason(error: BaseException) -> str:
    """A library's error, which may quote the file."""
    return escaped(first_line(error))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


@dataclass
class Occurrences:
    """How often something was found in a file, and the first lines where."""

    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first_lines) < MAX_LINE_NUMBERS:
            self.first_lines.append(line)

    def describe(self, noun: str, quality: str) -> str:
        """As in "2 rows wider than the first (lines 4, 9)"."""
        numbers = ", ".join(map(str, self.first_lines)) + (", …" if self.count > len(self.first_lines) else "")
        return f"{counted(self.count, noun)} {quality} ({'line' if self.count == 1 else 'lines'} {numbers})"

"""What the formats share. An entry is a stretch of the input, such as a row, a message or a cue."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

from transformer.data.formats.columns import Table
from transformer.data.formats.wording import counted
from transformer.data.lines import MAX_LINE_CHARACTERS, InputFile

BOM = "\ufeff"
FLAGS_LABEL = "transformer flags:"  # In the formats that have comments.
# Takes the translations of an entry's texts, and their flags, to which it may add. Gives the entry's output.
Write = Callable[[list[str], list[str]], str]


class Entry(NamedTuple):
    line: int
    """Where it begins in the input, counting from 1."""
    original: str
    texts: Sequence[str]
    """To be translated. Each may have several lines, or none."""
    write: Write


class Edit(NamedTuple):
    """An entry, by its place in a text that is held whole."""

    start: int
    end: int
    texts: Sequence[str]
    write: Write


class Format:
    """One input file. Unless it is a stream, its entries are read through once before any is written."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """That an output in this format may have."""
    grows: ClassVar[bool] = False
    """Whether the first entries of an output are a valid file by themselves."""
    has_columns: ClassVar[bool] = True
    has_shards: ClassVar[bool] = False
    is_text: ClassVar[bool] = True

    def __init__(self, file: InputFile, column: str | None) -> None:
        self.file, self.columns = file, [column] if column else None
        self.target_language: str | None = None  # Known once the model is loaded.
        self._first_table: Table | None = None

    def entries(self) -> Iterator[Entry]:
        raise NotImplementedError

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The caller's options of decoding, with any that the format needs."""
        return given

    def remarks(self) -> list[str]:
        """Lines for the user, once the entries have been read."""
        if not (table := self._first_table):
            return []
        # What a reader calls skipped is still in this output.
        blank = [
            f"{self.file.name} has {counted(count, 'row')} {reason}, and so no translation."
            for reason, count in table.skipped.items()
        ]
        return blank + [f"Warning: {warning}" for warning in table.warnings()]

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        """Make the output from what the entries wrote. `first` counts those that belong to earlier shards."""
        shutil.copyfileobj(written, output)

    def _texts(self, table: Table) -> Iterator[str]:
        self._first_table = self._first_table or table  # A shard's second reading stops early.
        return (text for (text,) in table.rows)


@dataclass(frozen=True)
class RecordedFile(InputFile):
    """Keeps the lines that a reader takes from it as they were, with their ends and any BOM."""

    originals: deque[str] = field(default_factory=deque)

    def pieces(self, size: int) -> Iterator[str]:
        for piece in super().pieces(size):
            self.originals.append(piece)
            yield piece

    def take(self, lines: int) -> str:
        return "".join(self.originals.popleft() for _ in range(lines))


def whole_text(file: InputFile) -> str:
    return "".join(file.pieces(MAX_LINE_CHARACTERS))


def unchanged(line: int, original: str) -> Entry:
    return Entry(line, original, (), lambda *_: original)


def edited(text: str, edits: Iterable[Edit]) -> Iterator[Entry]:
    """The entries of a whole text. Each takes along what lies between it and the one before."""
    done, line = 0, 1
    for start, end, texts, write in edits:
        line += text.count("\n", done, start)
        yield Entry(line, text[done:end], texts, after(text[done:start], write))
        done, line = end, line + text.count("\n", start, end)
    yield unchanged(line, text[done:])


def after(before: str, write: Write) -> Write:
    return lambda translations, flags: before + write(translations, flags)


def line_end(text: str) -> str:
    """That of its first line."""
    place = text.find("\n")
    return "\r\n" if place > 0 and text[place - 1] == "\r" else "\n"


def new_bom(file: InputFile, opening: str) -> str:
    """Spreadsheets and players take a file without a BOM to be in the old encoding, but the output is UTF-8."""
    return BOM if file.encoding and not opening.startswith(BOM) else ""

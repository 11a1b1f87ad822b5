"""What the formats share."""

import itertools
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.lines import MAX_LINE_CHARACTERS, InputFile, check_text
from transformer.terminal import excerpt, excerpts, plural

Record = tuple[str, dict[str, Any]]  # Where it stands, and its fields. A blank line has none.

BOM = "\ufeff"
FLAGS_LABEL = "transformer flags:"  # In the formats that have comments.
# Takes the translations of an entry's texts, and their flags, to which it may add. Gives the entry's output.
Write = Callable[[list[str], list[str]], str]

NAMES = ("translation", "flags")


# The table that every reader gives, and the columns that `--columns` means.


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


def fold_name(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def find_name(name: str, available: Sequence[str], path: str) -> int | None:
    """Names match in any letter case, and a language matches its one regional tag: zh finds zh-CN."""
    wanted, known = fold_name(name), [fold_name(other) for other in available]
    found = [place for place, other in enumerate(known) if other == wanted]
    found = found or [place for place, other in enumerate(known) if other.partition("-")[0] == wanted]
    if len(found) > 1:
        raise ambiguous(name, [available[place] for place in found], path)
    return found[0] if found else None


def choose_columns(columns: Sequence[str] | None, available: Sequence[str], count: int, path: str) -> tuple[str, ...]:
    """The `count` fields to read from a file whose fields have names."""
    if columns is None:
        if len(available) < count or len(available) > 2:
            raise TransformerError(f"{path}: its text fields are {excerpts(available)}. Choose {count} with --columns.")
        return tuple(available[:count])
    chosen = []
    for column in columns:
        place = int(column) - 1 if column.isdecimal() else find_name(column, available, path)
        if place is None or not 0 <= place < len(available):
            raise no_column(column, available, path)
        chosen.append(available[place])
    return tuple(chosen)


def no_column(column: str, available: Sequence[str], path: str) -> TransformerError:
    return TransformerError(f"{path}: has no column {excerpt(column)}. Its text fields are {excerpts(available)}.")


def ambiguous(column: str, candidates: Sequence[str], where: str) -> TransformerError:
    choices = " or ".join(map(excerpt, candidates))
    return TransformerError(f"{where}: --columns {excerpt(column)} could mean {choices}. Be exact, or use numbers.")


# Takes the chosen fields from records, which are flat or hold a `translation` object.


def select_fields(records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int) -> Table:
    blank = ("",) * count
    leading_blanks = 0
    for first in records:
        if first[1]:
            break
        leading_blanks += 1
    else:
        return Table(None, itertools.repeat(blank, leading_blanks))
    names = choose_columns(columns, text_fields(first[1]), count, path)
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
            raise TransformerError(f"{where}: has no text field '{excerpt(name)}'.")
    return tuple(check_text(fields[name] or "", where) for name in names)


# What the formats share. An entry is a stretch of the input, such as a row, a message or a cue.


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


Reader = Callable[[InputFile, Sequence[str] | None, int], Table]  # It takes --columns, and how many columns to read.


class Format:
    """A file format. `read` gives a file's texts, for training, cleaning and plain decoding.

    An instance is one input file that `--keep-format` writes back: `entries` gives its parts, each of which knows how
    to write itself with the translations in place. Text formats are edited and not serialised again, so everything
    that is not translated stays exactly as it was.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """That an output in this format may have."""
    read: ClassVar["staticmethod[[InputFile, Sequence[str] | None, int], Table] | None"] = None
    """None if the format has no columns to choose from, so that the file is read as plain lines."""
    writable: ClassVar[bool] = True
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
            f"{self.file.name} has {plural(count, 'row')} {reason}, and so no translation."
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


def unchanged_entry(line: int, original: str) -> Entry:
    return Entry(line, original, (), lambda *_: original)


def entries_from_edits(text: str, edits: Iterable[Edit]) -> Iterator[Entry]:
    """The entries of a whole text. Each takes along what lies between it and the one before."""
    done, line = 0, 1
    for start, end, texts, write in edits:
        line += text.count("\n", done, start)
        yield Entry(line, text[done:end], texts, with_prefix(text[done:start], write))
        done, line = end, line + text.count("\n", start, end)
    yield unchanged_entry(line, text[done:])


def with_prefix(before: str, write: Write) -> Write:
    return lambda translations, flags: before + write(translations, flags)


def line_end(text: str) -> str:
    """That of its first line."""
    place = text.find("\n")
    return "\r\n" if place > 0 and text[place - 1] == "\r" else "\n"


def new_bom(file: InputFile, opening: str) -> str:
    """Spreadsheets and players take a file without a BOM to be in the old encoding, but the output is UTF-8."""
    return BOM if file.encoding and not opening.startswith(BOM) else ""


# Names the two columns that a table gains.


class NewColumns:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def avoid(self, names: Iterable[str]) -> None:
        """Databases and --columns take no notice of letter case."""
        folded = (name.strip().casefold() for name in names)
        self._taken |= {name for name in folded if name.startswith(NAMES)}

    def names(self) -> list[str]:
        """Both get the same number, if either needs one."""
        numbered = ([f"{name}_{number}" for name in NAMES] for number in itertools.count(2))
        return next(names for names in itertools.chain([list(NAMES)], numbered) if self._taken.isdisjoint(names))

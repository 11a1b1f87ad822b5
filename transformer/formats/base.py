"""The types that all formats share, and helpers for selecting columns and for writing a file back.

A file can be read in two ways. Training, cleaning and plain decoding need only its texts, and get a `Table`.
`decode --keep-format` needs the rest of the file too, and gets a sequence of `Entry`.
"""

import itertools
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.lines import BOM, MAX_LINE_CHARACTERS, InputFile, check_text
from transformer.terminal import excerpt, excerpts, plural

FLAGS_LABEL = "transformer flags:"  # In formats that have comments, this begins the comment with an entry's flags.
ADDED_COLUMNS = ("translation", "flags")

# A JSON object or a Parquet row: its location for messages, and its fields. A blank line has no fields.
Record = tuple[str, dict[str, Any]]
# A reader takes the file, the value of --columns, and the number of columns to read.
Reader = Callable[[InputFile, Sequence[str] | None, int], "Table"]
# A writer takes the translations of an entry's texts and their flags, and returns the output. It may append flags.
Writer = Callable[[list[str], list[str]], str]


@dataclass(frozen=True)
class Table:
    """The selected columns of an input file, whatever its format, as a lazy stream of rows.

    A row is a line, a JSON object, a translation unit or a gettext message. `skipped` and `warnings` are complete only
    once `rows` is exhausted.
    """

    names: tuple[str, ...] | None
    """The names of the columns, if the file has any."""
    rows: Iterator[tuple[str, ...]]
    """One text for each column. A skipped row is yielded as empty texts, so that later rows keep their numbers."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of skipped rows for each reason. A reason is worded to follow "skipped 3"."""
    warnings: Callable[[], list[str]] = field(default=list)
    """Returns sentences about what may have been misread or was left out."""

    def notes(self, name: str) -> list[str]:
        """Return the skip counts and the warnings as lines to print. `name` is the name of the file."""
        skipped = [f"{name}: skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        return [f"Warning: {warning}" for warning in (*skipped, *self.warnings())]


class Entry(NamedTuple):
    """A part of the input, such as a row, a message or a subtitle cue. Each writes its own part of the output."""

    line: int
    """The line of the input where it begins, counting from 1."""
    original: str
    """The entry as it is in the input. A checksum of it shows whether the file changes during decoding."""
    texts: Sequence[str]
    """The texts to translate. Each may have several lines, or be empty."""
    write: Writer


class Edit(NamedTuple):
    """An entry that is given by its character offsets, for the formats that hold the whole file in memory."""

    start: int
    end: int
    texts: Sequence[str]
    write: Writer


class Format:
    """A file format. The static method `read` returns a file's texts as a Table.

    An instance is one input file that `--keep-format` writes back. Text formats are edited in place and not serialised
    again, so everything that is not translated stays exactly as it was.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """The suffixes that a file in this format may have."""
    read: ClassVar["staticmethod[[InputFile, Sequence[str] | None, int], Table] | None"] = None
    """The reader, or None if the file is read as plain lines."""
    writable: ClassVar[bool] = True
    appendable: ClassVar[bool] = False
    """Whether the output is a valid file after every entry, so that it can be appended to or streamed."""
    has_columns: ClassVar[bool] = True
    shardable: ClassVar[bool] = False
    """Whether --shard can split the file."""
    is_text: ClassVar[bool] = True

    def __init__(self, file: InputFile, column: str | None) -> None:
        self.file, self.columns = file, [column] if column else None
        self.target_language: str | None = None  # The caller sets it once the model is loaded.
        self._first_table: Table | None = None

    def entries(self) -> Iterator[Entry]:
        raise NotImplementedError

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the caller's decoding options, plus any that the format needs."""
        return overrides

    def notes(self) -> list[str]:
        """Return the lines to print after the entries have been read."""
        if not (table := self._first_table):
            return []
        # A row that the reader skips is still written to this output, so the wording differs from Table's.
        blank = [
            f"{self.file.name} has {plural(count, 'row')} {reason}, and so no translation."
            for reason, count in table.skipped.items()
        ]
        return blank + [f"Warning: {warning}" for warning in table.warnings()]

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        """Build the output file from what the entries wrote. `first` is the number of entries in earlier shards."""
        shutil.copyfileobj(written, output)

    def _texts(self, table: Table) -> Iterator[str]:
        self._first_table = self._first_table or table  # The second pass may stop early, at the end of a shard.
        return (text for (text,) in table.rows)


def are_numbers(columns: Sequence[str]) -> bool:
    return all(column.isdecimal() for column in columns)


def normalize_name(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def find_name(name: str, available: Sequence[str], path: str) -> int | None:
    """Return the index of a column. Case is ignored, and a language matches its one regional tag: zh finds zh-CN."""
    wanted, names = normalize_name(name), [normalize_name(other) for other in available]
    matches = [index for index, other in enumerate(names) if other == wanted]
    matches = matches or [index for index, other in enumerate(names) if other.partition("-")[0] == wanted]
    if len(matches) > 1:
        raise ambiguous_column_error(name, [available[index] for index in matches], path)
    return matches[0] if matches else None


def choose_columns(columns: Sequence[str] | None, available: Sequence[str], count: int, path: str) -> tuple[str, ...]:
    """Resolve --columns, which holds names or numbers, to the names of `count` fields."""
    if columns is None:
        if len(available) < count or len(available) > 2:
            raise TransformerError(f"{path}: its text fields are {excerpts(available)}. Choose {count} with --columns.")
        return tuple(available[:count])
    selected = []
    for column in columns:
        index = int(column) - 1 if column.isdecimal() else find_name(column, available, path)
        if index is None or not 0 <= index < len(available):
            raise no_column_error(column, available, path)
        selected.append(available[index])
    return tuple(selected)


def no_column_error(column: str, available: Sequence[str], path: str) -> TransformerError:
    return TransformerError(f"{path}: has no column {excerpt(column)}. Its text fields are {excerpts(available)}.")


def ambiguous_column_error(column: str, candidates: Sequence[str], where: str) -> TransformerError:
    choices = " or ".join(map(excerpt, candidates))
    return TransformerError(f"{where}: --columns {excerpt(column)} could mean {choices}. Be exact, or use numbers.")


def select_fields(records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int) -> Table:
    """Make a Table from JSON or Parquet records. The first record that is not blank decides which fields exist."""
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
            texts = _field_texts(where, record, names) if record else blank
            if record and not any(map(str.strip, texts)):
                skipped["with no text in the chosen fields"] += 1
            yield texts

    return Table(names, rows(), skipped)


def text_fields(record: dict[str, Any]) -> list[str]:
    return [name for name, value in _unnest(record).items() if isinstance(value, str | None)]


def is_null(record: dict[str, Any], name: str) -> bool:
    return _unnest(record)[name] is None


def _unnest(record: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face's translation datasets nest their texts in a `translation` object."""
    nested = record.get("translation")
    return nested if isinstance(nested, dict) else record


def _field_texts(where: str, record: dict[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    fields = _unnest(record)
    for name in names:
        if not (name in fields and isinstance(fields[name], str | None)):
            raise TransformerError(f"{where}: has no text field '{excerpt(name)}'.")
    return tuple(check_text(fields[name] or "", where) for name in names)


@dataclass(frozen=True)
class RecordingFile(InputFile):
    """Records the raw lines that a reader consumes, with their line endings and any BOM, to write them back."""

    raw_lines: deque[str] = field(default_factory=deque)

    def read_chunks(self, size: int) -> Iterator[str]:
        for chunk in super().read_chunks(size):
            self.raw_lines.append(chunk)
            yield chunk

    def take(self, lines: int) -> str:
        return "".join(self.raw_lines.popleft() for _ in range(lines))


class AddedColumns:
    """Names the two columns that `--keep-format` adds to a table, so that they don't clash with its own."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def avoid(self, names: Iterable[str]) -> None:
        """Mark these names as used. Case is ignored, as it is by databases and by --columns."""
        folded = (name.strip().casefold() for name in names)
        self._used |= {name for name in folded if name.startswith(ADDED_COLUMNS)}

    def names(self) -> list[str]:
        """Return the two names. If either is in use, both get the same number, as in translation_2 and flags_2."""
        numbered = ([f"{name}_{number}" for name in ADDED_COLUMNS] for number in itertools.count(2))
        return next(names for names in itertools.chain([list(ADDED_COLUMNS)], numbered) if self._used.isdisjoint(names))


def read_text(file: InputFile) -> str:
    return "".join(file.read_chunks(MAX_LINE_CHARACTERS))


def unchanged_entry(line: int, original: str) -> Entry:
    return Entry(line, original, (), lambda *_: original)


def entries_from_edits(text: str, edits: Iterable[Edit]) -> Iterator[Entry]:
    """Turn sorted edits into entries. Each entry also writes the unchanged text that comes before it."""
    position, line = 0, 1
    for start, end, texts, write in edits:
        line += text.count("\n", position, start)
        yield Entry(line, text[position:end], texts, with_prefix(text[position:start], write))
        position, line = end, line + text.count("\n", start, end)
    yield unchanged_entry(line, text[position:])


def with_prefix(prefix: str, write: Writer) -> Writer:
    return lambda translations, flags: prefix + write(translations, flags)


def line_ending(text: str) -> str:
    """Return the line ending that the first line uses."""
    index = text.find("\n")
    return "\r\n" if index > 0 and text[index - 1] == "\r" else "\n"


def bom_to_add(file: InputFile, opening: str) -> str:
    """The output is UTF-8. If the input was not, spreadsheets and media players need a BOM to notice the change."""
    return BOM if file.encoding and not opening.startswith(BOM) else ""

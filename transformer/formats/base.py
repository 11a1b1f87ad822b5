"""The types that all formats share, and helpers for selecting the fields of records and for writing a file back.

A file can be read in two ways. Training, cleaning and decoding to plain lines need only its texts, and get a `Table`.
Decoding to the input's own format needs the rest of the file too, and gets a sequence of `Entry`.
"""

import itertools
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple, Protocol

from transformer.errors import TransformerError
from transformer.formats.columns import HEAD_ROWS, NO_OPTIONS, Column, ColumnChooser, ReadOptions, choose_columns
from transformer.formats.lines import BOM, InputFile, check_text
from transformer.formats.names import normalize_name
from transformer.formats.prompts import chat_fields
from transformer.terminal import excerpt, plural

FLAGS_LABEL = "transformer flags:"  # In formats that have comments, this begins the comment with an entry's flags.

# A JSON object or a Parquet row: its location for messages, and its fields. A blank line has no fields.
Record = tuple[str, dict[str, Any]]
# A writer takes the translations of an entry's texts and their flags, and returns the output. It may append flags.
Writer = Callable[[list[str], list[str]], str]


class Reader(Protocol):
    def __call__(
        self, file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = ...
    ) -> "Table":
        """`columns` is the value of --columns. `count` is 2 for pairs, and 1 for any number of columns of sources."""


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
    record: Callable[[], dict[str, Any]] | None = None
    """Returns every field of the row that was yielded last. It is None if a row holds nothing but its texts."""

    def notes(self, name: str) -> list[str]:
        """Return the skip counts and the warnings as lines to print. `name` is the name of the file."""
        skipped = [f"{name}: skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        return [f"Warning: {warning}" for warning in (*skipped, *self.warnings())]

    def with_records(self) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
        """Yield each row with all its fields."""
        if record := self.record:
            return ((row, record()) for row in self.rows)
        return ((row, dict(zip(self.names or ("source", "target"), row, strict=False))) for row in self.rows)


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

    An instance is one input file that decoding writes back. Text formats are edited in place and not serialised again,
    so everything that is not translated stays exactly as it was.
    """

    name: str
    suffixes: ClassVar[tuple[str, ...]]
    """The suffixes that a file in this format may have."""
    read: ClassVar[Reader | None] = None
    """The reader, or None for a document that is not a table."""
    writable: ClassVar[bool] = True
    appendable = False
    """Whether the output is a valid file after every entry, so that it can be appended to or streamed."""
    assembles = False
    """Whether entries write lines of JSON, from which `assemble` makes the output."""
    shardable = False
    """Whether --shard can split the file."""
    is_text = True
    depends_on_task = False
    """Whether the task decides what the entries are."""

    def __init__(self, file: InputFile, columns: Sequence[str] | None, options: ReadOptions = NO_OPTIONS) -> None:
        self.file, self.columns, self.read_options = file, columns, options
        self.target_language: str | None = None  # The caller sets it once the model is loaded.
        self.first_table: Table | None = None
        self.added_columns = AddedColumns()

    def entries(self) -> Iterator[Entry]:
        raise NotImplementedError

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the caller's decoding options, plus any that the format needs."""
        return overrides

    def notes(self) -> list[str]:
        """Return the lines to print after the entries have been read."""
        if not (table := self.first_table):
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

    def _track(self, table: Table) -> Table:
        self.first_table = self.first_table or table  # The second pass may stop early, at the end of a shard.
        if self.columns and len(self.columns) > 1 and not self.read_options.explicit_template:
            self.added_columns.sources = table.names or [f"column_{number}" for number in self.columns]
        return table

    def _refuse_columns(self) -> None:
        self.read_options.refuse_template(self.file.name, self.name)
        if self.columns:
            raise TransformerError(f"{self.file.name}: {self.name} has no columns. Leave out --columns.")


def select_fields(
    records: Iterator[Record], path: str, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS
) -> Table:
    """Make a Table from JSON or Parquet records. The fields are those of the first record, or of most."""
    blanks, head = 0, []
    for first in records:
        if first[1]:
            head = [first, *itertools.islice(records, HEAD_ROWS - 1)]
            break
        blanks += 1
    all_records = itertools.chain(itertools.repeat((path, {}), blanks), head, records)
    return field_table(all_records, *choose_fields(head, path, columns, count, options), options)


def choose_fields(
    head: Sequence[Record], path: str, columns: Sequence[str] | None, count: int, options: ReadOptions
) -> tuple[tuple[Column, ...], list[str]]:
    """Choose from the first records, and return any warnings too. Without records, the columns have no names."""
    if not head:
        return (Column("", ()),) * count, []
    rows = [all_fields(record, where) for where, record in head]
    counts = Counter(name for _, record in head for name in text_fields(record))
    first = text_fields(head[0][1])
    texts = [name for name, times in counts.items() if name in first or 2 * times > len(head)]
    sample = {
        name: [text for row in rows if isinstance(row.get(name), str) and (text := row[name].strip())] for name in texts
    }
    available = list(dict.fromkeys([*texts, *(name for name, value in rows[0].items() if isinstance(value, str))]))
    chooser = ColumnChooser(path, sample, count == 2, options, [name for row in rows for name in row])
    chosen = chooser.choose(columns and choose_columns(columns, available, count, path))
    return chosen, chooser.warnings(chosen)


def field_table(
    records: Iterator[Record], chosen: Sequence[Column], warnings: list[str], options: ReadOptions
) -> Table:
    skipped: Counter[str] = Counter()
    blank, last = ("",) * len(chosen), dict[str, Any]()

    def rows() -> Iterator[tuple[str, ...]]:
        nonlocal last
        for where, last in records:
            texts = _field_texts(where, last, chosen, options.text_limit) if last else blank
            if last and not any(map(str.strip, texts)):
                skipped["with no text in the chosen fields"] += 1
            yield texts

    names = tuple(column.name for column in chosen) if chosen[0].fields else None
    return Table(names, rows(), skipped, lambda: warnings, lambda: last)


def text_fields(record: dict[str, Any]) -> list[str]:
    return [name for name, value in (_nested(record, "A record") or record).items() if isinstance(value, str | None)]


def all_fields(record: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the record's own fields, and the texts that are nested in it."""
    nested = _nested(record, where)
    return record | nested if nested else record


def _nested(record: dict[str, Any], where: str) -> dict[str, Any] | None:
    """Hugging Face's translation datasets nest their texts in a `translation` object, and chats in a list."""
    nested = record.get("translation")
    return nested if isinstance(nested, dict) else chat_fields(record, where)


def _field_texts(where: str, record: dict[str, Any], chosen: Sequence[Column], limit: int) -> tuple[str, ...]:
    fields, texts = all_fields(record, where), []
    for name, _, build in chosen:
        text = build(fields, where) if build else fields.get(name, ())
        if text is not None and not isinstance(text, str):
            raise TransformerError(f"{where}: has no text field '{excerpt(name)}'.")
        texts.append(check_text(text or "", where, limit))
    return tuple(texts)


def null_fields(table: Table, record: dict[str, Any]) -> list[bool]:
    """Return whether each of the table's columns is null in this record. A null source gets a null translation."""
    fields = all_fields(record, "A record")
    return [fields.get(name, "") is None for name in table.names or ()]


def added_values(nulls: Sequence[bool], translations: Sequence[str], flags: list[str]) -> list[Any]:
    return [*(None if null else text for null, text in itertools.zip_longest(nulls, translations)), flags]


@dataclass
class RecordingFile(InputFile):
    """Records the raw lines that a reader consumes, with their line endings and any BOM, to write them back."""

    recorded: deque[str] = field(default_factory=deque)

    def raw_lines(self) -> Iterator[str]:
        for line in super().raw_lines():
            self.recorded.append(line)
            yield line

    def take(self, lines: int) -> str:
        return "".join(self.recorded.popleft() for _ in range(lines))


class AddedColumns:
    """Names the columns that decoding adds to a table, so that they don't clash with its own."""

    def __init__(self) -> None:
        self.sources: Sequence[str] = ()  # It is set if several columns are translated.
        self._used: set[str] = set()

    def avoid(self, names: Iterable[str]) -> None:
        """Mark these names as used. Case is ignored, as it is by databases and by --columns."""
        self._used.update(
            normalize_name(name) for name in names if "translation" in name.lower() or "flags" in name.lower()
        )

    def names(self) -> list[str]:
        """If any name is in use, all get the same number, as in translation_2 and flags_2."""
        plain = [*([f"{source}_translation" for source in self.sources] or ["translation"]), "flags"]
        numbered = ([f"{name}_{number}" for name in plain] for number in itertools.count(2))
        return next(
            names for names in itertools.chain([plain], numbered) if self._used.isdisjoint(map(normalize_name, names))
        )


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
    return BOM if not file.is_utf8 and not opening.startswith(BOM) else ""

"""JSON Lines, JSON arrays of objects, and JSON files of strings.

The first two are read as tables, and writing back adds fields to each object: the translations and their flags.
A file of strings, such as an app's messages, is only for decoding, which replaces each string value.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from transformer.errors import TransformerError
from transformer.formats.base import (
    Edit,
    Entry,
    Format,
    Record,
    RecordingFile,
    Table,
    Writer,
    added_values,
    all_fields,
    entries_from_edits,
    null_fields,
    select_fields,
    unchanged_entry,
    with_prefix,
)
from transformer.formats.columns import NO_OPTIONS, ReadOptions
from transformer.formats.lines import BOM, InputFile, check_text
from transformer.formats.names import normalize_name
from transformer.formats.prompts import INSTRUCTION
from transformer.terminal import excerpt

LAYOUT_ADVICE = "Each line must be one object, or else the whole file one array of objects."
MAX_ITEM_CHARACTERS = 2_000_000
MAX_STRINGS = 1_000_000
INDENT = re.compile(r"\s*\n\s*")
SPACE = re.compile(rf"[ \t\r\n{BOM}]*")
# This finds strings, keys and brackets. In valid JSON, no other token holds a quotation mark or a bracket.
TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|(?P<open>[\[{])|[\]}]')
# In the catalogues of browser extensions and of FormatJS, each message is an object with notes for its translator.
MESSAGE_KEYS = {"message", "defaultMessage"}
NOTE_KEYS = {"description", "placeholders", "example", "meaning", "context", "comment", "hash", "id"}
METADATA_KEY = re.compile(r"@\S*|\$schema")  # Flutter's ARB describes the message "save" under "@save".


def read_json(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    return select_fields(json_records(file), file.name, columns, count, options)


def json_records(file: InputFile) -> Iterator[Record]:
    return _ArrayReader(file).records() if file.opening().startswith("[") else _line_records(file)


def to_json(value: Any) -> str:
    """Half of a surrogate pair, which a record may hold in a field that is not read, stays an escape."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _line_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, line in enumerate(file.lines(), 1):
        where = f"{name}, line {number}"
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError as error:
            raise TransformerError(f"{where}: not valid JSON by itself. {LAYOUT_ADVICE}") from error
        except RecursionError as error:
            raise TransformerError(f"{where}: is nested too deeply.") from error
        yield _as_record(where, record)


def _as_record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise TransformerError(f"{where}: not a JSON object. {LAYOUT_ADVICE}")
    return where, value


class _ArrayReader:
    """Parses an array one item at a time, so that the file is never held in memory."""

    def __init__(self, file: InputFile) -> None:
        self._name, self._chunks = file.name, file.read_chunks()
        self._buffer, self._line = "", 1  # The buffer begins on this line.
        self._position = 0

    def records(self) -> Iterator[Record]:
        return (record for record, *_ in self.items())

    def items(self) -> Iterator[tuple[Record, int, str, str]]:
        """Yield each record with its line, the text before it and its own text. `rest` gives the text after them."""
        self._skip_space()
        self._position += 1
        for number in itertools.count(1):
            if self._skip_space() == "]":
                break
            if number > 1:
                self._expect(",")
                self._skip_space()
            start = self._position
            value = self._decode()
            before, text = self._buffer[:start], self._buffer[start : self._position]
            line = self._line + before.count("\n")
            self._buffer, self._position, self._line = self._buffer[self._position :], 0, line + text.count("\n")
            yield _as_record(f"{self._name}, item {number}", value), line, before, text
        self._position += 1
        if self._skip_space():
            raise self._error("not valid JSON", self._position)

    def rest(self) -> str:
        return self._buffer

    def _skip_space(self) -> str:
        """Return the next character, or "" at the end of the file."""
        while True:
            self._position = SPACE.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _expect(self, character: str) -> None:
        if not self._buffer.startswith(character, self._position):
            raise self._error("not valid JSON", self._position)
        self._position += 1

    def _decode(self) -> Any:
        while True:
            try:
                value, self._position = json.JSONDecoder().raw_decode(self._buffer, self._position)
                return value
            except json.JSONDecodeError as error:
                # An item that is cut off fails within a few characters of its end, or where its last string begins.
                is_cut = error.msg.startswith("Unterminated") or error.pos + len("-Infinity") >= len(self._buffer)
                if not (is_cut and self._read_more()):
                    raise self._error("not valid JSON", error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self._error("is nested too deeply, or has a number that is too long", self._position) from error

    def _read_more(self) -> bool:
        size = len(self._buffer)
        if size > MAX_ITEM_CHARACTERS:
            raise TransformerError(
                f"{self._name}, line {self._line}: has an item of more than {MAX_ITEM_CHARACTERS:,} characters."
            )
        for chunk in self._chunks:
            self._buffer += chunk
            if len(self._buffer) > 1.5 * size:  # A long item is then parsed only a few times.
                break
        return len(self._buffer) > size

    def _error(self, problem: str, position: int) -> TransformerError:
        line = self._line + self._buffer.count("\n", 0, position)
        is_cut = not self._buffer[position:].strip()
        return TransformerError(f"{self._name}, line {line}: {'its array is cut short' if is_cut else problem}.")


def json_format(file: InputFile, names_fields: bool) -> type[Format]:
    """Tell the three kinds of JSON file apart by their suffix and their first two lines."""
    lines = list(itertools.islice(file.nonblank_lines(), 2))
    opening = "".join(lines)
    if opening.startswith("["):
        return JsonArray if re.match(r"\[\s*[{\]]", opening) or file.suffix != ".json" else JsonStrings
    if file.suffix != ".json" or not lines:
        return JsonLines
    # One object on one line is a record if the user names its fields, or if it has the fields of a data set.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(first := json.loads(lines[0]), dict):
            is_record = INSTRUCTION in first or all_fields(first, file.name) is not first
            return JsonLines if names_fields or is_record or len(lines) > 1 else JsonStrings
    return JsonStrings


class _JsonObjects(Format):
    """Writes the added fields before the closing brace of each object, indented like its first field."""

    read = staticmethod(read_json)

    def _writer(self, original: str, record: dict[str, Any], table: Table) -> Writer:
        self.added_columns.avoid(record)
        return functools.partial(self._append_fields, original, null_fields(table, record))

    def _append_fields(self, original: str, nulls: list[bool], translations: list[str], flags: list[str]) -> str:
        end = len(original[: original.rindex("}")].rstrip())
        indent = INDENT.match(original, original.index("{") + 1)
        fields = zip(self.added_columns.names(), added_values(nulls, translations, flags), strict=True)
        added = "".join(f",{indent[0] if indent else ' '}{to_json(name)}: {to_json(value)}" for name, value in fields)
        return original[:end] + added + original[end:]

    def _table(self, records: Iterator[Record]) -> Table:
        return self._track(select_fields(records, self.file.name, self.columns, 1, self.read_options))


class JsonLines(_JsonObjects):
    name, suffixes, appendable, shardable = "JSON Lines", (".jsonl", ".ndjson"), True, True

    def entries(self) -> Iterator[Entry]:
        file = RecordingFile(self.file.path, self.file.encoding)
        table = self._table(_line_records(file))
        for number, (texts, record) in enumerate(table.with_records(), 1):
            original = file.take(1)
            if record:
                yield Entry(number, original, texts, self._writer(original, record, table))
            else:
                yield unchanged_entry(number, original)


class JsonArray(_JsonObjects):
    name, suffixes = "a JSON array", (".json",)

    def entries(self) -> Iterator[Entry]:
        reader, line = _ArrayReader(self.file), 1
        items, originals = itertools.tee(reader.items())
        table = self._table(record for record, *_ in items)
        for (texts, record), (_, line, before, text) in zip(table.with_records(), originals, strict=True):
            if record:
                yield Entry(line, before + text, texts, with_prefix(before, self._writer(text, record, table)))
            else:
                yield unchanged_entry(line, before + text)
        yield unchanged_entry(line, reader.rest())


class JsonStrings(Format):
    """Translates the messages among the string values, at any depth. --columns names the keys that hold them."""

    name, suffixes = "JSON strings", (".json", ".arb")

    def entries(self) -> Iterator[Entry]:
        self.read_options.refuse_template(self.file.name, "a file of JSON strings")
        document, found = self.file.read_text(), set[str]()
        for entry in entries_from_edits(document, self._edits(document, self._parse(document), found)):
            for text in entry.texts:
                check_text(text, f"{self.file.name}, line {entry.line}")
            yield entry
        if missing := [column for column in self.columns or () if normalize_name(column) not in found]:
            raise TransformerError(f"{self.file.name}: has no string under a key {excerpt(missing[0])}.")

    def _parse(self, document: str) -> Any:
        if next(itertools.islice(TOKEN.finditer(document), 2 * MAX_STRINGS, None), None):
            raise TransformerError(f"{self.file.name}: has more than {MAX_STRINGS:,} values. Split it.")
        try:
            return json.loads(document.removeprefix(BOM), parse_int=str)  # Python refuses very long integers.
        except json.JSONDecodeError as error:
            raise TransformerError(f"{self.file.name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except RecursionError as error:
            raise TransformerError(f"{self.file.name}: is nested too deeply.") from error

    def _edits(self, document: str, parsed: Any, found: set[str]) -> Iterator[Edit]:
        wanted = set(map(normalize_name, self.columns or (MESSAGE_KEYS if _is_annotated(parsed) else ())))
        # This holds the latest key at each depth, or None inside metadata. An array's items belong to its own key.
        keys: list[str | None] = [""]
        for token in TOKEN.finditer(document):
            if token["colon"]:
                key = normalize_name(json.loads(token["string"]))
                keys[-1] = None if keys[-2] is None or (METADATA_KEY.fullmatch(key) and key not in wanted) else key
            elif token["open"]:
                keys.append(keys[-1])
            elif not token["string"]:
                keys.pop()
            elif keys[-1] is not None and (not wanted or keys[-1] in wanted):
                found.update(wanted & {keys[-1]})
                text = json.loads(token[0])
                yield Edit(*token.span(), [text], functools.partial(_write_string, token[0], text))


def _is_annotated(catalog: Any) -> bool:
    if not isinstance(catalog, dict):
        return False
    messages = [value for key, value in catalog.items() if not METADATA_KEY.fullmatch(key)]
    if not all(isinstance(each, dict) and each.keys() & MESSAGE_KEYS for each in messages):
        return False
    # An app's own catalogue may have a "message" beside a "title", and then both are shown to its users.
    only_notes = all(len(each.keys() - NOTE_KEYS) == 1 for each in messages)
    return only_notes or any("placeholders" in each for each in messages)


def _write_string(original: str, text: str, translations: list[str], _: list[str]) -> str:
    return original if translations[0] in (text, "") else to_json(translations[0])

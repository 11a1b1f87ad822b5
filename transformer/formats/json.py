"""JSON Lines, JSON arrays of objects, and JSON files of strings."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import ijson

from transformer.errors import TransformerError
from transformer.formats.base import (
    BOM,
    Edit,
    Entry,
    Format,
    NewColumns,
    Record,
    RecordedFile,
    Table,
    Write,
    entries_from_edits,
    fold_name,
    is_null,
    select_fields,
    unchanged_entry,
    whole_text,
)
from transformer.formats.lines import (
    MAX_LINE_CHARACTERS,
    InputFile,
    check_text,
)
from transformer.terminal import excerpt

SHAPES = "Each line must be one object, or else the whole file one array of objects."

PIECE_CHARACTERS = 65_536
PARSING_ERRORS = (ijson.JSONError, ValueError, ArithmeticError)

INDENT = re.compile(r"\s*\n\s*")

# In valid JSON, no other token holds a quotation mark or a bracket.
TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|(?P<open>[\[{])|[\]}]')


# Reads JSON Lines.


def json_lines_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, line in enumerate(file.lines(), 1):
        where = f"{name}, line {number}"
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise TransformerError(f"{where}: not valid JSON by itself. {SHAPES}") from error
        if not isinstance(record, dict):
            raise TransformerError(f"{where}: not a JSON object. {SHAPES}")
        yield where, record


# Reads a JSON array of objects, without holding all of it.


def json_array_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, item in enumerate(_items(file), 1):
        where = f"{name}, item {number}"
        if not isinstance(item, dict):
            raise TransformerError(f"{where}: not a JSON object. {SHAPES}")
        yield where, item


def _items(file: InputFile) -> Iterator[Any]:
    parsed = ijson.sendable_list()
    # The faster back ends turn half of a surrogate pair into a question mark, and say nothing.
    parser = ijson.get_backend("python").items_coro(parsed, "item")
    line = 1
    try:
        for piece in _pieces(file):
            parser.send(piece.encode())
            line += piece.endswith("\n")
            yield from parsed
            parsed.clear()
        parser.close()
    except PARSING_ERRORS as error:
        problem = "its array is cut short" if isinstance(error, ijson.IncompleteJSONError) else "not valid JSON"
        raise TransformerError(f"{file.name}, line {line}: {problem}.") from error
    finally:
        # A parser that is left in the middle of the array prints a traceback when it is collected.
        with contextlib.suppress(*PARSING_ERRORS):
            parser.close()
    yield from parsed


def _pieces(file: InputFile) -> Iterator[str]:
    pieces = file.pieces(PIECE_CHARACTERS)
    first = next(pieces, "").removeprefix("\ufeff")
    return filter(None, itertools.chain([first], pieces))


# JSON Lines, and a JSON array of objects: each object gains two fields at its end.


def json_records(file: InputFile) -> Iterator[Record]:
    return json_array_records(file) if file.opening().startswith("[") else json_lines_records(file)


def read_json(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_fields(json_records(file), file.name, columns, count)


class _Records(Format):
    """Each object gains two fields at its end."""

    read = staticmethod(read_json)

    def __init__(self, file: InputFile, column: str | None) -> None:
        super().__init__(file, column)
        self._new = NewColumns()

    def _writer(self, original: str, record: dict[str, Any], names: tuple[str, ...] | None) -> Write:
        assert names
        self._new.avoid(record)
        return functools.partial(self._extended, original, is_null(record, names[0]))

    def _extended(self, original: str, null: bool, translations: list[str], flags: list[str]) -> str:
        end = len(original[: original.rindex("}")].rstrip())
        indent = INDENT.match(original, original.index("{") + 1)
        fields = zip(self._new.names(), [None if null else translations[0], flags], strict=True)
        added = "".join(
            f',{indent[0] if indent else " "}"{name}": {json.dumps(value, ensure_ascii=False)}'
            for name, value in fields
        )
        return original[:end] + added + original[end:]


class JsonLines(_Records):
    name, suffixes, grows, has_shards = "JSON Lines", (".jsonl", ".ndjson", ".json"), True, True

    def entries(self) -> Iterator[Entry]:
        file = RecordedFile(self.file.path, self.file.encoding)
        table = select_fields(json_lines_records(file), file.name, self.columns, 1)
        for number, text in enumerate(self._texts(table), 1):
            original = file.take(1)
            if record := json.loads(original.removeprefix(BOM).strip() or "{}"):
                yield Entry(number, original, [text], self._writer(original, record, table.names))
            else:
                yield unchanged_entry(number, original)


class JsonArray(_Records):
    name, suffixes = "a JSON array", (".json", ".jsonl", ".ndjson")

    def entries(self) -> Iterator[Entry]:
        whole = whole_text(self.file)
        return entries_from_edits(whole, self._edits(whole))

    def _edits(self, whole: str) -> Iterator[Edit]:
        table = select_fields(json_array_records(self.file), self.file.name, self.columns, 1)
        decoder, end = json.JSONDecoder(), 0
        for text in self._texts(table):
            try:
                start = whole.index("{", end)
                record, end = decoder.raw_decode(whole, start)
            except (ValueError, RecursionError) as error:
                raise TransformerError(f"{self.file.name}: not valid JSON, or nested too deeply.") from error
            if record:
                yield Edit(start, end, [text], self._writer(whole[start:end], record, table.names))


# A JSON file of strings, nested in any way: each value is replaced by its translation.


class JsonStrings(Format):
    name, suffixes, has_columns = "JSON", (".json",), False

    def entries(self) -> Iterator[Entry]:
        whole, found = whole_text(self.file), False
        self._check(whole)
        for entry in entries_from_edits(whole, self._edits(whole)):
            for text in entry.texts:
                check_text(text, f"{self.file.name}, line {entry.line}")
                found = True
            yield entry
        if self.columns and not found:
            raise TransformerError(f"{self.file.name}: has no string under a key {excerpt(self.columns[0])}.")

    def _check(self, whole: str) -> None:
        try:
            json.loads(whole.removeprefix(BOM), parse_int=str)  # Python refuses very long integers.
        except json.JSONDecodeError as error:
            raise TransformerError(f"{self.file.name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except RecursionError as error:
            raise TransformerError(f"{self.file.name}: is nested too deeply.") from error

    def _edits(self, whole: str) -> Iterator[Edit]:
        keys = [""]  # The latest at each depth. An array's items stand under the array's own key.
        for token in TOKEN.finditer(whole):
            if token["colon"]:
                keys[-1] = json.loads(token["string"])
            elif token["open"]:
                keys.append(keys[-1])
            elif not token["string"]:
                keys.pop()
            elif not self.columns or fold_name(keys[-1]) == fold_name(self.columns[0]):
                text = json.loads(token[0])
                yield Edit(*token.span(), [text], functools.partial(_string, token[0], text))


def _string(original: str, text: str, translations: list[str], _: list[str]) -> str:
    return original if translations == [text] else json.dumps(translations[0], ensure_ascii=False)


def json_format(file: InputFile, column: str | None) -> type[Format]:
    pieces = (piece.removeprefix(BOM).strip() for piece in file.pieces(MAX_LINE_CHARACTERS))
    lines = list(itertools.islice(filter(None, pieces), 2))
    opening = "".join(lines)
    if opening.startswith("["):
        return JsonArray if re.match(r"\[\s*[{\]]", opening) or file.suffix != ".json" else JsonStrings
    if file.suffix != ".json" or not lines:
        return JsonLines
    # One object on one line is a row only if a column is chosen.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(lines[0]), dict) and (column or len(lines) > 1):
            return JsonLines
    return JsonStrings

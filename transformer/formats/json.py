"""JSON Lines, JSON arrays of objects, and JSON files of strings.

The first two are read as tables, and writing back adds two fields to each object: the translation and its flags.
A file of strings, such as an app's messages, is only for `--keep-format`, which replaces each string value.
"""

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
    AddedColumns,
    Edit,
    Entry,
    Format,
    Record,
    RecordingFile,
    Table,
    Writer,
    entries_from_edits,
    is_null,
    normalize_name,
    read_text,
    select_fields,
    unchanged_entry,
)
from transformer.formats.lines import BOM, InputFile, check_text
from transformer.terminal import excerpt

LAYOUT_ADVICE = "Each line must be one object, or else the whole file one array of objects."
PARSER_CHUNK_CHARACTERS = 65_536
PARSING_ERRORS = (ijson.JSONError, ValueError, ArithmeticError)
INDENT = re.compile(r"\s*\n\s*")
# This finds strings, keys and brackets. In valid JSON, no other token holds a quotation mark or a bracket.
TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|(?P<open>[\[{])|[\]}]')


def read_json(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_fields(json_records(file), file.name, columns, count)


def json_records(file: InputFile) -> Iterator[Record]:
    return _array_records(file) if file.opening().startswith("[") else _line_records(file)


def _line_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, line in enumerate(file.lines(), 1):
        where = f"{name}, line {number}"
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise TransformerError(f"{where}: not valid JSON by itself. {LAYOUT_ADVICE}") from error
        yield _as_record(where, record)


def _array_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, item in enumerate(_array_items(file), 1):
        yield _as_record(f"{name}, item {number}", item)


def _as_record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise TransformerError(f"{where}: not a JSON object. {LAYOUT_ADVICE}")
    return where, value


def _array_items(file: InputFile) -> Iterator[Any]:
    """Parse the array incrementally, so that the file is never held in memory."""
    parsed = ijson.sendable_list()
    # The faster backends silently turn half of a surrogate pair into a question mark.
    parser = ijson.get_backend("python").items_coro(parsed, "item")
    line = 1
    try:
        for chunk in _chunks_without_bom(file):
            parser.send(chunk.encode())
            line += chunk.endswith("\n")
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


def _chunks_without_bom(file: InputFile) -> Iterator[str]:
    chunks = file.read_chunks(PARSER_CHUNK_CHARACTERS)
    first = next(chunks, "").removeprefix(BOM)
    return filter(None, itertools.chain([first], chunks))


def json_format(file: InputFile, column: str | None) -> type[Format]:
    """Tell the three kinds of JSON file apart by their suffix and their first two lines."""
    lines = list(itertools.islice(file.nonblank_lines(), 2))
    opening = "".join(lines)
    if opening.startswith("["):
        return JsonArray if re.match(r"\[\s*[{\]]", opening) or file.suffix != ".json" else JsonStrings
    if file.suffix != ".json" or not lines:
        return JsonLines
    # A file of one object on one line counts as JSON Lines only if --columns is given.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(lines[0]), dict) and (column or len(lines) > 1):
            return JsonLines
    return JsonStrings


class _JsonObjects(Format):
    """Writes the added fields before the closing brace of each object, indented like its first field."""

    read = staticmethod(read_json)

    def __init__(self, file: InputFile, column: str | None) -> None:
        super().__init__(file, column)
        self._added_columns = AddedColumns()

    def _writer(self, original: str, record: dict[str, Any], names: tuple[str, ...] | None) -> Writer:
        assert names
        self._added_columns.avoid(record)
        return functools.partial(self._append_fields, original, is_null(record, names[0]))

    def _append_fields(self, original: str, null: bool, translations: list[str], flags: list[str]) -> str:
        end = len(original[: original.rindex("}")].rstrip())
        indent = INDENT.match(original, original.index("{") + 1)
        fields = zip(self._added_columns.names(), [None if null else translations[0], flags], strict=True)
        added = "".join(
            f',{indent[0] if indent else " "}"{name}": {json.dumps(value, ensure_ascii=False)}'
            for name, value in fields
        )
        return original[:end] + added + original[end:]


class JsonLines(_JsonObjects):
    name, suffixes, appendable, shardable = "JSON Lines", (".jsonl", ".ndjson", ".json"), True, True

    def entries(self) -> Iterator[Entry]:
        file = RecordingFile(self.file.path, self.file.encoding)
        table = select_fields(_line_records(file), file.name, self.columns, 1)
        for number, text in enumerate(self._texts(table), 1):
            original = file.take(1)
            if record := json.loads(original.removeprefix(BOM).strip() or "{}"):
                yield Entry(number, original, [text], self._writer(original, record, table.names))
            else:
                yield unchanged_entry(number, original)


class JsonArray(_JsonObjects):
    name, suffixes = "a JSON array", (".json", ".jsonl", ".ndjson")

    def entries(self) -> Iterator[Entry]:
        document = read_text(self.file)
        return entries_from_edits(document, self._edits(document))

    def _edits(self, document: str) -> Iterator[Edit]:
        table = select_fields(_array_records(self.file), self.file.name, self.columns, 1)
        decoder, end = json.JSONDecoder(), 0
        for text in self._texts(table):
            try:
                start = document.index("{", end)
                record, end = decoder.raw_decode(document, start)
            except (ValueError, RecursionError) as error:
                raise TransformerError(f"{self.file.name}: not valid JSON, or nested too deeply.") from error
            if record:
                yield Edit(start, end, [text], self._writer(document[start:end], record, table.names))


class JsonStrings(Format):
    """Translates the string values at any depth. --columns limits this to the values under one key."""

    name, suffixes, has_columns = "JSON", (".json",), False

    def entries(self) -> Iterator[Entry]:
        document, has_strings = read_text(self.file), False
        self._check_syntax(document)
        for entry in entries_from_edits(document, self._edits(document)):
            for text in entry.texts:
                check_text(text, f"{self.file.name}, line {entry.line}")
                has_strings = True
            yield entry
        if self.columns and not has_strings:
            raise TransformerError(f"{self.file.name}: has no string under a key {excerpt(self.columns[0])}.")

    def _check_syntax(self, document: str) -> None:
        try:
            json.loads(document.removeprefix(BOM), parse_int=str)  # Python refuses very long integers.
        except json.JSONDecodeError as error:
            raise TransformerError(f"{self.file.name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except RecursionError as error:
            raise TransformerError(f"{self.file.name}: is nested too deeply.") from error

    def _edits(self, document: str) -> Iterator[Edit]:
        keys = [""]  # This holds the latest key at each depth. An array's items belong to the array's own key.
        for token in TOKEN.finditer(document):
            if token["colon"]:
                keys[-1] = json.loads(token["string"])
            elif token["open"]:
                keys.append(keys[-1])
            elif not token["string"]:
                keys.pop()
            elif not self.columns or normalize_name(keys[-1]) == normalize_name(self.columns[0]):
                text = json.loads(token[0])
                yield Edit(*token.span(), [text], functools.partial(_write_string, token[0], text))


def _write_string(original: str, text: str, translations: list[str], _: list[str]) -> str:
    return original if translations == [text] else json.dumps(translations[0], ensure_ascii=False)

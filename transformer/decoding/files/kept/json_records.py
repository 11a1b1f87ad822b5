"""JSON Lines, and a JSON array of objects: each object gains two fields at its end."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from transformer.data.formats.json_array import json_array_records
from transformer.data.formats.json_lines import json_lines_records
from transformer.data.formats.records import is_null, select_fields
from transformer.data.lines import InputFile
from transformer.decoding.files.kept.entries import (
    BOM,
    Edit,
    Entry,
    Format,
    RecordedFile,
    Write,
    edited,
    unchanged,
    whole_text,
)
from transformer.decoding.files.kept.new_columns import NewColumns
from transformer.errors import TransformerError

INDENT = re.compile(r"\s*\n\s*")


class _Records(Format):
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
                yield unchanged(number, original)


class JsonArray(_Records):
    name, suffixes = "a JSON array", (".json", ".jsonl", ".ndjson")

    def entries(self) -> Iterator[Entry]:
        whole = whole_text(self.file)
        return edited(whole, self._edits(whole))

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

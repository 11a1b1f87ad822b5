"""A JSON file of strings, nested in any way: each value is replaced by its translation."""

import functools
import json
import re
from collections.abc import Iterator

from transformer.data.formats.columns import folded
from transformer.data.formats.wording import shown
from transformer.data.lines import check_text
from transformer.decoding.files.kept.entries import BOM, Edit, Entry, Format, edited, whole_text
from transformer.errors import TransformerError

# In valid JSON, no other token holds a quotation mark or a bracket.
TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|(?P<open>[\[{])|[\]}]')


class JsonStrings(Format):
    name, suffixes, has_columns = "JSON", (".json",), False

    def entries(self) -> Iterator[Entry]:
        whole, found = whole_text(self.file), False
        self._check(whole)
        for entry in edited(whole, self._edits(whole)):
            for text in entry.texts:
                check_text(text, f"{self.file.name}, line {entry.line}")
                found = True
            yield entry
        if self.columns and not found:
            raise TransformerError(f"{self.file.name}: has no string under a key {shown(self.columns[0])}.")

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
            elif not self.columns or folded(keys[-1]) == folded(self.columns[0]):
                text = json.loads(token[0])
                yield Edit(*token.span(), [text], functools.partial(_string, token[0], text))


def _string(original: str, text: str, translations: list[str], _: list[str]) -> str:
    return original if translations == [text] else json.dumps(translations[0], ensure_ascii=False)

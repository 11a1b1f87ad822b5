"""--keep-format without a model."""

import io

from transformer.decoding.files import entries_of, entry_answers
from transformer.decoding.results import Translation
from transformer.decoding.translator import Translator
from transformer.formats.detect import format_of
from transformer.streams import chunked


class Marker:
    """Stands in for a request. It puts each line in «», but for those it is told of, and flags those with "odd"."""

    def __init__(self, told):
        self._told = told

    def prepare(self, texts, first_number):
        assert all(text == text.strip() and text and "\n" not in text for text in texts)
        return texts

    def translate(self, lines):
        for line in lines:
            yield Translation(self._told.get(line, f"«{line}»"), flags=["odd", "truncated"] if "odd" in line else [])


def kept_bytes(path, column=None, encoding=None, told=None, language=None, remarks=None):
    kept = format_of(str(path), column, encoding)
    rows = entries_of(kept)
    kept.target_language = language
    answers = entry_answers(Translator, Marker(told or {}), chunked(rows.between(), 3))
    written = b"".join(answer.output for answer in answers)
    kept.assemble(io.BytesIO(written), output := io.BytesIO(), 0)
    if remarks is not None:
        remarks += rows.warnings()
    return output.getvalue()

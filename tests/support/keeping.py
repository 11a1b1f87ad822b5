"""Decodes a file to a format of its own, without a model."""

import io
import re

from transformer.decoding.files import decode_entries, read_entries
from transformer.decoding.results import Translation
from transformer.decoding.translator import Translator
from transformer.formats.detect import detect_format, read_options
from transformer.iterators import chunked


class FakePipeline:
    """Wraps each line of a text in «», unless `translations` has it. It flags the texts that contain "odd"."""

    def __init__(self, translations, seen):
        self._translations, self._seen = translations, seen

    def prepare(self, texts, lines_before):
        assert all(map(str.strip, texts))
        self._seen += texts
        return texts

    def translate(self, texts):
        for text in texts:
            output = re.sub(r"\S(?:.*\S)?", lambda line: self._translations.get(line[0], f"«{line[0]}»"), text)
            yield Translation(output, flags=["odd", "truncated"] if "odd" in text else [])


def keep_format_output(
    path, column=None, encoding=None, translations=None, language=None, notes=None, seen=None, output="", **reading
):
    """The output for a file. `notes` gets the warnings, and `seen` the texts that the model was given."""
    columns = [column] if isinstance(column, str) else column
    input_format = detect_format(str(path), columns, encoding, output, read_options(**reading))
    rows = read_entries(input_format)
    input_format.target_language = language
    pipeline = FakePipeline(translations or {}, [] if seen is None else seen)
    written = b"".join(row.output for row in decode_entries(Translator, pipeline, chunked(rows.between(), 3)))
    input_format.assemble(io.BytesIO(written), result := io.BytesIO(), 0)
    if notes is not None:
        notes += rows.warnings()
    return result.getvalue()

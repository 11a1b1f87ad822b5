"""--keep-format without a model."""

import io

from transformer.decoding.files import decode_entries, read_entries
from transformer.decoding.results import Translation
from transformer.decoding.translator import Translator
from transformer.formats.detect import detect_format
from transformer.iterators import chunked


class FakePipeline:
    """Wraps each line in «», unless `translations` has it. It flags the lines that contain "odd"."""

    def __init__(self, translations):
        self._translations = translations

    def prepare(self, texts, lines_before):
        assert all(text == text.strip() and text and "\n" not in text for text in texts)
        return texts

    def translate(self, lines):
        for line in lines:
            flags = ["odd", "truncated"] if "odd" in line else []
            yield Translation(self._translations.get(line, f"«{line}»"), flags=flags)


def keep_format_output(path, column=None, encoding=None, translations=None, language=None, notes=None):
    """The output of --keep-format for a file. `told` maps lines to translations, and `remarks` gets the warnings."""
    input_format = detect_format(str(path), column, encoding)
    rows = read_entries(input_format)
    input_format.target_language = language
    decoded = decode_entries(Translator, FakePipeline(translations or {}), chunked(rows.between(), 3))
    written = b"".join(row.output for row in decoded)
    input_format.assemble(io.BytesIO(written), output := io.BytesIO(), 0)
    if notes is not None:
        notes += rows.warnings()
    return output.getvalue()

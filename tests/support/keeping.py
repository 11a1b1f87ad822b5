"""--keep-format without a model."""

import io

from transformer.decoding.files import decode_entries, read_entries
from transformer.decoding.results import Translation
from transformer.decoding.translator import Translator
from transformer.formats.detect import format_of
from transformer.streams import chunked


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


def kept_bytes(path, column=None, encoding=None, told=None, language=None, remarks=None):
    """The output of --keep-format for a file. `told` maps lines to translations, and `remarks` gets the warnings."""
    input_format = format_of(str(path), column, encoding)
    rows = read_entries(input_format)
    input_format.target_language = language
    decoded = decode_entries(Translator, FakePipeline(told or {}), chunked(rows.between(), 3))
    written = b"".join(row.output for row in decoded)
    input_format.assemble(io.BytesIO(written), output := io.BytesIO(), 0)
    if remarks is not None:
        remarks += rows.warnings()
    return output.getvalue()

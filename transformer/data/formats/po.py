"""Reads gettext catalogues. An entry with a plural gives two rows: the singular and the plural."""

import gettext
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polib

from transformer.data.formats.columns import Table, choose, find_name
from transformer.data.formats.wording import counted
from transformer.data.lines import InputFile, check_text
from transformer.errors import TransformerError

FIELDS = ("msgid", "msgstr")
SINGULAR, PLURAL = 1, 5  # The forms for these amounts are read. Some languages have a form just for two to four.


def read_po(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    catalogue = parse_po(file)
    columns = columns and [_field(column, catalogue, file.name) for column in columns]
    names = choose(columns, FIELDS, count, file.name)
    forms = _plural_forms(catalogue)
    skipped: Counter[str] = Counter()

    def rows() -> Iterator[tuple[str, ...]]:
        for entry in catalogue:
            where = f"{file.name}, line {max(entry.linenum, 1)}"
            for texts in _messages(entry, forms):
                if reason := _reason_to_skip(entry, texts["msgstr"], needs_translation="msgstr" in names):
                    skipped[reason] += 1
                    yield ("",) * count
                else:
                    yield tuple(check_text(texts[name], where) for name in names)

    def warnings() -> list[str]:
        unread = sum(len(entry.msgstr_plural.keys() - set(forms)) for entry in catalogue.translated_entries())
        if not unread or "msgstr" not in names:
            return []
        return [f"{file.name} has {counted(unread, 'more plural form')}. Only a singular and one plural are read."]

    return Table(names, rows(), skipped, warnings)


def parse_po(file: InputFile) -> polib.POFile:
    # Given a string, polib would also end lines at U+2028 and the like. Given the path, it couldn't unpack it.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.po")
        with copy.open("w", encoding="utf-8") as output:
            for number, line in enumerate(map(str.strip, file.lines()), 1):
                if line and not line.startswith("#") and not line.endswith('"'):  # polib would drop a character.
                    raise TransformerError(
                        f"{file.name}, line {number}: not valid PO. It must end in a quotation mark."
                    )
                print(line.replace("\r", r"\r"), file=output)
        try:
            return polib.pofile(str(copy), encoding="utf-8")
        except OSError as error:
            line_number = re.search(r"\((line \d+)\)", str(error))
            where = f"{file.name}, {line_number[1]}" if line_number else file.name
            raise TransformerError(f"{where}: not valid PO. Check its keywords and its quotes.") from error


def _field(column: str, catalogue: polib.POFile, path: str) -> str:
    """The field that a language stands for. By gettext's convention, the sources are in English."""
    header = catalogue.metadata
    languages = {"msgstr": header.get("Language", ""), "msgid": header.get("X-Source-Language", "en")}
    return next((name for name, tag in languages.items() if find_name(column, [tag], path) is not None), column)


def _plural_forms(catalogue: polib.POFile) -> tuple[int, int]:
    """Which of an entry's numbered translations are the singular and the plural."""
    rule = catalogue.metadata.get("Plural-Forms", "").partition("plural=")[2].partition(";")[0]
    try:
        form = gettext.c2py(rule)
        return form(SINGULAR), form(PLURAL)
    except (ValueError, ArithmeticError):  # Templates have no rule, or a placeholder.
        return 0, 1


def _messages(entry: polib.POEntry, forms: tuple[int, int]) -> list[dict[str, str]]:
    if not entry.msgid_plural:
        return [{"msgid": entry.msgid, "msgstr": entry.msgstr}]
    return [
        {"msgid": source, "msgstr": entry.msgstr_plural.get(form, "")}
        for source, form in zip((entry.msgid, entry.msgid_plural), forms, strict=True)
    ]


def _reason_to_skip(entry: polib.POEntry, translation: str, needs_translation: bool) -> str | None:
    if entry.obsolete:
        return "marked obsolete"
    if needs_translation and not translation:
        return "without a translation"
    if needs_translation and entry.fuzzy:
        return "marked fuzzy"
    return None

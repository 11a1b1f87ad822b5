"""gettext catalogues and templates."""

import codecs
import functools
import gettext
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polib

from transformer.errors import TransformerError
from transformer.formats.base import (
    BOM,
    FLAGS_LABEL,
    Edit,
    Entry,
    Format,
    Table,
    choose_columns,
    entries_from_edits,
    find_name,
    line_end,
    whole_text,
)
from transformer.formats.lines import InputFile, check_text
from transformer.terminal import excerpt, plural
from transformer.text.languages import parse_language

FIELDS = ("msgid", "msgstr")
SINGULAR, PLURAL = 1, 5  # The forms for these amounts are read. Some languages have a form just for two to four.

RULE = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
DEFAULT_RULE = "nplurals=2; plural=(n != 1);"  # What gettext assumes where there is none.

HEADER_BYTES = 65_536
STRINGS = r'"[^\n]*"(?:\s*"[^\n]*")*'  # One, and those that continue it.
MSGSTR = re.compile(rf"msgstr(?:\[(?P<form>\d+)\])?\s*(?P<strings>{STRINGS})")
ANY_MSGSTR = rf"msgstr(?:\[\d+\])?\s*{STRINGS}"
MSGSTRS = re.compile(rf"^[ \t]*(?P<all>{ANY_MSGSTR}(?:\s*{ANY_MSGSTR})*)", re.MULTILINE)
HEADER = re.compile(rf'(?:^|(?<={BOM}))[ \t]*(?P<context>msgctxt\s*{STRINGS}\s*)?msgid\s*""\s*{MSGSTR.pattern}', re.M)
# An entry's lines come in this order: translators' comments, other comments, flags, the previous msgid, keywords.
AFTER_TRANSLATORS = re.compile(r"^(?=[ \t]*(#[.:,|]|msg))", re.MULTILINE)
AFTER_FLAGS = re.compile(r"^(?=[ \t]*(#\||msg))", re.MULTILINE)
OUR_COMMENT = re.compile(rf"^# {FLAGS_LABEL}.*\n", re.MULTILINE)


# Reads gettext catalogues. An entry with a plural gives two rows: the singular and the plural.


def read_po(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    catalogue = parse_po(file)
    columns = columns and [_field(column, catalogue, file.name) for column in columns]
    names = choose_columns(columns, FIELDS, count, file.name)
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
        return [f"{file.name} has {plural(unread, 'more plural form')}. Only a singular and one plural are read."]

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


# What a gettext header says about the language and its plurals, and what it must say of the output.


class Header:
    def __init__(self, fields: Mapping[str, str], target_language: str | None, has_plurals: bool) -> None:
        self._own, self._target = _locale(fields.get("Language")), _locale(target_language)
        rule = fields.get("Plural-Forms", "")
        self.lacks_rule = has_plurals and not _forms(rule)
        known = _rule_of(self._own or self._target) if self.lacks_rule else rule
        self._is_guess, self._rule = self.lacks_rule and not known, known or DEFAULT_RULE
        self._count, self._form_of = _forms(self._rule) or (0, [])
        self._is_unnamed = not fields.get("Language")

    def sources(self, singular: str, plural: str) -> list[str]:
        """What each form is translated from."""
        one = self._form_of[1]
        # Russian's form for 1 is also for 21, so "One file" won't do for it, though "%d file" will.
        fits = one not in self._form_of[2:] or all(singular.count(sign) >= plural.count(sign) for sign in "%{")
        return [singular if form == one and fits and self._count > 1 else plural for form in range(self._count)]

    def completed(self, text: str) -> str:
        """The header's own text, with the output's charset and with what a template leaves open."""
        if not re.search(r"^Content-Type:.*charset=UTF-8\b", text, re.IGNORECASE | re.MULTILINE):
            text = _with_field(text, "Content-Type", "text/plain; charset=UTF-8")
        if self._is_unnamed and self._target:
            text = _with_field(text, "Language", self._target)
        return _with_field(text, "Plural-Forms", self._rule) if self.lacks_rule else text

    def warnings(self) -> list[str]:
        warnings = []
        if self._is_guess:
            warnings.append(
                "has no rule for plurals, so it got two forms, as in English. "
                "For another rule, give --target-language, or make the catalogue with msginit."
            )
        if self._own and self._target and self._own.partition("_")[0] != self._target.partition("_")[0]:
            warnings.append(
                f"its header's language is {excerpt(self._own)}, but the target is {excerpt(self._target)}."
            )
        return warnings


def _locale(code: str | None) -> str | None:
    """As gettext spells it: de for deu_Latn, and pt_BR for pt-BR."""
    language = parse_language(code.partition("@")[0]) if code else None
    return "_".join(filter(None, (language.language, language.territory))) if language else None


def _forms(rule: str) -> tuple[int, list[int]] | None:
    """How many forms there are, and which is for each of the first amounts. None for a template's placeholder."""
    if not (found := RULE.search(rule)):
        return None
    try:
        return int(found[1]), list(map(gettext.c2py(found[2].strip()), range(200)))
    except (ValueError, ArithmeticError):
        return None


def _rule_of(language: str | None) -> str | None:
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    try:
        return get_plural(language).plural_forms if language else None
    except (UnknownLocaleError, ValueError):
        return None


def _with_field(text: str, name: str, value: str) -> str:
    line = f"{name}: {value}\n"
    text, found = re.subn(rf"^{name}:.*\n?", lambda _: line, text, count=1, flags=re.MULTILINE)
    return text if found else text + "\n" * (text[-1:] not in ("", "\n")) + line


# gettext catalogues and templates: each empty msgstr is filled, and its entry is marked fuzzy.
# polib reads them. It doesn't write them, since it would wrap every entry anew and drop some comments of obsolete ones.


class Po(Format):
    name, suffixes, has_columns = "gettext", (".po", ".pot"), False
    read = staticmethod(read_po)

    def __init__(self, file: InputFile, column: str | None) -> None:
        if column not in (None, "msgid"):
            raise TransformerError("--keep-format translates a gettext file's msgid. Leave out --columns.")
        super().__init__(file if file.encoding else InputFile(file.path, _declared_encoding(file)), None)
        self._remarks: list[str] = []

    def entries(self) -> Iterator[Entry]:
        whole = whole_text(self.file)
        return entries_from_edits(whole, sorted(self._edits(whole, parse_po(self.file)), key=lambda edit: edit[:2]))

    def remarks(self) -> list[str]:
        return self._remarks

    def _edits(self, whole: str, catalogue: polib.POFile) -> Iterator[Edit]:
        messages = [message for message in catalogue if message.msgid and not message.obsolete]
        header = Header(catalogue.metadata, self.target_language, any(message.msgid_plural for message in messages))
        starts = [int(whole.startswith(BOM)), *(found.end() for found in re.finditer("\n", whole))]
        end, filled = line_end(whole), 0
        for message in messages:
            if sources := _missing(message, header):
                line = max(message.linenum, 1)
                texts = [check_text(text, f"{self.file.name}, line {line}") for text in dict.fromkeys(sources.values())]
                start = starts[line - 1]
                if not (found := MSGSTRS.search(whole, start)):
                    raise TransformerError(f"{self.file.name}, line {line}: not valid PO. It has no msgstr.")
                forms = {form: texts.index(text) for form, text in sources.items()}
                write = functools.partial(_filled, whole[start : found.start("all")], found["all"], forms, end)
                yield Edit(start, found.end(), texts, write)
                filled += 1
        self._remarks = [f"Warning: {self.file.name}: {warning}" for warning in header.warnings() if filled]
        self._remarks.append(
            f"{self.file.name}: filled {filled:,} of {len(messages):,} messages, and marked them fuzzy."
        )
        if filled or self.file.encoding:
            yield _header_edit(whole, header, end)


def _declared_encoding(file: InputFile) -> str | None:
    with file.open_bytes() as stored:
        unwrapped = re.sub(rb'(?<!\\n)"\s*\n\s*"', b"", stored.read(HEADER_BYTES))
    name = codecs.lookup(polib.detect_encoding(unwrapped)).name
    return None if name in ("ascii", "utf-8") else name


def _missing(message: polib.POEntry, header: Header) -> dict[int | None, str]:
    """The source for each empty msgstr, by the number of its form."""
    if not message.msgid_plural:
        return {} if message.msgstr else {None: message.msgid}
    if header.lacks_rule and any(message.msgstr_plural.values()):
        return {}  # Nothing says what its forms are for.
    sources = header.sources(message.msgid, message.msgid_plural)
    return {form: source for form, source in enumerate(sources) if not message.msgstr_plural.get(form)}


def _filled(
    head: str, msgstrs: str, forms: dict[int | None, int], end: str, translations: list[str], flags: list[str]
) -> str:
    """`head` is the entry up to its first msgstr. `forms` has the place of each new one among the translations."""
    kept = {int(old["form"] or 0): old[0] for old in MSGSTR.finditer(msgstrs) if _text(old["strings"])}
    new = {form or 0: _msgstr(form, translations[place], end) for form, place in forms.items()}
    head = OUR_COMMENT.sub("", head)
    if not re.search(r"^\s*#,.*\bfuzzy\b", head, re.MULTILINE):
        head, had_flags = re.subn(r"^([ \t]*#,)(?=.*\S)", r"\1 fuzzy,", head, count=1, flags=re.MULTILINE)
        head = head if had_flags else AFTER_FLAGS.sub("#, fuzzy" + end, head, count=1)
    if flags:
        head = AFTER_TRANSLATORS.sub(f"# {FLAGS_LABEL} {' '.join(flags)}{end}", head, count=1)
    return head + end.join(text for _, text in sorted((kept | new).items()))


def _header_edit(whole: str, header: Header, end: str) -> Edit:
    if found := next((found for found in HEADER.finditer(whole) if not found["context"]), None):
        start, stop = found.span("strings")
        old = _text(found["strings"])
        new = found["strings"] if header.completed(old) == old else _strings(header.completed(old), end)
    else:
        start = stop = int(whole.startswith(BOM))
        new = f'msgid ""{end}msgstr {_strings(header.completed(""), end)}{end}{end}'
    return Edit(start, stop, (), lambda *_: new)


def _text(strings: str) -> str:
    return "".join(polib.unescape(line.strip()[1:-1]) for line in strings.split("\n"))


def _msgstr(form: int | None, text: str, end: str) -> str:
    return ("msgstr " if form is None else f"msgstr[{form}] ") + _strings(text, end)


def _strings(text: str, end: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return end.join(f'"{polib.escape(line)}"' for line in (lines if len(lines) == 1 else ["", *lines]))

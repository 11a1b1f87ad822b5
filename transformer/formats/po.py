"""gettext catalogues (.po) and templates (.pot).

Reading gives a row of msgid and msgstr for each message, and two rows for a message with a plural. Writing back fills
each empty msgstr and marks its message fuzzy. polib parses the file but doesn't write it, since it would wrap every
message again and drop some comments of obsolete ones.
"""

import codecs
import functools
import gettext
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import polib

from transformer.errors import TransformerError
from transformer.formats.base import FLAGS_LABEL, Edit, Entry, Format, Table, entries_from_edits, line_ending
from transformer.formats.columns import NO_OPTIONS, ReadOptions, choose_columns
from transformer.formats.lines import BOM, MAX_LINE_CHARACTERS, InputFile, check_text, is_stream, too_long_error
from transformer.formats.names import find_name
from transformer.terminal import excerpt, plural
from transformer.text.languages import parse_language, same_language

FIELDS = ("msgid", "msgstr")
# The plural forms for these amounts are read. The second is not 2, since some languages have a form just for 2 to 4.
SINGULAR_AMOUNT, PLURAL_AMOUNT = 1, 5
RULE = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
DEFAULT_RULE = "nplurals=2; plural=(n != 1);"  # gettext assumes this where there is no rule.
HEADER_BYTES = 65_536  # The charset is looked for in this many bytes.
# polib leaves these escapes of C as text. A doubled backslash is matched too, so that it doesn't begin one.
OTHER_ESCAPES = re.compile(r"\\\\|(?P<bytes>(?:\\(?:[0-3][0-7]{2}|[0-7]{1,2}|x[0-9a-fA-F]{1,2}|a))+)")

STRINGS = r'"[^\n]*"(?:\s*"[^\n]*")*'  # This matches a quoted string and its continuation lines.
MSGSTR = re.compile(rf"msgstr(?:\[(?P<form>\d+)\])?\s*(?P<strings>{STRINGS})")
ANY_MSGSTR = rf"msgstr(?:\[\d+\])?\s*{STRINGS}"
MSGSTRS = re.compile(rf"^[ \t]*(?P<all>{ANY_MSGSTR}(?:\s*{ANY_MSGSTR})*)", re.MULTILINE)
HEADER = re.compile(rf'(?:^|(?<={BOM}))[ \t]*(?P<context>msgctxt\s*{STRINGS}\s*)?msgid\s*""\s*{MSGSTR.pattern}', re.M)
# A message's lines come in this order: translators' comments, other comments, flags, the previous msgid, keywords.
AFTER_TRANSLATOR_COMMENTS = re.compile(r"^(?=[ \t]*(#[.:,|]|msg))", re.MULTILINE)
AFTER_FLAGS = re.compile(r"^(?=[ \t]*(#\||msg))", re.MULTILINE)
FLAGS_COMMENT = re.compile(rf"^# {FLAGS_LABEL}.*\n", re.MULTILINE)


def read_po(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    options.refuse_template(file.name, Po.name)
    file = _with_declared_encoding(file)
    catalog = _parse(file, file.read_text())
    columns = columns and [_field_for_column(column, catalog, file.name) for column in columns]
    names = choose_columns(columns, FIELDS, count, file.name, options)
    forms = _forms_to_read(catalog)
    skipped: Counter[str] = Counter()

    def rows() -> Iterator[tuple[str, ...]]:
        for message in catalog:
            where = f"{file.name}, line {max(message.linenum, 1)}"
            for texts in _message_rows(message, forms):
                if reason := _reason_to_skip(message, texts["msgstr"], needs_translation="msgstr" in names):
                    skipped[reason] += 1
                    yield ("",) * len(names)
                else:
                    yield tuple(check_text(texts[name], where) for name in names)

    def warnings() -> list[str]:
        unread = sum(len(message.msgstr_plural.keys() - set(forms)) for message in catalog.translated_entries())
        if not unread or "msgstr" not in names:
            return []
        return [f"{file.name} has {plural(unread, 'more plural form')}. Only a singular and one plural are read."]

    return Table(names, rows(), skipped, warnings)


def _parse(file: InputFile, document: str) -> polib.POFile:
    # polib gets a copy. It would split a string at U+2028 and the like, and it can't open a compressed file.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.po")
        with copy.open("w", encoding="utf-8") as output:
            output.writelines(_lines_for_polib(file, document))
        try:
            return polib.pofile(str(copy), encoding="utf-8")
        except OSError as error:
            line_number = re.search(r"\((line \d+)\)", str(error))
            where = f"{file.name}, {line_number[1]}" if line_number else file.name
            raise TransformerError(f"{where}: not valid PO. Check its keywords and its quotes.") from error


def _lines_for_polib(file: InputFile, document: str) -> Iterator[str]:
    # The escaped bytes of one character may be wrapped over two lines.
    decoder, size = codecs.getincrementaldecoder(file.encoding or "utf-8")(), 0

    def unescape(match: re.Match[str]) -> str:
        codes = ["7" if code == "a" else code for code in (match["bytes"] or "").split("\\")[1:]]
        values = bytes(int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in codes)
        return polib.escape(decoder.decode(values)) if codes else match[0]

    for number, match in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", document.removeprefix(BOM)), 1):
        line, where = match[0].strip(), f"{file.name}, line {number}"
        # polib takes quadratic time to join the lines of one string or comment.
        if (size := len(line) + (0 if line.startswith(("msg", "#~ msg")) else size)) > 4 * MAX_LINE_CHARACTERS:
            raise too_long_error(where)
        if line and not line.startswith("#"):
            if not line.endswith('"'):  # polib would drop a character.
                raise TransformerError(f"{where}: not valid PO. It must end in a quotation mark.")
            try:
                line = OTHER_ESCAPES.sub(unescape, line)
            except UnicodeError as error:
                raise TransformerError(
                    f"{where}: its escaped bytes are not valid {file.encoding or 'utf-8'}."
                ) from error
        yield line.replace("\r", r"\r") + "\n"


def _field_for_column(column: str, catalog: polib.POFile, path: str) -> str:
    """Map a language in --columns to msgid or msgstr. By gettext's convention, msgid is in English."""
    header = catalog.metadata
    languages = {"msgstr": header.get("Language", ""), "msgid": header.get("X-Source-Language", "en")}
    return next((name for name, tag in languages.items() if find_name(column, [tag], path) is not None), column)


def _message_rows(message: polib.POEntry, forms: list[int]) -> list[dict[str, str]]:
    if not message.msgid_plural:
        return [{"msgid": message.msgid, "msgstr": message.msgstr}]
    return [
        {"msgid": source, "msgstr": message.msgstr_plural.get(form, "")}
        for source, form in zip((message.msgid, message.msgid_plural), forms, strict=True)
    ]


def _reason_to_skip(message: polib.POEntry, translation: str, needs_translation: bool) -> str | None:
    if message.obsolete:
        return "marked obsolete"
    if needs_translation and not translation:
        return "without a translation"
    if needs_translation and message.fuzzy:
        return "marked fuzzy"
    return None


def _forms_to_read(catalog: polib.POFile) -> list[int]:
    """Return the numbers of the two plural forms that are read as the singular and the plural."""
    expression = catalog.metadata.get("Plural-Forms", "").partition("plural=")[2].partition(";")[0]
    return _evaluate_rule(expression, (SINGULAR_AMOUNT, PLURAL_AMOUNT)) or [0, 1]


def _parse_rule(rule: str) -> tuple[int, list[int]] | None:
    """Return the number of plural forms and the form for each amount below 200, or None if the rule is invalid."""
    if (match := RULE.search(rule)) and (forms := _evaluate_rule(match[2].strip(), range(200))):
        return int(match[1]), forms
    return None


def _evaluate_rule(expression: str, amounts: Iterable[int]) -> list[int] | None:
    """Return the plural form for each amount, or None if the expression is invalid, as it is in a template."""
    try:
        return list(map(gettext.c2py(expression), amounts))
    except (ValueError, ArithmeticError):
        return None


def _language_rule(language: str | None) -> str | None:
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    try:
        return get_plural(language).plural_forms if language else None
    except (UnknownLocaleError, ValueError):
        return None


class _Header:
    """The language and the plural rule in a catalogue's header, and the changes that the output's header needs."""

    def __init__(self, fields: Mapping[str, str], target_language: str | None, has_plurals: bool) -> None:
        self._language, self._target = _locale(fields.get("Language")), _locale(target_language)
        rule = fields.get("Plural-Forms", "")
        self.lacks_rule = has_plurals and not _parse_rule(rule)
        known = _language_rule(self._language or self._target) if self.lacks_rule else rule
        self._is_guess, self._rule = self.lacks_rule and not known, known or DEFAULT_RULE
        self._form_count, self._form_of = _parse_rule(self._rule) or (0, [])
        self._has_variant = "@" in fields.get("Language", "")  # In sr@latin, it names a script.
        self._lacks_language = not fields.get("Language")

    def sources(self, singular: str, plural: str) -> list[str]:
        """Return the source text to translate for each plural form."""
        one = self._form_of[1]
        # Russian's form for 1 is also for 21, so its source can be "%d file" but not "One file".
        singular_fits = one not in self._form_of[2:] or all(singular.count(sign) >= plural.count(sign) for sign in "%{")
        return [
            singular if form == one and singular_fits and self._form_count > 1 else plural
            for form in range(self._form_count)
        ]

    def complete(self, text: str) -> str:
        """Return the header's text with the output's charset, and with the fields that a template leaves open."""
        if not re.search(r"^Content-Type:.*charset=UTF-8\b", text, re.IGNORECASE | re.MULTILINE):
            text = _with_field(text, "Content-Type", "text/plain; charset=UTF-8")
        if self._lacks_language and self._target:
            text = _with_field(text, "Language", self._target)
        return _with_field(text, "Plural-Forms", self._rule) if self.lacks_rule else text

    def warnings(self) -> list[str]:
        warnings = []
        if self._is_guess:
            warnings.append(
                "has no rule for plurals, so it got two forms, as in English. "
                "For another rule, give --target-language, or make the catalogue with msginit."
            )
        if (
            self._language
            and self._target
            and not self._has_variant
            and not same_language(self._language, self._target)
        ):
            warnings.append(
                f"its header's language is {excerpt(self._language)}, but the target is {excerpt(self._target)}."
            )
        return warnings


def _locale(code: str | None) -> str | None:
    """Spell a language code as gettext does: de for deu_Latn, pt_BR for pt-BR, and zh_Hant for zho_Hant."""
    if not (language := parse_language(code.partition("@")[0]) if code else None):
        return None
    short = "_".join(filter(None, (language.language, language.territory)))
    script = None if same_language(short, code) else language.script
    return "_".join(filter(None, (language.language, script, language.territory)))


def _with_field(text: str, name: str, value: str) -> str:
    line = f"{name}: {value}\n"
    text, replaced = re.subn(rf"^{name}:.*\n?", lambda _: line, text, count=1, flags=re.MULTILINE)
    return text if replaced else text + "\n" * (text[-1:] not in ("", "\n")) + line


class Po(Format):
    name, suffixes = "gettext", (".po", ".pot")
    read = staticmethod(read_po)

    def __init__(self, file: InputFile, columns: Sequence[str] | None, options: ReadOptions = NO_OPTIONS) -> None:
        super().__init__(_with_declared_encoding(file), [name for name in columns or () if name != "msgid"], options)
        self._refuse_columns()
        self._notes: list[str] = []

    def entries(self) -> Iterator[Entry]:
        document = self.file.read_text()
        edits = self._edits(document, _parse(self.file, document))
        return entries_from_edits(document, sorted(edits, key=lambda edit: edit[:2]))

    def notes(self) -> list[str]:
        return self._notes

    def _edits(self, document: str, catalog: polib.POFile) -> Iterator[Edit]:
        messages = [message for message in catalog if message.msgid and not message.obsolete]
        header = _Header(catalog.metadata, self.target_language, any(message.msgid_plural for message in messages))
        line_starts = [int(document.startswith(BOM)), *(match.end() for match in re.finditer("\n", document))]
        newline, filled = line_ending(document), 0
        for message in messages:
            if sources := _missing_sources(message, header):
                line = max(message.linenum, 1)
                texts = [check_text(text, f"{self.file.name}, line {line}") for text in dict.fromkeys(sources.values())]
                start = line_starts[line - 1]
                if not (match := MSGSTRS.search(document, start)):
                    raise TransformerError(f"{self.file.name}, line {line}: not valid PO. It has no msgstr.")
                forms = {form: texts.index(text) for form, text in sources.items()}
                head = document[start : match.start("all")]
                write = functools.partial(_write_message, head, match["all"], texts, forms, newline)
                yield Edit(start, match.end(), texts, write)
                filled += 1
        self._notes = [f"Warning: {self.file.name}: {warning}" for warning in header.warnings() if filled]
        self._notes.append(f"{self.file.name}: filled {filled:,} of {len(messages):,} messages, and marked them fuzzy.")
        if filled or not self.file.is_utf8:
            yield _header_edit(document, header, newline)


def _with_declared_encoding(file: InputFile) -> InputFile:
    if file.encoding or is_stream(file.path):
        return file
    with file.open_bytes() as binary:
        unwrapped = re.sub(rb'(?<!\\n)"\s*\n\s*"', b"", binary.read(HEADER_BYTES))
    name = codecs.lookup(polib.detect_encoding(unwrapped)).name
    return file if name in ("ascii", "utf-8") else InputFile(file.path, name)


def _missing_sources(message: polib.POEntry, header: _Header) -> dict[int | None, str]:
    """Return the source for each empty msgstr, keyed by its plural form, or by None if the message has no plural."""
    if not message.msgid_plural:
        return {} if message.msgstr else {None: message.msgid}
    if header.lacks_rule and any(message.msgstr_plural.values()):
        return {}  # Without a rule, the meaning of the existing forms is unknown.
    sources = header.sources(message.msgid, message.msgid_plural)
    return {form: source for form, source in enumerate(sources) if not message.msgstr_plural.get(form)}


def _write_message(
    head: str,
    msgstrs: str,
    sources: list[str],
    forms: dict[int | None, int],
    newline: str,
    translations: list[str],
    flags: list[str],
) -> str:
    """`head` is the message up to its first msgstr. `forms` maps each empty msgstr to an index in `translations`."""
    translations = list(map(_with_line_ends_of, sources, translations))
    existing = {int(old["form"] or 0): old[0] for old in MSGSTR.finditer(msgstrs) if _unquote(old["strings"])}
    new = {form or 0: _format_msgstr(form, translations[index], newline) for form, index in forms.items()}
    head = FLAGS_COMMENT.sub("", head)
    if not re.search(r"^\s*#,.*\bfuzzy\b", head, re.MULTILINE):
        head, had_flags = re.subn(r"^([ \t]*#,)(?=.*\S)", r"\1 fuzzy,", head, count=1, flags=re.MULTILINE)
        head = head if had_flags else AFTER_FLAGS.sub("#, fuzzy" + newline, head, count=1)
    if flags:
        head = AFTER_TRANSLATOR_COMMENTS.sub(f"# {FLAGS_LABEL} {' '.join(flags)}{newline}", head, count=1)
    return head + newline.join(text for _, text in sorted((existing | new).items()))


def _with_line_ends_of(source: str, translation: str) -> str:
    """msgfmt requires both to begin with a line break or neither, and likewise to end with one."""
    start, end = len(source) - len(source.lstrip("\n")), len(source.rstrip("\n"))
    return source[:start] + translation.strip("\n") + source[max(start, end) :] if translation else ""


def _header_edit(document: str, header: _Header, newline: str) -> Edit:
    if match := next((match for match in HEADER.finditer(document) if not match["context"]), None):
        start, stop = match.span("strings")
        old = _unquote(match["strings"])
        new = match["strings"] if header.complete(old) == old else _quote(header.complete(old), newline)
    else:
        start = stop = int(document.startswith(BOM))
        new = f'msgid ""{newline}msgstr {_quote(header.complete(""), newline)}{newline}{newline}'
    return Edit(start, stop, (), lambda *_: new)


def _format_msgstr(form: int | None, text: str, newline: str) -> str:
    return ("msgstr " if form is None else f"msgstr[{form}] ") + _quote(text, newline)


def _quote(text: str, newline: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return newline.join(f'"{polib.escape(line)}"' for line in (lines if len(lines) == 1 else ["", *lines]))


def _unquote(strings: str) -> str:
    return "".join(polib.unescape(line.strip()[1:-1]) for line in strings.split("\n"))

"""gettext catalogues and templates: each empty msgstr is filled, and its entry is marked fuzzy.

polib reads them. It doesn't write them, since it would wrap every entry anew and drop some comments of obsolete ones.
"""

import codecs
import functools
import re
from collections.abc import Iterator

import polib

from transformer.data.formats.po import parse_po
from transformer.data.lines import InputFile, check_text
from transformer.decoding.files.kept.entries import BOM, FLAGS_LABEL, Edit, Entry, Format, edited, line_end, whole_text
from transformer.decoding.files.kept.po_header import Header
from transformer.errors import TransformerError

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


class Po(Format):
    name, suffixes, has_columns = "gettext", (".po", ".pot"), False

    def __init__(self, file: InputFile, column: str | None) -> None:
        if column not in (None, "msgid"):
            raise TransformerError("--keep-format translates a gettext file's msgid. Leave out --columns.")
        super().__init__(file if file.encoding else InputFile(file.path, _declared_encoding(file)), None)
        self._remarks: list[str] = []

    def entries(self) -> Iterator[Entry]:
        whole = whole_text(self.file)
        return edited(whole, sorted(self._edits(whole, parse_po(self.file)), key=lambda edit: edit[:2]))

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

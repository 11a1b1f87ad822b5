"""TMX and XLIFF."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lxml import etree

from transformer.errors import TransformerError
from transformer.formats.base import Format, Table, ambiguous, choose_columns, fold_name, no_column
from transformer.formats.lines import InputFile, canonical_encoding, check_text
from transformer.terminal import Occurrences, error_excerpt, excerpt, excerpts

Element: TypeAlias = etree._Element  # noqa: SLF001 (lxml has no public name for this type.)
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # What these hold is code, not text.
UNPAIRED = {"ph", "ut", "x"}  # These stand for a thing, such as a line break or a picture. The others mark a span.
BREAK = re.compile(r"</?(br|hr|p|div|li|tr|td|th|h[1-6])\b|\\(par|line|tab)\b", re.IGNORECASE)
WITHIN_WORD = re.compile(r"</?(a|b|i|u|em|strong|span|font|sub|sup|wbr)\b|&shy;|\xad|\{\\|\}$", re.IGNORECASE)
GAP = None  # Where a code kept two words apart.

FIRST_UNITS = 1000  # Without names in --columns, the languages are looked for in these.


SIDES = {"source": "1", "target": "2"}
UNTRANSLATED = ("new", "needs-translation")  # A target in one of these states is most often a copy of its source.


# Reads XML an element at a time. Entities are never expanded, and no DTD is fetched.


def local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def elements(file: InputFile, kind: str, names: Sequence[str]) -> Iterator[Element]:
    """The elements with these names, in any namespace. Each is freed when the next is asked for."""
    # lxml knows fewer names for UTF-8 than Python does.
    encoding = "utf-8" if file.encoding and not canonical_encoding(file.encoding) else file.encoding
    tags, found = ["{*}" + name for name in names], False
    with file.open_bytes() as stored:
        try:
            parser = etree.iterparse(
                stored, tag=tags, encoding=encoding, resolve_entities=False, load_dtd=False, no_network=True
            )
            for _, element in parser:
                found = True
                yield element
                _free(element)
        except (etree.XMLSyntaxError, LookupError) as error:
            raise TransformerError(f"{file.name}: not valid {kind}: {_problem(error)}") from error
    if not found and (root := local_name(parser.root)) != kind.lower():
        raise TransformerError(f"{file.name}: not valid {kind}: it begins with <{excerpt(root)}>.")


def _free(element: Element) -> None:
    element.clear()
    while (parent := element.getparent()) is not None:
        while element.getprevious() is not None:
            del parent[0]
        element = parent


def _problem(error: Exception) -> str:
    if "encoding" in str(error).lower():
        return f"{error_excerpt(error)}. Name its encoding with --encoding."
    if isinstance(error, etree.XMLSyntaxError) and error.code == etree.ErrorTypes.ERR_INVALID_CHAR:
        line, column = error.position
        return f"line {line}, column {column} has a character that XML forbids, such as a control character. Remove it."
    return f"{error_excerpt(error)}."


# The text of a TMX or XLIFF segment, without the codes that stand for the original document's formatting.


def segment_text(segment: Element, where: str) -> str:
    """A code that kept two words apart leaves one space."""
    text, after_gap = "", False
    for piece in pieces(segment, where):
        if piece is GAP:
            after_gap = True
        elif piece:
            text = _across_gap(text, piece) if after_gap and text else text + piece
            after_gap = False
    return check_text(text, where)


def pieces(element: Element, where: str) -> Iterator[str | None]:
    """The runs of text, and the gaps among them."""
    yield element.text or ""
    for child in element:
        if child.tag is etree.Entity:
            raise TransformerError(f"{where}: uses the entity {excerpt(child.text)}, and entities are not expanded.")
        if isinstance(child.tag, str):  # Comments have no name.
            if _keeps_words_apart(child):
                yield GAP
            if local_name(child) == "cp" and child.get("hex"):
                yield _character(child.get("hex"), where)
            elif local_name(child) not in NATIVE_CODE:
                yield from pieces(child, where)
        yield child.tail or ""


def _keeps_words_apart(code: Element) -> bool:
    name = local_name(code)
    native = (code.text if name in NATIVE_CODE else None) or code.get("equiv-text", "")
    return bool(BREAK.search(native)) or (name in UNPAIRED and not WITHIN_WORD.match(native))


def _character(code_point: str, where: str) -> str:
    """XLIFF 2 gives the characters that XML forbids by number."""
    try:
        return chr(int(code_point, 16))
    except (ValueError, OverflowError) as error:
        raise TransformerError(f"{where}: <cp> has {excerpt(code_point)}, which is no character's number.") from error


def _across_gap(before: str, after: str) -> str:
    last, first = before[-1], after[0]
    if last.isspace() or first.isspace():
        return before + (after.lstrip(" ") if last == " " else after)
    clings = unicodedata.category(last) == "Ps" or unicodedata.category(first) in ("Pe", "Pf") or first in ".,;:!?…'"
    unspaced = _is_unspaced(last) and _is_unspaced(first)
    return before + ("" if clings or unspaced else " ") + after


def _is_unspaced(character: str) -> bool:
    """Chinese and Japanese, with their punctuation. Korean is as wide, but has spaces."""
    is_wide = unicodedata.east_asian_width(character) in ("W", "F", "H")
    return is_wide and "HANGUL" not in unicodedata.name(character, "")


# Takes the chosen languages from translation units, as TMX and XLIFF hold them.


@dataclass(frozen=True)
class Unit:
    """One text in several languages."""

    line: int
    source_tag: str  # The language that the file declares as the source, if any.
    texts: dict[str, str | None]  # By language tag, in lower case. None stands for a translation yet to be made.
    has_alternatives: bool = False  # Whether it had several texts under one tag.


@dataclass
class _Column:
    language: str  # It takes this tag, and those that add to it: en takes en-gb.
    name: str  # The one such tag in the first units, or else the language.
    taken: Counter[str] = field(default_factory=Counter)  # How many texts it took from each tag.


def select_languages(units: Iterator[Unit], path: str, columns: Sequence[str] | None, count: int) -> Table:
    head = list(itertools.islice(units, FIRST_UNITS))
    if not head:
        return Table(None, iter([]))
    available = _languages(head)
    if columns is None:
        languages = choose_columns(None, available, count, path)
    else:
        languages = tuple(
            choose_columns([name], available, 1, path)[0] if name.isdecimal() else fold_name(name) for name in columns
        )
    selection = _Selection(path, languages, head)
    if len(head) < FIRST_UNITS:
        selection.check_all_found()
    rows = selection.rows(itertools.chain(head, units))
    return Table(selection.names, rows, selection.skipped, selection.warnings)


def _bare(tag: str) -> str:
    return tag.partition("-")[0]


def _within(language: str, tags: Iterable[str]) -> list[str]:
    return [tag for tag in tags if tag == language or tag.startswith(language + "-")]


def _languages(units: list[Unit]) -> list[str]:
    """The source first. A language's regional tags are one column, unless they stand side by side in a unit."""
    side_by_side = {
        language for unit in units for language, times in Counter(map(_bare, unit.texts)).items() if times > 1
    }
    source = units[0].source_tag
    tags = [tag for unit in units for tag in unit.texts]
    tags.sort(key=lambda tag: (tag != source, _bare(tag) != _bare(source)))
    return list(dict.fromkeys(tag if _bare(tag) in side_by_side else _bare(tag) for tag in tags))


def _script(tag: str) -> str | None:
    import langcodes  # Slow to import, and seldom needed.

    try:
        return langcodes.Language.get(tag).maximize().script
    except ValueError:  # Translation tools make up tags of their own.
        return None


class _Selection:
    """Takes each column's text from each unit, and keeps count of what it leaves."""

    def __init__(self, path: str, languages: Sequence[str], head: list[Unit]) -> None:
        self._path, self._languages = path, languages
        self._tags = {tag: None for unit in head for tag in unit.texts}  # All that were seen, in order.
        self._columns = []
        for language in languages:
            tags = self._candidates(language, self._tags)
            self._columns.append(_Column(language, tags[0] if len(tags) == 1 else language))
        self._alternatives = Occurrences()
        self.names = tuple(column.name for column in self._columns)
        self.skipped: Counter[str] = Counter()

    def rows(self, units: Iterator[Unit]) -> Iterator[tuple[str, ...]]:
        for unit in units:
            self._tags.update(dict.fromkeys(unit.texts))
            if unit.has_alternatives:
                self._alternatives.add(unit.line)
            texts = [text for column in self._columns if (text := self._text(column, unit)) is not None]
            if len(texts) < len(self._columns):
                self.skipped["without both languages" if len(self._columns) > 1 else "without that language"] += 1
                texts = [""] * len(self._columns)
            elif not any(map(str.strip, texts)):
                self.skipped["with no text"] += 1
            yield tuple(texts)
        self.check_all_found()

    def check_all_found(self) -> None:
        for language in self._languages:
            if not self._candidates(language, self._tags):
                raise no_column(language, list(self._tags), self._path)

    def warnings(self) -> list[str]:
        warnings = [
            f"{self._path} mixes {excerpts(list(column.taken))}, which are written in different scripts. "
            "--columns can name just one of them."
            for column in self._columns
            if len(column.taken) > 1 and len(set(map(_script, column.taken)) - {None}) > 1
        ]
        if self._alternatives.count:
            units = self._alternatives.describe("unit", "with several texts in one language")
            warnings.append(f"{self._path} has {units}. Only the last of those texts is read.")
        return warnings

    def _candidates(self, language: str, tags: Iterable[str]) -> list[str]:
        """With --columns en en-GB, en leaves en-gb to the other column."""
        return [tag for tag in _within(language, tags) if tag == language or tag not in self._languages]

    def _text(self, column: _Column, unit: Unit) -> str | None:
        tags = [column.name] if column.name in unit.texts else self._candidates(column.language, unit.texts)
        if len(tags) > 1:
            raise ambiguous(column.language, tags, f"{self._path}, line {unit.line}")
        if not tags:
            return None
        column.taken[tags[0]] += 1
        return unit.texts[tags[0]]


# Reads TMX translation memories.


def read_tmx(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    return select_languages(_tmx_units(file), file.name, columns, count)


def _tmx_units(file: InputFile) -> Iterator[Unit]:
    source_tag, path = "", file.name
    for element in elements(file, "TMX", ("header", "tu")):
        if local_name(element) == "header":
            source_tag = fold_name(element.get("srclang", ""))
            continue
        where = f"{path}, line {element.sourceline}"
        variants = element.findall("{*}tuv")
        texts: dict[str, str | None] = {}
        for variant in variants:
            language, segment = variant.get(XML_LANG) or variant.get("lang"), variant.find("{*}seg")
            if language is None or segment is None:
                raise TransformerError(f"{where}: a <tuv> lacks its language or its <seg>.")
            texts[fold_name(language)] = segment_text(segment, where)
        yield Unit(element.sourceline, source_tag, texts, has_alternatives=len(variants) > len(texts))


# Reads XLIFF 1.2, whose units are <trans-unit>, and XLIFF 2, whose units are <segment>.


def read_xliff(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    columns = columns and [SIDES.get(fold_name(column), column) for column in columns]
    return select_languages(_units(file), file.name, columns, count)


def _units(file: InputFile) -> Iterator[Unit]:
    name = file.name
    for element in elements(file, "XLIFF", ("trans-unit", "segment")):
        where = f"{name}, line {element.sourceline}"
        source, target = element.find("{*}source"), element.find("{*}target")
        if source is None:
            raise TransformerError(f"{where}: a unit lacks its <source>.")
        source_tag = _language(element, source, ("source-language", "srcLang")) or "source"
        target_tag = _language(element, target, ("target-language", "trgLang"))
        if target_tag in ("", source_tag):
            target_tag = "target"
        is_translated = target is not None and target.get("state") not in UNTRANSLATED
        translation = segment_text(target, where) if is_translated else ""
        texts = {source_tag: segment_text(source, where), target_tag: translation or None}
        yield Unit(element.sourceline, source_tag, texts)


def _language(unit: Element, side: Element | None, attributes: Sequence[str]) -> str:
    """The side's own language, or else that which its <file> or the whole document declares."""
    own = None if side is None else side.get(XML_LANG)
    declared = (outer.get(attribute) for outer in unit.iterancestors() for attribute in attributes)
    return fold_name(own or next(filter(None, declared), ""))


class Tmx(Format):
    name, suffixes, writable = "TMX", (".tmx",), False
    read = staticmethod(read_tmx)


class Xliff(Format):
    name, suffixes, writable = "XLIFF", (".xlf", ".xliff"), False
    read = staticmethod(read_xliff)

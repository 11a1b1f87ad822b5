"""The translation memory formats TMX and XLIFF, which are read but not written back.

Both are XML files of units, which hold one text in several languages. Each language is a column. Entities are never
expanded, and no DTD is fetched.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, TypeAlias

from lxml import etree

from transformer.errors import TransformerError
from transformer.formats.base import Format, Table
from transformer.formats.columns import NO_OPTIONS, ReadOptions, choose_columns, no_column_error
from transformer.formats.lines import InputFile, canonical_encoding, check_text
from transformer.formats.names import ambiguous_column_error, normalize_name
from transformer.iterators import chunked_by_size
from transformer.terminal import Occurrences, error_excerpt, excerpt, excerpts

HEAD_UNITS = 1000  # Unless --columns names the languages, they are detected from this many units.
MAX_UNIT_BYTES = 12_000_000  # The elements from one unit to the next are held in memory.
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
XLIFF_COLUMNS = {"source": "1", "target": "2"}
# An XLIFF target in one of these states is usually a copy of its source. Version 2 puts the state on the segment.
UNTRANSLATED = {"new", "needs-translation", "initial"}

# Inline codes are the elements in a segment that represent the original document's formatting.
NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # These hold the original markup, which is not text.
UNPAIRED = {"ph", "ut", "x"}  # These represent an object, such as a line break or a picture. The others mark a span.
BREAK = re.compile(r"</?(br|hr|p|div|li|tr|td|th|h[1-6])\b|\\(par|line|tab)\b", re.IGNORECASE)
WITHIN_WORD = re.compile(r"</?(a|b|i|u|em|strong|span|font|sub|sup|wbr)\b|&shy;|\xad|\{\\|\}$", re.IGNORECASE)
GAP = None  # Among runs of text, this marks a code that separated two words.

Element: TypeAlias = etree._Element  # noqa: SLF001 (lxml has no public name for this type.)


@dataclass(frozen=True)
class Unit:
    """One text in several languages."""

    line: int
    source_tag: str  # This is the source language that the file declares, or "".
    texts: dict[str, str | None]  # The keys are language tags in lower case. None means not yet translated.
    has_alternatives: bool = False  # It is true if the unit had several texts under one tag.


def read_tmx(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    options.refuse_template(file.name, Tmx.name)
    return _select_languages(_tmx_units(file), file.name, columns, count, options)


def read_xliff(file: InputFile, columns: Sequence[str] | None, count: int, options: ReadOptions = NO_OPTIONS) -> Table:
    options.refuse_template(file.name, Xliff.name)
    columns = columns and [XLIFF_COLUMNS.get(normalize_name(column), column) for column in columns]
    return _select_languages(_xliff_units(file), file.name, columns, count, options)


class Tmx(Format):
    name, suffixes, writable = "TMX", (".tmx",), False
    read = staticmethod(read_tmx)


class Xliff(Format):
    name, suffixes, writable = "XLIFF", (".xlf", ".xliff"), False
    read = staticmethod(read_xliff)


def _tmx_units(file: InputFile) -> Iterator[Unit]:
    source_tag, path = "", file.name
    for element in _iter_elements(file, "TMX", ("header", "tu")):
        if _local_name(element) == "header":
            source_tag = normalize_name(element.get("srclang", ""))
            continue
        where = f"{path}, line {element.sourceline}"
        variants = element.findall("{*}tuv")
        texts: dict[str, str | None] = {}
        for variant in variants:
            language, segment = variant.get(XML_LANG) or variant.get("lang"), variant.find("{*}seg")
            if language is None or segment is None:
                raise TransformerError(f"{where}: a <tuv> lacks its language or its <seg>.")
            texts[normalize_name(language)] = _segment_text(segment, where)
        yield Unit(element.sourceline, source_tag, texts, has_alternatives=len(variants) > len(texts))


def _xliff_units(file: InputFile) -> Iterator[Unit]:
    """A unit is a <trans-unit> in XLIFF 1.2, and a <segment> in XLIFF 2."""
    name = file.name
    for element in _iter_elements(file, "XLIFF", ("trans-unit", "segment")):
        where = f"{name}, line {element.sourceline}"
        source, target = element.find("{*}source"), element.find("{*}target")
        if source is None:
            raise TransformerError(f"{where}: a unit lacks its <source>.")
        source_tag = _xliff_language(element, source, ("source-language", "srcLang")) or "source"
        target_tag = _xliff_language(element, target, ("target-language", "trgLang"))
        if target_tag in ("", source_tag):
            target_tag = "target"
        is_translated = target is not None and UNTRANSLATED.isdisjoint([target.get("state"), element.get("state")])
        translation = _segment_text(target, where) if is_translated else ""
        texts = {source_tag: _segment_text(source, where), target_tag: translation or None}
        yield Unit(element.sourceline, source_tag, texts)


def _xliff_language(unit: Element, side: Element | None, attributes: Sequence[str]) -> str:
    """Return the side's own language, or else the one that its <file> or the whole document declares."""
    own_tag = None if side is None else side.get(XML_LANG)
    declared = (outer.get(attribute) for outer in unit.iterancestors() for attribute in attributes)
    return normalize_name(own_tag or next(filter(None, declared), ""))


def _select_languages(
    units: Iterator[Unit], path: str, columns: Sequence[str] | None, count: int, options: ReadOptions
) -> Table:
    head = next(chunked_by_size(units, _weight, HEAD_UNITS), [])
    if not head:
        return Table(None, iter([]))
    available = _available_languages(head)
    if columns is None:
        languages = choose_columns(None, available, count, path, options)
    else:
        languages = tuple(
            choose_columns([name], available, 1, path)[0] if name.isdecimal() else normalize_name(name)
            for name in columns
        )
    selection = _LanguageSelector(path, languages, head)
    if sum(map(_weight, head)) < HEAD_UNITS:
        selection.check_all_found()
    rows = selection.rows(itertools.chain(head, units))
    return Table(selection.names, rows, selection.skipped, selection.warnings)


def _weight(unit: Unit) -> int:
    """A very large unit counts as several, so that the first units fit in memory."""
    return 1 + sum(100 + len(text or "") for text in unit.texts.values()) // 50_000


@dataclass
class _Column:
    language: str  # The column matches this tag and its subtags: en matches en-gb.
    name: str  # This is the only matching tag in the first units, or else `language`.
    tag_counts: Counter[str] = field(default_factory=Counter)  # This counts the texts read under each tag.


class _LanguageSelector:
    """Selects each column's text from each unit, and counts what it skips."""

    def __init__(self, path: str, languages: Sequence[str], head: list[Unit]) -> None:
        self._path, self._languages = path, languages
        self._tags = {tag: None for unit in head for tag in unit.texts}  # This is an ordered set of the tags seen.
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
                raise no_column_error(language, list(self._tags), self._path)

    def warnings(self) -> list[str]:
        warnings = [
            f"{self._path} mixes {excerpts(list(column.tag_counts))}, which are written in different scripts. "
            "--columns can name just one of them."
            for column in self._columns
            if len(column.tag_counts) > 1 and len(set(map(_script, column.tag_counts)) - {None}) > 1
        ]
        if self._alternatives.count:
            units = self._alternatives.describe("unit", "with several texts in one language")
            warnings.append(f"{self._path} has {units}. Only the last of those texts is read.")
        return warnings

    def _candidates(self, language: str, tags: Iterable[str]) -> list[str]:
        """With --columns en en-GB, en leaves en-gb to the other column."""
        return [tag for tag in _matching_tags(language, tags) if tag == language or tag not in self._languages]

    def _text(self, column: _Column, unit: Unit) -> str | None:
        tags = [column.name] if column.name in unit.texts else self._candidates(column.language, unit.texts)
        if len(tags) > 1:
            raise ambiguous_column_error(column.language, tags, f"{self._path}, line {unit.line}")
        if not tags:
            return None
        column.tag_counts[tags[0]] += 1
        return unit.texts[tags[0]]


def _available_languages(units: list[Unit]) -> list[str]:
    """List the columns, source first. A language's regional tags are one column, unless some unit has two of them."""
    side_by_side = {
        language for unit in units for language, times in Counter(map(_base_language, unit.texts)).items() if times > 1
    }
    source = units[0].source_tag
    tags = [tag for unit in units for tag in unit.texts]
    tags.sort(key=lambda tag: (tag != source, _base_language(tag) != _base_language(source)))
    return list(dict.fromkeys(tag if _base_language(tag) in side_by_side else _base_language(tag) for tag in tags))


def _base_language(tag: str) -> str:
    return tag.partition("-")[0]


def _matching_tags(language: str, tags: Iterable[str]) -> list[str]:
    return [tag for tag in tags if tag == language or tag.startswith(language + "-")]


def _script(tag: str) -> str | None:
    import langcodes  # It is slow to import, and seldom needed.

    try:
        return langcodes.Language.get(tag).maximize().script
    except ValueError:  # Translation tools make up tags of their own.
        return None


class _LimitedReader:
    """Refuses to read more than MAX_UNIT_BYTES before `size` is reset."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name, self.size = file, name, 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.size += len(data)
        if self.size > MAX_UNIT_BYTES:
            raise TransformerError(f"{self._name}: has more than {MAX_UNIT_BYTES:,} bytes in one unit, or between two.")
        return data


def _iter_elements(file: InputFile, kind: str, names: Sequence[str]) -> Iterator[Element]:
    """Stream the elements with these names, in any namespace. Each is freed when the next is requested."""
    # lxml knows fewer names for UTF-8 than Python does.
    encoding = "utf-8" if file.encoding and not canonical_encoding(file.encoding) else file.encoding
    tags, found = ["{*}" + name for name in names], False
    with file.open_bytes() as binary:
        source = _LimitedReader(binary, file.name)
        try:
            parser = etree.iterparse(
                source, tag=tags, encoding=encoding, resolve_entities=False, load_dtd=False, no_network=True
            )
            for _, element in parser:
                found, source.size = True, 0
                yield element
                _free(element)
        except (etree.XMLSyntaxError, LookupError) as error:
            raise TransformerError(f"{file.name}: not valid {kind}: {_describe_error(error)}") from error
    if not found and (root := _local_name(parser.root)) != kind.lower():
        raise TransformerError(f"{file.name}: not valid {kind}: it begins with <{excerpt(root)}>.")


def _free(element: Element) -> None:
    element.clear()
    while (parent := element.getparent()) is not None:
        while element.getprevious() is not None:
            del parent[0]
        element = parent


def _local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _describe_error(error: Exception) -> str:
    if "encoding" in str(error).lower():
        return f"{error_excerpt(error)}. Name its encoding with --encoding."
    if isinstance(error, etree.XMLSyntaxError) and error.code == etree.ErrorTypes.ERR_INVALID_CHAR:
        line, column = error.position
        return f"line {line}, column {column} has a character that XML forbids, such as a control character. Remove it."
    return f"{error_excerpt(error)}."


def _segment_text(segment: Element, where: str) -> str:
    """Return a segment's text without its inline formatting codes. A code that separated two words leaves a space."""
    text, after_gap = "", False
    for run in _text_runs(segment, where):
        if run is GAP:
            after_gap = True
        elif run:
            text = _join_across_gap(text, run) if after_gap and text else text + run
            after_gap = False
    return check_text(text, where)


def _text_runs(element: Element, where: str) -> Iterator[str | None]:
    """Yield the runs of text, with GAP wherever a code separates them."""
    yield element.text or ""
    for child in element:
        if child.tag is etree.Entity:
            raise TransformerError(f"{where}: uses the entity {excerpt(child.text)}, and entities are not expanded.")
        if isinstance(child.tag, str):  # Comments have no name.
            if _separates_words(child):
                yield GAP
            if _local_name(child) == "cp" and child.get("hex"):
                yield _character(child.get("hex"), where)
            elif _local_name(child) not in NATIVE_CODE:
                yield from _text_runs(child, where)
        yield child.tail or ""


def _separates_words(code: Element) -> bool:
    name = _local_name(code)
    native = (code.text if name in NATIVE_CODE else None) or code.get("equiv-text", "")
    return bool(BREAK.search(native)) or (name in UNPAIRED and not WITHIN_WORD.match(native))


def _character(code_point: str, where: str) -> str:
    """Decode a <cp> element, in which XLIFF 2 gives the code point of a character that XML forbids."""
    try:
        return chr(int(code_point, 16))
    except (ValueError, OverflowError) as error:
        raise TransformerError(f"{where}: <cp> has {excerpt(code_point)}, which is no character's number.") from error


def _join_across_gap(before: str, after: str) -> str:
    last, first = before[-1], after[0]
    if last.isspace() or first.isspace():
        return before + (after.lstrip(" ") if last == " " else after)
    is_punctuation = (
        unicodedata.category(last) == "Ps" or unicodedata.category(first) in ("Pe", "Pf") or first in ".,;:!?…'"
    )
    unspaced = _is_unspaced(last) and _is_unspaced(first)
    return before + ("" if is_punctuation or unspaced else " ") + after


def _is_unspaced(character: str) -> bool:
    """Whether it is Chinese or Japanese, or their punctuation. Korean is just as wide, but uses spaces."""
    is_wide = unicodedata.east_asian_width(character) in ("W", "F", "H")
    return is_wide and "HANGUL" not in unicodedata.name(character, "")

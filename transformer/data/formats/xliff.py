"""Reads XLIFF 1.2, whose units are <trans-unit>, and XLIFF 2, whose units are <segment>."""

from collections.abc import Iterator, Sequence

from transformer.data.formats.columns import Table, folded
from transformer.data.formats.inline import segment_text
from transformer.data.formats.units import Unit, select_languages
from transformer.data.formats.xml_stream import XML_LANG, Element, elements
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

SIDES = {"source": "1", "target": "2"}
UNTRANSLATED = ("new", "needs-translation")  # A target in one of these states is most often a copy of its source.


def read_xliff(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    columns = columns and [SIDES.get(folded(column), column) for column in columns]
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
    return folded(own or next(filter(None, declared), ""))

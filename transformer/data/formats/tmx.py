"""Reads TMX translation memories."""

from collections.abc import Callable, Iterator, Sequence

from transformer.data.formats.columns import Table, folded
from transformer.data.formats.inline import segment_text
from transformer.data.formats.units import Unit, select_languages
from transformer.data.formats.xml_stream import XML_LANG, Element, elements, local_name
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

ELEMENTS = ("header", "tu")


def read_tmx(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    units = tmx_units(elements(file, "TMX", ELEMENTS), file.name, segment_text)
    return select_languages(units, file.name, columns, count)


def tmx_units(found: Iterator[Element], path: str, text_of: Callable[[Element, str], str]) -> Iterator[Unit]:
    source_tag = ""
    for element in found:
        if local_name(element) == "header":
            source_tag = folded(element.get("srclang", ""))
            continue
        where = f"{path}, line {element.sourceline}"
        variants = element.findall("{*}tuv")
        texts: dict[str, str | None] = {}
        for variant in variants:
            language, segment = variant.get(XML_LANG) or variant.get("lang"), variant.find("{*}seg")
            if language is None or segment is None:
                raise TransformerError(f"{where}: a <tuv> lacks its language or its <seg>.")
            texts[folded(language)] = text_of(segment, where)
        yield Unit(element.sourceline, source_tag, texts, has_alternatives=len(variants) > len(texts))

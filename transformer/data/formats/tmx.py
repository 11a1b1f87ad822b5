"""Reads TMX translation memories. Entities are never expanded, and no DTD is fetched."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lxml import etree

from transformer.data.formats.columns import Table, choose
from transformer.data.lines import check_encoding, check_text, open_bytes
from transformer.errors import TransformerError, first_line

FIRST_UNITS = 1000  # The languages are looked for in these.
# These hold the original document's formatting codes, not text.
NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}


def read_tmx(path: str, columns: Sequence[str] | None, count: int, encoding: str | None) -> Table:
    check_encoding(encoding)
    units = _units(path, encoding)
    head = list(itertools.islice(units, FIRST_UNITS))
    if not head:
        return Table(None, iter([]))
    names = choose(columns, list(dict.fromkeys(tag for unit in head for tag in unit)), count, path)
    return Table(names, (tuple(unit.get(name, "") for name in names) for unit in itertools.chain(head, units)))


def _units(path: str, encoding: str | None) -> Iterator[dict[str, str]]:
    """Each unit's text by language tag, with the declared source language first."""
    with open_bytes(path) as file:
        options: dict[str, Any] = {"resolve_entities": False, "load_dtd": False, "no_network": True}
        source = ""
        try:
            for _, element in etree.iterparse(file, tag=("{*}header", "{*}tu"), encoding=encoding, **options):
                if etree.QName(element).localname == "header":
                    source = _tag(element.get("srclang", ""))
                    continue
                texts = _texts(element, f"{path}, line {element.sourceline}")
                yield dict(sorted(texts.items(), key=lambda item: item[0] != source))
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]
        except (etree.XMLSyntaxError, LookupError) as error:
            advice = " Name its encoding with --encoding." if "encoding" in str(error).lower() else ""
            raise TransformerError(f"{path}: not valid TMX: {first_line(error)}.{advice}") from error


def _texts(unit: Any, where: str) -> dict[str, str]:
    texts = {}
    for variant in unit.iterfind("{*}tuv"):
        language = variant.get("{http://www.w3.org/XML/1998/namespace}lang") or variant.get("lang")
        segment = variant.find("{*}seg")
        if language is None or segment is None:
            raise TransformerError(f"{where}: a <tuv> lacks its language or its <seg>.")
        texts[_tag(language)] = check_text(_text(segment, where), where)
    return texts


def _text(element: Any, where: str) -> str:
    parts = [element.text or ""]
    for child in element:
        if child.tag is etree.Entity:
            raise TransformerError(f"{where}: uses the entity {child.text}, and entities are not expanded.")
        if isinstance(child.tag, str) and etree.QName(child).localname not in NATIVE_CODE:
            parts.append(_text(child, where))
        parts.append(child.tail or "")
    return "".join(parts)


def _tag(language: str) -> str:
    return language.lower().replace("_", "-")

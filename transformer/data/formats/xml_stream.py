"""Reads XML an element at a time. Entities are never expanded, and no DTD is fetched."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from lxml import etree

from transformer.data.formats.wording import reason, shown
from transformer.data.lines import InputFile, canonical_encoding
from transformer.errors import TransformerError

Element: TypeAlias = etree._Element  # noqa: SLF001 (lxml has no public name for this type.)
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def elements(file: InputFile, kind: str, names: Sequence[str], any_root: bool = False) -> Iterator[Element]:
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
    if not found and not any_root and (root := local_name(parser.root)) != kind.lower():
        raise TransformerError(f"{file.name}: not valid {kind}: it begins with <{shown(root)}>.")


def _free(element: Element) -> None:
    element.clear()
    while (parent := element.getparent()) is not None:
        while element.getprevious() is not None:
            del parent[0]
        element = parent


def _problem(error: Exception) -> str:
    if "encoding" in str(error).lower():
        return f"{reason(error)}. Name its encoding with --encoding."
    if isinstance(error, etree.XMLSyntaxError) and error.code == etree.ErrorTypes.ERR_INVALID_CHAR:
        line, column = error.position
        return f"line {line}, column {column} has a character that XML forbids, such as a control character. Remove it."
    return f"{reason(error)}."

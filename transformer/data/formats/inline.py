"""The text of a TMX or XLIFF segment, without the codes that stand for the original document's formatting."""

import re
import unicodedata
from collections.abc import Iterator

from lxml import etree

from transformer.data.formats.wording import shown
from transformer.data.formats.xml_stream import Element, local_name
from transformer.data.lines import check_text
from transformer.errors import TransformerError

NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # What these hold is code, not text.
UNPAIRED = {"ph", "ut", "x"}  # These stand for a thing, such as a line break or a picture. The others mark a span.
BREAK = re.compile(r"</?(br|hr|p|div|li|tr|td|th|h[1-6])\b|\\(par|line|tab)\b", re.IGNORECASE)
WITHIN_WORD = re.compile(r"</?(a|b|i|u|em|strong|span|font|sub|sup|wbr)\b|&shy;|\xad|\{\\|\}$", re.IGNORECASE)
GAP = None  # Where a code kept two words apart.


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
            raise TransformerError(f"{where}: uses the entity {shown(child.text)}, and entities are not expanded.")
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
        raise TransformerError(f"{where}: <cp> has {shown(code_point)}, which is no character's number.") from error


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

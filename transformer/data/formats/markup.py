"""Refuses SGML, XML and HTML documents, whose tags would be translated or scored as if they were words."""

import re
from collections.abc import Iterator

from transformer.errors import TransformerError

# After a document's first tag comes another tag or the line's end. After a tag in a sentence come words.
REST_OF_TAG = r"(\s[^<>]*)?($|>\s*($|<)|<)"
# What a document is called, by the pattern of its first line. The first that fits is taken.
DOCUMENTS = {
    "SGML": rf"<(srcset|refset|tstset|mteval|doc){REST_OF_TAG}|<seg(\s[^<>]*)?>.*</seg>$",
    "HTML": rf"<(html|head|body|!doctype\s+html){REST_OF_TAG}",
    "XML": rf"<(\?xml|!doctype|dataset|tmx|xliff){REST_OF_TAG}",
}
# Under these suffixes, less is enough. An HTML file whose lines hold text among their tags is still lines.
BY_SUFFIX = {
    **dict.fromkeys((".sgm", ".sgml"), ("SGML", r"<[\w!?]")),
    ".xml": ("XML", r"<[\w!?]"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("HTML", r"(<[^<>]*>\s*)*<[^<>]*>?$")),
}
LEADING_COMMENTS = re.compile(r"^(\s*<!--.*?-->)*")


def refuse_markup(lines: Iterator[str], name: str, suffix: str) -> Iterator[str]:
    """The same lines, unless the first one with text begins a document. It never waits for a later line."""
    for line in lines:
        opening = LEADING_COMMENTS.sub("", line).strip()
        if opening and (kind := _kind_of_document(opening, suffix)):
            advice = " TMX and XLIFF are read if they are named .tmx and .xlf." if kind == "XML" else ""
            raise TransformerError(
                f"{name}: is an {kind} document, and its tags would be taken for text. "
                f"Save its sentences as plain text, one on each line.{advice}"
            )
        yield line
        if opening:
            break
    yield from lines


def _kind_of_document(opening: str, suffix: str) -> str | None:
    patterns = [BY_SUFFIX[suffix]] if suffix in BY_SUFFIX else []
    patterns += DOCUMENTS.items()
    return next((kind for kind, pattern in patterns if re.match(pattern, opening, re.IGNORECASE)), None)

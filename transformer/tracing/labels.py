"""Pieces as a reader should see them."""

import itertools
import re
from collections.abc import Sequence

from transformer.text.tokenizer import Tokenizer

START = "<start>"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """A space shows as ▁. A character that is spelt in three bytes shows as 龘 1/3, 龘 2/3 and 龘 3/3."""
    shown = []
    spelt = map(tokenizer.readable_piece, ids)
    for are_bytes, group in itertools.groupby(spelt, lambda piece: bool(_BYTE.fullmatch(piece))):
        pieces = list(group)
        shown += _byte_labels(bytes(int(piece[3:5], 16) for piece in pieces)) if are_bytes else pieces
    return [printable(re.sub(r" (?!\d/\d$)", "▁", label)) for label in shown]


def printable(text: str) -> str:
    """Control characters are spelt out, so that they can't act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _byte_labels(spelt: bytes) -> list[str]:
    shown = []
    for character in spelt.decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        if "\udc80" <= character <= "\udcff":
            character = "\ufffd"  # Part of no whole character.
        shown += [character] if size == 1 else [f"{character} {part}/{size}" for part in range(1, size + 1)]
    return shown

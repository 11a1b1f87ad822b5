"""Where each token lies in a text. Tokenizers, tidying and stand-ins all change a text, so the two are matched."""

import difflib
import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence

Span = tuple[int, int]  # The bounds of a slice.
UNREADABLE = "\ufffd"  # What tokenizers write for a part of a character.
# Matching takes quadratic time, so it looks only this many characters past a difference.
REACHES = (32, 128, 512, 2048)
SURE_MATCH = 8  # This many equal characters in a row are taken to be no accident.


def places(spellings: Sequence[str], text: str, start: int = 0) -> list[Span | None]:
    """For tokens that spell `text[start:]`, or nearly. White space belongs to no token."""
    characters, spellings = list(map(_plain, text[start:])), list(map(_plain, spellings))
    kept = [place for place, plain in enumerate(characters, start) for _ in plain]
    by_character = _character_spans("".join(spellings), "".join(characters))
    found: list[Span | None] = []
    for first, end in itertools.pairwise([0, *itertools.accumulate(map(len, spellings))]):
        spans = [span for span in by_character[first:end] if span]
        found.append((kept[spans[0][0]], kept[spans[-1][1] - 1] + 1) if spans else None)
    return found


@functools.lru_cache(maxsize=2**16)
def _plain(text: str) -> str:
    """Most tokenizers' changes vanish in this form."""
    return "".join(unicodedata.normalize("NFKD", text).split())


def _character_spans(spelt: str, text: str) -> list[Span | None]:
    spans: list[Span | None] = []
    reached = 0
    for here, there, size in _equal_runs(spelt, text):
        spans += _shared_out(here - len(spans), reached, there)
        spans += [(place, place + 1) for place in range(there, there + size)]
        reached = there + size
    return spans + _shared_out(len(spelt) - len(spans), reached, len(text))


def _shared_out(count: int, start: int, end: int) -> list[Span | None]:
    """For characters that stand where the text has others. Fewer are a stand-in, or an unknown token, for all."""
    size = end - start
    if not size or count < size:
        return [(start, end) if size else None] * count
    return [(start + place * size // count, start + place * size // count + 1) for place in range(count)]


def _equal_runs(spelt: str, text: str) -> Iterator[tuple[int, int, int]]:
    """Each one's start in both, and its size."""
    here = there = 0
    while here < len(spelt) and there < len(text):
        size = 0
        while here + size < len(spelt) and there + size < len(text) and spelt[here + size] == text[there + size]:
            size += 1
        runs = [(0, 0, size)] if size else _after_difference(spelt, text, here, there)
        yield from ((here + ours, there + theirs, size) for ours, theirs, size in runs if size)
        ours, theirs, size = runs[-1]
        here, there = here + ours + size, there + theirs + size


def _after_difference(spelt: str, text: str, here: int, there: int) -> list[tuple[int, int, int]]:
    """Equal runs, counted from the difference, until the two are surely in step again. The last may be empty."""
    for reach in REACHES:
        ours, theirs = spelt[here : here + reach], text[there : there + reach]
        blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        # A capital or a digit alone may be part of a stand-in such as X1, met by chance.
        runs = [(a, b, size) for a, b, size in blocks if size != 1 or not (ours[a].isupper() or ours[a].isdigit())]
        total = 0
        for count, (_, _, size) in enumerate(runs, 1):
            total += size
            if size >= SURE_MATCH or total > reach // 2:
                return runs[:count]
        if max(len(ours), len(theirs)) < reach:
            break
    return runs

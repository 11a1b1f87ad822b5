"""Finds the parts of a source on which no word of the output draws."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from transformer.text.places import Span
from transformer.text.scripts import HAN_OR_KANA

# These were settled on newstest2009, with t5-small and flan-t5-small, and on Tatoeba's dev set with a small run.
SHARPNESS = 1.5  # Links are raised to this power, so that many faint ones don't pass for a clear one.
FAINT = 0.2  # Of a typical token's links. With fewer, a token is in part neglected, and with none wholly.
# The neglected tokens that make an omission. A good translation passes over a few words, but over no whole sentence.
IN_A_STRETCH, IN_A_SENTENCE = 6, 2
# A small model blends two sentences, and neglects neither wholly. So it also counts that one's tokens have less
# than this share of the links that another's have.
SLIGHTED, SHORTEST_COMPARED = 0.4, 3
_SENTENCE_END = re.compile(r"[.?!]\S*\s|[。？！।؟]")
_LETTER = re.compile(rf"[^\W_{HAN_OR_KANA}]")


def word_tokens(text: str, places: Sequence[Span | None]) -> dict[int, Span]:
    """Those with a letter or a digit, by their numbers. Punctuation neither needs a counterpart nor is one."""
    return {token: span for token, span in enumerate(places) if span and any(map(str.isalnum, text[slice(*span)]))}


def omitted_spans(text: str, words: Sequence[Span], links: Float[np.ndarray, "output words"]) -> list[Span]:
    if not words:
        return []
    drawn = (links**SHARPNESS).sum(axis=0)
    # Models differ in how sharply they attend. Weighted by itself, the mean is that of the part that was translated.
    typical = (drawn**2).sum() / drawn.sum() if drawn.any() else 1
    neglect = (1 - drawn / (FAINT * typical)).tolist()
    is_omitted = np.zeros(len(words), bool)
    for first, end in _stretches(neglect):
        is_omitted[first:end] = True
    sentences = list(_sentences(text, words))
    means = {first: drawn[first:end].mean() for first, end in sentences if end - first >= SHORTEST_COMPARED}
    least = SLIGHTED * max(means.values(), default=0)
    for first, end in sentences:
        is_omitted[first:end] |= sum(neglect[first:end]) > IN_A_SENTENCE or means.get(first, least) < least
    edges = np.flatnonzero(np.diff(is_omitted, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [_whole_words(text, words[first][0], words[end - 1][1]) for first, end in edges]


def _stretches(neglect: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Each ends where its sum is highest, as in Kadane's search for the best subarray."""
    first, total, highest = 0, 0.0, 0.0
    for end, value in enumerate(neglect, 1):
        total += value
        if total <= 0:
            first, total, highest = end, 0, 0
        elif total > max(highest, IN_A_STRETCH):
            highest = total
            yield first, end


def _sentences(text: str, words: Sequence[Span]) -> Iterator[tuple[int, int]]:
    gaps = (text[end:start] for (_, end), (start, _) in itertools.pairwise(words))
    return itertools.pairwise(
        [0, *(token for token, gap in enumerate(gaps, 1) if _SENTENCE_END.search(gap)), len(words)]
    )


def _whole_words(text: str, start: int, end: int) -> Span:
    while start and _LETTER.match(text, start - 1) and _LETTER.match(text, start):
        start -= 1
    while _LETTER.match(text, end) and _LETTER.match(text, end - 1):
        end += 1
    return start, end

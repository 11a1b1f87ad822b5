"""What decoding gives for a line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.errors import TransformerError

_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")
# A loop is some phrase, many times in a row: at least LOOP_REPEATS times, and over LOOP_TOKENS tokens.
LOOP_REPEATS, LOOP_TOKENS, LONGEST_PHRASE = 3, 8, 32

Span = tuple[int, int]  # The bounds of a slice.


class NoFiniteScore(TransformerError):
    """Training tells it from other failures, since there it means that the run has diverged."""


@dataclass(frozen=True)
class Alternative:
    text: str
    score: float
    ranking_score: float  # After the length penalty.
    output_tokens: int


@dataclass(frozen=True)
class Token:
    piece: str  # As the vocabulary spells it.
    log_prob: float
    output: Span | None  # What it wrote of the translation's text.
    source: Span | None  # What it translates of the user's line.


@dataclass(frozen=True)
class Translation:
    text: str = ""
    score: float = 0.0  # The model's log-probability of the output.
    input_tokens: int = 0  # Both counts include end-of-sentence, and this one the prefix.
    output_tokens: int = 0
    flags: list[str] = field(default_factory=list)
    n_best: list[Alternative] = field(default_factory=list)  # Best first, when more than one is asked for.
    # The rest are None without `details`.
    tokens: list[Token] | None = None
    omitted: list[Span] | None = None  # The places behind the flag omission.
    unknown_characters: list[str] | None = None


class Passage(NamedTuple):
    """A part of a line that the model decoded."""

    text: str  # As the model was given it, but without the prefix or a language tag.
    source: Sequence[int]
    output: Sequence[int]


class Decoded(NamedTuple):
    """A line, and how its translation came about."""

    text: str  # The user's own.
    parts: list[Passage | str]  # A text was copied.
    translation: Translation


def one_line(text: str) -> str:
    return _LINE_BREAKS.sub(" ", text)


def loops(ids: Sequence[int]) -> bool:
    repeated = len(ids) - len(set(ids))
    for period in range(1, min(LONGEST_PHRASE, len(ids) // LOOP_REPEATS) + 1):
        needed, run = max(period * LOOP_REPEATS, LOOP_TOKENS) - period, 0
        if repeated < needed:  # True of nearly every line, and cheaper than the search below.
            continue
        for token, earlier in zip(ids[period:], ids, strict=False):
            run = run + 1 if token == earlier else 0
            if run >= needed:
                return True
    return False

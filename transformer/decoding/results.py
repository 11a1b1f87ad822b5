"""The results of decoding a line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.errors import TransformerError

_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")
# A repetition is a phrase that comes at least MIN_REPEATS times in a row, and so fills at least MIN_REPEATED_TOKENS.
MIN_REPEATS, MIN_REPEATED_TOKENS, MAX_PHRASE_TOKENS = 3, 8, 32

Span = tuple[int, int]  # The bounds of a slice.


class NoFiniteScore(TransformerError):
    """Training catches this error separately, since there it means that the run has diverged."""


@dataclass(frozen=True)
class Alternative:
    text: str
    score: float
    ranking_score: float  # The score after the length penalty.
    output_tokens: int


@dataclass(frozen=True)
class Token:
    piece: str  # The token's name in the vocabulary.
    log_prob: float
    output: Span | None  # Where the token is in the translation's text.
    source: Span | None  # The part of the user's line that it is aligned with.


@dataclass(frozen=True)
class Translation:
    text: str = ""
    score: float = 0.0  # The model's log-probability of the output.
    input_tokens: int = 0  # Both counts include end-of-sentence, and this one the prefix.
    output_tokens: int = 0
    flags: list[str] = field(default_factory=list)
    n_best: list[Alternative] = field(default_factory=list)  # Best first. It is empty unless n_best is above 1.
    # The rest are None without `details`.
    tokens: list[Token] | None = None
    omitted: list[Span] | None = None  # The parts of the source that raised the flag `omission`.
    unknown_characters: list[str] | None = None


class Passage(NamedTuple):
    """A part of a line that the model decoded."""

    text: str  # The model's input, without the prefix or a language tag.
    source: Sequence[int]
    output: Sequence[int]
    log_probs: Sequence[float]  # One for each output token.


class Decoded(NamedTuple):
    """A line, with its translation and the tokens of each of its parts."""

    text: str  # The user's original line.
    parts: list[Passage | str]  # A string is a part that was copied instead of decoded.
    translation: Translation


def one_line(text: str) -> str:
    return _LINE_BREAKS.sub(" ", text)


def has_repetition(ids: Sequence[int]) -> bool:
    repeated = len(ids) - len(set(ids))
    if repeated < MIN_REPEATED_TOKENS * (MIN_REPEATS - 1) / MIN_REPEATS:  # This cheap test rules out most lines.
        return False
    for period in range(1, min(MAX_PHRASE_TOKENS, len(ids) // MIN_REPEATS) + 1):
        needed, run = max(period * MIN_REPEATS, MIN_REPEATED_TOKENS) - period, 0
        if repeated < needed:
            continue
        for token, earlier in zip(ids[period:], ids, strict=False):
            run = run + 1 if token == earlier else 0
            if run >= needed:
                return True
    return False

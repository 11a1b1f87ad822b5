"""A request to the engine, and its results."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.search.options import SearchOptions
from transformer.search.state import Sentence

_numbers = itertools.count()


class Hypothesis(NamedTuple):
    ids: Sequence[int]  # An `array.array`. The last is end-of-sentence, unless the length limit came first.
    log_prob: float
    rank: float  # The log-probability after the length penalty.
    token_log_probs: Sequence[float] = ()  # They are kept only if the options need them.


@dataclass(eq=False)
class Request:
    """Sentences that are decoded with the same options. They finish one by one, in any order."""

    sentences: Sequence[Sentence]
    options: SearchOptions
    results: dict[int, list[Hypothesis]] = field(default_factory=dict)  # By the sentence's index.
    error: Exception | None = None
    aborted: bool = False
    paused: bool = False  # Its caller isn't waiting for it now, so no step is run for its sake alone.
    encoded: bool = False  # At least one of its sentences has been through the encoder.
    started: bool = False  # At least one of its sentences has had a slot.
    streams: bool = False  # It has one sentence and one beam, and its caller wants the tokens as they come.
    partial: list[int] = field(default_factory=list)  # Those tokens.
    number: int = field(default_factory=lambda: next(_numbers) % 2**31)  # Arrays refer to the request by this.

    @property
    def unfinished(self) -> bool:
        return len(self.results) < len(self.sentences) and self.error is None and not self.aborted

    def remaining(self) -> Sequence[int]:
        """The indices of the sentences that have no result yet."""
        indices = range(len(self.sentences))
        return [index for index in indices if index not in self.results] if self.results else indices

"""A request to the engine, and its results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.search.options import SearchOptions
from transformer.search.state import Sentence


class Hypothesis(NamedTuple):
    ids: list[int]  # The last is end-of-sentence, unless the length limit came first.
    log_prob: float
    rank: float  # The log-probability after the length penalty.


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

    @property
    def unfinished(self) -> bool:
        return len(self.results) < len(self.sentences) and self.error is None and not self.aborted

    def remaining(self) -> list["RequestItem"]:
        return [
            RequestItem(self, index, each) for index, each in enumerate(self.sentences) if index not in self.results
        ]


class RequestItem(NamedTuple):
    """One sentence of a request."""

    request: Request
    sentence_index: int
    sentence: Sentence

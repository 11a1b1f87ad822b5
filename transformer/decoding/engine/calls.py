"""What a caller asks of the engine, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.decoding.options import DecodeOptions
from transformer.decoding.search.settings import Sentence


class Hypothesis(NamedTuple):
    ids: list[int]  # With end-of-sentence, unless the cap came first.
    log_prob: float
    rank: float


@dataclass(eq=False)
class Call:
    sentences: Sequence[Sentence]
    options: DecodeOptions
    found: dict[int, list[Hypothesis]] = field(default_factory=dict)  # By the sentence's index. It only grows.
    admitted: bool = False  # Whether any of its sentences has been encoded.
    begun: bool = False  # Whether any has had a slot.
    awaited: bool = False  # Whether its caller is waiting at this moment.
    error: Exception | None = None
    abandoned: bool = False

    @property
    def is_open(self) -> bool:
        return len(self.found) < len(self.sentences) and self.error is None and not self.abandoned

    def unanswered(self) -> list["Job"]:
        return [Job(self, place, each) for place, each in enumerate(self.sentences) if place not in self.found]


class Job(NamedTuple):
    """One sentence of a call."""

    call: Call
    place: int
    sentence: Sentence

"""How far a run has come: all that a checkpoint holds besides arrays."""

from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.data.batches import Position


class Measure(NamedTuple):
    """Of one validation set."""

    loss: float
    bleu: float


@dataclass
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    skipped: int = 0
    skipped_in_a_row: int = 0
    # Sums since the last line of the log.
    loss: float = 0.0
    cross_entropy: float = 0.0
    tokens: float = 0.0
    scores: list[tuple[int, float]] = field(default_factory=list)  # Each validation's step and score, after step 0.
    # Of each set. Step 0 has no checkpoint, so it is never the best, and patience doesn't count it.
    at_start: list[Measure] = field(default_factory=list)
    at_best: list[Measure] = field(default_factory=list)
    fine_tunes: bool = False  # A resumed run may no longer be given its --init-from.
    owes_validation: bool = False  # This step's failed.

    def best_steps(self, count: int) -> list[int]:
        return [step for step, _ in sorted(self.scores, key=lambda scored: scored[::-1], reverse=True)[:count]]

    def validations_since_best(self) -> int:
        scores = [score for _, score in self.scores]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0

"""How far a run has come: all that a checkpoint holds besides arrays."""

from dataclasses import dataclass, field

from transformer.data.batches import Position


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
    scores: list[tuple[int, float]] = field(default_factory=list)  # Each validation's step and score.
    owes_validation: bool = False  # This step's failed.

    def best_steps(self, count: int) -> list[int]:
        return [step for step, _ in sorted(self.scores, key=lambda scored: scored[::-1], reverse=True)[:count]]

    def validations_since_best(self) -> int:
        scores = [score for _, score in self.scores]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0

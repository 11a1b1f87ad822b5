"""Counts what becomes of a corpus's pairs, so that nothing is dropped unseen."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from transformer.data.corpus import AnyCorpus, Pair
from transformer.data.formats.wording import shown
from transformer.errors import TransformerError

CHARACTERS_NAMED = 10


@dataclass
class Tally:
    kept: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # By reason.
    direction: tuple[str, ...] | None = None
    first: Pair | None = None
    warnings: list[str] = field(default_factory=list)
    lossy: int = 0  # Pairs that were kept, but of which an imported vocabulary lacks some text.
    lost: dict[str, int] = field(default_factory=dict)  # By character.

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count

    def counts(self, name: str) -> str:
        skipped = "".join(f"; skipped {count:,} {reason}" for reason, count in self.skipped.items())
        return f"{name}: read {self.kept + sum(self.skipped.values()):,} pairs, kept {self.kept:,}{skipped}."

    def describe(self, name: str) -> str:
        lines = [self.counts(name)]
        if self.direction:
            lines.append(f"  Direction: {' → '.join(map(shown, self.direction))} (--columns chooses another).")
        if self.first:
            lines.append(f"  First pair: {' → '.join(repr(text[:200]) for text in self.first)}")
        lines += [f"  Warning: {warning}" for warning in self.warnings]
        if self.lossy:
            commonest = " ".join(character for character, _ in Counter(self.lost).most_common(CHARACTERS_NAMED))
            lines.append(
                f"  Warning: {self.lossy:,} of the {self.kept:,} pairs ({self.lossy / self.kept:.1%}) lose text that "
                f"the model's vocabulary lacks. The commonest lost characters: {commonest}"
            )
        return "\n".join(lines)


def whole_pairs(corpus: AnyCorpus, rules: int, tally: Tally) -> Iterator[Pair]:
    """The pairs that have text on both sides."""
    table = corpus.read(rules)
    tally.direction = table.names
    for source, target in table.rows:
        if source.strip() and target.strip():
            tally.first = tally.first or (source, target)
            yield source, target
        elif source.strip() or target.strip():
            tally.skip("with an empty side")
    for reason, count in table.skipped.items():
        tally.skip(reason, count)
    tally.warnings += table.warnings()
    if tally.first is None:
        skipped = "".join(f" Skipped {count:,} {reason}." for reason, count in tally.skipped.items())
        raise TransformerError(f"{corpus.name}: the corpus is empty. No pair has text on both sides.{skipped}")

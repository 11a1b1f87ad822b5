"""What cleaning did, as a table or as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from transformer.data.cleaning.rules import Rules
from transformer.data.corpus import Pair
from transformer.data.formats.wording import shown

EXAMPLES = 2


@dataclass
class Report:
    rules: Rules
    reasons: Sequence[str]  # Those that were looked for.
    counts: Counter[str] = field(default_factory=Counter)  # The pairs that are kept have the reason "".
    examples: dict[str, list[Pair]] = field(default_factory=dict)

    def add(self, pairs: Sequence[Pair], reasons: Sequence[str]) -> None:
        self.counts.update(reasons)
        for reason in set(reasons):
            if len(found := self.examples.setdefault(reason, [])) < EXAMPLES:
                found += [pair for pair, each in zip(pairs, reasons, strict=True) if each == reason]
                del found[EXAMPLES:]

    def as_json(self) -> dict[str, Any]:
        source, target, ratio = self.rules.source, self.rules.target, self.rules.ratio
        return {
            "read": self.counts.total(),
            "kept": self.counts[""],
            "rejected": self.counts.total() - self.counts[""],
            "reasons": {reason: self.counts[reason] for reason in self.reasons},
            "examples": {reason: self.examples.get(reason, []) for reason in self.reasons},
            "source_language": source.code,
            "source_script": source.script,
            "target_language": target.code,
            "target_script": target.script,
            "length_ratio": round(ratio.usual, 3) if ratio.is_learnt else None,
        }

    def as_table(self) -> str:
        """It shows kept pairs too, since the wrong columns may well pass every rule."""
        total, ratio = self.counts.total(), self.rules.ratio
        usual = f" A target is usually {ratio.usual:.2f} times as long as its source." if ratio.is_learnt else ""
        lines = [
            f"{self.rules.direction}.{usual}",
            "",
            f"{'':15}{'pairs':>11}{'share':>8}  examples",
        ]
        rows = {"read": total, **{reason: self.counts[reason] for reason in self.reasons}, "kept": self.counts[""]}
        examples = self.examples | {"kept": self.examples.get("", [])}
        for name, count in rows.items():
            first, *more = [" → ".join(map(shown, pair)) for pair in examples.get(name, [])] or [""]
            lines.append(f"{name:15}{count:>11,}{count / total:>8.1%}  {first}".rstrip())
            lines += [f"{'':36}{example}" for example in more]
        return "\n".join(lines)

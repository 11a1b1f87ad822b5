"""What is learnt from a corpus's sample, and the reason for which each of its pairs is rejected.

A run with --clean judges its corpus again if its prepared data is deleted. So a change to any rule must leave the old
one in place for the runs that began with it, as `READING_RULES` does.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from transformer.data.cleaning.characters import CHUNK_CHARACTERS, Texts
from transformer.data.cleaning.excluding import Excluded
from transformer.data.cleaning.keys import KeySet, keys_of
from transformer.data.cleaning.languages import Language, learn_language
from transformer.data.cleaning.lengths import LengthRatio, are_unrelated, learn_ratio
from transformer.data.corpus import Pair
from transformer.data.streams import chunked_by_size
from transformer.errors import TransformerError

SAMPLE_PAIRS = 20_000
# A pair is given the first that fits.
REASONS = ("empty", "excluded", "copy", "swapped", "wrong_script", "wrong_language", "length", "duplicate")
LEAST_FITTING = 0.05  # With less of a side in the language that was named, the name is taken for a mistake.
Codes = tuple[str | None, str | None]  # The source's language and the target's, where they are named.
Judged = tuple[list[Pair], list[str]]  # Some pairs, and a reason for each. One that is kept has "".


@dataclass(frozen=True)
class Rules:
    source: Language
    target: Language
    ratio: LengthRatio
    allows_copies: bool  # In a task within one language, such as correcting it, the source may be the right answer.

    @property
    def direction(self) -> str:
        sides = self.source, self.target
        return " → ".join(f"{side.code or 'unknown'} ({side.script or 'no letters'})" for side in sides)

    def faults(self, sources: Texts, targets: Texts) -> dict[str, np.ndarray]:
        """For each reason that a pair shows by itself, the pairs that it fits."""
        scripts = self.source.other_script(sources), self.target.other_script(targets)
        languages = self.source.other_language(sources), self.target.other_language(targets)
        swapped = (scripts[0] | languages[0]) & (scripts[1] | languages[1])
        if len(places := np.flatnonzero(swapped)):
            swapped[places] = self.target.fits(_some(sources, places)) & self.source.fits(_some(targets, places))
        return {
            "empty": (sources.lengths == 0) | (targets.lengths == 0),
            "copy": _copies(sources, targets) & (not self.allows_copies),
            "swapped": swapped,
            "wrong_script": scripts[0] | scripts[1],
            "wrong_language": languages[0] | languages[1],
            "length": self.ratio.implausible(sources.lengths, targets.lengths),
        }

    def remarks(self) -> list[str]:
        """What is not checked, and why."""
        remarks = []
        for side, language in (("source", self.source), ("target", self.target)):
            if language.script and language.log_probs is None:
                cause = f"{language.code} can't be identified" if language.code else "no known language prevails"
                remarks.append(f"only the script of the {side}s is checked, since {cause}.")
        if self.allows_copies:
            remarks.append("both sides are in one language, so a target that copies its source is kept.")
        if math.isinf(self.ratio.deviation):
            remarks.append("lengths are not checked, since a source's says little of its target's.")
        return remarks


def learn_rules(sample: Sequence[Pair], codes: Codes = (None, None)) -> Rules:
    """Each thing is learnt from the pairs that the rules before it have let through."""
    sources, targets = _sides(sample)
    differing = np.flatnonzero(~_copies(sources, targets))
    if len(differing):
        sources, targets = _some(sources, differing), _some(targets, differing)
    source = learn_language(sources, codes[0])
    usable = ~source.misfits(sources)
    # Of a corpus that is half swapped, both sides might otherwise be given the same language.
    target = learn_language(_some(targets, np.flatnonzero(usable)) if usable.any() else targets, codes[1])
    usable &= ~target.misfits(targets)
    ratio = learn_ratio(sources.lengths[usable], targets.lengths[usable])
    one_language = bool(len(differing)) and source.is_like(target)
    if one_language and are_unrelated(sources.lengths[usable], targets.lengths[usable]):
        ratio = replace(ratio, deviation=math.inf)
    return Rules(source, target, ratio, allows_copies=one_language)


def check_named(rules: Rules, sample: Sequence[Pair], codes: Codes, name: str) -> None:
    """Refuses a language that would reject nearly everything."""
    sides = zip(("source", "target"), (rules.source, rules.target), _sides(sample), codes, strict=True)
    for side, language, texts, code in sides:
        if code and language.fits(texts).sum() < LEAST_FITTING * texts.has_letters.sum():
            found = learn_language(texts)
            raise TransformerError(
                f"{name}: --{side}-language is {code}, but its {side}s seem to be in {found.code or found.script}. "
                "If the sides are swapped, give the files or the --columns in the other order."
            )


def judged(pairs: Iterable[Pair], rules: Rules | None, excluded: Excluded) -> Iterator[Judged]:
    """The pairs in chunks. Without rules, it only excludes."""
    seen = KeySet()
    for chunk in chunked_by_size(pairs, _characters, CHUNK_CHARACTERS):
        sources, targets = _sides(chunk)
        faults = {"excluded": excluded.has(sources) | excluded.has(targets)}
        if rules:
            faults |= rules.faults(sources, targets)
            faults["duplicate"] = ~seen.add(keys_of(zip(sources.spellings, targets.spellings, strict=True)))
        reasons = np.full(len(chunk), "", object)
        for reason in reversed(REASONS):
            if reason in faults:
                reasons[faults[reason]] = reason
        yield chunk, reasons.tolist()


def _characters(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1]) + 16  # A very short pair takes room too.


def _sides(pairs: Sequence[Pair]) -> tuple[Texts, Texts]:
    return Texts([pair[0] for pair in pairs]), Texts([pair[1] for pair in pairs])


def _some(texts: Texts, places: np.ndarray) -> Texts:
    return Texts([texts.texts[place] for place in places])


def _copies(sources: Texts, targets: Texts) -> np.ndarray:
    """A number or a sign is rightly its own translation."""
    return sources.has_letters & (keys_of(sources.wordings) == keys_of(targets.wordings))

"""The filters that reject noisy pairs. They are fitted to a sample of the corpus."""

import functools
import heapq
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from transformer.cleaning.langid import LanguageFilter, fit_language
from transformer.cleaning.matching import CHUNK_CHARACTERS, Excluded, KeySet, Texts, keys_of
from transformer.data.corpus import AnyCorpus, Corpus, Pair, PairCounts, nonempty_pairs
from transformer.errors import TransformerError
from transformer.streams import chunked_by_size
from transformer.terminal import progress

MAX_CHARACTERS = 2**23  # Pairs of whole documents make a smaller sample.

MIN_PAIRS = 50  # Fewer can't be learnt from.
# How many deviations from the centre a pair may be, by the share of the corpus that is noise on that side of it.
NOISE_SHARES, DEVIATIONS = (0.02, 0.15), (3.2, 2.7)
NOISE_DISTANCE = 3.0  # The fewest deviations from the centre at which noise can have its own.
SHORT = 4  # Is added to both lengths, since a word more or less is much in a text of one word.
USUAL_LENGTH = 40
UNRELATED_SPREAD = 0.55  # Between the quartiles. Translations have about half of it.
SURELY_PLAUSIBLE = 1.6  # Times the usual ratio, or that much less. A very regular corpus would otherwise allow nothing.

SAMPLE_PAIRS = 20_000
# A pair is given the first that fits.
REASONS = ("empty", "excluded", "copy", "swapped", "wrong_script", "wrong_language", "length", "duplicate")
MIN_FITTING = 0.05  # With less of a side in the language that was named, the name is taken for a mistake.
Codes = tuple[str | None, str | None]  # The source's language and the target's, where they are named.
FilteredChunk = tuple[list[Pair], list[str]]  # Some pairs, and a reason for each. One that is kept has "".

# Each reads well after a count.
REASON_MESSAGES = {
    "empty": "with no visible text on a side",
    "excluded": "that overlap with --exclude",
    "copy": "with a copied source",
    "swapped": "with swapped sides",
    "wrong_script": "in the wrong script",
    "wrong_language": "in the wrong language",
    "length": "with implausible lengths",
    "duplicate": "that are duplicates",
}
NUMBERS = {reason: number for number, reason in enumerate(("", *REASONS))}
WARNING_SAMPLE_PAIRS, MIN_PAIRS_TO_WARN = 1000, 500
MUCH_NOISE = 0.1


# A sample of a corpus that is taken as its pairs go by.


class Sample:
    """The distinct pairs with the highest checksums. So neither their order nor their repeats can bias it."""

    def __init__(self, size: int) -> None:
        self._size, self._characters, self._lowest = size, 0, 0
        self._highest: list[tuple[int, Pair]] = []
        self.counts: Counter[Pair] = Counter()  # How often the corpus has each.

    @property
    def pairs(self) -> list[Pair]:
        return [pair for _, pair in sorted(self._highest)]

    def taking_from(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """The same pairs."""
        for pair in pairs:
            key = zlib.crc32((pair[0] + pair[1]).encode())
            if key >= self._lowest and pair[0].strip() and pair[1].strip():
                self._add(key, pair)
            yield pair

    def _add(self, key: int, pair: Pair) -> None:
        if pair not in self.counts:
            heapq.heappush(self._highest, (key, pair))
            self._characters += sum(map(len, pair))
        self.counts[pair] += 1
        while len(self._highest) > self._size or self._characters > MAX_CHARACTERS:
            key, dropped = heapq.heappop(self._highest)
            self._characters, self._lowest = self._characters - sum(map(len, dropped)), key + 1
            del self.counts[dropped]


# How long a target may be beside its source.


@dataclass(frozen=True)
class LengthRatio:
    """The logarithm of target length / source length. The defaults allow about 3 to 1."""

    centre: float = 0.0
    deviation: float = 0.34  # At USUAL_LENGTH.
    below: float = DEVIATIONS[0]
    above: float = DEVIATIONS[0]
    is_learnt: bool = False

    @property
    def usual(self) -> float:
        return math.exp(self.centre)

    def implausible(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        distances = _log_ratios(sources, targets) - self.centre
        limits = np.where(distances < 0, self.below, self.above) * self.deviation * _looseness(sources, targets)
        return abs(distances) > np.maximum(limits, math.log(SURELY_PLAUSIBLE))


def fit_length_ratio(sources: np.ndarray, targets: np.ndarray) -> LengthRatio:
    """Fits three normal distributions: the good pairs, and noise on either side, which would widen a single one."""
    if len(sources) < MIN_PAIRS:
        return LengthRatio()
    ratios, looseness = _log_ratios(sources, targets), _looseness(sources, targets)
    ordered, half = np.sort(ratios), len(ratios) // 2
    start = (ordered[half:] - ordered[:-half]).argmin()  # Of the densest half.
    centres = ordered[start + half // 2] + np.array([-1.0, 0.0, 1.0])
    deviations, shares = np.array([0.3, 0.2, 0.3]), np.array([0.1, 0.8, 0.1])
    for _ in range(40):
        distances = (ratios - centres[:, None]) / looseness
        weights = (shares / deviations)[:, None] * np.exp(-0.5 * (distances / deviations[:, None]) ** 2)
        weights += np.array([[1e-9], [1e-30], [1e-9]])  # What fits none is noise.
        weights /= weights.sum(0)
        shares, centres = weights.mean(1), weights @ ratios / weights.sum(1)
        deviations = np.sqrt((weights * distances**2).sum(1) / weights.sum(1)).clip(0.02)
        gap = NOISE_DISTANCE * deviations[1]
        centres[0], centres[2] = min(centres[0], centres[1] - gap), max(centres[2], centres[1] + gap)
    below, _, above = np.interp(shares, NOISE_SHARES, DEVIATIONS).tolist()
    return LengthRatio(float(centres[1]), float(deviations[1]), below, above, is_learnt=True)


def are_unrelated(sources: np.ndarray, targets: np.ndarray) -> bool:
    """As the lengths of questions and their answers are."""
    return len(sources) > 0 and np.ptp(np.quantile(_log_ratios(sources, targets), [0.25, 0.75])) > UNRELATED_SPREAD


def _log_ratios(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.log((targets + SHORT) / (sources + SHORT))


def _looseness(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Short texts vary more. It goes by the longer side, so that cutting one short earns nothing."""
    return (USUAL_LENGTH / np.clip(np.maximum(sources, targets), 1, 2 * USUAL_LENGTH)) ** 0.25


# What is learnt from a corpus's sample, and the reason for which each of its pairs is rejected.
# A run with --clean judges its corpus again if its prepared data is deleted. So a change to any rule must leave the old
# one in place for the runs that began with it, as `READING_RULES` does.


@dataclass(frozen=True)
class Filters:
    source: LanguageFilter
    target: LanguageFilter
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


def fit_filters(sample: Sequence[Pair], codes: Codes = (None, None)) -> Filters:
    """Each thing is learnt from the pairs that the rules before it have let through."""
    sources, targets = _sides(sample)
    differing = np.flatnonzero(~_copies(sources, targets))
    if len(differing):
        sources, targets = _some(sources, differing), _some(targets, differing)
    source = fit_language(sources, codes[0])
    usable = ~source.misfits(sources)
    # Of a corpus that is half swapped, both sides might otherwise be given the same language.
    target = fit_language(_some(targets, np.flatnonzero(usable)) if usable.any() else targets, codes[1])
    usable &= ~target.misfits(targets)
    ratio = fit_length_ratio(sources.lengths[usable], targets.lengths[usable])
    one_language = bool(len(differing)) and source.is_like(target)
    if one_language and are_unrelated(sources.lengths[usable], targets.lengths[usable]):
        ratio = replace(ratio, deviation=math.inf)
    return Filters(source, target, ratio, allows_copies=one_language)


def check_named(rules: Filters, sample: Sequence[Pair], codes: Codes, name: str) -> None:
    """Refuses a language that would reject nearly everything."""
    sides = zip(("source", "target"), (rules.source, rules.target), _sides(sample), codes, strict=True)
    for side, language, texts, code in sides:
        if code and language.fits(texts).sum() < MIN_FITTING * texts.has_letters.sum():
            found = fit_language(texts)
            raise TransformerError(
                f"{name}: --{side}-language is {code}, but its {side}s seem to be in {found.code or found.script}. "
                "If the sides are swapped, give the files or the --columns in the other order."
            )


def apply_filters(pairs: Iterable[Pair], rules: Filters | None, excluded: Excluded) -> Iterator[FilteredChunk]:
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


# Cleaning within training: `--clean`, `--exclude`, and the warning that a corpus is noisy.


class CorpusCleaner:
    """Judges each corpus once, when it is first read, and keeps a byte for each pair."""

    def __init__(
        self,
        cleaned: Mapping[AnyCorpus, Codes],
        exclude: Sequence[str],
        columns: Sequence[str | int] | None,
        encoding: str | None,
    ) -> None:
        """`cleaned` has the corpora that the rules apply to. `exclude` applies to all."""
        self._cleaned, self._excluding = cleaned, (exclude, columns, encoding)
        self._verdicts: dict[AnyCorpus, tuple[bytes, list[str]]] = {}

    def cleans(self, corpus: AnyCorpus) -> bool:
        return corpus in self._cleaned

    def pairs_of(self, corpus: AnyCorpus, tally: PairCounts) -> Iterator[Pair]:
        if not (self.cleans(corpus) or self._excluding[0]):
            yield from nonempty_pairs(corpus, tally)
            return
        if corpus not in self._verdicts:
            self._verdicts[corpus] = self._judge(corpus)
        verdicts, remarks = self._verdicts[corpus]
        tally.warnings += remarks
        # A file that has changed meanwhile is refused afterwards, by its checksum.
        for pair, verdict in zip(
            nonempty_pairs(corpus, tally), itertools.chain(verdicts, itertools.repeat(0)), strict=False
        ):
            if verdict:
                tally.skip(REASON_MESSAGES[REASONS[verdict - 1]])
            else:
                yield pair

    def warn_if_noisy(self, corpus: AnyCorpus, pairs: Iterable[Pair], tally: PairCounts) -> Iterable[Pair]:
        return pairs if self.cleans(corpus) else warn_if_noisy(corpus, pairs, tally)

    @functools.cached_property
    def _excluded(self) -> Excluded:
        return Excluded(*self._excluding)

    def _judge(self, corpus: AnyCorpus) -> tuple[bytes, list[str]]:
        excluded, verdicts = self._excluded, bytearray()
        rules = self._learn(corpus) if self.cleans(corpus) else None
        with progress("Cleaning", total=None) as show:
            for _, reasons in apply_filters(nonempty_pairs(corpus, PairCounts()), rules, excluded):
                verdicts.extend(map(NUMBERS.__getitem__, reasons))
                show(len(verdicts))
        if all(verdicts):
            counts = ", ".join(
                f"{count:,} {REASON_MESSAGES[REASONS[each - 1]]}" for each, count in Counter(verdicts).items()
            )
            raise TransformerError(f"{corpus.name}: no pair is left to train on. Skipped {counts}.")
        remarks = rules.remarks() if rules else []
        if rules and verdicts.count(0) < len(verdicts) / 2:
            remarks.append(
                f"most of the pairs were left out, in cleaning it as {rules.direction}. "
                "`transformer clean` shows examples."
            )
        return bytes(verdicts), remarks

    def _learn(self, corpus: AnyCorpus) -> Filters:
        sample, codes = Sample(SAMPLE_PAIRS), self._cleaned[corpus]
        for _ in sample.taking_from(nonempty_pairs(corpus, PairCounts())):
            pass
        rules = fit_filters(sample.pairs, codes)
        check_named(rules, sample.pairs, codes, corpus.name)
        return rules


def warn_if_noisy(corpus: AnyCorpus, pairs: Iterable[Pair], tally: PairCounts) -> Iterator[Pair]:
    """The same pairs. After the last, `tally` has a warning if a sample of them shows much noise."""
    sample = Sample(WARNING_SAMPLE_PAIRS)
    yield from sample.taking_from(pairs)
    total = sample.counts.total()
    if total < MIN_PAIRS_TO_WARN or (isinstance(corpus, Corpus) and corpus.is_demo):
        return
    found: Counter[str] = Counter()
    for chunk in apply_filters(sample.pairs, fit_filters(sample.pairs), Excluded()):
        for pair, reason in zip(*chunk, strict=True):
            found[reason] += 1
            found[reason or "duplicate"] += sample.counts[pair] - 1
    if (share := 1 - found.pop("", 0) / total) >= MUCH_NOISE:
        kinds = [
            f"{count / total:.0%} {REASON_MESSAGES[each]}" for each, count in found.most_common() if count > total / 100
        ]
        tally.warnings.append(
            f"about {share:.0%} of the pairs look like noise ({', '.join(kinds)}). "
            "--clean leaves them out, and `transformer clean` lists them."
        )

"""The filters that reject noisy pairs. They are fitted to a sample of the corpus, and then applied to every pair."""

import functools
import heapq
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from transformer.cleaning.langid import LanguageFilter, fit_language
from transformer.cleaning.lengths import LengthRatio, fit_length_ratio, lengths_are_unrelated
from transformer.cleaning.matching import CHUNK_CHARACTERS, ExcludedTexts, KeySet, Texts, hash_keys
from transformer.data.corpus import AnyCorpus, Corpus, Pair, PairCounts, TextCorpus, nonempty_pairs
from transformer.errors import TransformerError
from transformer.iterators import chunked_by_size
from transformer.terminal import progress

SAMPLE_PAIRS = 20_000
MAX_SAMPLE_CHARACTERS = 2**23  # This keeps the sample small when the pairs are whole documents.
# If less of a side is in the language that the user named, the name is probably a mistake.
MIN_NAMED_LANGUAGE_SHARE = 0.05

# A rejected pair gets the first of these reasons that applies.
REASONS = ("empty", "excluded", "copy", "swapped", "wrong_script", "wrong_language", "length", "duplicate")
# These are the rules that can be skipped. The others apply only when they are asked for.
Rule = Literal["empty", "copy", "swapped", "wrong_script", "wrong_language", "length", "duplicate"]
RULES: tuple[str, ...] = get_args(Rule)
# Each message is written to follow a count.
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
REASON_IDS = {reason: number for number, reason in enumerate(("", *REASONS))}
WARNING_SAMPLE_PAIRS, MIN_PAIRS_TO_WARN = 1000, 500
NOISE_SHARE_TO_WARN = 0.1

LanguageCodes = tuple[str | None, str | None]  # The source's language and the target's, if the user named them.
FilteredChunk = tuple[list[Pair], list[str]]  # Pairs, and the reason for rejecting each, or "" if it is kept.


class PairSample:
    """A streaming sample: the distinct pairs with the highest checksums, so order and repeats can't bias it."""

    def __init__(self, size: int) -> None:
        self._size, self._characters, self._lowest = size, 0, 0
        self._highest: list[tuple[int, Pair]] = []
        self.counts: Counter[Pair] = Counter()  # How often each sampled pair occurs in the corpus.

    @property
    def pairs(self) -> list[Pair]:
        return [pair for _, pair in sorted(self._highest)]

    def observe(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """Yield the pairs unchanged, and sample them as they pass."""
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
        while len(self._highest) > self._size or self._characters > MAX_SAMPLE_CHARACTERS:
            key, dropped = heapq.heappop(self._highest)
            self._characters, self._lowest = self._characters - sum(map(len, dropped)), key + 1
            del self.counts[dropped]


@dataclass(frozen=True)
class Filters:
    source: LanguageFilter
    target: LanguageFilter
    ratio: LengthRatio
    allows_copies: bool  # In a monolingual prompt, such as grammar correction, the source may be the right answer.
    skip: frozenset[str] = frozenset()

    @property
    def reasons(self) -> list[str]:
        """The reasons that a pair can get, in the order in which they apply."""
        return [reason for reason in REASONS if reason not in self.skip]

    @property
    def direction(self) -> str:
        sides = self.source, self.target
        return " → ".join(f"{side.code or 'unknown'} ({side.script or 'no letters'})" for side in sides)

    def find_rejected(self, sources: Texts, targets: Texts) -> dict[str, np.ndarray]:
        """Return a boolean mask of the pairs for each reason that can be judged from one pair alone."""
        scripts = self.source.wrong_script(sources), self.target.wrong_script(targets)
        languages = self.source.wrong_language(sources), self.target.wrong_language(targets)
        swapped = (scripts[0] | languages[0]) & (scripts[1] | languages[1])
        if len(indices := np.flatnonzero(swapped)):
            swapped[indices] = self.target.accepts(_select(sources, indices)) & self.source.accepts(
                _select(targets, indices)
            )
        return {
            "empty": (sources.lengths == 0) | (targets.lengths == 0),
            "copy": _is_copy(sources, targets) & (not self.allows_copies),
            "swapped": swapped,
            "wrong_script": scripts[0] | scripts[1],
            "wrong_language": languages[0] | languages[1],
            "length": self.ratio.is_implausible(sources, targets),
        }

    def notes(self) -> list[str]:
        """Return warnings that say which checks are off, and why."""
        notes = []
        for side, language in (("source", self.source), ("target", self.target)):
            if language.script and not language.checks_language and "wrong_language" not in self.skip:
                cause = f"{language.code} can't be identified" if language.code else "no known language dominates"
                notes.append(f"only the script of the {side}s is checked, since {cause}.")
        if self.allows_copies and "copy" not in self.skip:
            notes.append("both sides are in one language, so a target that copies its source is kept.")
        if math.isinf(self.ratio.deviation) and "length" not in self.skip:
            notes.append("lengths are not checked, since a source's length says little about its target's.")
        return notes


def fit_filters(sample: Sequence[Pair], codes: LanguageCodes = (None, None), skip: Collection[str] = ()) -> Filters:
    """Fit each filter to the pairs that the earlier filters accept. The rules in `skip` will reject nothing."""
    if unknown := [rule for rule in skip if rule not in RULES]:
        raise TransformerError(f"--skip has no rule {unknown[0]!r}. The rules are {', '.join(RULES)}.")
    sources, targets = _split_sides(sample)
    differing = np.flatnonzero(~_is_copy(sources, targets))
    if len(differing):
        sources, targets = _select(sources, differing), _select(targets, differing)
    source = fit_language(sources, codes[0])
    usable = ~source.rejects(sources)
    # If half of the corpus is swapped, both sides might otherwise get the same language.
    target = fit_language(_select(targets, np.flatnonzero(usable)) if usable.any() else targets, codes[1])
    usable &= ~target.rejects(targets)
    ratio = fit_length_ratio(sources, targets, usable)
    one_language = bool(len(differing)) and source.same_language(target)
    if one_language and lengths_are_unrelated(sources.lengths[usable], targets.lengths[usable]):
        ratio = replace(ratio, deviation=math.inf)
    return Filters(source, target, ratio, allows_copies=one_language, skip=frozenset(skip))


def check_languages(filters: Filters, sample: Sequence[Pair], codes: LanguageCodes, name: str) -> None:
    """Raise an error if a language that the user named would reject nearly every pair."""
    if filters.skip >= {"wrong_script", "wrong_language"}:
        return
    sides = zip(("source", "target"), (filters.source, filters.target), _split_sides(sample), codes, strict=True)
    for side, language, texts, code in sides:
        if code and language.accepts(texts).sum() < MIN_NAMED_LANGUAGE_SHARE * texts.has_letters.sum():
            found = fit_language(texts)
            raise TransformerError(
                f"{name}: --{side}-language is {code}, but its {side}s seem to be in {found.code or found.script}. "
                "If the sides are swapped, give the files or the --columns in the other order."
            )


def apply_filters(pairs: Iterable[Pair], filters: Filters | None, excluded: ExcludedTexts) -> Iterator[FilteredChunk]:
    """Yield chunks of pairs with their reasons for rejection. Without `filters`, only `excluded` applies."""
    seen = KeySet()
    for chunk in chunked_by_size(pairs, _pair_size, CHUNK_CHARACTERS):
        sources, targets = _split_sides(chunk)
        rejected = {"excluded": excluded.contains(sources) | excluded.contains(targets)}
        if filters:
            rejected |= filters.find_rejected(sources, targets)
            keys = hash_keys(zip(sources.without_spaces, targets.without_spaces, strict=True))
            rejected["duplicate"] = ~seen.add(keys)
        reasons = np.full(len(chunk), "", object)
        for reason in reversed(filters.reasons if filters else REASONS):
            if reason in rejected:
                reasons[rejected[reason]] = reason
        yield chunk, reasons.tolist()


def _pair_size(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1]) + 16  # Even a very short pair takes some memory.


def _split_sides(pairs: Sequence[Pair]) -> tuple[Texts, Texts]:
    return Texts([pair[0] for pair in pairs]), Texts([pair[1] for pair in pairs])


def _select(texts: Texts, indices: np.ndarray) -> Texts:
    return Texts([texts.texts[index] for index in indices])


def _is_copy(sources: Texts, targets: Texts) -> np.ndarray:
    """Find the targets that copy their sources. Texts without letters, such as numbers, may be copied."""
    return sources.has_letters & (hash_keys(sources.alphanumeric) == hash_keys(targets.alphanumeric))


class CorpusCleaner:
    """Applies --clean and --exclude for training. It filters each corpus once, and caches a byte for each pair."""

    def __init__(
        self,
        languages: Mapping[AnyCorpus, LanguageCodes],
        exclude: Sequence[str],
        columns: Sequence[str | int] | None,
        encoding: str | None,
        workers: int = 1,
    ) -> None:
        """`languages` has an entry for each corpus to be cleaned. `exclude` applies to every corpus."""
        self.workers = workers  # This many processes may read a corpus.
        self._languages, self._exclude_arguments = languages, (exclude, columns, encoding)
        self._results: dict[AnyCorpus, tuple[bytes, list[str]]] = {}

    def cleans(self, corpus: AnyCorpus) -> bool:
        return corpus in self._languages

    def pairs_of(self, corpus: AnyCorpus, tally: PairCounts, readers: int) -> Iterator[Pair]:
        if not (self.cleans(corpus) or self._exclude_arguments[0]):
            yield from nonempty_pairs(corpus, tally, readers)
            return
        if corpus not in self._results:
            self._results[corpus] = self._filter_corpus(corpus)
        reason_ids, warnings = self._results[corpus]
        tally.warnings += warnings
        # The lengths differ only if the file has changed, which its checksum reveals later.
        for pair, reason_id in zip(
            nonempty_pairs(corpus, tally, readers), itertools.chain(reason_ids, itertools.repeat(0)), strict=False
        ):
            if reason_id:
                tally.skip(REASON_MESSAGES[REASONS[reason_id - 1]])
            else:
                yield pair

    def warn_if_noisy(self, corpus: AnyCorpus, pairs: Iterable[Pair], tally: PairCounts) -> Iterable[Pair]:
        return pairs if self.cleans(corpus) or isinstance(corpus, TextCorpus) else warn_if_noisy(corpus, pairs, tally)

    @functools.cached_property
    def _excluded(self) -> ExcludedTexts:
        return ExcludedTexts(*self._exclude_arguments)

    def _filter_corpus(self, corpus: AnyCorpus) -> tuple[bytes, list[str]]:
        """Return each pair's value in REASON_IDS, which is 0 if it is kept, and warnings for the user."""
        excluded, reason_ids = self._excluded, bytearray()
        filters = self._fit(corpus) if self.cleans(corpus) else None
        with progress("Cleaning", total=None) as show:
            for _, reasons in apply_filters(nonempty_pairs(corpus, PairCounts(), self.workers), filters, excluded):
                reason_ids.extend(map(REASON_IDS.__getitem__, reasons))
                show(len(reason_ids))
        if all(reason_ids):
            counts = ", ".join(
                f"{count:,} {REASON_MESSAGES[REASONS[each - 1]]}" for each, count in Counter(reason_ids).items()
            )
            raise TransformerError(f"{corpus.name}: no pair is left to train on. Skipped {counts}.")
        warnings = filters.notes() if filters else []
        if filters and reason_ids.count(0) < len(reason_ids) / 2:
            warnings.append(
                f"most of the pairs were left out when it was cleaned as {filters.direction}. "
                "`transformer clean` shows examples."
            )
        return bytes(reason_ids), warnings

    def _fit(self, corpus: AnyCorpus) -> Filters:
        sample, codes = PairSample(SAMPLE_PAIRS), self._languages[corpus]
        for _ in sample.observe(nonempty_pairs(corpus, PairCounts(), self.workers)):
            pass
        filters = fit_filters(sample.pairs, codes)
        check_languages(filters, sample.pairs, codes, corpus.name)
        return filters


def warn_if_noisy(corpus: AnyCorpus, pairs: Iterable[Pair], tally: PairCounts) -> Iterator[Pair]:
    """Yield the pairs unchanged. At the end, add a warning to `tally` if a sample of them has much noise."""
    sample = PairSample(WARNING_SAMPLE_PAIRS)
    yield from sample.observe(pairs)
    total = sample.counts.total()
    if total < MIN_PAIRS_TO_WARN or (isinstance(corpus, Corpus) and corpus.is_demo):
        return
    counts: Counter[str] = Counter()
    for chunk in apply_filters(sample.pairs, fit_filters(sample.pairs), ExcludedTexts()):
        for pair, reason in zip(*chunk, strict=True):
            counts[reason] += 1
            counts[reason or "duplicate"] += sample.counts[pair] - 1
    if (share := 1 - counts.pop("", 0) / total) >= NOISE_SHARE_TO_WARN:
        shares = [
            f"{count / total:.0%} {REASON_MESSAGES[each]}"
            for each, count in counts.most_common()
            if count > total / 100
        ]
        tally.warnings.append(
            f"about {share:.0%} of the pairs look like noise ({', '.join(shares)}). "
            "--clean leaves them out, and `transformer clean` lists them."
        )

"""Finds the targets that don't translate their sources, by how much the source helps a model to predict them.

A plain log-probability would reject rare words and keep any fluent sentence. So each target is also scored with other
pairs' sources, for contrast. The thresholds are calibrated on pairs that are misaligned on purpose.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from transformer.cleaning.filters import FilteredChunk
from transformer.data.corpus import Pair
from transformer.data.store import TokenStore
from transformer.decoding.options import max_tokens
from transformer.decoding.scoring import score_pairs
from transformer.decoding.translator import Translator
from transformer.errors import TransformerError
from transformer.terminal import note

MISALIGNED = "misaligned"
SAMPLE_PAIRS, MIN_PAIRS = 1000, 8
OTHER_SOURCES = 3
# score = (log p(target | source) - CONTRAST * mean log p(target | other source)) / length ** LENGTH_POWER
CONTRAST, LENGTH_POWER = 0.8, 0.75
# The threshold catches at least the first of these shares of the deliberately misaligned pairs. It catches a later
# share if that loses at most MAX_GOOD_LOST more of the good pairs.
RECALLS, MAX_GOOD_LOST = (0.9, 0.93, 0.95, 0.97, 0.99), 0.003
SURE_QUANTILE = 0.995  # A target that is likelier than this share of misaligned ones skips the contrast.
MIN_PASS_RATE, WARN_PASS_RATE = 0.3, 0.7  # Lower pass rates suggest a wrong model, so we stop or warn.
Ids = list[list[int]]


class PairScorer:
    def __init__(self, model: Translator, prompt: Mapping[str, Any]) -> None:
        # The language flags also serve the other filters, so they are passed on only to a model that uses them.
        uses_languages = model.tokenizer.languages or model.generation_config.prefixes
        self._model, self._request = model, model.pipeline(prompt if uses_languages else {"prefix": prompt["prefix"]})

    def tokenize(self, pairs: Sequence[Pair]) -> tuple[Ids, Ids]:
        """Tokenize the pairs and truncate them to the model's limit, which leaves enough to judge by."""
        limit = max_tokens(self._model.config)
        sources = self._request.source_ids([source for source, _ in pairs])
        targets = self._request.target_ids([target for _, target in pairs])
        return [ids[:limit] for ids in sources], [ids[:limit] for ids in targets]

    def log_probs(self, sources: Ids, targets: Ids) -> np.ndarray:
        return score_pairs(self._model.scoring_model, TokenStore.of(sources, targets))


class AlignmentFilter:
    def __init__(self, scorer: PairScorer, sample: Sequence[Pair]) -> None:
        self._scorer = scorer
        by_length = sorted(zip(*scorer.tokenize(sample), strict=True), key=lambda pair: len(pair[0]))
        sources, targets = [source for source, _ in by_length], [target for _, target in by_length]
        self._sources, self._targets = sources, targets
        self._lengths = list(map(len, sources))

        # Misalign pairs of similar length, since the length filter has already removed the easy cases.
        shifts = range(1, 1 + min(SAMPLE_PAIRS // len(sources), len(sources) // 2))
        shifted = [target for shift in shifts for target in targets[-shift:] + targets[:-shift]]
        log_probs = scorer.log_probs(sources * len(shifts), shifted)
        self._sure_log_prob = np.quantile(log_probs / _lengths(shifted), SURE_QUANTILE)
        thresholds = np.quantile(self._contrastive_scores(sources * len(shifts), shifted, log_probs), RECALLS)

        rejected = np.mean(self._scores(sources, targets)[:, None] <= thresholds, axis=0)
        good_lost = rejected - rejected[0] * np.divide(RECALLS, RECALLS[0])
        self._threshold = thresholds[np.cumprod(good_lost <= MAX_GOOD_LOST).sum() - 1]
        self.pass_rate = 1 - rejected[0]

    def is_misaligned(self, pairs: Sequence[Pair]) -> np.ndarray:
        return self._scores(*self._scorer.tokenize(pairs)) <= self._threshold

    def _scores(self, sources: Ids, targets: Ids) -> np.ndarray:
        log_probs, scores = self._scorer.log_probs(sources, targets), np.full(len(sources), np.inf)
        if unsure := np.flatnonzero(log_probs / _lengths(targets) <= self._sure_log_prob).tolist():
            scores[unsure] = self._contrastive_scores(
                [sources[i] for i in unsure], [targets[i] for i in unsure], log_probs[unsure]
            )
        return scores

    def _contrastive_scores(self, sources: Ids, targets: Ids, log_probs: np.ndarray) -> np.ndarray:
        others = [other for pair in zip(sources, targets, strict=True) for other in self._other_sources(*pair)]
        baseline = self._scorer.log_probs(others, [target for target in targets for _ in range(OTHER_SOURCES)])
        return (log_probs - CONTRAST * baseline.reshape(-1, OTHER_SOURCES).mean(1)) / _lengths(targets) ** LENGTH_POWER

    def _other_sources(self, source: list[int], target: list[int]) -> Ids:
        """Return sources of about the same length, from pairs that share neither side with this one."""
        start = bisect.bisect_left(self._lengths, len(source))
        indices = itertools.chain(range(start, len(self._sources)), reversed(range(start)))
        others = (self._sources[i] for i in indices if self._sources[i] != source and self._targets[i] != target)
        return list(itertools.islice(itertools.chain(others, itertools.repeat(source)), OTHER_SOURCES))


def flag_misaligned(
    chunks: Iterable[FilteredChunk], scorer: PairScorer, sample: Sequence[Pair]
) -> Iterator[FilteredChunk]:
    """Add the reason "misaligned" to the chunks. The pairs in `sample` have passed the other filters."""
    if len(sample) < MIN_PAIRS:
        raise TransformerError(f"--model needs at least {MIN_PAIRS} pairs that pass the other rules, to compare.")
    alignment = AlignmentFilter(scorer, sample[:SAMPLE_PAIRS])
    message = f"--model can tell only {alignment.pass_rate:.0%} of these pairs from misaligned ones."
    if alignment.pass_rate < MIN_PASS_RATE:
        raise TransformerError(f"{message} Does it translate in their direction? Check its --prefix or languages.")
    if alignment.pass_rate < WARN_PASS_RATE:
        note(f"Warning: {message} If it translates such text badly, it will reject good pairs.")

    def mark_misaligned(chunk: FilteredChunk) -> FilteredChunk:
        pairs, reasons = chunk
        if indices := [index for index, reason in enumerate(reasons) if not reason]:
            for index in itertools.compress(indices, alignment.is_misaligned([pairs[index] for index in indices])):
                reasons[index] = MISALIGNED
        return pairs, reasons

    return map(mark_misaligned, chunks)


def _lengths(texts: Ids) -> np.ndarray:
    return np.array(list(map(len, texts)))

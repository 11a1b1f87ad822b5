"""Finds the targets that don't translate their sources, by how much the source helps a model to predict them.

A plain log-probability would reject rare words and keep any fluent sentence. So a target is also scored beside
other pairs' sources. The thresholds come from pairs that are misaligned on purpose.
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
# How much of the score beside other sources is taken off, and the power of the length that divides what is left.
CONTRAST, LENGTH_POWER = 0.8, 0.75
# The threshold rejects the first of these shares of the pairs that are misaligned on purpose, or a later one if
# that costs no more than SPARED of the corpus's good pairs.
CAUGHT, SPARED = (0.9, 0.93, 0.95, 0.97, 0.99), 0.003
SURELY_ALIGNED = 0.995  # A target that is likelier than this share of misaligned ones is scored only once.
MIN_PASSING, USUALLY_PASSING = 0.3, 0.7  # If less of the corpus passes, the model is, or may be, to blame.
Ids = list[list[int]]


class Scorer:
    def __init__(self, model: Translator, task: Mapping[str, Any]) -> None:
        # The languages are for the other rules too, so a model that has no use for them isn't told.
        uses_languages = model.tokenizer.languages or model.generation_config.prefixes
        self._model, self._request = model, model.pipeline(task if uses_languages else {"prefix": task["prefix"]})

    def ids(self, pairs: Sequence[Pair]) -> tuple[Ids, Ids]:
        """Cut to the model's limit, which is enough to judge by."""
        limit = max_tokens(self._model.config)
        sources = self._request.source_ids([source for source, _ in pairs])
        targets = self._request.target_ids([target for _, target in pairs])
        return [ids[:limit] for ids in sources], [ids[:limit] for ids in targets]

    def log_probs(self, sources: Ids, targets: Ids) -> np.ndarray:
        return score_pairs(self._model.scoring_model, TokenStore.of(sources, targets))


class AlignmentFilter:
    def __init__(self, scorer: Scorer, sample: Sequence[Pair]) -> None:
        self._scorer = scorer
        by_length = sorted(zip(*scorer.ids(sample), strict=True), key=lambda pair: len(pair[0]))
        sources, targets = [source for source, _ in by_length], [target for _, target in by_length]
        self._sources, self._targets = sources, targets
        self._lengths = list(map(len, sources))

        # Near neighbours by length, since the rule for lengths has taken the pairs that are easy to tell.
        shifts = range(1, 1 + min(SAMPLE_PAIRS // len(sources), len(sources) // 2))
        shifted = [target for shift in shifts for target in targets[-shift:] + targets[:-shift]]
        log_probs = scorer.log_probs(sources * len(shifts), shifted)
        self._sure = np.quantile(log_probs / _lengths(shifted), SURELY_ALIGNED)
        thresholds = np.quantile(self._gains(sources * len(shifts), shifted, log_probs), CAUGHT)

        rejected = np.mean(self._scores(sources, targets)[:, None] <= thresholds, axis=0)
        good_ones_lost = rejected - rejected[0] * np.divide(CAUGHT, CAUGHT[0])
        self._threshold = thresholds[np.cumprod(good_ones_lost <= SPARED).sum() - 1]
        self.passing = 1 - rejected[0]

    def misaligned(self, pairs: Sequence[Pair]) -> np.ndarray:
        return self._scores(*self._scorer.ids(pairs)) <= self._threshold

    def _scores(self, sources: Ids, targets: Ids) -> np.ndarray:
        log_probs, scores = self._scorer.log_probs(sources, targets), np.full(len(sources), np.inf)
        if unsure := np.flatnonzero(log_probs / _lengths(targets) <= self._sure).tolist():
            scores[unsure] = self._gains([sources[i] for i in unsure], [targets[i] for i in unsure], log_probs[unsure])
        return scores

    def _gains(self, sources: Ids, targets: Ids, log_probs: np.ndarray) -> np.ndarray:
        others = [other for pair in zip(sources, targets, strict=True) for other in self._others(*pair)]
        beside = self._scorer.log_probs(others, [target for target in targets for _ in range(OTHER_SOURCES)])
        return (log_probs - CONTRAST * beside.reshape(-1, OTHER_SOURCES).mean(1)) / _lengths(targets) ** LENGTH_POWER

    def _others(self, source: list[int], target: list[int]) -> Ids:
        """Sources of about the same length, whose pairs share no side with this one."""
        start = bisect.bisect_left(self._lengths, len(source))
        places = itertools.chain(range(start, len(self._sources)), reversed(range(start)))
        others = (self._sources[i] for i in places if self._sources[i] != source and self._targets[i] != target)
        return list(itertools.islice(itertools.chain(others, itertools.repeat(source)), OTHER_SOURCES))


def with_misaligned(chunks: Iterable[FilteredChunk], scorer: Scorer, sample: Sequence[Pair]) -> Iterator[FilteredChunk]:
    """The same chunks, with this reason too. The `sample` has passed the other rules."""
    if len(sample) < MIN_PAIRS:
        raise TransformerError(f"--model needs at least {MIN_PAIRS} pairs that pass the other rules, to compare.")
    judge = AlignmentFilter(scorer, sample[:SAMPLE_PAIRS])
    doubt = f"--model can tell only {judge.passing:.0%} of these pairs from misaligned ones."
    if judge.passing < MIN_PASSING:
        raise TransformerError(f"{doubt} Does it translate in their direction? Check its --prefix or languages.")
    if judge.passing < USUALLY_PASSING:
        note(f"Warning: {doubt} If it translates such text badly, it will reject good pairs.")

    def marked(chunk: FilteredChunk) -> FilteredChunk:
        pairs, reasons = chunk
        if places := [place for place, reason in enumerate(reasons) if not reason]:
            for place in itertools.compress(places, judge.misaligned([pairs[place] for place in places])):
                reasons[place] = MISALIGNED
        return pairs, reasons

    return map(marked, chunks)


def _lengths(texts: Ids) -> np.ndarray:
    return np.array(list(map(len, texts)))

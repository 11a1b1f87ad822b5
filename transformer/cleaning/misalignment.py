"""Finds the targets that don't translate their sources, by how much the source helps a model to predict them.

A plain log-probability would reject rare words and keep any fluent sentence. So each target is also scored beside
another pair's source. The threshold comes from pairs that are misaligned on purpose.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from transformer.data.cleaning.rules import Judged
from transformer.data.corpus import Pair
from transformer.data.store import TokenStore
from transformer.decoding.lengths import most_tokens
from transformer.decoding.ready import ReadyModel
from transformer.errors import TransformerError
from transformer.inference.scoring import score_pairs

MISALIGNED = "misaligned"
SAMPLE_PAIRS, LEAST_PAIRS = 1000, 8
CAUGHT = 0.93  # The share of pairs that are misaligned on purpose that the threshold rejects.
LEAST_PASSING = 0.3  # If less of the corpus passes, the model is to blame.


class Scorer:
    def __init__(self, model: ReadyModel, task: Mapping[str, Any]) -> None:
        # The languages are for the other rules too, so a model that has no use for them isn't told.
        uses_languages = model.tokenizer.languages or model.usage.prefixes
        self._model, self._request = model, model.request(task if uses_languages else {"prefix": task["prefix"]})

    def ids(self, pairs: Sequence[Pair]) -> tuple[list[list[int]], list[list[int]]]:
        """Cut to the model's limit, which is enough to judge by."""
        limit = most_tokens(self._model.config)
        sources = self._request.source_ids([source for source, _ in pairs])
        targets = self._request.target_ids([target for _, target in pairs])
        return [ids[:limit] for ids in sources], [ids[:limit] for ids in targets]

    def log_probs(self, sources: list[list[int]], targets: list[list[int]]) -> np.ndarray:
        return score_pairs(self._model.for_measuring, TokenStore.of(sources, targets))


class Contrast:
    """Gives each pair the gain in its target's log-probability from its own source, against one of the sample's."""

    def __init__(self, scorer: Scorer, sample: Sequence[Pair]) -> None:
        self._scorer = scorer
        sources, targets = scorer.ids(sample)
        order = sorted(range(len(sample)), key=lambda place: len(sources[place]))
        self.sources, self.targets = [sources[place] for place in order], [targets[place] for place in order]
        self._lengths = [len(source) for source in self.sources]

    def gains(self, sources: list[list[int]], targets: list[list[int]]) -> np.ndarray:
        others = [self._another(source, target) for source, target in zip(sources, targets, strict=True)]
        own, other = np.split(self._scorer.log_probs(sources + others, targets + targets), 2)
        return (own - other) / np.sqrt([len(target) for target in targets])

    def _another(self, source: list[int], target: list[int]) -> list[int]:
        """One of about the same length, whose pair shares no side with this one."""
        start = bisect.bisect_left(self._lengths, len(source))
        places = itertools.chain(range(start, len(self.sources)), reversed(range(start)))
        others = (self.sources[place] for place in places if self.targets[place] != target)
        return next((other for other in others if other != source), source)


def with_misaligned(chunks: Iterable[Judged], scorer: Scorer, sample: Sequence[Pair]) -> Iterator[Judged]:
    """The same chunks, with the reason for those pairs that had none. The `sample` has passed the other rules."""
    if len(sample) < LEAST_PAIRS:
        raise TransformerError(f"--model needs at least {LEAST_PAIRS} pairs that pass the other rules, to compare.")
    contrast = Contrast(scorer, sample[:SAMPLE_PAIRS])
    sources, targets = contrast.sources, contrast.targets
    # Near neighbours by length, since the rule for lengths has taken the pairs that are easy to tell.
    shifts = range(2, 2 + min(SAMPLE_PAIRS // len(sources), len(sources) // 2))
    shifted = [target for shift in shifts for target in targets[shift:] + targets[:shift]]
    threshold = np.quantile(contrast.gains(sources * len(shifts), shifted), CAUGHT)
    if (passing := np.mean(contrast.gains(sources, targets) > threshold)) < LEAST_PASSING:
        raise TransformerError(
            f"--model can tell only {passing:.0%} of these pairs from misaligned ones. "
            "Does it translate from their source's language to their target's? Check its --prefix or languages."
        )

    def marked() -> Iterator[Judged]:
        for pairs, reasons in chunks:
            if places := [place for place, reason in enumerate(reasons) if not reason]:
                gains = contrast.gains(*scorer.ids([pairs[place] for place in places]))
                for place in itertools.compress(places, gains <= threshold):
                    reasons[place] = MISALIGNED
            yield pairs, reasons

    return marked()

"""T5's pre-training objective (Raffel and others 2020, §3.1.4): spans of a text are hidden, and the target lists them.

    text    a b c d e f g h
    source  a b X e f g Y
    target  X c d Y h

X and Y are *sentinels*. The numbers of hidden tokens and of spans depend only on the text's length. So the store holds
ordinary pairs, which are planned and packed like any others, and each step only moves the spans of its own pairs.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transformer.data.corpus import Pair, PairCounts
from transformer.data.prepare import EncodedPairs, PairEncoder
from transformer.data.store import Side, TokenStore
from transformer.errors import TransformerError
from transformer.tokenizers.base import Tokenizer

NOISE_DENSITY, MEAN_SPAN_LENGTH = 0.15, 3
MIN_TOKENS = 2  # One is shown, and one is hidden.


def noise_counts(length: int) -> tuple[int, int]:
    """The number of hidden tokens in a text of this length, and the number of their spans."""
    hidden = max(round(length * NOISE_DENSITY), 1)
    return hidden, max(round(hidden / MEAN_SPAN_LENGTH), 1)


def _span_starts(tokens: int, spans: int, random: np.random.Generator) -> np.ndarray:
    """Cut the tokens into spans that aren't empty. Every way to do so is equally likely."""
    return np.concatenate([[0], 1 + np.sort(random.choice(tokens - 1, spans - 1, replace=False))])


class SpanCorruption:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.sentinels = np.array(tokenizer.sentinels)
        if not len(self.sentinels):
            raise TransformerError(
                "--objective span-corruption needs sentinel tokens such as <extra_id_0>, and this vocabulary has none. "
                "Start from a T5, from a run with this objective, or from scratch with a new vocabulary."
            )
        self.start, self._end = np.array(tokenizer.source_start, int), [tokenizer.end_id]

    def longest_text(self, max_length: int) -> int:
        """The most tokens of a text whose source has at most `max_length`, and for which there are enough sentinels."""

        def is_too_long(length: int) -> bool:
            hidden, spans = noise_counts(length)
            return len(self.start) + length - hidden + spans + 1 > max_length or spans > len(self.sentinels)

        if (longest := bisect.bisect(range(2 * max_length), False, key=is_too_long) - 1) < 2 * MIN_TOKENS:
            raise TransformerError(f"--max-length {max_length} is too short to hide a span in. Give at least 8.")
        return longest

    def corrupt(self, texts: Sequence[np.ndarray], random: np.random.Generator) -> TokenStore:
        pairs = [self._corrupt(text, random) for text in texts]
        return TokenStore.of([source for source, _ in pairs], [target for _, target in pairs])

    def _corrupt(self, text: np.ndarray, random: np.random.Generator) -> tuple[list[int], list[int]]:
        """As in T5, shown and hidden spans take turns, and the last span is a hidden one."""
        hidden, spans = noise_counts(len(text))
        shown = len(text) - hidden
        shown_ends = np.append(_span_starts(shown, spans, random)[1:], shown)
        hidden_starts, sentinels = _span_starts(hidden, spans, random), self.sentinels[:spans]
        is_hidden = _hidden_mask(shown_ends, hidden_starts, hidden)
        sides = np.insert(text[~is_hidden], shown_ends, sentinels), np.insert(text[is_hidden], hidden_starts, sentinels)
        source, target = (np.concatenate([self.start, side, self._end]).tolist() for side in sides)
        return source, target

    def restore(self, store: TokenStore, index: int) -> np.ndarray:
        """The text that a pair was made from."""
        source, target = (np.array(side.sentence(index)[len(self.start) : -1]) for side in (store.source, store.target))
        in_source, in_target = (np.flatnonzero(np.isin(side, self.sentinels)) for side in (source, target))
        before = np.arange(len(in_source))
        shown, hidden = np.delete(source, in_source), np.delete(target, in_target)
        is_hidden = _hidden_mask(in_source - before, in_target - before, len(hidden))
        text = np.empty(len(is_hidden), source.dtype)
        text[~is_hidden], text[is_hidden] = shown, hidden
        return text

    def redraw(
        self, store: TokenStore, rows: Sequence[Sequence[int]], random: np.random.Generator
    ) -> tuple[TokenStore, list[list[int]]]:
        """Return a store that has the pairs of these rows with new spans, and the rows as indices into it."""
        indices = itertools.count()
        texts = [self.restore(store, index) for row in rows for index in row]
        return self.corrupt(texts, random), [list(itertools.islice(indices, len(row))) for row in rows]


def _hidden_mask(shown_ends: np.ndarray, hidden_starts: np.ndarray, hidden: int) -> np.ndarray:
    """`shown_ends` count only shown tokens, and `hidden_starts` only hidden ones."""
    lengths = np.stack([np.diff(shown_ends, prepend=0), np.diff(hidden_starts, append=hidden)], axis=1)
    return np.tile([False, True], len(lengths)).repeat(lengths.ravel())


@dataclass(frozen=True)
class TextEncoder(PairEncoder):
    """Joins consecutive texts, and cuts them into sequences of nearly equal length, whose sources fit `max_length`."""

    def encode(self, pairs: Sequence[Pair]) -> EncodedPairs:
        corruption, tally = SpanCorruption(self.tokenizer), PairCounts()
        sentinels, unknown = set(corruption.sentinels.tolist()), self.tokenizer.unknown_id
        kept, lossy = list[int](), []
        for index, ids in enumerate(self.tokenizer.encode_source([text for text, _ in pairs])):
            if not sentinels.isdisjoint(ids):
                tally.skip("with a sentinel such as <extra_id_0>")
                continue
            kept += ids[len(corruption.start) : -1]
            tally.kept += 1
            lossy += [index] * (unknown in ids)
        if len(kept) < MIN_TOKENS:
            if tally.kept:
                tally.skip("too short to hide a part of", tally.kept)
            return EncodedPairs(Side.of([]), Side.of([]), PairCounts(skipped=tally.skipped), [])
        tally.sequences = -(-len(kept) // corruption.longest_text(self.max_length))
        # Only validation sees these spans. They are the same for every seed, so that runs can be compared.
        store = corruption.corrupt(np.array_split(np.array(kept), tally.sequences), np.random.default_rng(0))
        return EncodedPairs(store.source, store.target, tally, lossy)

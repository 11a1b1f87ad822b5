"""Which pairs are trained on, which are held out for validation, and which the tokenizer learns from."""

import hashlib
import heapq
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from transformer.data.cleaning.screening import Screen
from transformer.data.corpus import AnyCorpus, Corpus, Pair
from transformer.data.formats.columns import folded
from transformer.data.tally import Tally, whole_pairs
from transformer.errors import TransformerError
from transformer.terminal import progress
from transformer.text.tidying import SourceHabits, Tidier

_PLAIN = Tidier(SourceHabits())


@dataclass(frozen=True)
class Selection:
    corpora: tuple[AnyCorpus, ...]
    rules: int  # Of reading. A run keeps those that it began with.
    held_out: frozenset[int] = frozenset()  # The keys of the sources that --valid-split has taken.
    screen: Screen | None = None  # For --clean and --exclude.

    def pairs_of(self, corpus: AnyCorpus, tally: Tally) -> Iterator[Pair]:
        # Where corpora have tasks of their own, one may be another in reverse.
        sides = 2 if any(each.task for each in self.corpora) else 1
        read = self.screen.pairs_of if self.screen else whole_pairs
        for pair in read(corpus, self.rules, tally):
            if self.held_out and not self.held_out.isdisjoint(map(source_key, pair[:sides])):
                tally.skip("held out for validation")
            else:
                yield pair

    def pairs(self) -> Iterator[Pair]:
        return (pair for _, pair in self.placed_pairs())

    def placed_pairs(self) -> Iterator[tuple[int, Pair]]:
        """Each with its corpus's place among the corpora."""
        with progress("Reading pairs", total=None) as show:
            everything = (
                (place, pair) for place, corpus in enumerate(self.corpora) for pair in self.pairs_of(corpus, Tally())
            )
            for count, placed in enumerate(everything, 1):
                if count % 4096 == 0:
                    show(count)
                yield placed


def source_key(source: str) -> int:
    """The same for sources that differ only in case, spacing or typography."""
    return int.from_bytes(hashlib.blake2b(_PLAIN(source).casefold().encode(), digest_size=8).digest())


def hold_out(selection: Selection, count: int) -> list[Pair]:
    """Take `count` pairs, or nearly: a source goes with all its pairs. The choice depends on the sources alone."""
    groups: dict[int, list[Pair]] = {}
    highest: list[int] = []
    total = 0
    for pair in selection.pairs():
        total, key = total + 1, source_key(pair[0])
        if key not in groups and (len(highest) < 2 * count or key > highest[0]):
            groups[key] = []
            heapq.heappush(highest, key)
            if len(highest) > 2 * count:
                del groups[heapq.heappop(highest)]
        if key in groups and len(groups[key]) <= count:
            groups[key].append(pair)
    pairs: list[Pair] = []
    for key in sorted(groups, reverse=True):
        if len(pairs) + len(groups[key]) <= count:
            pairs += groups[key]
    if count >= total:
        raise TransformerError(f"--valid-split {count} would leave none of the {total:,} pairs to train on.")
    if not pairs:
        raise TransformerError(f"--valid-split {count} is too few: a source goes with all its pairs, and has more.")
    return pairs


def in_direction_of(training: AnyCorpus, corpus: Corpus, rules: int) -> Corpus:
    """Named fields follow the training data's direction, in whatever order this file has them."""
    if corpus.columns is None and (names := training.read(rules).names):
        own = corpus.read(rules).names or ()
        comparable = str.casefold if rules == 1 else _without_region
        theirs, ours = list(map(comparable, names)), list(map(comparable, own))
        if len(set(ours)) == 1:  # Two variants of one language.
            theirs, ours = list(map(folded, names)), list(map(folded, own))
        if ours[::-1] == theirs:
            return msgspec.structs.replace(corpus, columns=own[::-1])
    return corpus


def _without_region(name: str) -> str:
    return folded(name).partition("-")[0]


def sample_pairs(selection: Selection, size: int, seed: int, may_fit: Callable[[str], bool]) -> list[tuple[int, Pair]]:
    """A uniform sample of the placed pairs whose sides may fit, in one pass that holds only the sample."""
    chance = random.Random(seed)
    sample: list[tuple[int, Pair]] = []
    fitting = (placed for placed in selection.placed_pairs() if all(map(may_fit, placed[1])))
    for seen, placed in enumerate(fitting, 1):
        if seen <= size:
            sample.append(placed)
        elif (place := math.floor(chance.random() * seen)) < size:
            sample[place] = placed
    return sample

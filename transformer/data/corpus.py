"""Reads corpora for training: samples them for the tokenizer, and tokenises them into a store."""

import hashlib
import itertools
import math
import os
import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from transformer.data.demo import demo_pairs
from transformer.data.formats.columns import Table
from transformer.data.lines import check_text, fingerprint, is_stream
from transformer.data.readers import read_pairs
from transformer.data.store import SIDES, Sentences, write_store
from transformer.data.streams import chunked
from transformer.errors import TransformerError
from transformer.settings import Positive
from transformer.terminal import progress
from transformer.text.tokenizer import Tokenizer

Pair = tuple[str, ...]
DEMO = "demo:"  # "demo:train" stands where a path would.
CHUNK_PAIRS = 4096


class Corpus(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[corpus]]` table."""

    train: tuple[str, ...] | str
    weight: Positive = 1.0
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.train,) if isinstance(self.train, str) else self.train

    @property
    def name(self) -> str:
        return " and ".join(self.paths)

    @property
    def is_demo(self) -> bool:
        return self.name in (DEMO + "train", DEMO + "valid")

    def read(self) -> Table:
        if self.is_demo:
            return Table(None, iter(demo_pairs(self.name.removeprefix(DEMO))))
        return read_pairs(self.paths, tuple(map(str, self.columns)) if self.columns else None, self.encoding)

    def identity(self) -> str:
        """Changes with the contents and how they are read, but not with the files' place."""
        if self.is_demo:
            return self.name
        for path in filter(is_stream, self.paths):
            raise TransformerError(f"{path}: training reads its data more than once, so it needs a real file.")
        columns = [str(column).casefold() for column in self.columns or ()]
        return " ".join([*map(fingerprint, self.paths), *columns, self.encoding or "", str(self.weight)])


class PairsInMemory:
    """A corpus that was handed to `train` as pairs of texts."""

    name, weight, columns = "the pairs in memory", 1.0, None

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        if isinstance(pairs, str | bytes | os.PathLike | Mapping):
            raise TransformerError("pairs takes a list of (source, target). A file is named by the setting train.")
        self._pairs = [_checked_pair(pair, f"Pair {number}") for number, pair in enumerate(pairs, 1)]

    def read(self) -> Table:
        return Table(None, iter(self._pairs))

    def identity(self) -> str:
        digest = hashlib.sha256()
        for pair in self._pairs:
            digest.update(msgspec.json.encode(pair))
        return digest.hexdigest()


AnyCorpus = Corpus | PairsInMemory


def _checked_pair(pair: Sequence[str], where: str) -> Pair:
    if isinstance(pair, str | Mapping | Set) or not isinstance(pair, Collection) or len(pair) != 2:
        raise TransformerError(f"{where} is not a source and a target: {repr(pair)[:200]}")
    return tuple(str(check_text(text, f"{where}'s {side}")) for side, text in zip(SIDES, pair, strict=True))


@dataclass
class Tally:
    """What became of one corpus's pairs."""

    kept: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # By reason.
    direction: tuple[str, ...] | None = None
    first: Pair | None = None

    def skip(self, reason: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1

    def describe(self, name: str) -> str:
        skipped = "".join(f"; skipped {count:,} {reason}" for reason, count in self.skipped.items())
        lines = [f"{name}: read {self.kept + sum(self.skipped.values()):,} pairs, kept {self.kept:,}{skipped}."]
        if self.direction:
            lines.append(f"  Direction: {' → '.join(self.direction)} (--columns chooses another).")
        if self.first:
            lines.append(f"  First pair: {' → '.join(repr(text[:200]) for text in self.first)}")
        return "\n".join(lines)


def whole_pairs(corpus: AnyCorpus, tally: Tally) -> Iterator[Pair]:
    """The pairs that have text on both sides."""
    table = corpus.read()
    tally.direction, rows = table.names, table.rows
    for source, target in rows:
        if source.strip() and target.strip():
            tally.first = tally.first or (source, target)
            yield source, target
        elif source.strip() or target.strip():
            tally.skip("with an empty side")
    if tally.first is None:
        raise TransformerError(f"{corpus.name}: the corpus is empty. No pair has text on both sides.")


def sample_texts(corpora: Sequence[AnyCorpus], pairs: int, seed: int) -> list[str]:
    """Both sides of a uniform sample, in one pass that holds only the sample."""
    chance = random.Random(seed)
    sample: list[Pair] = []
    everything = itertools.chain.from_iterable(whole_pairs(corpus, Tally()) for corpus in corpora)
    with progress("Reading pairs", total=None) as show:
        for seen, pair in enumerate(everything, 1):
            if seen <= pairs:
                sample.append(pair)
            elif (place := math.floor(chance.random() * seen)) < pairs:
                sample[place] = pair
            if seen % CHUNK_PAIRS == 0:
                show(seen)
    return [text for pair in sample for text in pair]


@dataclass(frozen=True)
class PairEncoder:
    tokenizer: Tokenizer
    prefix: str
    max_length: int

    def __call__(self, pairs: Sequence[Pair], tally: Tally) -> tuple[Sentences, Sentences]:
        """The ids of the pairs that are within the length limit."""
        sources = self.tokenizer.encode_source([self.prefix + source for source, _ in pairs])
        targets = self.tokenizer.encode_target([target for _, target in pairs])
        kept_sources, kept_targets = [], []
        for source, target in zip(sources, targets, strict=True):
            if max(len(source), len(target)) > self.max_length:
                tally.skip(f"longer than {self.max_length} tokens (--max-length)")
            else:
                kept_sources.append(source)
                kept_targets.append(target)
        tally.kept += len(kept_sources)
        return kept_sources, kept_targets


def tokenise_corpora(
    corpora: Sequence[AnyCorpus], encode: PairEncoder, held_out: Iterable[str], folder: Path
) -> tuple[list[Tally], int]:
    """Write the store. Also counts how many of the `held_out` sources turned up in it."""
    tallies = [Tally() for _ in corpora]
    unseen = Counter(held_out)
    total = unseen.total()

    def chunks() -> Iterator[tuple[Sentences, Sentences]]:
        with progress("Tokenising pairs", total=None) as show:
            for corpus, tally in zip(corpora, tallies, strict=True):
                for pairs in chunked(whole_pairs(corpus, tally), CHUNK_PAIRS):
                    for source, _ in pairs:
                        unseen.pop(source, None)
                    yield encode(pairs, tally)
                    show(sum(each.kept for each in tallies))
                if not tally.kept:
                    raise TransformerError(tally.describe(corpus.name).splitlines()[0])

    write_store(folder, chunks(), encode.tokenizer.size)
    return tallies, total - unseen.total()

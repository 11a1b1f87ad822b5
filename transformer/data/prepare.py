"""Selects the pairs to train on, and tokenises them into the run's `data/` folder."""

import functools
import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from transformer.data.batching import CorpusWeight
from transformer.data.corpus import AnyCorpus, Corpus, Pair, PairCounts, in_chunks
from transformer.data.split import pair_keys
from transformer.data.store import MANIFEST, Side, TokenStore, open_store, store_checksums, write_store
from transformer.errors import TransformerError
from transformer.files import write_json
from transformer.formats.base import normalize_name
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.parallel.workers import map_in_workers, with_results
from transformer.terminal import progress
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.families import T5Tokenizer

if TYPE_CHECKING:
    from transformer.cleaning.filters import CorpusCleaner
    from transformer.data.span_corruption import SpanCorruption

LOSSY_PAIRS_EXAMINED = 1000  # Lost characters are counted in only this many pairs, since that is slow.
MAX_LONG_SHARE = 0.01


@dataclass(frozen=True)
class Selection:
    """The pairs to train on: those of the corpora, without the ones that are cleaned away or held out."""

    corpora: tuple[AnyCorpus, ...]
    cleaner: "CorpusCleaner"
    held_out: frozenset[int] = frozenset()  # These are the `text_key`s that --valid-split holds out.
    both_sides: bool = False  # Whether they are kept out of the targets too.

    @property
    def workers(self) -> int:
        """The number of processes that may share each stage of the work."""
        return self.cleaner.workers

    def pairs_of(self, corpus: AnyCorpus, tally: PairCounts, readers: int | None = None) -> Iterator[Pair]:
        pairs = self.cleaner.pairs_of(corpus, tally, readers or self.workers)
        return self._without_held_out(pairs, tally) if self.held_out else pairs

    def _without_held_out(self, pairs: Iterable[Pair], tally: PairCounts) -> Iterator[Pair]:
        # A corpus with its own prompt may be another corpus in reverse, so its targets are checked too.
        sides = 2 if self.both_sides or any(each.prompt for each in self.corpora) else 1
        held_out, count = np.fromiter(self.held_out, np.uint64), 0
        for chunk, keys in with_results(functools.partial(pair_keys, sides=sides), in_chunks(pairs), self.workers):
            is_kept = np.all(np.isin(keys, held_out, invert=True), axis=1).tolist()
            count += is_kept.count(False)
            yield from itertools.compress(chunk, is_kept)
        if count:
            tally.skip("held out for validation", count)

    def pairs(self) -> Iterator[Pair]:
        return (pair for _, pair in self.indexed_pairs())

    def indexed_pairs(self) -> Iterator[tuple[int, Pair]]:
        """Yield each pair with the index of its corpus."""
        with progress("Reading pairs", total=None) as show:
            all_pairs = (
                (index, pair)
                for index, corpus in enumerate(self.corpora)
                for pair in self.pairs_of(corpus, PairCounts())
            )
            for count, indexed in enumerate(all_pairs, 1):
                if count % 4096 == 0:
                    show(count)
                yield indexed


def sample_pairs(pairs: Iterable[tuple[int, Pair]], size: int, seed: int) -> list[tuple[int, Pair]]:
    """Draw a reservoir sample of the pairs, each of which comes with its corpus's index."""
    rng = random.Random(seed)
    sample: list[tuple[int, Pair]] = []
    for seen, indexed in enumerate(pairs, 1):
        if seen <= size:
            sample.append(indexed)
        elif (index := math.floor(rng.random() * seen)) < size:
            sample[index] = indexed
    return sample


def normalize_all(normalize: Callable[[str], str], texts: Iterable[str], workers: int) -> Iterator[str]:
    chunks = chunked_by_size(texts, len, CHUNK_CHARACTERS)
    return itertools.chain.from_iterable(map_in_workers(functools.partial(_map, normalize), chunks, workers))


def _map(function: Callable[[str], str], texts: list[str]) -> list[str]:
    return list(map(function, texts))


def pairs_that_fit(
    pairs: Sequence[Pair], tokenizer: Tokenizer, max_length: int, limits_sources: bool, workers: int
) -> list[Pair]:
    first_side = 0 if limits_sources else 1
    # A token is at least one byte, so only the longer texts are tokenised.
    doubtful = [text for pair in pairs for text in pair[first_side:] if len(text.encode()) + 2 > max_length]
    chunks = chunked_by_size(doubtful, len, CHUNK_CHARACTERS)
    found = map_in_workers(functools.partial(_too_long, tokenizer, max_length), chunks, workers)
    too_long = set(itertools.chain.from_iterable(found))
    return [pair for pair in pairs if too_long.isdisjoint(pair[first_side:])]


def _too_long(tokenizer: Tokenizer, max_length: int, texts: list[str]) -> list[str]:
    return [text for text, ids in zip(texts, tokenizer.encode_source(texts), strict=True) if len(ids) > max_length]


def match_direction(training: AnyCorpus, corpus: Corpus) -> Corpus:
    """Swap a corpus's named columns if they are in the opposite order to the training data's."""
    if corpus.columns is None and (names := training.read().names):
        own_names = corpus.read().names or ()
        training_keys, own_keys = list(map(_without_region, names)), list(map(_without_region, own_names))
        if len(set(own_keys)) == 1:  # The sides are two variants of one language.
            training_keys, own_keys = list(map(normalize_name, names)), list(map(normalize_name, own_names))
        if own_keys[::-1] == training_keys:
            return msgspec.structs.replace(corpus, columns=own_names[::-1])
    return corpus


def _without_region(name: str) -> str:
    return normalize_name(name).partition("-")[0]


class EncodedPairs(NamedTuple):
    sources: Side
    targets: Side
    tally: PairCounts
    lossy: list[int]  # These are the indices of the pairs with text that the vocabulary can't encode.


@dataclass(frozen=True)
class PairEncoder:
    tokenizer: Tokenizer
    normalize: Callable[[str], str]
    prefix: str
    max_length: int
    max_source_length: int | None = None  # Documents and prompts have this limit of their own.
    cuts_sources: bool = False  # Whether a source over that limit is cut, as in decoding, instead of being skipped.

    def __call__(self, pairs: Sequence[Pair], tally: PairCounts) -> tuple[Side, Side]:
        """Return the token ids of the pairs that are within the length limits."""
        return self.count(pairs, self.encode(pairs), tally)

    def encode(self, pairs: Sequence[Pair]) -> EncodedPairs:
        """This part depends on no other pairs, so any process can do it."""
        sources = self.tokenizer.encode_source([self.prefix + self.normalize(source) for source, _ in pairs])
        targets = self.tokenizer.encode_target([target for _, target in pairs])
        kept_sources, kept_targets, lossy, tally = [], [], [], PairCounts()
        limit, unknown = self.max_source_length or self.max_length, self.tokenizer.unknown_id
        for index, (pair, source, target) in enumerate(zip(pairs, sources, targets, strict=True)):
            is_long = len(source) > limit
            if len(target) > self.max_length or (is_long and not self.cuts_sources):
                tally.skip(self.skip_reasons[len(target) <= self.max_length])
                continue
            if is_long:
                del source[limit - 1 : -1]  # The last token is end-of-sentence.
                tally.cut += 1
            kept_sources.append(source)
            kept_targets.append(target)
            tally.kept += 1
            text = pair[1].strip()
            tally.multiline += "\n" in text
            tally.indented += "\t" in text or "\n " in text
            if unknown is not None and (unknown in source or unknown in target):
                lossy.append(index)
        return EncodedPairs(Side.of(kept_sources), Side.of(kept_targets), tally, lossy)

    def count(self, pairs: Sequence[Pair], encoded: EncodedPairs, tally: PairCounts) -> tuple[Side, Side]:
        """Add what `encode` found in these pairs to `tally`, and return their tokens."""
        for reason, count in encoded.tally.skipped.items():
            tally.skip(reason, count)
        tally.kept += encoded.tally.kept
        tally.sequences += encoded.tally.sequences
        tally.cut += encoded.tally.cut
        tally.multiline += encoded.tally.multiline
        tally.indented += encoded.tally.indented
        for index in encoded.lossy[: max(LOSSY_PAIRS_EXAMINED - tally.lossy, 0)]:
            self._count_lost(pairs[index], tally)
        tally.lossy += len(encoded.lossy)
        return encoded.sources, encoded.targets

    def add_warnings(self, tally: PairCounts) -> None:
        """Call this after the last pair. A few overlong pairs are normal only among sentences."""
        skipped = sum(tally.skipped.get(reason, 0) for reason in set(self.skip_reasons))
        total = tally.kept + skipped
        if tally.cut:
            tally.warnings.append(
                f"{tally.cut:,} of the {total:,} sources were cut to {self.max_source_length:,} tokens, as they "
                "will be in decoding (--max-source-length)."
            )
        if tally.multiline and self.tokenizer.loses_line_breaks():
            is_t5 = isinstance(self.tokenizer, T5Tokenizer)
            remedy = " Fine-tuning with --init-from and --extend-vocabulary adds a token for them." if is_t5 else ""
            tally.warnings.append(
                f"{tally.multiline:,} of the {tally.kept:,} targets lose their line breaks (\\n), which the model's "
                f"vocabulary lacks.{remedy}"
            )
        if tally.indented and self.max_source_length and self._loses_indents():
            tally.warnings.append(
                f"{tally.indented:,} of the {tally.kept:,} targets lose their tabs or indents, since the model's "
                "tokenizer turns them into single spaces."
            )
        if skipped > (0 if self.max_source_length else MAX_LONG_SHARE * total):
            tally.warnings.append(f"{skipped:,} of the {total:,} pairs were skipped because they are too long.")

    def _loses_indents(self) -> bool:
        text = "a\tb  c"
        return self.tokenizer.decode(self.tokenizer.encode_target([text])[0]) != text

    @property
    def skip_reasons(self) -> tuple[str, str]:
        """The reason for skipping a long target, and that for a long source."""
        too_long = f"longer than {self.max_length} tokens (--max-length)"
        if self.max_source_length in (None, self.max_length):
            return too_long, too_long
        return f"with a target {too_long}", f"with a source over {self.max_source_length} tokens (--max-source-length)"

    def _count_lost(self, pair: Pair, tally: PairCounts) -> None:
        for text, encode in zip(pair, (self.tokenizer.encode_source, self.tokenizer.encode_target), strict=True):
            characters = Counter(text)
            for (character, count), ids in zip(characters.items(), encode(list(characters)), strict=True):
                if self.tokenizer.unknown_id in ids:
                    tally.lost[character] = tally.lost.get(character, 0) + count


def tokenize_corpora(
    selection: Selection, encoders: Sequence[PairEncoder], validation_sources: Iterable[str], folder: Path
) -> tuple[list[PairCounts], int]:
    """Write the token store. Return each corpus's counts, and how many validation sources are also in the store."""
    tallies = [PairCounts() for _ in selection.corpora]
    unseen = Counter(validation_sources)
    total = unseen.total()
    # Reading is the smaller part of the work. With few cores this process keeps up, and no pair is sent twice.
    readers = max(selection.workers // 2, 1)

    def chunks() -> Iterator[tuple[Side, Side]]:
        with progress("Tokenising pairs", total=None) as show:
            for corpus, encoder, tally in zip(selection.corpora, encoders, tallies, strict=True):
                selected = selection.cleaner.warn_if_noisy(corpus, selection.pairs_of(corpus, tally, readers), tally)
                for pairs, encoded in with_results(encoder.encode, in_chunks(selected), selection.workers):
                    for source, _ in pairs:
                        unseen.pop(source, None)
                    yield encoder.count(pairs, encoded, tally)
                    show(sum(each.kept for each in tallies))
                # The encoder's reasons go last, or their place would depend on how far the reading was ahead.
                tally.skipped |= {
                    each: tally.skipped.pop(each) for each in encoder.skip_reasons if each in tally.skipped
                }
                if not tally.kept:
                    raise TransformerError(tally.counts(corpus.name))
                encoder.add_warnings(tally)

    write_store(folder, chunks(), encoders[0].tokenizer.size)
    return tallies, total - unseen.total()


@dataclass(frozen=True)
class Manifest:
    """The contents of `data/manifest.json`. It is written last, so it exists only beside a complete store."""

    key: list[str]
    tallies: list[PairCounts]
    also_in_validation: int
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PreparedData:
    store: TokenStore
    corpus_weights: list[CorpusWeight]
    report: str  # This tells the user what was read, kept and skipped.
    checksums: dict[str, int] = field(default_factory=dict)  # The keys are the names of the store's files.
    corruption: "SpanCorruption | None" = None  # If it is set, each step hides new spans.


def write_prepared(
    folder: Path,
    key: str,
    selection: Selection,
    fingerprints: list[str],
    encoders: list[PairEncoder],
    validation: list[Pair],
) -> Manifest:
    """Tokenise the corpora into `folder`. `fingerprints` and `encoders` have one entry for each corpus."""
    (folder / MANIFEST).unlink(missing_ok=True)
    tallies, overlap = tokenize_corpora(selection, encoders, (source for source, _ in validation), folder)
    for corpus, fingerprint in zip(selection.corpora, fingerprints, strict=True):
        if corpus.identity() != fingerprint:
            raise TransformerError(f"{corpus.name}: changed while it was being read.")
    manifest = Manifest([key], tallies, overlap, store_checksums(folder))
    write_json(folder / MANIFEST, manifest)
    return manifest


def read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.convert(json.loads((folder / MANIFEST).read_bytes()), Manifest)
    except (OSError, ValueError):
        return None


def open_prepared(folder: Path, manifest: Manifest, corpora: Sequence[AnyCorpus], vocab_size: int) -> PreparedData:
    store = open_store(folder, vocab_size)
    counted = list(zip(corpora, manifest.tallies, strict=True))
    lines = [tally.describe(corpus.name) for corpus, tally in counted]
    lines.append(
        f"Tokens in a sentence: source {_describe_lengths(store.source)}; target {_describe_lengths(store.target)}."
    )
    if manifest.also_in_validation:
        lines.append(
            f"Warning: the training data also holds {manifest.also_in_validation:,} of the validation sentences, "
            "so validation scores will be too high."
        )
    weights = [CorpusWeight(tally.sequences or tally.kept, corpus.weight) for corpus, tally in counted]
    return PreparedData(store, weights, "\n".join(lines), manifest.checksums)


def _describe_lengths(side: Side) -> str:
    return f"mean {np.mean(side.lengths):.1f}, longest {np.max(side.lengths)}"

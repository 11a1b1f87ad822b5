"""Turns a corpus's pairs into token ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformer.data.cleaning.screening import watched
from transformer.data.corpus import Pair
from transformer.data.selection import Selection
from transformer.data.store import Sentences, write_store
from transformer.data.streams import CHUNK_CHARACTERS, chunked_by_size
from transformer.data.tally import Tally
from transformer.errors import TransformerError
from transformer.terminal import progress
from transformer.text.tokenizer import Tokenizer

LOSSY_PAIRS_EXAMINED = 1000


@dataclass(frozen=True)
class PairEncoder:
    tokenizer: Tokenizer
    tidy: Callable[[str], str]
    prefix: str
    max_length: int

    def __call__(self, pairs: Sequence[Pair], tally: Tally) -> tuple[Sentences, Sentences]:
        """The ids of the pairs that are within the length limit."""
        sources = self.tokenizer.encode_source([self.prefix + self.tidy(source) for source, _ in pairs])
        targets = self.tokenizer.encode_target([target for _, target in pairs])
        kept_sources, kept_targets, unknown = [], [], self.tokenizer.unknown_id
        for pair, source, target in zip(pairs, sources, targets, strict=True):
            if max(len(source), len(target)) > self.max_length:
                tally.skip(f"longer than {self.max_length} tokens (--max-length)")
                continue
            kept_sources.append(source)
            kept_targets.append(target)
            if unknown is not None and (unknown in source or unknown in target):
                tally.lossy += 1
                if tally.lossy <= LOSSY_PAIRS_EXAMINED:
                    self._count_lost(pair, tally)
        tally.kept += len(kept_sources)
        return kept_sources, kept_targets

    def _count_lost(self, pair: Pair, tally: Tally) -> None:
        for text, encode in zip(pair, (self.tokenizer.encode_source, self.tokenizer.encode_target), strict=True):
            characters = Counter(text)
            for (character, count), ids in zip(characters.items(), encode(list(characters)), strict=True):
                if self.tokenizer.unknown_id in ids:
                    tally.lost[character] = tally.lost.get(character, 0) + count


def tokenise_corpora(
    selection: Selection, encoders: Sequence[PairEncoder], validation_sources: Iterable[str], folder: Path
) -> tuple[list[Tally], int]:
    """Write the store, with an encoder for each corpus. Also counts the validation sources that turn up in it."""
    tallies = [Tally() for _ in selection.corpora]
    unseen = Counter(validation_sources)
    total = unseen.total()

    def chunks() -> Iterator[tuple[Sentences, Sentences]]:
        with progress("Tokenising pairs", total=None) as show:
            for corpus, encode, tally in zip(selection.corpora, encoders, tallies, strict=True):
                selected = selection.pairs_of(corpus, tally)
                if not (selection.screen and selection.screen.cleans(corpus)):
                    selected = watched(corpus, selected, tally)
                for pairs in chunked_by_size(selected, _characters, CHUNK_CHARACTERS):
                    for source, _ in pairs:
                        unseen.pop(source, None)
                    yield encode(pairs, tally)
                    show(sum(each.kept for each in tallies))
                if not tally.kept:
                    raise TransformerError(tally.counts(corpus.name))

    write_store(folder, chunks(), encoders[0].tokenizer.size)
    return tallies, total - unseen.total()


def _characters(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1])

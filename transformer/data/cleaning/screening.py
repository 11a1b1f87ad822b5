"""Cleaning within training: `--clean`, `--exclude`, and the warning that a corpus is noisy."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from transformer.data.cleaning.excluding import Excluded
from transformer.data.cleaning.rules import REASONS, SAMPLE_PAIRS, Codes, Rules, check_named, judged, learn_rules
from transformer.data.cleaning.sample import Sample
from transformer.data.corpus import AnyCorpus, Corpus, Pair
from transformer.data.tally import Tally, whole_pairs
from transformer.errors import TransformerError
from transformer.terminal import progress

# Each reads well after a count.
WORDINGS = {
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
WARNING_SAMPLE_PAIRS, LEAST_PAIRS_TO_WARN = 1000, 500
MUCH_NOISE = 0.1


class Screen:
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

    def pairs_of(self, corpus: AnyCorpus, reading_rules: int, tally: Tally) -> Iterator[Pair]:
        if corpus not in self._verdicts:
            self._verdicts[corpus] = self._judge(corpus, reading_rules)
        verdicts, remarks = self._verdicts[corpus]
        tally.warnings += remarks
        # A file that has changed meanwhile is refused afterwards, by its checksum.
        for pair, verdict in zip(
            whole_pairs(corpus, reading_rules, tally), itertools.chain(verdicts, itertools.repeat(0)), strict=False
        ):
            if verdict:
                tally.skip(WORDINGS[REASONS[verdict - 1]])
            else:
                yield pair

    @functools.cached_property
    def _excluded(self) -> Excluded:
        return Excluded(*self._excluding)

    def _judge(self, corpus: AnyCorpus, reading_rules: int) -> tuple[bytes, list[str]]:
        excluded, verdicts = self._excluded, bytearray()
        rules = self._learn(corpus, reading_rules) if self.cleans(corpus) else None
        with progress("Cleaning", total=None) as show:
            for _, reasons in judged(whole_pairs(corpus, reading_rules, Tally()), rules, excluded):
                verdicts.extend(map(NUMBERS.__getitem__, reasons))
                show(len(verdicts))
        if all(verdicts):
            counts = ", ".join(f"{count:,} {WORDINGS[REASONS[each - 1]]}" for each, count in Counter(verdicts).items())
            raise TransformerError(f"{corpus.name}: no pair is left to train on. Skipped {counts}.")
        remarks = rules.remarks() if rules else []
        if rules and verdicts.count(0) < len(verdicts) / 2:
            remarks.append(
                f"most of the pairs were left out, in cleaning it as {rules.direction}. "
                "`transformer clean` shows examples."
            )
        return bytes(verdicts), remarks

    def _learn(self, corpus: AnyCorpus, reading_rules: int) -> Rules:
        sample, codes = Sample(SAMPLE_PAIRS), self._cleaned[corpus]
        for _ in sample.taking_from(whole_pairs(corpus, reading_rules, Tally())):
            pass
        rules = learn_rules(sample.pairs, codes)
        check_named(rules, sample.pairs, codes, corpus.name)
        return rules


def watched(corpus: AnyCorpus, pairs: Iterable[Pair], tally: Tally) -> Iterator[Pair]:
    """The same pairs. After the last, `tally` has a warning if a sample of them shows much noise."""
    sample = Sample(WARNING_SAMPLE_PAIRS)
    yield from sample.taking_from(pairs)
    total = sample.counts.total()
    if total < LEAST_PAIRS_TO_WARN or (isinstance(corpus, Corpus) and corpus.is_demo):
        return
    found: Counter[str] = Counter()
    for chunk in judged(sample.pairs, learn_rules(sample.pairs), Excluded()):
        for pair, reason in zip(*chunk, strict=True):
            found[reason] += 1
            found[reason or "duplicate"] += sample.counts[pair] - 1
    if (share := 1 - found.pop("", 0) / total) >= MUCH_NOISE:
        kinds = [f"{count / total:.0%} {WORDINGS[each]}" for each, count in found.most_common() if count > total / 100]
        tally.warnings.append(
            f"about {share:.0%} of the pairs look like noise ({', '.join(kinds)}). "
            "--clean leaves them out, and `transformer clean` lists them."
        )

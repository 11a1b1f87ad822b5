"""The quality and speed of keeping placeholders and of --glossary, beside decoding without them."""

import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sacrebleu
import tyro
from subject import T5_PREFIX, T5_SMALL

import transformer
from transformer.formats.detect import read_pairs
from transformer.formats.lines import read_lines
from transformer.text.placeholders import count_placeholders


@dataclass(frozen=True)
class Flags:
    strings: Path | None = None
    """Pairs of interface strings."""
    terms: Path | None = None
    """A folder with glossary.tsv, news.en and news.de."""
    model: str = T5_SMALL
    prefix: str = T5_PREFIX
    beam: int = 4
    repeats: int = 3
    """Timed rounds, after one that compiles. In each, both ways take one pass."""


def compared(
    model: transformer.Translator, lines: list[str], flags: Flags, *options: dict[str, Any]
) -> list[list[str]]:
    """The outputs under two sets of options: first without the feature, and then with it."""
    ways = [{"prefix": flags.prefix, "beam": flags.beam} | each for each in options]
    results = [model.translate_detailed(lines, **way) for way in ways]
    shares = []
    for _ in range(flags.repeats):
        seconds = []
        for way in ways:
            started = time.perf_counter()
            model.translate(lines, **way)
            seconds.append(time.perf_counter() - started)
        shares.append(seconds[0] / seconds[1])
    if shares:
        print(f"  {statistics.median(shares):.2f} ({min(shares):.2f}–{max(shares):.2f}) of the plain speed")
    for flag in ("guessed_span", "missing_term"):
        print(f"  {flag} on {sum(flag in each.flags for each in results[1])}")
    return [[each.text for each in result] for result in results]


def measure_strings(model: transformer.Translator, path: Path, flags: Flags) -> None:
    sources, references = map(list, zip(*read_pairs([str(path)]).rows, strict=True))
    print(f"{len(sources)} strings")
    both = compared(model, sources, flags, {"protect": False}, {})
    for name, outputs in zip(("plain", "protected"), both, strict=True):
        whole = sum(count_placeholders(a) == count_placeholders(b) for a, b in zip(sources, outputs, strict=True))
        print(f"  {name}: {whole} keep every span, chrF {sacrebleu.corpus_chrf(outputs, [references]).score:.1f}")


def measure_terms(model: transformer.Translator, folder: Path, flags: Flags) -> None:
    def holds(text: str, words: str) -> bool:
        return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text) is not None

    sources, references = (list(read_lines(str(folder / f"news.{language}"))) for language in ("en", "de"))
    glossary = folder / "glossary.tsv"
    entries = list(read_pairs([str(glossary)]).rows)
    due = [(line, wanted) for line, source in enumerate(sources) for term, wanted in entries if holds(source, term)]
    print(f"{len(sources)} lines with {len(due)} terms")
    both = compared(model, sources, flags, {}, {"glossary": glossary})
    for name, outputs in zip(("plain", "glossary"), both, strict=True):
        used = sum(holds(outputs[line], wanted) for line, wanted in due)
        print(f"  {name}: {used} used, BLEU {sacrebleu.corpus_bleu(outputs, [references]).score:.2f}")


def main(flags: Flags) -> None:
    model = transformer.load(flags.model)
    if flags.strings:
        measure_strings(model, flags.strings, flags)
    if flags.terms:
        measure_terms(model, flags.terms, flags)


if __name__ == "__main__":
    main(tyro.cli(Flags))

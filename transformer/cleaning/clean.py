"""`transformer clean`: reads a corpus, writes the kept and the rejected pairs, and reports on them."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from transformer.cleaning.filters import (
    REASONS,
    SAMPLE_PAIRS,
    FilteredChunk,
    Filters,
    PairSample,
    apply_filters,
    check_languages,
    fit_filters,
)
from transformer.cleaning.matching import ExcludedTexts
from transformer.data.corpus import Corpus, Pair
from transformer.errors import TransformerError, os_errors_for
from transformer.files import STDOUT, atomic_writer, check_output
from transformer.formats.base import Table
from transformer.formats.delimited import TsvWriter
from transformer.formats.detect import FORMATS, SPREADSHEETS, InputRows
from transformer.formats.lines import STDIN, display_name, is_stream
from transformer.settings import flag
from transformer.terminal import excerpt, note, plural, progress
from transformer.text.languages import validate_language

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator


EXAMPLES = 2

LANGUAGES = ("source_language", "target_language")


# What cleaning did, as a table or as JSON.


@dataclass
class Report:
    rules: Filters
    reasons: Sequence[str]  # Those that were looked for.
    counts: Counter[str] = field(default_factory=Counter)  # The pairs that are kept have the reason "".
    examples: dict[str, list[Pair]] = field(default_factory=dict)

    def add(self, pairs: Sequence[Pair], reasons: Sequence[str]) -> None:
        self.counts.update(reasons)
        for reason in set(reasons):
            if len(found := self.examples.setdefault(reason, [])) < EXAMPLES:
                found += [pair for pair, each in zip(pairs, reasons, strict=True) if each == reason]
                del found[EXAMPLES:]

    def as_json(self) -> dict[str, Any]:
        source, target, ratio = self.rules.source, self.rules.target, self.rules.ratio
        return {
            "read": self.counts.total(),
            "kept": self.counts[""],
            "rejected": self.counts.total() - self.counts[""],
            "reasons": {reason: self.counts[reason] for reason in self.reasons},
            "examples": {reason: self.examples.get(reason, []) for reason in self.reasons},
            "source_language": source.code,
            "source_script": source.script,
            "target_language": target.code,
            "target_script": target.script,
            "length_ratio": round(ratio.usual, 3) if ratio.is_fitted else None,
        }

    def as_table(self) -> str:
        """It shows kept pairs too, since the wrong columns may well pass every rule."""
        total, ratio = self.counts.total(), self.rules.ratio
        usual = f" A target is usually {ratio.usual:.2f} times as long as its source." if ratio.is_fitted else ""
        lines = [
            f"{self.rules.direction}.{usual}",
            "",
            f"{'':15}{'pairs':>11}{'share':>8}  examples",
        ]
        rows = {"read": total, **{reason: self.counts[reason] for reason in self.reasons}, "kept": self.counts[""]}
        examples = self.examples | {"kept": self.examples.get("", [])}
        for name, count in rows.items():
            first, *more = [" → ".join(map(excerpt, pair)) for pair in examples.get(name, [])] or [""]
            lines.append(f"{name:15}{count:>11,}{count / total:>8.1%}  {first}".rstrip())
            lines += [f"{'':36}{example}" for example in more]
        return "\n".join(lines)


def check_outputs(outputs: dict[str, str], inputs: Sequence[str]) -> None:
    """`outputs` are by their flags."""
    for option, name in outputs.items():
        path = Path(name)
        if name in (STDOUT, "/dev/stdout"):
            raise TransformerError(f"{option} must name a file, since standard output is for the report.")
        if path.is_dir() or not path.parent.is_dir():
            raise TransformerError(f"{name}: {option} must be a file in a folder that exists.")
        if path.suffix.lower() in {*FORMATS, *SPREADSHEETS} - {".tsv"}:
            raise TransformerError(f"{name}: {option} is written as TSV, and would be misread. Name it .tsv.")
        for read in inputs:
            check_output(name, read)
            check_output(os.path.realpath(name) + ".partial", read)
    files = [os.path.realpath(name) for name in outputs.values() if not is_stream(name)]
    if len({*files, *(name + ".partial" for name in files)}) < 2 * len(files):
        raise TransformerError(f"{' and '.join(outputs)} must be different files.")


@contextlib.contextmanager
def tsv_output(name: str) -> Iterator[TsvWriter]:
    """A file keeps its old contents until the new are whole. A pipe or a device is written as it is."""
    if is_stream(name):
        with os_errors_for(name), open(name, "wb") as stream:
            yield TsvWriter(stream, name)
        return
    with atomic_writer(Path(name).resolve()) as file:
        with contextlib.suppress(OSError):
            shutil.copymode(name, file.name)
        yield TsvWriter(file, name)


# Cleans a corpus into two files. It is read twice: once for a sample to learn from, and once to judge each pair.


def clean_file(
    corpus: Corpus,
    output: str,
    rejected: str | None,
    exclude: Sequence[str],
    task: Mapping[str, Any],
    load: Callable[[], "Translator"] | None,
) -> Report:
    """`task` has the languages and a model's prefix. `load` gives the model, if there is one."""
    name, inputs = " and ".join(map(display_name, corpus.paths)), [*corpus.paths, *exclude]
    check_outputs({"--output": output} | ({} if rejected is None else {"--rejected": rejected}), inputs)
    if inputs.count(STDIN) > 1:
        raise TransformerError("Standard input (-) can stand for only one file.")
    for setting in LANGUAGES:
        if task[setting] is not None:
            validate_language(task[setting], flag(setting))
    codes = task["source_language"], task["target_language"]
    excluded = ExcludedTexts(exclude, corpus.columns, corpus.encoding)

    sample = PairSample(SAMPLE_PAIRS)
    with _after_sampling(corpus, sample) as (pairs, count):
        if not sample.pairs:
            raise TransformerError(f"{name}: the corpus is empty. No pair has text on both sides.")
        rules = fit_filters(sample.pairs, codes)
        check_languages(rules, sample.pairs, codes, name)
        for remark in rules.remarks():
            note(f"Warning: {remark}")
        # A blank row is no pair.
        chunks = apply_filters((pair for pair in pairs if pair[0].strip() or pair[1].strip()), rules, excluded)
        reasons = [reason for reason in REASONS if excluded or reason != "excluded"]
        if load:
            from transformer.cleaning.alignment import MISALIGNED, PairScorer, flag_misaligned

            plausible = _kept(apply_filters(sample.pairs, rules, ExcludedTexts()))
            chunks = flag_misaligned(chunks, PairScorer(load(), task), plausible)
            reasons.append(MISALIGNED)
        report = Report(rules, reasons)
        _write(chunks, count, output, rejected or os.devnull, report)
    if report.counts[""] < report.counts.total() / 2:
        note("Warning: most of the pairs were rejected. Check the languages, and the examples of each reason.")
    return report


@contextlib.contextmanager
def _after_sampling(corpus: Corpus, sample: PairSample) -> Iterator[tuple[Iterator[Pair], int]]:
    """Fills the sample, and gives the rows and their number. A stream is kept in a temporary file meanwhile."""
    samples = [sample]

    def read() -> Table:
        table = corpus.read()
        return replace(table, rows=samples.pop().observe(table.rows)) if samples else table

    rows = InputRows(corpus.paths, read)
    with contextlib.ExitStack() as stack:
        if rows.count is None:
            with os_errors_for(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.TemporaryFile())
                count = sum(1 for row in rows.between() if copy.write(msgspec.json.encode(row) + b"\n"))
                copy.seek(0)
            again: Iterator[Pair] = map(msgspec.json.Decoder(Pair).decode, copy)
        else:
            again, count = rows.between(), rows.count
        for warning in rows.warnings():
            note(warning)
        yield again, count


def _kept(chunks: Iterable[FilteredChunk]) -> list[Pair]:
    return [pair for chunk in chunks for pair, reason in zip(*chunk, strict=True) if not reason]


def _write(chunks: Iterable[FilteredChunk], count: int, output: str, rejected: str, report: Report) -> None:
    with tsv_output(output) as good, tsv_output(rejected) as bad, progress("Cleaning", count) as show:
        for pairs, reasons in chunks:
            good.write(_kept([(pairs, reasons)]))
            bad.write([(*pair, reason) for pair, reason in zip(pairs, reasons, strict=True) if reason])
            report.add(pairs, reasons)
            show(report.counts.total())
    if mended := good.mended + bad.mended:
        note(f"Warning: TSV can't hold a tab or a line break, so in {plural(mended, 'pair')} they became spaces.")

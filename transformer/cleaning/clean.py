"""`transformer clean`: writes the kept and the rejected pairs of a corpus to two files, and reports on them.

The corpus is read twice: once to draw a sample that the filters are fitted to, and once to filter every pair.
"""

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

EXAMPLES_PER_REASON = 2
LANGUAGE_SETTINGS = ("source_language", "target_language")


@dataclass
class Report:
    """The counts and examples for each reason, as a table or as JSON."""

    filters: Filters
    reasons: Sequence[str]  # These are the reasons that were checked.
    counts: Counter[str] = field(default_factory=Counter)  # The pairs that are kept have the reason "".
    examples: dict[str, list[Pair]] = field(default_factory=dict)

    def add(self, pairs: Sequence[Pair], reasons: Sequence[str]) -> None:
        self.counts.update(reasons)
        for reason in set(reasons):
            if len(examples := self.examples.setdefault(reason, [])) < EXAMPLES_PER_REASON:
                examples += [pair for pair, each in zip(pairs, reasons, strict=True) if each == reason]
                del examples[EXAMPLES_PER_REASON:]

    def as_json(self) -> dict[str, Any]:
        source, target, ratio = self.filters.source, self.filters.target, self.filters.ratio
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
        """Kept pairs are shown too, since the wrong columns can pass every filter."""
        total, ratio = self.counts.total(), self.filters.ratio
        ratio_note = f" A target is usually {ratio.usual:.2f} times as long as its source." if ratio.is_fitted else ""
        lines = [
            f"{self.filters.direction}.{ratio_note}",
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


def clean_file(
    corpus: Corpus,
    output: str,
    rejected: str | None,
    exclude: Sequence[str],
    prompt: Mapping[str, Any],
    load: Callable[[], "Translator"] | None,
) -> Report:
    """Clean a corpus. `prompt` holds the languages and a model's prefix, and `load` loads the model, if any."""
    name, inputs = " and ".join(map(display_name, corpus.paths)), [*corpus.paths, *exclude]
    _check_outputs({"--output": output} | ({} if rejected is None else {"--rejected": rejected}), inputs)
    if inputs.count(STDIN) > 1:
        raise TransformerError("Standard input (-) can be used for only one file.")
    for setting in LANGUAGE_SETTINGS:
        if prompt[setting] is not None:
            validate_language(prompt[setting], flag(setting))
    codes = prompt["source_language"], prompt["target_language"]
    excluded = ExcludedTexts(exclude, corpus.columns, corpus.encoding)

    sample = PairSample(SAMPLE_PAIRS)
    with _sample_and_reread(corpus, sample) as (pairs, count):
        if not sample.pairs:
            raise TransformerError(f"{name}: the corpus is empty. No pair has text on both sides.")
        filters = fit_filters(sample.pairs, codes)
        check_languages(filters, sample.pairs, codes, name)
        for warning in filters.notes():
            note(f"Warning: {warning}")
        # A blank row is not counted as a pair.
        chunks = apply_filters((pair for pair in pairs if pair[0].strip() or pair[1].strip()), filters, excluded)
        reasons = [reason for reason in REASONS if excluded or reason != "excluded"]
        if load:
            from transformer.cleaning.alignment import MISALIGNED, PairScorer, flag_misaligned

            plausible = _kept_pairs(apply_filters(sample.pairs, filters, ExcludedTexts()))
            chunks = flag_misaligned(chunks, PairScorer(load(), prompt), plausible)
            reasons.append(MISALIGNED)
        report = Report(filters, reasons)
        _write_outputs(chunks, count, output, rejected or os.devnull, report)
    if report.counts[""] < report.counts.total() / 2:
        note("Warning: most of the pairs were rejected. Check the languages, and the examples of each reason.")
    return report


def _check_outputs(outputs: dict[str, str], inputs: Sequence[str]) -> None:
    """`outputs` maps each flag to the file that it names."""
    for option, name in outputs.items():
        path = Path(name)
        if name in (STDOUT, "/dev/stdout"):
            raise TransformerError(f"{option} must name a file, since standard output is for the report.")
        if path.is_dir() or not path.parent.is_dir():
            raise TransformerError(f"{name}: {option} must be a file in a folder that exists.")
        if path.suffix.lower() in {*FORMATS, *SPREADSHEETS} - {".tsv"}:
            raise TransformerError(f"{name}: {option} is written as TSV, and would be misread. Name it .tsv.")
        for input_path in inputs:
            check_output(name, input_path)
            check_output(os.path.realpath(name) + ".partial", input_path)
    files = [os.path.realpath(name) for name in outputs.values() if not is_stream(name)]
    if len({*files, *(name + ".partial" for name in files)}) < 2 * len(files):
        raise TransformerError(f"{' and '.join(outputs)} must be different files.")


@contextlib.contextmanager
def _sample_and_reread(corpus: Corpus, sample: PairSample) -> Iterator[tuple[Iterator[Pair], int]]:
    """Fill the sample, then yield a second pass and the number of rows. A stream is copied to a temporary file."""
    samples = [sample]  # Only the first pass feeds the sample.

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
            second_pass: Iterator[Pair] = map(msgspec.json.Decoder(Pair).decode, copy)
        else:
            second_pass, count = rows.between(), rows.count
        for warning in rows.warnings():
            note(warning)
        yield second_pass, count


def _kept_pairs(chunks: Iterable[FilteredChunk]) -> list[Pair]:
    return [pair for chunk in chunks for pair, reason in zip(*chunk, strict=True) if not reason]


def _write_outputs(chunks: Iterable[FilteredChunk], count: int, output: str, rejected: str, report: Report) -> None:
    with _open_tsv(output) as kept_file, _open_tsv(rejected) as rejected_file, progress("Cleaning", count) as show:
        for pairs, reasons in chunks:
            kept_file.write(_kept_pairs([(pairs, reasons)]))
            rejected_file.write([(*pair, reason) for pair, reason in zip(pairs, reasons, strict=True) if reason])
            report.add(pairs, reasons)
            show(report.counts.total())
    if altered := kept_file.altered_rows + rejected_file.altered_rows:
        note(f"Warning: TSV can't hold a tab or a line break, so in {plural(altered, 'pair')} they became spaces.")


@contextlib.contextmanager
def _open_tsv(name: str) -> Iterator[TsvWriter]:
    """A file is replaced atomically, and keeps its permissions. A pipe or a device is written directly."""
    if is_stream(name):
        with os_errors_for(name), open(name, "wb") as stream:
            yield TsvWriter(stream, name)
        return
    with atomic_writer(Path(name).resolve()) as file:
        with contextlib.suppress(OSError):
            shutil.copymode(name, file.name)
        yield TsvWriter(file, name)

"""`transformer clean`: writes the kept and the rejected pairs of a corpus to two files, and reports on them.

The corpus is read twice: once to draw a sample that the filters are fitted to, and once to filter every pair.
"""

import contextlib
import functools
import itertools
import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from transformer.cleaning.filters import (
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
from transformer.data.layout import DataFiles, held_out_files
from transformer.errors import TransformerError, os_errors_for
from transformer.files import STDOUT, lock_output
from transformer.formats.base import Table
from transformer.formats.corpus_writer import CorpusRow, CorpusWriter, corpus_format, open_corpus_writer
from transformer.formats.detect import InputRows
from transformer.formats.json import to_json
from transformer.formats.lines import STDIN, InputFile, is_stream
from transformer.formats.shards import read_shards
from transformer.formats.writers import check_destination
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
    skip: Collection[str] = (),
) -> Report:
    """Clean a corpus. `prompt` holds the languages and a model's prefix, and `load` loads the model, if any."""
    outputs = {"--output": output} | ({} if rejected is None else {"--rejected": rejected})
    if [*corpus.paths, *exclude].count(STDIN) > 1:
        raise TransformerError("Standard input (-) can be used for only one file.")
    for setting in LANGUAGE_SETTINGS:
        if prompt[setting] is not None:
            validate_language(prompt[setting], flag(setting))
    codes = prompt["source_language"], prompt["target_language"]
    name, sample, data = corpus.name, PairSample(SAMPLE_PAIRS), corpus.find_files()
    is_aligned = len(data.shards[0]) == 2
    if corpus.columns and is_aligned:
        raise TransformerError("--columns can't go with two aligned files: the first is the source.")
    _check_outputs(outputs, [*data.files, *data.left_out, *held_out_files(exclude)])
    for line in data.describe():
        note(line)
    with contextlib.ExitStack() as stack:
        for path in outputs.values():
            stack.enter_context(lock_output(path))
        excluded = ExcludedTexts(exclude, corpus.columns, corpus.encoding)
        rows, count, names = stack.enter_context(_sample_and_reread(corpus, data, sample))
        if not sample.pairs:
            raise TransformerError(f"{name}: the corpus is empty. No pair has text on both sides.")
        filters = fit_filters(sample.pairs, codes, skip)
        check_languages(filters, sample.pairs, codes, name)
        for warning in filters.notes():
            note(f"Warning: {warning}")
        waiting: deque[CorpusRow] = deque()
        chunks = apply_filters(_nonblank_pairs(rows, waiting), filters, excluded)
        reasons = [reason for reason in filters.reasons if excluded or reason != "excluded"]
        if load:
            from transformer.cleaning.alignment import MISALIGNED, PairScorer, flag_misaligned

            plausible = _kept_pairs(apply_filters(sample.pairs, filters, ExcludedTexts()))
            chunks = flag_misaligned(chunks, PairScorer(load(), prompt), plausible)
            reasons.append(MISALIGNED)
        report = Report(filters, reasons)
        sources = [] if is_aligned else list(map(InputFile, data.files))
        writers = [
            stack.enter_context(open_corpus_writer(path, sources, names, bool(corpus.columns), option == "--rejected"))
            for option, path in outputs.items()
        ]
        _write_outputs(chunks, waiting, count, writers, report)
    if report.counts[""] < report.counts.total() / 2:
        note("Warning: most of the pairs were rejected. Check the languages, and the examples of each reason.")
    return report


def _check_outputs(outputs: dict[str, str], inputs: Sequence[str]) -> None:
    """`outputs` maps each flag to the file that it names."""
    for option, name in outputs.items():
        if name in (STDOUT, "/dev/stdout"):
            raise TransformerError(f"{option} must name a file, since standard output is for the report.")
        for input_path in inputs:
            check_destination(name, input_path, option)
        corpus_format(name)
    files = [os.path.realpath(name) for name in outputs.values() if not is_stream(name)]
    if len(set(files)) < len(files):
        raise TransformerError(f"{' and '.join(outputs)} must be different files.")


@contextlib.contextmanager
def _sample_and_reread(
    corpus: Corpus, data: DataFiles, sample: PairSample
) -> Iterator[tuple[Iterator[CorpusRow], int, tuple[str, ...] | None]]:
    """Fill the sample. Then yield a second pass, the number of rows and the names of the two columns.

    A stream is copied to a temporary file.
    """
    is_read_once, tables = any(map(is_stream, corpus.paths)), list[Table]()

    def read() -> Table:
        needs_records = is_read_once or bool(tables)
        table = read_shards(data.shards, functools.partial(corpus.read_shard, whole_records=needs_records))
        rows: Iterator[Any] = table.with_records() if needs_records else zip(table.rows, itertools.repeat(None))
        if not tables:  # Only the first pass feeds the sample.
            rows, copy = itertools.tee(rows)
            rows = (row for _, row in zip(sample.observe(pair for pair, _ in copy), rows, strict=True))
        tables.append(table)
        return replace(table, rows=rows)

    rows: InputRows[Any] = InputRows(data.files, read, contents=lambda row: row[0])
    with contextlib.ExitStack() as stack:
        if rows.count is None:
            with os_errors_for(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.TemporaryFile())
                count = sum(1 for row in rows.between() if copy.write(to_json(row).encode() + b"\n"))
                copy.seek(0)
            second_pass = ((tuple(pair), record) for pair, record in map(json.loads, copy))
        else:
            second_pass, count = rows.between(), rows.count  # type: ignore[assignment]
        for warning in rows.warnings():
            note(warning)
        yield ((index, *row) for index, row in enumerate(second_pass)), count, tables[0].names


def _nonblank_pairs(rows: Iterator[CorpusRow], waiting: deque[CorpusRow]) -> Iterator[Pair]:
    """A blank row is not counted as a pair. The others wait until the filters have judged their pairs."""
    for row in rows:
        if row[1][0].strip() or row[1][1].strip():
            waiting.append(row)
            yield row[1]


def _kept_pairs(chunks: Iterable[FilteredChunk]) -> list[Pair]:
    return [pair for chunk in chunks for pair, reason in zip(*chunk, strict=True) if not reason]


def _write_outputs(
    chunks: Iterable[FilteredChunk], waiting: deque[CorpusRow], count: int, writers: list[CorpusWriter], report: Report
) -> None:
    """The first writer takes the pairs that are kept, and any second one the others."""
    with progress("Cleaning", count) as show:
        for pairs, reasons in chunks:
            judged = [(waiting.popleft(), reason) for reason in reasons]
            for is_rejected, writer in enumerate(writers):
                writer.write([each for each in judged if bool(each[1]) == is_rejected])
            report.add(pairs, reasons)
            show(report.counts.total())
    for writer in writers:
        writer.finish()  # A full disk must be noticed before either output replaces its old file.
    if altered := sum(writer.altered_rows for writer in writers):
        note(f"Warning: TSV can't hold a tab or a line break, so in {plural(altered, 'pair')} they became spaces.")

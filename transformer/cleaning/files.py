"""Cleans a corpus into two files. It is read twice: once for a sample to learn from, and once to judge each pair."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from transformer.cleaning.outputs import check_outputs, tsv_output
from transformer.cleaning.report import Report
from transformer.data.cleaning.excluding import Excluded
from transformer.data.cleaning.rules import REASONS, SAMPLE_PAIRS, Judged, check_named, judged, learn_rules
from transformer.data.cleaning.sample import Sample
from transformer.data.corpus import Corpus, Pair
from transformer.data.formats.columns import Table
from transformer.data.formats.wording import counted
from transformer.data.lines import STDIN, display_name
from transformer.data.rereading import InputRows
from transformer.errors import TransformerError, naming
from transformer.settings import flag
from transformer.terminal import note, progress
from transformer.text.language_codes import checked_code

if TYPE_CHECKING:
    from transformer.decoding.ready import ReadyModel

LANGUAGES = ("source_language", "target_language")


def clean_file(
    corpus: Corpus,
    output: str,
    rejected: str | None,
    exclude: Sequence[str],
    task: Mapping[str, Any],
    load: Callable[[], "ReadyModel"] | None,
) -> Report:
    """`task` has the languages and a model's prefix. `load` gives the model, if there is one."""
    name, inputs = " and ".join(map(display_name, corpus.paths)), [*corpus.paths, *exclude]
    check_outputs({"--output": output} | ({} if rejected is None else {"--rejected": rejected}), inputs)
    if inputs.count(STDIN) > 1:
        raise TransformerError("Standard input (-) can stand for only one file.")
    for setting in LANGUAGES:
        if task[setting] is not None:
            checked_code(task[setting], flag(setting))
    codes = task["source_language"], task["target_language"]
    excluded = Excluded(exclude, corpus.columns, corpus.encoding)

    sample = Sample(SAMPLE_PAIRS)
    with _after_sampling(corpus, sample) as (pairs, count):
        if not sample.pairs:
            raise TransformerError(f"{name}: the corpus is empty. No pair has text on both sides.")
        rules = learn_rules(sample.pairs, codes)
        check_named(rules, sample.pairs, codes, name)
        for remark in rules.remarks():
            note(f"Warning: {remark}")
        # A blank row is no pair.
        chunks = judged((pair for pair in pairs if pair[0].strip() or pair[1].strip()), rules, excluded)
        reasons = [reason for reason in REASONS if excluded or reason != "excluded"]
        if load:
            from transformer.cleaning.misalignment import MISALIGNED, Scorer, with_misaligned

            plausible = _kept(judged(sample.pairs, rules, Excluded()))
            chunks = with_misaligned(chunks, Scorer(load(), task), plausible)
            reasons.append(MISALIGNED)
        report = Report(rules, reasons)
        _write(chunks, count, output, rejected or os.devnull, report)
    if report.counts[""] < report.counts.total() / 2:
        note("Warning: most of the pairs were rejected. Check the languages, and the examples of each reason.")
    return report


@contextlib.contextmanager
def _after_sampling(corpus: Corpus, sample: Sample) -> Iterator[tuple[Iterator[Pair], int]]:
    """Fills the sample, and gives the rows and their number. A stream is kept in a temporary file meanwhile."""
    samples = [sample]

    def read() -> Table:
        table = corpus.read()
        return replace(table, rows=samples.pop().taking_from(table.rows)) if samples else table

    rows = InputRows(corpus.paths, read)
    with contextlib.ExitStack() as stack:
        if rows.count is None:
            with naming(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.TemporaryFile())
                count = sum(1 for row in rows.between() if copy.write(msgspec.json.encode(row) + b"\n"))
                copy.seek(0)
            again: Iterator[Pair] = map(msgspec.json.Decoder(Pair).decode, copy)
        else:
            again, count = rows.between(), rows.count
        for warning in rows.warnings():
            note(warning)
        yield again, count


def _kept(chunks: Iterable[Judged]) -> list[Pair]:
    return [pair for chunk in chunks for pair, reason in zip(*chunk, strict=True) if not reason]


def _write(chunks: Iterable[Judged], count: int, output: str, rejected: str, report: Report) -> None:
    with tsv_output(output) as good, tsv_output(rejected) as bad, progress("Cleaning", count) as show:
        for pairs, reasons in chunks:
            good.write(_kept([(pairs, reasons)]))
            bad.write([(*pair, reason) for pair, reason in zip(pairs, reasons, strict=True) if reason])
            report.add(pairs, reasons)
            show(report.counts.total())
    if mended := good.mended + bad.mended:
        note(f"Warning: TSV can't hold a tab or a line break, so in {counted(mended, 'pair')} they became spaces.")

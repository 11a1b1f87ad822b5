"""Reads a test set, and scores a file of pairs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer.data.formats.columns import Table
from transformer.data.readers import aligned, is_table, read_column, read_pairs
from transformer.data.rereading import InputRows
from transformer.data.store import TokenStore
from transformer.data.streams import chunked
from transformer.decoding.files.output import check_output, open_output
from transformer.decoding.files.summary import FlagCounts
from transformer.decoding.lengths import most_tokens
from transformer.decoding.options import WINDOW_LINES
from transformer.errors import TransformerError
from transformer.evaluation.metrics import References
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.ready import ReadyModel

SUBTITLE_TIMES = re.compile(r"\s*[\d:.,]+ --> [\d:.,]+")
IN_TAGS = re.compile(r"\s*<[A-Za-z].*>\s*")


class EvaluationSet(NamedTuple):
    lines: list[str]  # Sources, or ready-made output.
    references: References
    baseline: list[str] | None


def read_test_set(
    path: str,
    references: Sequence[str],
    columns: Sequence[str] | None,
    encoding: str | None,
    baseline: str | None = None,
    holds_output: bool = False,
) -> EvaluationSet:
    """Without references, `path` is a file of pairs. If it `holds_output`, the baseline is read as it is."""
    # Where a table stands for one side, it is the source's column, or for a translation the target's.
    source, target = (columns[0], columns[-1]) if columns else (None, "2")

    def read_side(name: str, column: str | None) -> Table:
        return read_column(name, column if is_table(name) else None, encoding)

    paths = [path, *references]
    if references:
        tables = [read_side(path, source), *(read_side(name, target) for name in references)]
        rows = list(aligned(paths, [(text for (text,) in table.rows) for table in tables]))
    else:
        tables = [read_pairs([path], columns, encoding)]
        rows = list(tables[0].rows)
    outputs = None
    if baseline is not None:
        paths, tables = [*paths, baseline], [*tables, read_side(baseline, source if holds_output else target)]
        both = aligned([path, baseline], [("".join(row) for row in rows), (text for (text,) in tables[-1].rows)])
        outputs = [output for _, output in both]
    for name, table in zip(paths, tables, strict=True):
        for remark in table.remarks(name):
            note(remark)
    kept = [place for place, row in enumerate(rows) if any(map(str.strip, row[1:]))]
    if not kept:
        raise TransformerError(f"{path}: has no lines with a reference to evaluate.")
    if unreferenced := sum(1 for row in rows if row[0].strip() and not any(map(str.strip, row[1:]))):
        note(f"Warning: left out {unreferenced:,} of {len(rows):,} lines, whose references are all blank.")
    lines, *translations = zip(*(rows[place] for place in kept), strict=True)
    for name, texts in zip(references or [path], translations, strict=True):
        _check_for_markup(name, texts)
    present = [[text if text.strip() else None for text in each] for each in translations]
    return EvaluationSet(list(lines), present, None if outputs is None else [outputs[place] for place in kept])


def _check_for_markup(name: str, references: Sequence[str]) -> None:
    """Markup that every output shares with its reference earns BLEU, whatever the text."""
    if sum(1 for text in references if SUBTITLE_TIMES.match(text)) > len(references) / 10:
        raise TransformerError(f"{name}: holds subtitles, whose times would be scored too. Give their text alone.")
    if sum(1 for text in references if IN_TAGS.fullmatch(text)) > len(references) / 2:
        note(f"Warning: {name}: most lines are wrapped in tags, which count as text and make the scores too high.")


def score_file(
    paths: Sequence[str],
    read: Callable[[], Table],
    output: str,
    form: str,
    task: Mapping[str, Any],
    load: Callable[[], "ReadyModel"],
) -> None:
    """Files are read through before the model is loaded, so that their faults are found at once."""
    for path in paths:
        check_output(output, path)
    pairs = InputRows(paths, read)
    results = _scores(load(), pairs.between(), task)
    flags, number = FlagCounts(), 0
    with open_output(output) as opened:
        opened.cut(0)
        for number, result in enumerate(results, 1):
            plain = "nan" if result["score"] is None else f"{result['score']:.6f}"
            opened.write((json.dumps(result) if form == "jsonl" else plain).encode() + b"\n")
            flags.add(number, result["flags"])
    note("\n".join([*pairs.warnings(), f"{number:,} pair{'s' * (number != 1)}. {flags}"]))


def _scores(model: "ReadyModel", pairs: Iterable[tuple[str, ...]], task: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    from transformer.inference.scoring import score_pairs

    tokenizer, request = model.tokenizer, model.request(task)

    def results() -> Iterator[dict[str, Any]]:
        for window in chunked(pairs, WINDOW_LINES):
            sources = request.source_ids([source for source, _ in window])
            targets = request.target_ids([target for _, target in window])
            found = [
                _unscored(pair, source, target, tokenizer.unknown_id, most_tokens(model.config))
                for pair, source, target in zip(window, sources, targets, strict=True)
            ]
            fit = [place for place, result in enumerate(found) if not {"empty", "too_long"} & set(result["flags"])]
            store = TokenStore.of([sources[place] for place in fit], [targets[place] for place in fit])
            for place, score in zip(fit, score_pairs(model.for_measuring, store).tolist(), strict=True):
                found[place]["score"] = score
            yield from found

    return results()


def _unscored(
    pair: tuple[str, ...], source: list[int], target: list[int], unknown: int | None, limit: int
) -> dict[str, Any]:
    flags = {
        "empty": not all(map(str.strip, pair)),
        "too_long": max(len(source), len(target)) > limit,
        "unknown_tokens": unknown in source + target,
    }
    raised = [name for name, is_raised in flags.items() if is_raised]
    return {"score": None, "input_tokens": len(source), "output_tokens": len(target), "flags": raised}

"""Reads a test set, and computes BLEU and chrF with sacreBLEU."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from sacrebleu.metrics import BLEU, CHRF

from transformer.errors import TransformerError, first_line
from transformer.formats.base import Table
from transformer.formats.detect import is_table, read_column, read_pairs, zip_aligned
from transformer.terminal import note
from transformer.text.languages import detect_writing_system, parse_language, script_writing_system

BOOTSTRAP_SAMPLES = 1000
BLEU_TOKENIZERS = {"spaced": "13a", "chinese": "zh", "unspaced": "char"}  # The keys are writing systems.
SUBTITLE_TIMES = re.compile(r"\s*[\d:.,]+ --> [\d:.,]+")
WRAPPED_IN_TAGS = re.compile(r"\s*<[A-Za-z].*>\s*")

# There is one list of lines for each reference translation, with None where that reference lacks the line.
References = Sequence[Sequence[str | None]]


class EvaluationSet(NamedTuple):
    lines: list[str]  # These are sources to translate, or output that is already translated.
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
    """Read the lines that have a reference. Without `references`, `path` is a file of pairs.

    `holds_output` says that `path` holds translations and not sources. The baseline then uses the same column.
    """
    # If one side is given as a table, sources come from the first of `columns` and translations from the last.
    source, target = (columns[0], columns[-1]) if columns else (None, "2")

    def read_side(name: str, column: str | None) -> Table:
        return read_column(name, column if is_table(name) else None, encoding)

    paths = [path, *references]
    if references:
        tables = [read_side(path, source), *(read_side(name, target) for name in references)]
        rows = list(zip_aligned(paths, [(text for (text,) in table.rows) for table in tables]))
    else:
        tables = [read_pairs([path], columns, encoding)]
        rows = list(tables[0].rows)
    outputs = None
    if baseline is not None:
        paths, tables = [*paths, baseline], [*tables, read_side(baseline, source if holds_output else target)]
        with_baseline = zip_aligned(
            [path, baseline], [("".join(row) for row in rows), (text for (text,) in tables[-1].rows)]
        )
        outputs = [output for _, output in with_baseline]
    for name, table in zip(paths, tables, strict=True):
        for message in table.notes(name):
            note(message)
    referenced = [index for index, row in enumerate(rows) if any(map(str.strip, row[1:]))]
    if not referenced:
        raise TransformerError(f"{path}: has no lines with a reference to evaluate.")
    if unreferenced := sum(1 for row in rows if row[0].strip() and not any(map(str.strip, row[1:]))):
        note(f"Warning: left out {unreferenced:,} of {len(rows):,} lines, whose references are all blank.")
    lines, *translations = zip(*(rows[index] for index in referenced), strict=True)
    for name, texts in zip(references or [path], translations, strict=True):
        _check_for_markup(name, texts)
    present = [[text if text.strip() else None for text in each] for each in translations]
    return EvaluationSet(list(lines), present, None if outputs is None else [outputs[index] for index in referenced])


def _check_for_markup(name: str, references: Sequence[str]) -> None:
    """Markup that every output shares with its reference would raise BLEU, however bad the text is."""
    if sum(1 for text in references if SUBTITLE_TIMES.match(text)) > len(references) / 10:
        raise TransformerError(f"{name}: holds subtitles, whose times would be scored too. Give their text alone.")
    if sum(1 for text in references if WRAPPED_IN_TAGS.fullmatch(text)) > len(references) / 2:
        note(f"Warning: {name}: most lines are wrapped in tags, which count as text and make the scores too high.")


def bleu_metric(references: References, tokenize: str = "auto", language: str | None = None) -> BLEU:
    """Build the BLEU metric. "auto" picks the tokenizer from `language`, or else from the references' text."""
    if tokenize == "auto":
        parsed = parse_language(language) if language else None
        texts = filter(None, itertools.chain(*references))
        tokenize = BLEU_TOKENIZERS[
            script_writing_system(parsed.effective_script)
            if parsed and parsed.effective_script
            else detect_writing_system(texts)
        ]
    try:
        return BLEU(tokenize=tokenize, force=tokenize == "none")
    except (ImportError, RuntimeError) as error:
        raise TransformerError(f"sacreBLEU's {tokenize} tokeniser can't be used: {first_line(error)}") from error


def corpus_scores(outputs: Sequence[str], references: References, bleu: BLEU, confidence: bool) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for name, metric in (("bleu", bleu), ("chrf", CHRF())):
        samples = BOOTSTRAP_SAMPLES if confidence else 1
        result = metric.corpus_score(outputs, references, samples)  # type: ignore[arg-type]
        scores[name] = result.score
        scores["signature" if name == "bleu" else "chrf_signature"] = str(metric.get_signature())
        if confidence:
            # sacreBLEU offers these two numbers only as private fields, or rounded in a string.
            scores[f"{name}_confidence"] = {"mean": float(result._mean), "plus_minus": float(result._ci)}  # noqa: SLF001
    return scores


def compare_systems(
    outputs: Sequence[str], baseline: Sequence[str], references: References, bleu: BLEU, confidence: bool
) -> dict[str, Any]:
    """Score both systems, with p-values for their differences from the paired bootstrap test (Koehn, 2004)."""
    from sacrebleu.significance import PairedTest  # It imports multiprocessing, which nothing else needs.

    scores: dict[str, Any] = {}
    systems = [("baseline", baseline), ("system", outputs)]
    for name, metric in (("bleu", bleu), ("chrf", CHRF())):
        test = PairedTest(systems, {name: metric}, references, "bs", BOOTSTRAP_SAMPLES)  # type: ignore[arg-type]
        signatures, results = test()
        ((title, signature),) = signatures.items()
        baseline_result, system_result = cast("list[Any]", results[title])
        for key, result in ((name, system_result), (f"baseline_{name}", baseline_result)):
            scores[key] = result.score
            if confidence:
                scores[f"{key}_confidence"] = {"mean": float(result.mean), "plus_minus": float(result.ci)}
        scores["signature" if name == "bleu" else "chrf_signature"] = str(signature)
        # sacreBLEU counts only samples with a strictly larger difference, so identical systems would get its lowest p.
        scores[f"{name}_p_value"] = 1.0 if system_result.score == baseline_result.score else system_result.p_value
    return scores


def format_scores(scores: dict[str, Any]) -> str:

    def with_interval(key: str) -> str:
        interval = scores.get(f"{key}_confidence")
        return f"{scores[key]:.2f}" + (f" ± {interval['plus_minus']:.2f}" if interval else "")

    lines = []
    for name, key, signature in (("BLEU", "bleu", "signature"), ("chrF", "chrf", "chrf_signature")):
        p_value = scores.get(f"{key}_p_value")
        baseline = "" if p_value is None else f"  baseline {with_interval(f'baseline_{key}')}  p = {p_value:.3f}"
        lines.append(f"{name} {with_interval(key)}{baseline}  {scores[signature]}")
    return "\n".join(lines)

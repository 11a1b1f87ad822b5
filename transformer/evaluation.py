"""Computes BLEU and chrF with sacreBLEU, ROUGE with rouge-score, and exact match."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from transformer.errors import TransformerError, first_line
from transformer.text.languages import LETTER, UNSPACED, detect_writing_system, parse_language, script_writing_system

# Every task keeps BLEU and chrF, so that runs can be compared whatever their tasks.
DEFAULT_METRICS = {
    "translate": ("bleu", "chrf"),
    "summarize": ("rouge", "bleu", "chrf"),
    "generate": ("rouge", "exact", "bleu", "chrf"),
}
SCORE_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "exact": "exact match",
}
SIGNATURE_KEYS = {"bleu": "signature", "chrf": "chrf_signature"}
BOOTSTRAP_SAMPLES, BOOTSTRAP_SEED = 1000, 12345  # These are sacreBLEU's.
BLEU_TOKENIZERS = {"spaced": "13a", "chinese": "zh", "unspaced": "char"}  # The keys are writing systems.

# There is one list of lines for each reference translation, with None where that reference lacks the line.
References = Sequence[Sequence[str | None]]
# It takes an output and its references, and returns named scores from 0 to 1.
LineMetric = Callable[[str, Sequence[str]], dict[str, float]]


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


def compute_scores(
    metrics: Iterable[str],
    outputs: Sequence[str],
    references: References,
    bleu: BLEU,
    confidence: bool = False,
    baseline: Sequence[str] | None = None,
) -> dict[str, Any]:
    """With a baseline, score it too, and add p-values from the paired bootstrap test (Koehn, 2004)."""
    scores: dict[str, Any] = {}
    for name in metrics:
        if name in LINE_METRICS:
            scores |= _mean_scores(LINE_METRICS[name], outputs, references, confidence, baseline)
        elif baseline is None:
            scores |= _corpus_score(name, bleu if name == "bleu" else CHRF(), outputs, references, confidence)
        else:
            scores |= _paired_scores(
                name, bleu if name == "bleu" else CHRF(), outputs, references, confidence, baseline
            )
    return scores


def _corpus_score(
    name: str, metric: BLEU | CHRF, outputs: Sequence[str], references: References, confidence: bool
) -> dict[str, Any]:
    result = metric.corpus_score(outputs, references, BOOTSTRAP_SAMPLES if confidence else 1)  # type: ignore[arg-type]
    scores = {name: result.score, SIGNATURE_KEYS[name]: str(metric.get_signature())}
    if confidence:
        # sacreBLEU offers these two numbers only as private fields, or rounded in a string.
        scores[f"{name}_confidence"] = _interval(result._mean, result._ci)  # noqa: SLF001
    return scores


def _paired_scores(
    name: str,
    metric: BLEU | CHRF,
    outputs: Sequence[str],
    references: References,
    confidence: bool,
    baseline: Sequence[str],
) -> dict[str, Any]:
    from sacrebleu.significance import PairedTest  # It imports multiprocessing, which nothing else needs.

    systems = [("baseline", baseline), ("system", outputs)]
    signatures, results = PairedTest(systems, {name: metric}, references, "bs", BOOTSTRAP_SAMPLES)()  # type: ignore[arg-type]
    ((title, signature),) = signatures.items()
    baseline_result, system_result = cast("list[Any]", results[title])
    scores: dict[str, Any] = {}
    for key, result in ((name, system_result), (f"baseline_{name}", baseline_result)):
        scores[key] = result.score
        if confidence:
            scores[f"{key}_confidence"] = _interval(result.mean, result.ci)
    # sacreBLEU counts only samples with a strictly larger difference, so identical systems would get its lowest p.
    p_value = 1.0 if system_result.score == baseline_result.score else system_result.p_value
    return scores | {SIGNATURE_KEYS[name]: str(signature), f"{name}_p_value": p_value}


def _mean_scores(
    metric: LineMetric, outputs: Sequence[str], references: References, confidence: bool, baseline: Sequence[str] | None
) -> dict[str, Any]:
    """Average a metric over the lines. Intervals and p-values are found as sacreBLEU finds those of BLEU."""
    from sacrebleu.significance import estimate_ci

    by_line = [[text for text in texts if text is not None] for texts in zip(*references, strict=True)]
    values: dict[str, list[float]] = {}
    for label, texts in (("", outputs), ("baseline_", baseline or ())):
        for line_scores in map(metric, texts, by_line):
            for name, score in line_scores.items():
                values.setdefault(label + name, []).append(100 * score)
    table = np.array(list(values.values()))
    scores: dict[str, Any] = dict(zip(values, table.mean(1).tolist(), strict=True))
    if not confidence and baseline is None:
        return scores
    random = np.random.default_rng(BOOTSTRAP_SEED)
    means = [table[:, random.choice(len(outputs), len(outputs))].mean(1) for _ in range(BOOTSTRAP_SAMPLES)]
    samples = dict(zip(values, np.transpose(means), strict=True))
    for key in values:
        if confidence:
            scores[f"{key}_confidence"] = _interval(*estimate_ci(samples[key]))
        if (other := f"baseline_{key}") in values:
            difference, differences = abs(scores[key] - scores[other]), abs(samples[key] - samples[other])
            larger = np.sum(differences - differences.mean() > difference)
            scores[f"{key}_p_value"] = float(larger + 1) / (BOOTSTRAP_SAMPLES + 1) if difference else 1.0
    return scores


def _interval(mean: float, plus_minus: float) -> dict[str, float]:
    return {"mean": float(mean), "plus_minus": float(plus_minus)}


class RougeTokenizer:
    """rouge-score's own tokeniser drops all but ASCII letters and digits. On ASCII text, this one is the same."""

    # In a script without spaces, each character is a token, together with its marks.
    _TOKEN = regex.compile(rf"[[{UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?!\p{{M}}){LETTER}+", regex.V1)

    def tokenize(self, text: str) -> list[str]:
        return self._TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


def _rouge(output: str, references: Sequence[str]) -> dict[str, float]:
    """The F1 of each kind of ROUGE, against the reference that suits it best."""
    from rouge_score.rouge_scorer import RougeScorer  # It imports nltk, which is slow.

    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=RougeTokenizer()).score_multi(references, output)
    return {name: score.fmeasure for name, score in scores.items()}


def _exact_match(output: str, references: Sequence[str]) -> dict[str, float]:
    found, *expected = (
        unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip()) for text in (output, *references)
    )
    return {"exact": found in expected}


LINE_METRICS: dict[str, LineMetric] = {"rouge": _rouge, "exact": _exact_match}


def format_scores(scores: dict[str, Any]) -> str:
    def with_interval(key: str) -> str:
        interval = scores.get(f"{key}_confidence")
        return f"{scores[key]:.2f}" + (f" ± {interval['plus_minus']:.2f}" if interval else "")

    lines = []
    for key in filter(SCORE_TITLES.get, scores):
        p_value = scores.get(f"{key}_p_value")
        baseline = "" if p_value is None else f"  baseline {with_interval(f'baseline_{key}')}  p = {p_value:.3f}"
        signature = f"  {scores[SIGNATURE_KEYS[key]]}" if key in SIGNATURE_KEYS else ""
        lines.append(f"{SCORE_TITLES[key]} {with_interval(key)}{baseline}{signature}")
    return "\n".join(lines)

"""BLEU and chrF, by sacreBLEU."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from transformer.errors import TransformerError, first_line
from transformer.text.scripts import is_chinese

BOOTSTRAP_SAMPLES = 1000


def bleu_metric(references: Sequence[Sequence[str]], tokenize: str = "auto") -> BLEU:
    """`references` holds a whole list of lines for each reference translation."""
    if tokenize == "auto":
        tokenize = "zh" if is_chinese(references[0]) else "13a"
    try:
        return BLEU(tokenize=tokenize, force=tokenize == "none")
    except (ImportError, RuntimeError) as error:
        raise TransformerError(f"sacreBLEU's {tokenize} tokeniser can't be used: {first_line(error)}") from error


def corpus_scores(
    outputs: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: str = "auto",
    confidence: bool = False,
) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for name, metric in (("bleu", bleu_metric(references, tokenize)), ("chrf", CHRF())):
        result = metric.corpus_score(outputs, references, n_bootstrap=BOOTSTRAP_SAMPLES if confidence else 1)
        scores[name] = result.score
        scores["signature" if name == "bleu" else "chrf_signature"] = str(metric.get_signature())
        if confidence:
            # sacreBLEU offers these two numbers only as private fields, or rounded in a string.
            scores[f"{name}_confidence"] = {"mean": float(result._mean), "plus_minus": float(result._ci)}  # noqa: SLF001
    return scores

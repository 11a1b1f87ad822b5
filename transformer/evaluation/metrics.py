"""BLEU and chrF, by sacreBLEU."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from sacrebleu.metrics import BLEU, CHRF

from transformer.errors import TransformerError, first_line
from transformer.text.language_codes import parsed
from transformer.text.scripts import writing_in, writing_of

BOOTSTRAP_SAMPLES = 1000
TOKENIZERS = {"spaced": "13a", "chinese": "zh", "unspaced": "char"}
# A whole list of lines for each reference translation. None stands where one lacks a line.
References = Sequence[Sequence[str | None]]


def bleu_metric(references: References, tokenize: str = "auto", language: str | None = None) -> BLEU:
    """`auto` goes by the references' `language`, and without one by their text."""
    if tokenize == "auto":
        known = parsed(language) if language else None
        texts = filter(None, itertools.chain(*references))
        tokenize = TOKENIZERS[writing_in(known.written_in) if known and known.written_in else writing_of(texts)]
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


def compared_scores(
    outputs: Sequence[str], baseline: Sequence[str], references: References, bleu: BLEU, confidence: bool
) -> dict[str, Any]:
    """Both systems' scores, and the p-values of their differences by the paired bootstrap test (Koehn, 2004)."""
    from sacrebleu.significance import PairedTest  # It brings multiprocessing, which nothing else needs.

    scores: dict[str, Any] = {}
    systems = [("baseline", baseline), ("system", outputs)]
    for name, metric in (("bleu", bleu), ("chrf", CHRF())):
        test = PairedTest(systems, {name: metric}, references, "bs", BOOTSTRAP_SAMPLES)  # type: ignore[arg-type]
        signatures, results = test()
        ((title, signature),) = signatures.items()
        theirs, ours = cast("list[Any]", results[title])
        for key, result in ((name, ours), (f"baseline_{name}", theirs)):
            scores[key] = result.score
            if confidence:
                scores[f"{key}_confidence"] = {"mean": float(result.mean), "plus_minus": float(result.ci)}
        scores["signature" if name == "bleu" else "chrf_signature"] = str(signature)
        # sacreBLEU counts the samples that differ by more, so it gives a system and its copy the lowest p of all.
        scores[f"{name}_p_value"] = 1.0 if ours.score == theirs.score else ours.p_value
    return scores

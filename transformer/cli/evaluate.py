"""`transformer evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from transformer.cli.flags import ModelFlags, given_flags, parse_decoding
from transformer.decoding.files import Summary
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.evaluation import bleu_metric, compared_scores, corpus_scores, read_test_set
from transformer.settings import flag
from transformer.terminal import note, progress
from transformer.text.languages import checked_code
from transformer.training.config import BleuTokenizer

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(DecodeOptions, ModelFlags):
    """Give sacreBLEU's BLEU and chrF, for a model's translation of --input or for ready-made --hypotheses."""

    model: str = ""
    """One of our runs, or a Hugging Face name or folder."""
    input: str = ""
    """The sources. Without --reference, a file of pairs."""
    hypotheses: str = ""
    """Ready-made output, in place of --model and --input."""
    baseline: str | None = None
    """Another system's output. Adds its scores, and p-values by sacreBLEU's paired bootstrap test."""
    reference: tuple[str, ...] = ()
    """One file for each reference translation."""
    columns: tuple[str, str] | None = None
    """The source's and the target's column, in files of pairs."""
    tokenize: BleuTokenizer = "auto"
    """sacreBLEU's tokeniser: auto is zh for Chinese, char for other scripts without spaces, and otherwise 13a."""
    confidence: bool = False
    """Add 95% confidence intervals, by bootstrap resampling."""
    json: bool = False
    """Print one JSON object."""


def run(arguments: Sequence[str]) -> None:
    flags, options = parse_decoding(EvaluateFlags, "evaluate", arguments)
    ready_made = flags.hypotheses and flags.reference and not (flags.model or flags.input)
    if not ready_made and (flags.hypotheses or not (flags.model and flags.input)):
        raise TransformerError("Give either --model and --input, or --hypotheses and --reference.")
    unused = [
        *(name for name in options if name != "target_language"),
        *(name for name in ("precision", "devices", "checkpoint") if flag(name) in given_flags(arguments)),
    ]
    if ready_made and unused:
        note(f"Warning: --hypotheses are not decoded, so these are not used: {', '.join(map(flag, unused))}.")
    if flags.baseline == "":
        raise TransformerError("--baseline takes a file of another system's output.")
    lines, references, baseline = read_test_set(
        flags.hypotheses or flags.input,
        flags.reference,
        flags.columns,
        flags.encoding,
        flags.baseline,
        bool(ready_made),
    )
    if ready_made and flags.target_language is not None:
        checked_code(flags.target_language, flag("target_language"))
    bleu = bleu_metric(references, flags.tokenize, flags.target_language)
    model = None if ready_made else flags.load()
    if model:
        bleu = bleu_metric(references, flags.tokenize, _target_language(model, options))
    outputs = _translate(model, options, lines) if model else lines
    if baseline is None:
        scores = corpus_scores(outputs, references, bleu, flags.confidence)
    else:
        scores = compared_scores(outputs, baseline, references, bleu, flags.confidence)
    if model:
        scores["precision"] = model.precision
    if flags.json:
        print(json.dumps(scores))
        return
    for name, key, signature in (("BLEU", "bleu", "signature"), ("chrF", "chrf", "chrf_signature")):
        against = (
            f"  baseline {_shown(scores, f'baseline_{key}')}  p = {scores[f'{key}_p_value']:.3f}" if baseline else ""
        )
        print(f"{name} {_shown(scores, key)}{against}  {scores[signature]}")


def _shown(scores: dict[str, Any], key: str) -> str:
    interval = scores.get(f"{key}_confidence")
    return f"{scores[key]:.2f}" + (f" ± {interval['plus_minus']:.2f}" if interval else "")


def _target_language(model: "Translator", options: dict[str, Any]) -> str | None:
    from transformer.decoding.translator import ready_model

    return ready_model(model).options(options).target_language


def _translate(model: "Translator", options: dict[str, Any], lines: list[str]) -> list[str]:
    from transformer.decoding.translator import ready_model

    translations, outputs, summary = model.stream(lines, **options), [], Summary(ready_model(model).arithmetic)
    with progress("Decoding", len(lines)) as show:
        for number, translation in enumerate(translations, 1):
            outputs.append(translation.text)
            summary.add(number, translation)
            show(number, summary.speed())
    note(str(summary))
    return outputs

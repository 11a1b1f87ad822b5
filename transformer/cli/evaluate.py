"""`transformer evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from transformer.cli.decode import OPTIONS, Column, decode_options, default_or_models
from transformer.cli.flags import InputFlags, ModelFlags, PromptFlags, parse
from transformer.decoding.files import Summary
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.settings import File, ModelName, flag
from transformer.terminal import note, progress
from transformer.text.languages import validate_language
from transformer.training.config import BleuTokenizer

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(InputFlags, ModelFlags, PromptFlags, DecodeOptions):  # type: ignore[misc]
    """Compute BLEU, chrF, ROUGE or exact match, for a model's output on --input or for existing --hypotheses."""

    model: ModelName = ""
    """A run's folder, or a Hugging Face name or folder."""
    input: File = ""
    """The sources. Without --reference, it must be a file of pairs."""
    hypotheses: File = ""
    """Existing output to score, in place of --model and --input."""
    baseline: File | None = None
    """Another system's output. This adds its scores, and p-values from the paired bootstrap test."""
    reference: tuple[File, ...] = ()
    """One file for each reference translation."""
    columns: tuple[Column, Column] | None = None
    """The source column and the target column, in files of pairs."""
    metrics: tuple[Literal["bleu", "chrf", "rouge", "exact"], ...] | None = None
    """The default is bleu and chrf. The task summarize adds rouge, and generate adds rouge and exact."""
    tokenize: BleuTokenizer = "auto"
    """sacreBLEU's tokeniser. auto is zh for Chinese, char for other scripts without spaces, and otherwise 13a."""
    confidence: bool = False
    """Add 95% confidence intervals, by bootstrap resampling."""
    json: bool = False
    """Print one JSON object."""


def evaluate(arguments: Sequence[str]) -> None:
    settings = parse(EvaluateFlags, "evaluate", arguments, default_or_models)
    from transformer.evaluation import DEFAULT_METRICS, bleu_metric, compute_scores, format_scores, read_test_set

    flags, options = EvaluateFlags(**settings), decode_options(settings)
    has_output = bool(flags.hypotheses and flags.reference and not (flags.model or flags.input))
    if not has_output and (flags.hypotheses or not (flags.model and flags.input)):
        raise TransformerError("Give either --model and --input, or --hypotheses and --reference.")
    unused = [name for name in (*OPTIONS, "precision", "devices", "checkpoint") if name in settings]
    if has_output and (unused := [flag(name) for name in unused if name not in ("target_language", "task")]):
        note(f"Warning: --hypotheses are not decoded, so these are not used: {', '.join(unused)}.")
    if flags.metrics == ():
        raise TransformerError("--metrics takes one or more of bleu, chrf, rouge and exact.")
    if "tokenize" in settings and "bleu" not in (flags.metrics or ["bleu"]):
        raise TransformerError("--tokenize is only for BLEU, which --metrics leaves out.")
    if flags.baseline == "":
        raise TransformerError("--baseline takes a file of another system's output.")
    lines, references, baseline = read_test_set(
        flags.hypotheses or flags.input, flags.reference, flags.columns, flags.encoding, flags.baseline, has_output
    )
    if has_output and flags.target_language is not None:
        validate_language(flags.target_language, flag("target_language"))
    bleu = bleu_metric(references, flags.tokenize, flags.target_language)
    model = None if has_output else flags.load()
    task = flags.task or "translate"
    if model:
        resolved = model.resolve_options(options)
        bleu, task = bleu_metric(references, flags.tokenize, resolved.target_language), resolved.task or task
    outputs = _translate(model, options, lines) if model else lines
    metrics = dict.fromkeys(flags.metrics or DEFAULT_METRICS[task])
    scores = compute_scores(metrics, outputs, references, bleu, flags.confidence, baseline)
    if model:
        scores["precision"] = model.precision
    print(json.dumps(scores) if flags.json else format_scores(scores))


def _translate(model: "Translator", options: dict[str, Any], lines: list[str]) -> list[str]:
    translations, outputs, summary = model.stream(lines, **options), [], Summary(model.backend_description)
    with progress("Decoding", len(lines)) as show:
        for number, translation in enumerate(translations, 1):
            outputs.append(translation.text)
            summary.add(number, translation)
            show(number, summary.speed())
    note(str(summary))
    return outputs

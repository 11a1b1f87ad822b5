"""`transformer evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from transformer.cli.decode import OPTIONS, Column, decode_options, default_or_models, stored_template
from transformer.cli.flags import InputFlags, ModelFlags, PromptFlags, parse
from transformer.decoding.files import Summary
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.formats.lines import is_stream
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
    input: tuple[File, ...] = ()
    """The sources, or without --reference the pairs: files, a folder or a glob pattern. Of a data set, the test split
    is read."""
    hypotheses: tuple[File, ...] = ()
    """Existing output to score, in place of --model and --input: files, a folder or a glob pattern."""
    baseline: File | None = None
    """Another system's output. This adds its scores, and p-values from the paired bootstrap test."""
    reference: tuple[File, ...] = ()
    """One file, folder or quoted glob pattern for each reference translation."""
    columns: tuple[Column, ...] | None = None
    """The column of the sources or of --hypotheses, and that of the references. With a template, the last is enough."""
    source_template: Annotated[str, "TEMPLATE"] | None = None
    """Build each source from a record's fields, as in '{instruction}\\n\\n{input}'. The default is the run's."""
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
    from transformer.data.evaluation_sets import EvaluationFiles
    from transformer.data.tasks import task_of_prefix
    from transformer.evaluation import DEFAULT_METRICS, bleu_metric, compute_scores, format_scores
    from transformer.formats.names import prompt_languages
    from transformer.formats.shards import NeedsLanguages

    flags, options = EvaluateFlags(**settings), decode_options(settings)
    _check(flags, settings)
    files = EvaluationFiles(
        flags.hypotheses or flags.input,
        flags.reference,
        flags.baseline,
        bool(flags.hypotheses),
        flags.columns,
        flags.encoding,
        flags.source_template,
        stored_template(flags.model) if flags.model else None,
        prompt_languages(options),
    )
    # The files are read first, so that a mistake in them is found before the model is loaded.
    task = flags.task or task_of_prefix(flags.prefix or "")
    try:
        test_set = files.read(task)
        bleu_metric(test_set.references, flags.tokenize, flags.target_language)
    except NeedsLanguages:
        if not flags.model:
            raise
        test_set = None
    model, target_language = flags.load() if flags.model else None, flags.target_language
    if model:
        resolved = model.resolve_options(options)
        # What the model itself does may decide which column or file is the source.
        for_model = replace(files, languages=prompt_languages(vars(resolved)))
        if (for_model != files or resolved.task == "summarize" != task) and not any(map(is_stream, files.paths)):
            files, test_set = for_model, None
        task, target_language = resolved.task, resolved.target_language
    test_set = test_set or files.read(task)
    bleu = bleu_metric(test_set.references, flags.tokenize, target_language)
    for message in test_set.notes:
        note(message)
    outputs = _translate(model, options, test_set.lines) if model else test_set.lines
    metrics = dict.fromkeys(flags.metrics or DEFAULT_METRICS[task or "translate"])
    scores = compute_scores(metrics, outputs, test_set.references, bleu, flags.confidence, test_set.baseline)
    if model:
        scores["precision"] = model.precision
    print(json.dumps(scores) if flags.json else format_scores(scores))


def _check(flags: EvaluateFlags, settings: dict[str, Any]) -> None:
    has_output = bool(flags.hypotheses and flags.reference and not (flags.model or flags.input))
    if not has_output and (flags.hypotheses or not (flags.model and flags.input)):
        raise TransformerError("Give either --model and --input, or --hypotheses and --reference.")
    unused = [name for name in (*OPTIONS, "precision", "devices", "checkpoint", "ensemble") if name in settings]
    if has_output and (unused := [flag(name) for name in unused if name not in ("target_language", "task")]):
        note(f"Warning: --hypotheses are not decoded, so these are not used: {', '.join(unused)}.")
    if has_output and flags.source_template is not None:
        raise TransformerError("--source-template needs --model. With --hypotheses, --columns names the reference.")
    if has_output and flags.target_language is not None:
        validate_language(flags.target_language, flag("target_language"))
    if flags.columns is not None and len(flags.columns) not in (1, 2):
        raise TransformerError("--columns takes two columns: the source's and the target's.")
    if flags.metrics == ():
        raise TransformerError("--metrics takes one or more of bleu, chrf, rouge and exact.")
    if "tokenize" in settings and "bleu" not in (flags.metrics or ["bleu"]):
        raise TransformerError("--tokenize is only for BLEU, which --metrics leaves out.")
    if flags.baseline == "":
        raise TransformerError("--baseline takes a file of another system's output.")


def _translate(model: "Translator", options: dict[str, Any], lines: list[str]) -> list[str]:
    translations, outputs, summary = model.stream(lines, **options), [], Summary(model.backend_description)
    with progress("Decoding", len(lines)) as show:
        for number, translation in enumerate(translations, 1):
            outputs.append(translation.text)
            summary.add(number, translation)
            show(number, summary.speed())
    note(str(summary))
    return outputs

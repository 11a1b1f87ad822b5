"""`transformer decode`, `transformer evaluate` and `transformer score`."""

import functools
import json
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from transformer.cli.flags import InputFlags, ModelFlags, TaskFlags, describe_default, parse
from transformer.decoding.files import FileOptions, Summary, decode_file
from transformer.decoding.options import GENERATION_NAMES, SAMPLING, DecodeOptions
from transformer.errors import TransformerError
from transformer.formats.detect import read_pairs
from transformer.settings import File, ModelName, flag
from transformer.terminal import note, progress
from transformer.text.languages import validate_language
from transformer.training.config import BleuTokenizer

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator

Column = Annotated[str, "COLUMN"]
OPTIONS = [field.name for field in fields(DecodeOptions)]


@dataclass(frozen=True, kw_only=True)
class DecodeFlags(ModelFlags, FileOptions, InputFlags, TaskFlags, DecodeOptions):  # type: ignore[misc]
    """Translate each line of the input, or each text of a table or document."""


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(InputFlags, ModelFlags, TaskFlags, DecodeOptions):  # type: ignore[misc]
    """Compute sacreBLEU's BLEU and chrF, for a model's translation of --input or for existing --hypotheses."""

    model: ModelName = ""
    """A run's folder, or a Hugging Face name or folder."""
    input: File = ""
    """The sources. Without --reference, it must be a file of pairs."""
    hypotheses: File = ""
    """Existing output to score, in place of --model and --input."""
    baseline: File | None = None
    """Another system's output. This adds its scores, and p-values from sacreBLEU's paired bootstrap test."""
    reference: tuple[File, ...] = ()
    """One file for each reference translation."""
    columns: tuple[Column, Column] | None = None
    """The source column and the target column, in files of pairs."""
    tokenize: BleuTokenizer = "auto"
    """sacreBLEU's tokeniser. auto is zh for Chinese, char for other scripts without spaces, and otherwise 13a."""
    confidence: bool = False
    """Add 95% confidence intervals, by bootstrap resampling."""
    json: bool = False
    """Print one JSON object."""


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(InputFlags, ModelFlags, TaskFlags):
    """Print each pair's log-probability, log p(target | source), on a line of its own."""

    input: tuple[File, ...] = ("-",)
    """One file of pairs, or two aligned files. - is TSV on standard input."""
    output: File = "-"
    """The output file. - is standard output."""
    columns: tuple[Column, Column] | None = None
    """The source column and the target column."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl adds token counts and flags."""


def decode(arguments: Sequence[str]) -> None:
    settings = parse(DecodeFlags, "decode", arguments, _default_or_models)
    flags = DecodeFlags(**settings)
    decode_file(flags, flags.encoding, _decode_options(settings), flags.precision, flags.load)


def evaluate(arguments: Sequence[str]) -> None:
    settings = parse(EvaluateFlags, "evaluate", arguments, _default_or_models)
    from transformer.evaluation import bleu_metric, compare_systems, corpus_scores, format_scores, read_test_set

    flags, options = EvaluateFlags(**settings), _decode_options(settings)
    has_output = bool(flags.hypotheses and flags.reference and not (flags.model or flags.input))
    if not has_output and (flags.hypotheses or not (flags.model and flags.input)):
        raise TransformerError("Give either --model and --input, or --hypotheses and --reference.")
    unused = [name for name in (*OPTIONS, "precision", "devices", "checkpoint") if name in settings]
    if has_output and (unused := [flag(name) for name in unused if name != "target_language"]):
        note(f"Warning: --hypotheses are not decoded, so these are not used: {', '.join(unused)}.")
    if flags.baseline == "":
        raise TransformerError("--baseline takes a file of another system's output.")
    lines, references, baseline = read_test_set(
        flags.hypotheses or flags.input, flags.reference, flags.columns, flags.encoding, flags.baseline, has_output
    )
    if has_output and flags.target_language is not None:
        validate_language(flags.target_language, flag("target_language"))
    bleu = bleu_metric(references, flags.tokenize, flags.target_language)
    model = None if has_output else flags.load()
    if model:
        bleu = bleu_metric(references, flags.tokenize, model.resolve_options(options).target_language)
    outputs = _translate(model, options, lines) if model else lines
    if baseline is None:
        scores = corpus_scores(outputs, references, bleu, flags.confidence)
    else:
        scores = compare_systems(outputs, baseline, references, bleu, flags.confidence)
    if model:
        scores["precision"] = model.precision
    print(json.dumps(scores) if flags.json else format_scores(scores))


def score(arguments: Sequence[str]) -> None:
    flags = ScoreFlags(**parse(ScoreFlags, "score", arguments))
    if len(flags.input) not in (1, 2):
        raise TransformerError("--input takes one file of pairs, or two aligned files.")
    if flags.columns and len(flags.input) == 2:
        note("Warning: --columns is not used: of two aligned files, the first is the source.")
    from transformer.decoding.scoring import score_file

    read = functools.partial(read_pairs, flags.input, flags.columns, flags.encoding)
    score_file(flags.input, read, flags.output, flags.format, flags.task, flags.load)


def _decode_options(settings: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The model decides the rest."""
    options = {name: settings[name] for name in OPTIONS if name in settings}
    if options.get("sample") is False and any(map(options.get, SAMPLING)):
        raise TransformerError("--no-sample can't go with --temperature, --top-k or --top-p.")
    if options.get("glossary") is not None:
        from transformer.decoding.constraints import read_glossary

        # It is read now, so that a mistake in it is found before the model is loaded.
        columns = options.pop("glossary_columns", None)
        options["glossary"] = read_glossary(options["glossary"], columns, settings.get("encoding"))
    return options


def _default_or_models(field: Field[Any]) -> str:
    default = describe_default(field)
    from_model = field.name in (*GENERATION_NAMES, "length_penalty", "stopping")
    return f"the model's own setting, or else {default}" if from_model else default


def _translate(model: "Translator", options: dict[str, Any], lines: list[str]) -> list[str]:
    translations, outputs, summary = model.stream(lines, **options), [], Summary(model.backend_description)
    with progress("Decoding", len(lines)) as show:
        for number, translation in enumerate(translations, 1):
            outputs.append(translation.text)
            summary.add(number, translation)
            show(number, summary.speed())
    note(str(summary))
    return outputs

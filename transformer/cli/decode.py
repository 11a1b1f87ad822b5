"""`transformer decode` and `transformer score`."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields
from typing import Annotated, Any, Literal

from transformer.buckets import connected, run_path
from transformer.cli.flags import InputFlags, ModelFlags, PromptFlags, describe_default, parse
from transformer.decoding.files import FileOptions, decode_file
from transformer.decoding.options import GENERATION_NAMES, SAMPLING, DecodeOptions
from transformer.errors import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.names import prompt_languages
from transformer.formats.paths import is_folder, is_pattern
from transformer.settings import File

Column = Annotated[str, "COLUMN"]
OPTIONS = [field.name for field in fields(DecodeOptions)]


@dataclass(frozen=True, kw_only=True)
class DecodeFlags(ModelFlags, FileOptions, InputFlags, PromptFlags, DecodeOptions):  # type: ignore[misc]
    """Translate each line of the input, each text of a table or document, or each file of a folder."""


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(InputFlags, ModelFlags, PromptFlags):
    """Print each pair's log-probability, log p(target | source), on a line of its own."""

    input: tuple[File, ...] = ("-",)
    """One file of pairs, or two aligned files. - is TSV on standard input."""
    output: File = "-"
    """The output file. - is standard output."""
    columns: tuple[Column, ...] | None = None
    """The source column and the target column. With a template, the target's is enough."""
    source_template: Annotated[str, "TEMPLATE"] | None = None
    """Build each source from a record's fields, as in '{instruction}\\n\\n{input}'. The default is the run's."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl adds token counts and flags."""


def decode(arguments: Sequence[str]) -> None:
    settings = parse(DecodeFlags, "decode", arguments, default_or_models)
    flags = DecodeFlags(**settings)
    how = flags.encoding, decode_options(settings), flags.precision, flags.load, stored_template(flags.model)
    if not names_folder(flags):
        return decode_file(flags, *how)
    from transformer.decoding.folders import FolderJob

    job = FolderJob(flags, *how)
    if flags.ray:
        from transformer.decoding.ray_workers import decode_with_ray

        return decode_with_ray(job, flags.ray)
    job.decode()


def names_folder(files: FileOptions) -> bool:
    """Whether the output is a folder. It is one for several files or several workers, and if its name says so."""
    has_several = is_pattern(files.input) or is_folder(files.input) or files.ray or files.shard == "auto"
    return bool(has_several) or files.output.endswith(("/", os.sep)) or os.path.isdir(files.output)


def score(arguments: Sequence[str]) -> None:
    flags = ScoreFlags(**parse(ScoreFlags, "score", arguments))
    if len(flags.input) not in (1, 2):
        raise TransformerError("--input takes one file of pairs, or two aligned files.")
    if flags.columns and len(flags.input) == 2:
        raise TransformerError("--columns can't go with two aligned files: the first is the source.")
    from transformer.data.tasks import task_of_prefix
    from transformer.decoding.scoring import score_file

    settings = flags.input, flags.columns, flags.encoding, flags.source_template, task_of_prefix(flags.prefix or "")
    languages = prompt_languages(flags.prompt)
    read = functools.partial(read_pairs, *settings, stored_template=stored_template(flags.model), languages=languages)
    score_file(flags.input, read, flags.output, flags.format, flags.prompt, flags.load)


def stored_template(model: str) -> str | None:
    """The template that a run was trained with. It is needed to read the input, before the model is loaded."""
    try:
        with connected(folder := run_path(model)):
            return json.loads((folder / "config.json").read_bytes())["usage"]["source_template"]
    except (OSError, ValueError, LookupError, TypeError):
        return None  # It is not one of our runs, or loading it will say what is wrong.


def decode_options(settings: dict[str, Any]) -> dict[str, Any]:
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


def default_or_models(field: Field[Any]) -> str:
    default = describe_default(field)
    from_model = field.name in (*GENERATION_NAMES, "length_penalty", "stopping")
    return f"the model's own setting, or else {default}" if from_model else default

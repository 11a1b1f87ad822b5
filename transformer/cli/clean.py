"""`transformer clean`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from transformer.cleaning.clean import clean_file
from transformer.cleaning.filters import RULES
from transformer.cli.flags import InputFlags, ModelFlags, PromptFlags, parse
from transformer.data.corpus import Corpus
from transformer.errors import TransformerError
from transformer.formats.names import prompt_languages
from transformer.settings import File, LanguageCode, ModelName, flag

Column = Annotated[str, "COLUMN"]
NEED_A_MODEL = ("model", "ensemble", "prefix", "checkpoint", "precision", "devices")


@dataclass(frozen=True, kw_only=True)
class CleanFlags(InputFlags, ModelFlags, PromptFlags):
    """Remove duplicates, copied sources, wrong languages, implausible lengths and, with a model, misaligned pairs."""

    input: tuple[File, ...]
    """Files of pairs, aligned files, a folder or a glob pattern. Of a data set, the training split is read. - is TSV
    on standard input."""
    output: File
    """A file for the pairs that are kept, with their other fields. Its suffix chooses its format and compression."""
    rejected: File | None = None
    """A file for the other pairs, with the reason in a last column."""
    skip: tuple[Annotated[str, "RULE"], ...] = ()
    """Rules to turn off: empty, copy, swapped, wrong_script, wrong_language, length or duplicate."""
    exclude: tuple[File, ...] = ()
    """Test sets, as pairs or as lines of either side. A pair that shares a text with them is rejected."""
    model: ModelName = ""
    """A model that translates from the source language to the target language. It finds misaligned pairs."""
    columns: tuple[Column, Column] | None = None
    """The source column and the target column."""
    source_language: LanguageCode | None = None
    """A code such as de. The default is the most common language of the sources. NLLB, M2M100 and mBART need it."""
    target_language: LanguageCode | None = None
    """The language of the targets. The default is their most common language."""
    json: bool = False
    """Print one JSON object in place of the table."""


def clean(arguments: Sequence[str]) -> None:
    settings = parse(CleanFlags, "clean", arguments)
    flags = CleanFlags(**settings)
    if not flags.input:
        raise TransformerError("--input takes files, a folder or a glob pattern.")
    if flags.columns and len(set(map(str.casefold, flags.columns))) != 2:
        raise TransformerError("--columns takes two different columns: the source's and the target's.")
    if settings.get("skip") == () or not set(flags.skip) <= set(RULES):
        raise TransformerError(f"--skip takes one or more of {', '.join(RULES)}.")
    if settings.get("exclude") == ():
        raise TransformerError("--exclude takes one file or more.")
    if not flags.model and (unused := [name for name in settings if name in NEED_A_MODEL]):
        raise TransformerError(f"{flag(unused[0])} needs a model: give --model and its name.")
    corpus = Corpus(
        flags.input, columns=flags.columns, encoding=flags.encoding, languages=prompt_languages(flags.prompt)
    )
    load = flags.load if flags.model else None
    report = clean_file(corpus, flags.output, flags.rejected, flags.exclude, flags.prompt, load, flags.skip)
    print(json.dumps(report.as_json(), ensure_ascii=False) if flags.json else report.as_table())

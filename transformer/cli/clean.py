"""`transformer clean`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from transformer.cleaning.clean import clean_file
from transformer.cli.flags import ModelFlags, TaskFlags, given_flags, parse
from transformer.data.corpus import Corpus
from transformer.errors import TransformerError

NEED_A_MODEL = ("--prefix", "--checkpoint", "--precision", "--devices")


@dataclass(frozen=True, kw_only=True)
class CleanFlags(TaskFlags, ModelFlags):
    """Reject duplicates, copied sources, wrong languages, implausible lengths and, with a model, misaligned pairs."""

    input: tuple[str, ...]
    """One file of pairs, or two aligned files; - is TSV on standard input."""
    output: str
    """The pairs that are kept, as TSV."""
    rejected: str | None = None
    """The others, as TSV, with the reason in a third column."""
    exclude: tuple[str, ...] = ()
    """Test sets, as pairs or as lines of either side. A pair that shares a text with one is rejected."""
    model: str = ""
    """A model that translates from the source's language to the target's, to find misaligned pairs."""
    columns: tuple[str, str] | None = None
    """The source's and the target's column."""
    source_language: str | None = None
    """A code such as de; by default, the commonest language of the sources. NLLB, M2M100 and mBART need it."""
    target_language: str | None = None
    """The same, for the target."""
    json: bool = False
    """Print one JSON object in place of the table."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(CleanFlags, "clean", arguments)
    given = given_flags(arguments)
    if len(flags.input) not in (1, 2):
        raise TransformerError("--input takes one file of pairs, or two aligned files.")
    if flags.columns and len(flags.input) == 2:
        raise TransformerError("--columns can't go with two aligned files: the first is the source.")
    if flags.columns and len(set(map(str.casefold, flags.columns))) != 2:
        raise TransformerError("--columns takes two different columns: the source's and the target's.")
    if "--exclude" in given and not flags.exclude:
        raise TransformerError("--exclude takes one file or more.")
    if not flags.model and (unused := [name for name in given if name in (*NEED_A_MODEL, "--model")]):
        raise TransformerError(f"{unused[0]} needs a model: give --model and its name.")
    corpus = Corpus(flags.input, columns=flags.columns, encoding=flags.encoding)
    load = flags.ready if flags.model else None
    report = clean_file(corpus, flags.output, flags.rejected, flags.exclude, flags.task, load)
    print(json.dumps(report.as_json(), ensure_ascii=False) if flags.json else report.as_table())

"""`transformer score`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from transformer.cli.flags import ModelFlags, TaskFlags, parse
from transformer.errors import TransformerError
from transformer.formats.detect import read_pairs
from transformer.terminal import note


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(TaskFlags, ModelFlags):
    """Give each pair's log-probability, log p(target | source), on a line of its own."""

    input: tuple[str, ...] = ("-",)
    """One file of pairs, or two aligned files; - is TSV on standard input."""
    output: str = "-"
    """A file; - is standard output."""
    columns: tuple[str, str] | None = None
    """The source's and the target's column."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl adds token counts and flags."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(ScoreFlags, "score", arguments)
    if len(flags.input) not in (1, 2):
        raise TransformerError("--input takes one file of pairs, or two aligned files.")
    if flags.columns and len(flags.input) == 2:
        note("Warning: --columns is not used: of two aligned files, the first is the source.")
    from transformer.decoding.scoring import score_file

    read = functools.partial(read_pairs, flags.input, flags.columns, flags.encoding)
    score_file(flags.input, read, flags.output, flags.format, flags.task, flags.ready)

"""`transformer score`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformer.cli.flags import ModelFlags, parse
from transformer.data.lines import is_stream
from transformer.data.readers import read_pairs
from transformer.decoding.files.resuming import check_output
from transformer.errors import TransformerError
from transformer.evaluation.files import score_lines


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(ModelFlags):
    """Give each pair's log-probability, log p(target | source), on a line of its own."""

    input: tuple[str, ...] = ("-",)
    """One file of pairs, or two aligned files; - is TSV on standard input."""
    output: str = "-"
    """A file; - is standard output."""
    columns: tuple[str, str] | None = None
    """The source's and the target's column."""
    prefix: str | None = None
    """Text put before each source; by default, the run's own."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl adds token counts and flags."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(ScoreFlags, "score", arguments)
    if len(flags.input) not in (1, 2):
        raise TransformerError("--input takes one file of pairs, or two aligned files.")
    if not any(map(is_stream, flags.input)):
        for _ in read_pairs(flags.input, flags.columns, flags.encoding).rows:
            pass  # Finds the files' faults before any work is done.
    for path in flags.input if flags.output != "-" else ():
        check_output(Path(flags.output), path)
    results = score_lines(flags.ready(), read_pairs(flags.input, flags.columns, flags.encoding).rows, flags.prefix)
    to_stdout = flags.output == "-"
    with contextlib.nullcontext(sys.stdout) if to_stdout else open(flags.output, "w", encoding="utf-8") as output:
        for result in results:
            plain = "nan" if result["score"] is None else f"{result['score']:.6f}"
            print(json.dumps(result) if flags.format == "jsonl" else plain, file=output)

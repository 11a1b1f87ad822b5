"""`transformer trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformer.cli.flags import TaskFlags, WeightFlags, parse
from transformer.terminal import note


@dataclass(frozen=True, kw_only=True)
class TraceFlags(TaskFlags, WeightFlags):
    """Decode one sentence greedily, and show what each stage of the model did."""

    text: str
    """The sentence, of at most 64 tokens."""
    output: str | None = None
    """Also write an interactive page to this HTML file."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(TraceFlags, "trace", arguments)

    from transformer.tracing.recording import trace
    from transformer.tracing.render import account, page

    traced = trace(flags.model, flags.text, checkpoint=flags.checkpoint, **flags.task)
    if flags.output:
        Path(flags.output).write_text(page(traced), encoding="utf-8")
        note(f"Wrote {flags.output}.")
    print(account(traced))

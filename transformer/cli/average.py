"""`transformer average`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformer.cli.flags import parse
from transformer.errors import TransformerError
from transformer.settings import Count
from transformer.terminal import note


@dataclass(frozen=True, kw_only=True)
class AverageFlags:
    """Write a model whose weights are the mean of a run's checkpoints."""

    model: str
    """The run's folder."""
    output: str
    """A new folder, which --model then takes."""
    last: Count | None = None
    """Average this many of the newest checkpoints; 5 unless --best is given."""
    best: Count | None = None
    """Average this many of the best checkpoints instead."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(AverageFlags, "average", arguments)
    if flags.last and flags.best:
        raise TransformerError("Give either --last or --best.")

    from transformer.storage.checkpoints import average

    count = flags.best or flags.last or 5
    steps = average(Path(flags.model), Path(flags.output), count, "best" if flags.best else "latest")
    fewer = " The run keeps no more: see --keep-latest." if len(steps) < count else ""
    note(f"Wrote the mean of steps {', '.join(map(str, steps))} to {flags.output}.{fewer}")

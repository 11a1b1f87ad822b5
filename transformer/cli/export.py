"""`transformer export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformer.cli.flags import WeightFlags, parse


@dataclass(frozen=True, kw_only=True)
class ExportFlags(WeightFlags):
    """Write a model for another toolkit, and check it there if that toolkit is installed."""

    to: Literal["ctranslate2", "huggingface"]
    """ctranslate2 takes our own runs and Marian; huggingface takes T5 and Marian, fine-tuned or not."""
    output: str
    """A new folder."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)

    from transformer.interop.exporting import export
    from transformer.loading import read_model

    export(read_model(flags.model, flags.checkpoint), flags.to, Path(flags.output))

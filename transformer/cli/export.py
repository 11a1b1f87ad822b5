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
    """ctranslate2 takes any model; huggingface takes those that came from there, fine-tuned or not."""
    output: str
    """A new folder."""
    quantization: Literal["int8"] | None = None
    """For ctranslate2: int8 stores the weights in about a quarter of the space."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)

    from transformer.interop.export import check_request, export
    from transformer.loading import read_model

    check_request(flags.to, Path(flags.output), flags.quantization)
    export(read_model(flags.model, flags.checkpoint), flags.to, Path(flags.output), flags.quantization)

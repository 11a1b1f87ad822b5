"""The settings of `transformer benchmark` and of `train --dry-run`. They are parsed without JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformer.errors import TransformerError
from transformer.settings import Count, File, ModelName, flag
from transformer.training.config import Preset

Target = Literal["h100", "a100-40", "a100-80", "l4", "h20", "h800", "a800", "l20", "rtx-4090"]
STANDARD_OUTPUT = "-"


@dataclass(frozen=True, kw_only=True)
class DryRunSettings:
    """Dry run"""

    dry_run: bool = False
    """Print the plan and the memory that a step needs. Nothing is trained, and --out isn't written."""
    target: Target | None = None
    """With --dry-run: compile for this GPU, which need not be installed. --devices sets how many (by default, one)."""
    json: bool = False
    """With --dry-run: print one JSON object."""

    def __post_init__(self) -> None:
        for name in ("target", "json"):
            if getattr(self, name) and not self.dry_run:
                raise TransformerError(f"{flag(name)} needs --dry-run.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings:
    """Time training and decoding on this hardware, or compile the training step for a --target. It needs no data."""

    preset: Preset | None = None
    """The model's size and optimizer. The default is base, or tiny on a CPU."""
    model: ModelName | None = None
    """Use this model's architecture in place of a preset: a run, or a Hugging Face model. config.json is enough."""
    target: Target | None = None
    """Measure no time. Compile the training step for this GPU, and report its kernels, memory traffic and memory."""
    devices: Count | None = None
    """How many devices to use. The default is all of them, or one with --target."""
    batch_tokens: Count | None = None
    """The global batch size, in target tokens without padding. The default is 25,000, or 2,048 on a CPU."""
    fsdp: bool | None = None
    """FSDP (ZeRO-3): shard the parameters, gradients and optimizer state. By default, only if training would."""
    remat: bool | None = None
    """Gradient checkpointing: recompute each layer in the backward pass. By default, only if training would."""
    json: File | None = None
    """Also write the results to this file as JSON. With -, they are printed in place of the text."""
    hlo: File | None = None
    """With --target: write the compiled step's HLO text to this file."""

    def __post_init__(self) -> None:
        if self.preset and self.model is not None:
            raise TransformerError("Give either --preset or --model, not both.")
        if self.hlo is not None and not self.target:
            raise TransformerError("--hlo needs --target.")
        if self.hlo == STANDARD_OUTPUT:
            raise TransformerError("--hlo takes a file, not standard output.")
        # The paths are checked now, so that a mistake is not found after minutes of work.
        for name in ("json", "hlo"):
            path = getattr(self, name)
            if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
                raise TransformerError(f"{flag(name)} can't be {path!r}. It takes a file in a folder that exists.")

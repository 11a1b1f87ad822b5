"""The settings of `transformer benchmark` and of `train --dry-run`. They are parsed without JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformer.errors import TransformerError
from transformer.settings import Count, flag

Target = Literal["h100", "a100-40", "a100-80", "l4"]
STANDARD_OUTPUT = "-"


@dataclass(frozen=True, kw_only=True)
class DryRunSettings:
    dry_run: bool = False
    """Print the plan and the memory that a step needs. Nothing is trained, and --out isn't written."""
    target: Target | None = None
    """With --dry-run: compile for --devices of these cards (by default, one), which needn't be here."""
    json: bool = False
    """With --dry-run: print one JSON object."""

    def __post_init__(self) -> None:
        for name in ("target", "json"):
            if getattr(self, name) and not self.dry_run:
                raise TransformerError(f"{flag(name)} needs --dry-run.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings:
    """Time training and decoding on this hardware, or compile the training step for a --target. It needs no data."""

    preset: Literal["demo", "tiny", "small", "base", "big"] | None = None
    """The model's size and optimizer: base, or tiny when a CPU is timed."""
    model: str | None = None
    """In place of --preset: the architecture of one of our runs, or of a Hugging Face name or folder."""
    target: Target | None = None
    """Time nothing, and count the kernels, traffic and memory of the step as compiled for this card."""
    devices: Count | None = None
    """How many devices to use: by default all, or one of a --target."""
    batch_tokens: Count | None = None
    """Real target tokens in a step, over all devices: 25,000, or 2,048 when a CPU is timed."""
    json: str | None = None
    """Also write the results to this file; - prints them in place of the text."""
    hlo: str | None = None
    """With --target: write the compiled step's HLO text to this file."""

    def __post_init__(self) -> None:
        if self.preset and self.model is not None:
            raise TransformerError("Give either --preset or --model, not both.")
        if self.hlo is not None and not self.target:
            raise TransformerError("--hlo needs --target.")
        if self.hlo == STANDARD_OUTPUT:
            raise TransformerError("--hlo takes a file, not standard output.")
        # Now, and not after minutes of work.
        for name in ("json", "hlo"):
            path = getattr(self, name)
            if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
                raise TransformerError(f"{flag(name)} can't be {path!r}. It takes a file in a folder that exists.")

"""The settings of `transformer benchmark` and of `train --dry-run`. They are parsed without JAX."""

import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from transformer.decoding.options import Precision, Task
from transformer.errors import TransformerError
from transformer.search.options import BatchSize, Beam
from transformer.settings import Count, Encoding, File, LanguageCode, ModelName, flag
from transformer.training.config import Preset

Target = Literal["h100", "a100-40", "a100-80", "l4", "h20", "h800", "a800", "l20", "rtx-4090"]
Work = Literal["training", "decoding"]
STANDARD_OUTPUT = "-"
PROMPT = ("task", "prefix", "source_language", "target_language")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Setting:
    """What one row of the table measures. Training has no batch size in sentences, and no beam."""

    work: Work
    precision: Precision
    batch_size: int | Literal["auto"] | None = None
    beam: int | None = None

    @property
    def group(self) -> str:
        """Only the settings of one group do the same work, and so can be compared."""
        return "training" if self.beam is None else f"beam {self.beam}"

    @property
    def choices(self) -> str:
        """The flags that choose it within its group. `train` and `decode` take them too."""
        batch = f" --batch-size {self.batch_size}" if self.fixed_batch_size else ""
        return f"--precision {self.precision}{batch}"

    @property
    def fixed_batch_size(self) -> int | None:
        return None if self.batch_size == "auto" else self.batch_size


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
    """Time training and decoding on this hardware, or compile them for a --target. It needs no data.

    Every combination of --precision, --batch-size and --beam is a row of the table, and the best rows are named.
    """

    only: Work | None = None
    """Leave the other out. With --input, only decoding is timed."""
    preset: Preset | None = None
    """The model's size and optimizer. The default is base, or tiny on a CPU."""
    model: ModelName | None = None
    """A run or a Hugging Face model, in place of a preset. Without --input, only its config.json is read."""
    precision: tuple[Precision, ...] = ("auto",)
    """The precisions to compare. int8 is for decoding only."""
    batch_size: tuple[Annotated[BatchSize | Literal["auto"], "N|auto"], ...] = ("auto",)
    """The batch sizes to compare: the most sentences that a device decodes at once. auto is what decode chooses."""
    beam: tuple[Beam, ...] = (1, 4)
    """The beam widths to decode with. 1 is greedy decoding."""
    input: File | None = None
    """Decode this text, with one source on each line, through the real --model, in place of random tokens."""
    encoding: Encoding | None = None
    """With --input: its encoding, if it is not UTF-8."""
    task: Task | None = None
    """With --input: the task, as in decode. The default is inferred from the model and its prefix."""
    prefix: str | None = None
    """With --input: text to put before each source, such as T5's "summarize: ". The default is the run's own."""
    source_language: LanguageCode | None = None
    """With --input: the language of the sources. NLLB, M2M100 and mBART need it. The default is the run's."""
    target_language: LanguageCode | None = None
    """With --input: the language of the output."""
    target: Target | None = None
    """Measure no time. Compile for this GPU, and report kernels, memory traffic, memory and a bound on the speed."""
    devices: Count | None = None
    """How many devices to use. The default is all of them, or one with --target."""
    batch_tokens: Count | None = None
    """Training's global batch size, in target tokens without padding. The default is 25,000, or 2,048 on a CPU."""
    fsdp: bool | None = None
    """FSDP (ZeRO-3): shard the parameters, gradients and optimizer state. By default, only if training would."""
    remat: bool | None = None
    """Gradient checkpointing: recompute each layer in the backward pass. By default, only if training would."""
    json: File | None = None
    """Also write the results to this file as JSON. With -, they are printed in place of the text."""
    hlo: File | None = None
    """With --target: write the training step's HLO text to this file, or decoding's with --only decoding."""
    plot: File | None = None
    """Also draw the table in this .png, .svg or .pdf file. It needs the plots extra."""

    def __post_init__(self) -> None:
        if self.preset and self.model is not None:
            raise TransformerError("Give either --preset or --model, not both.")
        if self.hlo is not None and not self.target:
            raise TransformerError("--hlo needs --target.")
        self._check_work()
        self._check_outputs()

    @property
    def prompt(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in PROMPT if getattr(self, name) is not None}

    @property
    def trains(self) -> bool:
        return self.only != "decoding" and self.input is None

    def grid(self) -> list[Setting]:
        """The settings to measure, in the order of the table."""
        combinations = itertools.product(self.beam, self.precision, self.batch_size) if self.only != "training" else ()
        training = [Setting("training", each) for each in self.precision if self.trains and each != "int8"]
        return training + [Setting("decoding", precision, size, beam) for beam, precision, size in combinations]

    def _check_work(self) -> None:
        for name in ("precision", "batch_size", "beam"):
            values = getattr(self, name)
            if not values or len(set(values)) < len(values):
                raise TransformerError(f"{flag(name)} takes one value or more, each of them once.")
        if self.input is None:
            self._refuse(("encoding", *PROMPT), "needs --input: random tokens are not text")
        elif self.model is None:
            raise TransformerError("--input needs --model: a preset has no weights and no tokenizer.")
        elif self.target:
            raise TransformerError("--input can't go with --target, which runs nothing.")
        if self.only == "training":
            self._refuse(("input", "batch_size", "beam"), "is for decoding, so it can't go with --only training")
        if not self.trains:
            cause = "--only decoding" if self.only else "--input"
            self._refuse(("batch_tokens", "fsdp", "remat"), f"is for training, so it can't go with {cause}")
        elif "int8" in self.precision and (self.only == "training" or len(self.precision) == 1):
            raise TransformerError("Training can't use --precision int8. It is for --only decoding.")

    def _refuse(self, names: Collection[str], reason: str) -> None:
        for field in fields(self):
            # A parsed list is never the default's own object, so a flag that repeats its default is found too.
            if field.name in names and getattr(self, field.name) is not field.default:
                raise TransformerError(f"{flag(field.name)} {reason}.")

    def _check_outputs(self) -> None:
        """The paths are checked now, so that a mistake is not found after minutes of work."""
        if self.hlo == STANDARD_OUTPUT:
            raise TransformerError("--hlo takes a file, not standard output.")
        if self.plot is not None and Path(self.plot).suffix.lower() not in PLOT_SUFFIXES:
            raise TransformerError(f"--plot can't be {self.plot!r}. It takes a .png, .svg or .pdf file.")
        taken = {os.path.realpath(self.input): "input"} if self.input else {}
        for name in ("json", "hlo", "plot"):
            if (path := getattr(self, name)) in (None, STANDARD_OUTPUT):
                continue
            if Path(path).is_dir() or not Path(path).parent.is_dir():
                raise TransformerError(f"{flag(name)} can't be {path!r}. It takes a file in a folder that exists.")
            if (other := taken.setdefault(os.path.realpath(path), name)) != name:
                raise TransformerError(f"{flag(name)} would overwrite {flag(other)}. Give it another file.")

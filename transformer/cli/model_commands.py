"""The commands that work on a trained model: `transformer average`, `transformer export` and `transformer trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformer.buckets import connected, run_path
from transformer.cli.flags import CheckpointFlags, PromptFlags, parse
from transformer.decoding.options import Task
from transformer.errors import TransformerError
from transformer.settings import Count, File, Folder
from transformer.terminal import note


@dataclass(frozen=True, kw_only=True)
class AverageFlags:
    """Write a model whose parameters are the mean of a run's checkpoints."""

    model: Folder
    """The run's folder."""
    output: Folder
    """A new folder for the averaged model."""
    last: Count = 5
    """Average this many of the newest checkpoints."""
    best: Count | None = None
    """Average this many of the best checkpoints instead."""


@dataclass(frozen=True, kw_only=True)
class ExportFlags(CheckpointFlags):
    """Write a model for another toolkit, and check it there if that toolkit is installed."""

    to: Literal["ctranslate2", "huggingface", "peft"]
    """huggingface takes models that came from there, fine-tuned or not. peft writes a LoRA run's adapter alone."""
    output: Folder
    """A new folder for the exported model."""
    quantization: Literal["int8"] | None = None
    """For ctranslate2: int8 stores the weights in about a quarter of the space."""


@dataclass(frozen=True, kw_only=True)
class TraceFlags(CheckpointFlags, PromptFlags):
    """Decode one sentence greedily, and show what each stage of the model did."""

    text: str
    """The sentence, of at most 64 tokens."""
    task: Task | None = None
    """The default is the model's task, as in decoding. generate gives the model the text exactly as it is."""
    output: File | None = None
    """Also write an interactive page to this HTML file."""


def average(arguments: Sequence[str]) -> None:
    settings = parse(AverageFlags, "average", arguments)
    flags = AverageFlags(**settings)
    if "last" in settings and flags.best:
        raise TransformerError("Give either --last or --best.")
    from transformer.storage import models

    count = flags.best or flags.last
    with connected(folder := run_path(flags.model)):
        steps = models.average(folder, Path(flags.output), count, "best" if flags.best else "latest")
    fewer = " The run keeps no more: see --keep-latest." if len(steps) < count else ""
    note(f"Wrote the mean of steps {', '.join(map(str, steps))} to {flags.output}.{fewer}")


def export(arguments: Sequence[str]) -> None:
    flags = ExportFlags(**parse(ExportFlags, "export", arguments))
    from transformer.interop.export import check_request, export_model, print_prefix_note
    from transformer.interop.peft import export_adapter
    from transformer.loading import read_model

    check_request(flags.to, Path(flags.output), flags.quantization)
    model, output = read_model(flags.model, flags.checkpoint), Path(flags.output)
    if flags.to != "peft":
        return export_model(model, flags.to, output, flags.quantization)
    base = export_adapter(flags.model, flags.checkpoint, model, output)
    note(f"Wrote {output}. Added to {base}, it gives the model's weights.")
    print_prefix_note(model)


def trace(arguments: Sequence[str]) -> None:
    flags = TraceFlags(**parse(TraceFlags, "trace", arguments))
    from transformer.tracing import recording, render

    traced = recording.trace(flags.model, flags.text, task=flags.task, checkpoint=flags.checkpoint, **flags.prompt)
    if flags.output:
        Path(flags.output).write_text(render.render_page(traced), encoding="utf-8")
        note(f"Wrote {flags.output}.")
    print(render.format_summary(traced))

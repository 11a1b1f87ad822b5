"""Loads a model from a run's folder, a Hugging Face folder or the hub."""

import os
from collections.abc import Sequence
from dataclasses import replace

from transformer.buckets import connected, is_bucket, run_path
from transformer.decoding.ensemble import Ensemble
from transformer.decoding.options import Precision
from transformer.decoding.translator import Translator
from transformer.errors import TransformerError
from transformer.interop.importer import import_model
from transformer.interop.peft import is_adapter, read_adapter
from transformer.parallel.devices import configure, local_devices
from transformer.parallel.memory import compiler_bytes, require_room
from transformer.storage.folder import StoredModel, is_model_folder
from transformer.storage.params import read_all
from transformer.terminal import note


def load(
    model: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    precision: Precision = "auto",
    devices: int | None = None,
    checkpoint: str | int = "best",
) -> Translator:
    """Load a model for decoding.

    Args:
        model: A run's folder or `gs://BUCKET/RUN`, a Hugging Face folder, or a name on the Hugging Face hub (`name` or
            `name@revision`). The last two may be peft's LoRA adapters. A list of models that share a vocabulary is
            loaded as an ensemble.
        precision: "float32", "bfloat16" or "int8". "auto" is the fastest that keeps quality on this hardware.
        devices: How many devices to use. The default is all of them.
        checkpoint: Which of a run's checkpoints to load: "best", "latest" or a step.
    """
    if precision not in ("auto", "float32", "bfloat16", "int8"):
        raise TransformerError(f"precision can't be {precision!r}. Choose from auto, float32, bfloat16, int8.")
    require_room(compiler_bytes(layers=0, is_first=True), "starting JAX")
    selected = local_devices(devices)
    if not (names := list(model) if isinstance(model, list | tuple) else [model]):
        raise TransformerError("The list of models is empty.")
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise TransformerError(f"load takes each model's folder or name, and not {type(name).__name__}.")
    members = [(str(name), open_model(name, checkpoint)) for name in names]  # type: ignore[arg-type]
    return Ensemble(members, precision, selected) if members[1:] else Translator(members[0][1], precision, selected)


def read_model(model: str | os.PathLike[str], checkpoint: str | int = "best") -> StoredModel:
    """Read a model with all its parameters in memory, as float32 numpy arrays."""
    stored = open_model(model, checkpoint)
    return replace(stored, params=read_all(stored.params))


def open_model(model: str | os.PathLike[str], checkpoint: str | int = "best", lazily: bool = False) -> StoredModel:
    """Open a run, or import a Hugging Face model, whose parameters are lazy. A run's are too, if `lazily` is set."""
    configure()
    with connected(folder := run_path(model)):
        if is_model_folder(folder):
            from transformer.storage.models import read_run  # Orbax is slow to import.

            stored = read_run(folder, checkpoint, lazily)
            note(f"Using {model}, {stored.origin}.")
            return stored
    if is_bucket(folder):
        raise TransformerError(f"{folder}: holds no run. A Hugging Face folder must be local or mounted.")
    if checkpoint != "best":
        raise TransformerError(f"{model}: is not one of our runs, so it has no checkpoint {checkpoint}.")
    name = os.fspath(model)
    return read_adapter(name).merged(name) if is_adapter(name) else import_model(name)

"""A run's folder, a Hugging Face folder or a hub name becomes a model."""

import os
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from transformer.decoding.options import Precision
from transformer.decoding.translator import Translator, ready_model
from transformer.errors import TransformerError
from transformer.interop.importer import import_model
from transformer.interop.weights import make_files_private
from transformer.parallel.devices import configure, local_devices
from transformer.storage.folder import StoredModel, is_model_folder
from transformer.terminal import note


def load(
    model: str | os.PathLike[str],
    *,
    precision: Precision = "auto",
    devices: int | None = None,
    checkpoint: str | int = "best",
) -> Translator:
    """Load a model for decoding. `checkpoint` is "best", "latest" or a step of one of our runs."""
    translator = load_for_command(model, precision, devices, checkpoint)
    make_files_private(ready_model(translator).device_model.kept_params)
    return translator


def load_for_command(
    model: str | os.PathLike[str], precision: Precision, devices: int | None, checkpoint: str | int
) -> Translator:
    """A command reads the stored weights again at once or never, so it needs no copy of a folder's files."""
    if precision not in ("auto", "float32", "bfloat16", "int8"):
        raise TransformerError(f"precision can't be {precision!r}. Choose from auto, float32, bfloat16, int8.")
    chosen = local_devices(devices)
    return Translator(_open_model(model, checkpoint), precision, chosen)


def read_model(model: str | os.PathLike[str], checkpoint: str | int = "best") -> StoredModel:
    """With its weights as float32 arrays."""
    stored = _open_model(model, checkpoint)
    return replace(stored, params=jax.tree.map(np.asarray, stored.params))


def _open_model(model: str | os.PathLike[str], checkpoint: str | int) -> StoredModel:
    """An imported model's weights are left unread."""
    configure()
    folder = Path(model).expanduser()
    if is_model_folder(folder):
        from transformer.storage.checkpoints import read_run  # Orbax is slow to import.

        stored = read_run(folder, checkpoint)
        note(f"Using {model}, {stored.origin}.")
        return stored
    if checkpoint != "best":
        raise TransformerError(f"{model}: is not one of our runs, so it has no checkpoint {checkpoint}.")
    return import_model(os.fspath(model))

"""Chooses or averages the weights of a run, and saves a model that has no run."""

import contextlib
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from transformer.errors import TransformerError
from transformer.storage import checkpoints
from transformer.storage.folder import StoredModel, check_unused, is_model_folder, new_folder, read_folder, write_folder


def read_run(folder: Path, checkpoint: str | int = "best") -> StoredModel:
    """The model with the weights of its "best" or "latest" checkpoint, or of a given step."""
    model, _ = read_folder(folder)
    steps = _steps(folder, checkpoint)
    step, params = checkpoints.first_whole(folder, steps, lambda step: checkpoints.read_item(folder, step, "params"))
    summary = checkpoints.read_record(folder, step).get("summary")
    choice = "the latest, not validated" if not summary and checkpoint == "best" else summary
    if summary and checkpoint == "best" and len(steps) > 1:
        choice = f"the best, {summary}"
    return replace(model, params=params, origin=f"step {step}" + (f" ({choice})" if choice else ""))


def average(folder: Path, output: Path, count: int, of: str = "latest") -> list[int]:
    """Write a model whose weights are the mean of `count` checkpoints (paper §6.1). Returns their steps."""
    if not is_model_folder(folder):
        raise TransformerError(f"{folder}: is not the folder of one of our runs.")
    model, _ = read_folder(folder)
    check_unused(output)
    steps = sorted(_steps(folder, of)[:count])
    total = None
    for step in steps:
        params = jax.tree.map(lambda leaf: leaf.astype(np.float64), checkpoints.read_item(folder, step, "params"))
        total = params if total is None else jax.tree.map(np.add, total, params)
    mean = jax.tree.map(lambda leaf: (leaf / len(steps)).astype(np.float32), total)
    write_model(output, replace(model, params=mean), f"the mean of steps {', '.join(map(str, steps))}", steps[-1])
    return steps


def write_model(folder: Path, model: StoredModel, summary: str, step: int = 0) -> None:
    """A folder with one checkpoint, and no run to go on with."""
    with new_folder(folder) as partial:
        write_folder(partial, model)
        with contextlib.closing(checkpoints.CheckpointWriter(partial, keep_latest=1)) as writer:
            writer.save(step, {"params": model.params}, {"summary": summary})


def _steps(folder: Path, checkpoint: str | int) -> list[int]:
    saved = checkpoints.saved_steps(folder)
    if not saved:
        raise TransformerError(f"{folder}: has no checkpoint yet.")
    if checkpoint == "best":
        return checkpoints.best_first(folder)
    if checkpoint == "latest":
        return saved[::-1]
    if str(checkpoint) not in map(str, saved):
        listed = ", ".join(map(str, saved))
        raise TransformerError(f"{folder}: has no checkpoint {checkpoint}. Choose best, latest or one of {listed}.")
    return [int(checkpoint)]

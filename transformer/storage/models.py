"""Reads a model from a run's checkpoint or from the mean of several, and writes a folder that holds only a model."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer.errors import TransformerError
from transformer.files import check_unused, new_folder
from transformer.storage.checkpoints import (
    CheckpointWriter,
    DamagedCheckpoint,
    PrunedCheckpoint,
    Result,
    SaveFailed,
    read_frozen_params,
    read_item,
    read_record,
    saved_steps,
)
from transformer.storage.folder import StoredModel, is_model_folder, read_folder, write_folder
from transformer.storage.params import FlatParams, merge_params, read_all
from transformer.terminal import note

MAX_ATTEMPTS_IF_PRUNED = 5


def read_run(folder: Path, checkpoint: str | int = "best", lazily: bool = False) -> StoredModel:
    """Read the model with the parameters of its "best" or "latest" checkpoint, or of a given step.

    Lazy parameters are checked now, and read again when they are used.
    """
    model = read_folder(folder)

    def read() -> StoredModel:
        steps = _candidate_steps(folder, checkpoint)
        read_step = functools.partial(_read_full_params, folder, model=model, lazily=lazily)
        if checkpoint in ("best", "latest"):
            step, params = _read_first_intact(folder, steps, read_step)
        else:
            step, params = steps[0], read_step(steps[0])
        return replace(model, params=params, origin=_describe_step(folder, step, checkpoint, len(steps)))

    return _retry_if_pruned(read)


def read_unmerged(folder: Path, checkpoint: str | int) -> FlatParams:
    """Read the frozen parameters lazily, with the trained ones and their adapters beside them."""

    def read(step: int) -> FlatParams:
        return read_frozen_params(folder, step, True) | flatten_dict(_read_trained(folder, step, False), sep="/")

    return _retry_if_pruned(lambda: _read_first_intact(folder, _candidate_steps(folder, checkpoint), read)[1])


def describe_best_checkpoint(folder: Path) -> str:
    """Describe the checkpoint that `read_run` takes by default."""
    steps = _steps_best_first(folder)
    return _read_first_intact(folder, steps, lambda step: _describe_step(folder, step, "best", len(steps)))[1]


def average(folder: Path, output: Path, count: int, of: str = "latest") -> list[int]:
    """Write a model whose parameters are the mean of `count` checkpoints (paper §6.1), and return their steps."""
    if not is_model_folder(folder):
        raise TransformerError(f"{folder}: is not the folder of one of our runs.")
    model = read_folder(folder)
    check_unused(output)

    def sum_params() -> tuple[list[int], Any]:
        steps, total = sorted(_candidate_steps(folder, of)[:count]), None
        for step in steps:
            params = jax.tree.map(lambda leaf: leaf.astype(np.float64), _read_full_params(folder, step, model))
            total = params if total is None else jax.tree.map(np.add, total, params)
        return steps, total

    steps, total = _retry_if_pruned(sum_params)
    mean = jax.tree.map(lambda leaf: (leaf / len(steps)).astype(np.float32), total)
    write_model(output, replace(model, params=mean), f"the mean of steps {', '.join(map(str, steps))}", steps[-1])
    return steps


def write_model(folder: Path, model: StoredModel, summary: str, step: int = 0) -> None:
    """Write a model folder that has one checkpoint and no training state."""
    try:
        with new_folder(folder) as partial:
            write_folder(partial, model)
            with contextlib.closing(CheckpointWriter(partial, keep_latest=1)) as writer:
                writer.save(step, {"params": jax.tree.map(np.asarray, model.params)}, {"summary": summary})
    except SaveFailed as error:
        raise TransformerError(f"{folder}: couldn't be written: {error.reason}.") from error


def _read_first_intact(folder: Path, steps: Iterable[int], read: Callable[[int], Result]) -> tuple[int, Result]:
    """Read the first of these checkpoints that isn't damaged."""
    for step in steps:
        try:
            return step, read(step)
        except DamagedCheckpoint as damage:
            note(f"{damage} It is skipped.")
    raise TransformerError(f"{folder}: has no intact checkpoint.")


def _candidate_steps(folder: Path, checkpoint: str | int) -> list[int]:
    """List the steps to try for "best", "latest" or a step number, in order of preference."""
    saved = saved_steps(folder)
    if not saved:
        raise TransformerError(f"{folder}: has no checkpoint yet.")
    if checkpoint == "best":
        return _steps_best_first(folder)
    if checkpoint == "latest":
        return saved[::-1]
    if str(checkpoint) not in map(str, saved):
        listed = ", ".join(map(str, saved))
        raise TransformerError(f"{folder}: has no checkpoint {checkpoint}. Choose best, latest or one of {listed}.")
    return [int(checkpoint)]


def _steps_best_first(folder: Path) -> list[int]:
    """Sort the steps by validation score, and then newest first."""

    def rank(step: int) -> tuple[float, int]:
        try:
            score = read_record(folder, step).get("score")
        except DamagedCheckpoint:
            return np.inf, step  # It is tried first, so that the damage is reported.
        return (-np.inf if score is None else score), step

    return sorted(saved_steps(folder), key=rank, reverse=True)


def _describe_step(folder: Path, step: int, checkpoint: str | int, candidates: int) -> str:
    summary = read_record(folder, step).get("summary")
    detail = "the latest, not validated" if not summary and checkpoint == "best" else summary
    if summary and checkpoint == "best" and candidates > 1:
        detail = f"the best, {summary}"
    return f"step {step}" + (f" ({detail})" if detail else "")


def _read_trained(folder: Path, step: int, lazily: bool) -> dict[str, Any]:
    return read_item(
        folder, step, "average" if "average" in read_record(folder, step)["checksums"] else "params", lazily
    )


def _read_full_params(folder: Path, step: int, model: StoredModel, lazily: bool = False) -> dict[str, Any]:
    trained, added_rows = _read_trained(folder, step, lazily), model.generation_config.added_rows
    merged = merge_params(read_frozen_params(folder, step, lazily), trained, added_rows)
    return merged if lazily else read_all(merged)


def _retry_if_pruned(read: Callable[[], Result]) -> Result:
    """Retry `read`, which lists checkpoints and then reads some, if a live run deletes one in between."""
    for _ in range(MAX_ATTEMPTS_IF_PRUNED - 1):
        with contextlib.suppress(PrunedCheckpoint):
            return read()
    return read()

"""Chooses or averages the weights of a run, and saves a model that has no run."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transformer.data.store import some_sources
from transformer.errors import TransformerError
from transformer.storage import checkpoints
from transformer.storage.base import Named, merge_into, read_base
from transformer.storage.folder import StoredModel, check_unused, is_model_folder, new_folder, read_folder, write_folder
from transformer.text.bpe import RESERVED, BpeTokenizer
from transformer.text.tidying import guess_habits, survey

SOURCES_SURVEYED = 4000


def read_run(folder: Path, checkpoint: str | int = "best") -> StoredModel:
    """The model with the weights of its "best" or "latest" checkpoint, or of a given step."""
    model = with_habits(read_folder(folder)[0], folder)

    def read() -> StoredModel:
        steps = _steps(folder, checkpoint)
        step, params = checkpoints.first_whole(folder, steps, lambda step: _whole_weights(folder, step, model))
        return replace(model, params=params, origin=_origin(folder, step, checkpoint, len(steps)))

    return checkpoints.listing_again(read)


def best_origin(folder: Path) -> str:
    """Which checkpoint `read_run` takes by default, in words."""
    steps = checkpoints.best_first(folder)
    return checkpoints.first_whole(folder, steps, lambda step: _origin(folder, step, "best", len(steps)))[1]


def with_habits(model: StoredModel, folder: Path) -> StoredModel:
    """Release 0.1 didn't record how a run's sources are written, but its prepared data tells, or else its pieces."""
    if model.usage.source_habits or model.tokenizer.kind != BpeTokenizer.kind:
        return model
    prefix = model.usage.options.get("prefix", "")
    sources = some_sources(folder / "data", model.tokenizer.size, SOURCES_SURVEYED)
    if sources:
        habits = survey(model.tokenizer.decode(ids).removeprefix(prefix) for ids in sources)
    else:
        habits = guess_habits(map(model.tokenizer.piece, range(RESERVED, model.tokenizer.size)))
    return replace(model, usage=replace(model.usage, source_habits=habits))


def average(folder: Path, output: Path, count: int, of: str = "latest") -> list[int]:
    """Write a model whose weights are the mean of `count` checkpoints (paper §6.1). Returns their steps."""
    if not is_model_folder(folder):
        raise TransformerError(f"{folder}: is not the folder of one of our runs.")
    model = with_habits(read_folder(folder)[0], folder)
    check_unused(output)

    def summed() -> tuple[list[int], Any]:
        steps, total = sorted(_steps(folder, of)[:count]), None
        for step in steps:
            params = jax.tree.map(lambda leaf: leaf.astype(np.float64), _whole_weights(folder, step, model))
            total = params if total is None else jax.tree.map(np.add, total, params)
        return steps, total

    steps, total = checkpoints.listing_again(summed)
    mean = jax.tree.map(lambda leaf: (leaf / len(steps)).astype(np.float32), total)
    write_model(output, replace(model, params=mean), f"the mean of steps {', '.join(map(str, steps))}", steps[-1])
    return steps


def write_model(folder: Path, model: StoredModel, summary: str, step: int = 0) -> None:
    """A folder with one checkpoint, and no run to go on with."""
    try:
        with new_folder(folder) as partial:
            write_folder(partial, model)
            with contextlib.closing(checkpoints.CheckpointWriter(partial, keep_latest=1)) as writer:
                writer.save(step, {"params": model.params}, {"summary": summary})
    except checkpoints.SaveFailed as error:
        raise TransformerError(f"{folder}: couldn't be written: {error.reason}.") from error


def base_of(folder: Path, step: int) -> Named:
    """The weights that the checkpoint leaves out, if any."""
    expected = checkpoints.read_record(folder, step).get("base")
    return {} if expected is None else read_base(folder, expected)


def _whole_weights(folder: Path, step: int, model: StoredModel) -> dict[str, Any]:
    trained = checkpoints.read_item(folder, step, "params")
    return merge_into(base_of(folder, step), trained, model.usage.added_rows)


def _origin(folder: Path, step: int, checkpoint: str | int, choices: int) -> str:
    summary = checkpoints.read_record(folder, step).get("summary")
    choice = "the latest, not validated" if not summary and checkpoint == "best" else summary
    if summary and checkpoint == "best" and choices > 1:
        choice = f"the best, {summary}"
    return f"step {step}" + (f" ({choice})" if choice else "")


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

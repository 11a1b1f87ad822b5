"""A run's checkpoints, saved by orbax, and the models that are read or averaged from them."""

import contextlib
import errno
import itertools
import json
import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from transformer.errors import TransformerError, first_line, is_out_of_memory, os_errors_for
from transformer.files import check_unused, new_folder, write_json
from transformer.storage.folder import StoredModel, is_model_folder, read_folder, write_folder
from transformer.storage.params import FlatParams, checksum, merge_into, read_frozen
from transformer.terminal import note

Result = TypeVar("Result")
SECONDS_BEFORE_RETRY = 0.5
MAX_LISTINGS = 5


# A run's checkpoints, saved by orbax: each has the weights that train, the optimizer's state and a small record.


class DamagedCheckpoint(TransformerError):
    def __init__(self, folder: Path, step: int, reason: str) -> None:
        super().__init__(f"The checkpoint {_path(folder, step)} is damaged ({reason}).")


class PrunedCheckpoint(TransformerError):
    pass


class SaveFailed(TransformerError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(
            f"A checkpoint couldn't be saved in {folder / 'checkpoints'}: {reason}. Earlier checkpoints are whole, "
            "and the same command goes on from the last of them."
        )
        self.reason = reason


def saved_steps(folder: Path) -> list[int]:
    """Oldest first. A save gets its number as its name only once it is whole."""
    return sorted(int(path.name) for path in (folder / "checkpoints").glob("*") if path.name.isdecimal())


def read_record(folder: Path, step: int) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        record = json.loads(_record_path(folder, step).read_bytes())
        if record["checksum"] != _record_checksum(record["contents"]):
            raise ValueError("its record's checksum is wrong")
        return record["contents"]

    return _patiently(folder, step, read)


def update_record(folder: Path, step: int, changes: dict[str, Any]) -> None:
    write_json(_record_path(folder, step), _sealed(read_record(folder, step) | changes))


def read_item(folder: Path, step: int, item: str) -> dict[str, Any]:
    """The "params" or the "optimizer", as numpy arrays, which suit any devices."""
    record = read_record(folder, step)
    if item in record.get("empty", ()):
        return {}
    path = epath.Path(_path(folder, step).absolute() / item)

    def read() -> dict[str, Any]:
        # The handler, unlike a checkpointer, waits for no other host.
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            shapes = handler.metadata(path).tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
            tree = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
        if checksum(tree) != record["checksums"].get(item):
            raise ValueError(f"the checksum of its {item} is wrong")
        return tree

    return _patiently(folder, step, read)


def _patiently(folder: Path, step: int, read: Callable[[], Result]) -> Result:
    """A first failure may pass, or come from a run that is deleting the checkpoint. Only a second is believed."""
    with contextlib.suppress(Exception):
        return read()
    time.sleep(SECONDS_BEFORE_RETRY)
    try:
        return read()
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        if not _path(folder, step).exists():
            raise PrunedCheckpoint(f"{folder}: its run deleted checkpoint {step} as it was being read.") from error
        if fault := _systems_fault(error):
            raise TransformerError(
                f"The checkpoint {_path(folder, step)} can't be read now ({fault}). Nothing was changed."
            ) from error
        raise DamagedCheckpoint(folder, step, first_line(error)[:80]) from error


def _systems_fault(error: BaseException | None) -> str | None:
    """What went wrong, if it was the machine and not the files' contents."""
    if error is None:
        return None
    if is_out_of_memory(error):
        return "out of memory"
    tensorstores = re.search(r"os_error_code='(\d+)'", str(error))
    code = int(tensorstores[1]) if tensorstores else getattr(error, "errno", None)
    if code and code not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
        return os.strerror(code)
    return _systems_fault(error.__cause__)


def retry_if_pruned(read: Callable[[], Result]) -> Result:
    """`read` lists the checkpoints and reads some. A run that is still training may delete one in between."""
    for _ in range(MAX_LISTINGS - 1):
        with contextlib.suppress(PrunedCheckpoint):
            return read()
    return read()


def first_intact(folder: Path, steps: Iterable[int], read: Callable[[int], Result]) -> tuple[int, Result]:
    """Read the first of these checkpoints that isn't damaged."""
    for step in steps:
        try:
            return step, read(step)
        except DamagedCheckpoint as damage:
            note(f"{damage} Trying the next one.")
    raise TransformerError(f"{folder}: has no whole checkpoint.")


def best_first(folder: Path) -> list[int]:
    """By their validation scores, and then newest first."""

    def merit(step: int) -> tuple[float, int]:
        try:
            score = read_record(folder, step).get("score")
        except DamagedCheckpoint:
            return np.inf, step  # Tried first, so that the damage is reported.
        return (-np.inf if score is None else score), step

    return sorted(saved_steps(folder), key=merit, reverse=True)


def rename_later_checkpoints(folder: Path, step: int) -> None:
    """Rename the damaged checkpoints that a resumed run is about to save again."""
    for later in saved_steps(folder):
        if later > step:
            names = (folder / "checkpoints" / f"damaged-{later}-{count}" for count in itertools.count(1))
            _path(folder, later).rename(next(name for name in names if not name.exists()))


def check_saving(folder: Path) -> None:
    """Orbax ends each save by renaming a folder, which some mounted buckets refuse. Find that out before any work."""
    checkpoints = folder / "checkpoints"  # It may be a link to another disk.
    place = checkpoints if checkpoints.is_dir() else folder
    with (
        os_errors_for(place),
        tempfile.TemporaryDirectory(dir=place, prefix=".trial-", ignore_cleanup_errors=True) as name,
    ):
        partial = Path(name, "partial")
        partial.mkdir()
        (partial / "file").touch()
        try:
            partial.rename(partial.with_name("whole"))
        except OSError as error:
            raise TransformerError(
                f"{place}: folders can't be renamed there ({error.strerror or first_line(error)}), so no checkpoint "
                "could be saved. Choose another --out. A mounted bucket needs a hierarchical namespace."
            ) from error


@dataclass
class _LatestAndChosen(ocp.checkpoint_managers.PreservationPolicy):
    latest: int
    chosen: Sequence[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in self.chosen or step in sorted(steps)[-self.latest :] for step in steps]


class CheckpointWriter:
    """Saves in the background. With several hosts, all of them call every method."""

    def __init__(self, folder: Path, keep_latest: int, base: int | None = None) -> None:
        """`base` is the checksum of the run's base, if it has one."""
        self._folder, self._base = folder, base
        self._policy = _LatestAndChosen(keep_latest)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        with self._reporting_failure():
            self._manager = ocp.CheckpointManager((folder / "checkpoints").absolute(), options=options)

    def save(self, step: int, items: dict[str, Any], record: dict[str, Any], keep: Sequence[int] = ()) -> None:
        """`items` holds trees of numpy arrays. Checkpoints in `keep` stay, however old they are."""
        contents = record | {"checksums": {name: checksum(tree) for name, tree in items.items()}}
        if self._base is not None:
            contents["base"] = self._base
        # Orbax refuses a tree with no arrays, such as plain SGD's state.
        if empty := [name for name, tree in items.items() if not tree]:
            contents["empty"] = empty
        sealed = _sealed(contents)
        trees = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items() if tree}
        self.wait()
        self._policy.chosen = keep
        with self._reporting_failure():
            self._manager.save(step, args=ocp.args.Composite(record=ocp.args.JsonSave(sealed), **trees), force=True)

    def wait(self) -> None:
        with self._reporting_failure():
            self._manager.wait_until_finished()

    def check(self) -> None:
        """Raise the failure of a save in the background, without waiting for one."""
        if not self._manager.is_saving_in_progress():
            self.wait()

    def close(self) -> None:
        with self._reporting_failure():
            self._manager.close()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            full = any(sign in str(error) for sign in ("No space left", "ENOSPC", "quota", "File too large"))
            raise SaveFailed(self._folder, "the disk is full" if full else first_line(error)) from error


def _path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / str(step)


def _record_path(folder: Path, step: int) -> Path:
    return _path(folder, step) / "record" / "metadata"


def _sealed(contents: dict[str, Any]) -> dict[str, Any]:
    return {"contents": contents, "checksum": _record_checksum(contents)}


def _record_checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


# Chooses or averages the weights of a run, and saves a model that has no run.


def read_run(folder: Path, checkpoint: str | int = "best") -> StoredModel:
    """The model with the weights of its "best" or "latest" checkpoint, or of a given step."""
    model = read_folder(folder)

    def read() -> StoredModel:
        steps = _steps(folder, checkpoint)
        step, params = first_intact(folder, steps, lambda step: _whole_weights(folder, step, model))
        return replace(model, params=params, origin=_origin(folder, step, checkpoint, len(steps)))

    return retry_if_pruned(read)


def best_origin(folder: Path) -> str:
    """Which checkpoint `read_run` takes by default, in words."""
    steps = best_first(folder)
    return first_intact(folder, steps, lambda step: _origin(folder, step, "best", len(steps)))[1]


def average(folder: Path, output: Path, count: int, of: str = "latest") -> list[int]:
    """Write a model whose weights are the mean of `count` checkpoints (paper §6.1). Returns their steps."""
    if not is_model_folder(folder):
        raise TransformerError(f"{folder}: is not the folder of one of our runs.")
    model = read_folder(folder)
    check_unused(output)

    def summed() -> tuple[list[int], Any]:
        steps, total = sorted(_steps(folder, of)[:count]), None
        for step in steps:
            params = jax.tree.map(lambda leaf: leaf.astype(np.float64), _whole_weights(folder, step, model))
            total = params if total is None else jax.tree.map(np.add, total, params)
        return steps, total

    steps, total = retry_if_pruned(summed)
    mean = jax.tree.map(lambda leaf: (leaf / len(steps)).astype(np.float32), total)
    write_model(output, replace(model, params=mean), f"the mean of steps {', '.join(map(str, steps))}", steps[-1])
    return steps


def write_model(folder: Path, model: StoredModel, summary: str, step: int = 0) -> None:
    """A folder with one checkpoint, and no run to go on with."""
    try:
        with new_folder(folder) as partial:
            write_folder(partial, model)
            with contextlib.closing(CheckpointWriter(partial, keep_latest=1)) as writer:
                writer.save(step, {"params": model.params}, {"summary": summary})
    except SaveFailed as error:
        raise TransformerError(f"{folder}: couldn't be written: {error.reason}.") from error


def frozen_params_of(folder: Path, step: int) -> FlatParams:
    """The weights that the checkpoint leaves out, if any."""
    expected = read_record(folder, step).get("base")
    return {} if expected is None else read_frozen(folder, expected)


def _whole_weights(folder: Path, step: int, model: StoredModel) -> dict[str, Any]:
    trained = read_item(folder, step, "params")
    return merge_into(frozen_params_of(folder, step), trained, model.generation_config.added_rows)


def _origin(folder: Path, step: int, checkpoint: str | int, choices: int) -> str:
    summary = read_record(folder, step).get("summary")
    choice = "the latest, not validated" if not summary and checkpoint == "best" else summary
    if summary and checkpoint == "best" and choices > 1:
        choice = f"the best, {summary}"
    return f"step {step}" + (f" ({choice})" if choice else "")


def _steps(folder: Path, checkpoint: str | int) -> list[int]:
    saved = saved_steps(folder)
    if not saved:
        raise TransformerError(f"{folder}: has no checkpoint yet.")
    if checkpoint == "best":
        return best_first(folder)
    if checkpoint == "latest":
        return saved[::-1]
    if str(checkpoint) not in map(str, saved):
        listed = ", ".join(map(str, saved))
        raise TransformerError(f"{folder}: has no checkpoint {checkpoint}. Choose best, latest or one of {listed}.")
    return [int(checkpoint)]

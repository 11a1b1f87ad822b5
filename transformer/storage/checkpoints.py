"""A run's checkpoints, saved by orbax: each has the weights, the optimizer's state and a small record."""

import contextlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from transformer.errors import TransformerError, first_line
from transformer.storage.arrays import checksum
from transformer.terminal import note

Result = TypeVar("Result")


class DamagedCheckpoint(TransformerError):
    def __init__(self, folder: Path, step: int, reason: str) -> None:
        super().__init__(f"The checkpoint {_path(folder, step)} is damaged ({reason}).")


def saved_steps(folder: Path) -> list[int]:
    """Oldest first. A save gets its number as its name only once it is whole."""
    return sorted(int(path.name) for path in (folder / "checkpoints").glob("*") if path.name.isdecimal())


def read_record(folder: Path, step: int) -> dict[str, Any]:
    try:
        record = json.loads((_path(folder, step) / "record" / "metadata").read_bytes())
        if record["checksum"] != _record_checksum(record["contents"]):
            raise ValueError("its record's checksum is wrong")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(folder, step, first_line(error)) from error
    return record["contents"]


def read_item(folder: Path, step: int, item: str) -> dict[str, Any]:
    """The "params" or the "optimizer", as numpy arrays, which suit any devices."""
    record = read_record(folder, step)
    if item in record.get("empty", ()):
        return {}
    expected = record["checksums"].get(item)
    path = epath.Path(_path(folder, step).absolute() / item)
    try:
        # The handler, unlike a checkpointer, waits for no other host.
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            shapes = handler.metadata(path).tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
            tree = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        raise DamagedCheckpoint(folder, step, first_line(error)[:80]) from error
    if checksum(tree) != expected:
        raise DamagedCheckpoint(folder, step, f"the checksum of its {item} is wrong")
    return tree


def first_whole(folder: Path, steps: Iterable[int], read: Callable[[int], Result]) -> tuple[int, Result]:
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


def set_aside_after(folder: Path, step: int) -> None:
    """Rename the damaged checkpoints that a resumed run is about to save again."""
    for later in saved_steps(folder):
        if later > step:
            names = (folder / "checkpoints" / f"damaged-{later}-{count}" for count in itertools.count(1))
            _path(folder, later).rename(next(name for name in names if not name.exists()))


@dataclass
class _LatestAndChosen(ocp.checkpoint_managers.PreservationPolicy):
    latest: int
    chosen: Sequence[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in self.chosen or step in sorted(steps)[-self.latest :] for step in steps]


class CheckpointWriter:
    """Saves in the background. With several hosts, all of them call every method."""

    def __init__(self, folder: Path, keep_latest: int) -> None:
        self._folder = folder
        self._policy = _LatestAndChosen(keep_latest)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        with self._reporting_failure():
            self._manager = ocp.CheckpointManager((folder / "checkpoints").absolute(), options=options)

    def save(self, step: int, items: dict[str, Any], record: dict[str, Any], keep: Sequence[int] = ()) -> None:
        """`items` holds trees of numpy arrays. Checkpoints in `keep` stay, however old they are."""
        contents = record | {"checksums": {name: checksum(tree) for name, tree in items.items()}}
        # Orbax refuses a tree with no arrays, such as plain SGD's state.
        if empty := [name for name, tree in items.items() if not tree]:
            contents["empty"] = empty
        sealed = {"contents": contents, "checksum": _record_checksum(contents)}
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
            reason = "the disk is full" if full else first_line(error)
            raise TransformerError(
                f"A checkpoint couldn't be saved in {self._folder}: {reason}. Earlier checkpoints are whole, "
                "and the same command goes on from the last of them."
            ) from error


def _path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / str(step)


def _record_checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())

"""Saves a run's checkpoints with orbax, and restores them.

A checkpoint holds the trainable parameters, the optimizer's state and a small JSON record, each with a checksum.
With --ema, it also holds the parameters' moving average, which is then the model that is read from it.
Frozen parameters are stored once for the whole run (see params.py), and the record's key "base" holds their checksum.
"""

import contextlib
import errno
import functools
import itertools
import json
import os
import re
import tempfile
import textwrap
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from transformer.buckets import is_bucket, is_failed_request
from transformer.errors import TransformerError, first_line, is_out_of_memory, os_errors_for
from transformer.files import write_json
from transformer.parallel import hosts
from transformer.parallel.devices import host_memory
from transformer.storage import arrays
from transformer.storage.arrays import Padded
from transformer.storage.folder import CONFIG
from transformer.storage.params import FlatParams, checksum, read_frozen
from transformer.terminal import note

Result = TypeVar("Result")
ITEMS = ("params", "optimizer", "average")
WRONG_CHECKSUM = "the checksum is wrong"
SECONDS_BEFORE_RETRY = 0.5
# Training goes on during a save only if a copy of this host's shards takes at most this share of its memory.
MAX_COPY_SHARE = 1 / 8


class DamagedCheckpoint(TransformerError):
    def __init__(self, folder: Path, step: int, item: str, reason: str) -> None:
        super().__init__(f"The checkpoint {_path(folder, step)} is damaged in its {item} ({reason}).")


class PrunedCheckpoint(TransformerError):
    """A run that is still training deleted the checkpoint while it was being read."""


class NotFinite(Exception):
    """A checkpoint wasn't saved, since its arrays hold NaN or infinity."""


class SaveFailed(TransformerError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(
            f"A checkpoint couldn't be saved in {folder / 'checkpoints'}: {reason}. Earlier checkpoints are intact, "
            "and the same command resumes from the last of them."
        )
        self.reason = reason


def saved_steps(folder: Path) -> list[int]:
    """List the complete steps, oldest first. Orbax ends a save with a rename, or in a bucket with a marker file."""
    checkpoints = folder / "checkpoints"
    paths = [path for path in checkpoints.iterdir() if path.name.isdecimal()] if checkpoints.is_dir() else []
    return sorted(int(path.name) for path in paths if not is_bucket(folder) or (path / "commit_success.txt").exists())


def read_record(folder: Path, step: int) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        record = json.loads(_record_path(folder, step).read_bytes())
        if record["checksum"] != _record_checksum(record["contents"]):
            raise ValueError(WRONG_CHECKSUM)
        return record["contents"]

    return _read_with_retry(folder, step, "record", read)


def update_record(folder: Path, step: int, changes: dict[str, Any]) -> None:
    write_json(_record_path(folder, step), _with_checksum(read_record(folder, step) | changes))


def read_item(folder: Path, step: int, item: str, lazily: bool = False) -> dict[str, Any]:
    """Read the "params", the "optimizer" or the "average" as numpy arrays, or as lazy ones."""
    record, path = read_record(folder, step), _orbax_path(_path(folder, step) / item)
    if item in record.get("empty", ()):
        return {}

    def read_part(shapes: Any) -> dict[str, Any]:
        return _read_with_retry(folder, step, item, lambda: arrays.read_numpy(path, shapes))

    def read() -> dict[str, Any]:
        shapes = arrays.stored_shapes(path, record.get("rows", {}).get(item))
        tree = arrays.lazy_arrays(shapes, read_part) if lazily else arrays.read_numpy(path, shapes)
        if checksum(tree) != record["checksums"].get(item):
            raise ValueError(WRONG_CHECKSUM)
        return tree

    return _read_with_retry(folder, step, item, read)


def read_frozen_params(folder: Path, step: int, lazily: bool = False) -> FlatParams:
    """Read the frozen parameters that the checkpoint leaves out, if there are any."""
    expected = read_record(folder, step).get("base")
    return {} if expected is None else read_frozen(folder, expected, lazily)


def restore_latest(folder: Path, targets: dict[str, Padded]) -> tuple[int, dict[str, Any]] | None:
    """Restore the latest intact checkpoint straight onto the devices, if there is any. All hosts must call this."""
    steps = hosts.from_main_host(hosts.on_main_host(lambda: saved_steps(folder)))
    for step in reversed(steps):
        try:
            items = {item: _restore_item(folder, step, item, target) for item, target in targets.items()}
        except TransformerError:
            # Only the main host judges, since an intact checkpoint may look damaged on a host whose mount lags.
            if not hosts.from_main_host(hosts.on_main_host(functools.partial(_is_damaged, folder, step, targets))):
                raise
        else:
            hosts.on_main_host(functools.partial(_rename_later_checkpoints, folder, step))
            return step, items
    if steps:
        raise TransformerError(
            f"{folder}: has no intact checkpoint. If the damage is only in the optimizer's state, use --init-from to "
            "start a new run from the saved parameters."
        )
    return None


def _restore_item(folder: Path, step: int, item: str, target: Padded) -> dict[str, Any]:
    path = _orbax_path(_path(folder, step) / item)

    def read() -> tuple[dict[str, Any], int]:
        record, shapes = read_record(folder, step), {}
        if item not in record.get("empty", ()):
            shapes = _read_with_retry(
                folder, step, item, lambda: arrays.stored_shapes(path, record.get("rows", {}).get(item))
            )
        if jax.tree.map(np.shape, shapes) != jax.tree.map(np.shape, target.shapes):
            if item == "optimizer":
                raise TransformerError(
                    "The run was started with another kind of optimizer. Pass the same one to resume."
                )
            raise TransformerError(f"The checkpoint {_path(folder, step)} doesn't fit the model in the run's {CONFIG}.")
        tree = _read_with_retry(folder, step, item, lambda: arrays.read_shards(path, target.arrays)) if shapes else {}
        return tree, record["checksums"].get(item)

    tree, expected = hosts.on_all_hosts(read)
    if any(hosts.from_all_hosts(arrays.summarize(target._replace(arrays=tree)).checksum != expected)):
        raise DamagedCheckpoint(folder, step, item, WRONG_CHECKSUM)
    return tree


def _is_damaged(folder: Path, step: int, items: Iterable[str]) -> bool:
    try:
        for item in items:
            read_item(folder, step, item, lazily=True)
    except DamagedCheckpoint as damage:
        note(f"{damage} It is skipped.")
        return True
    return False


def _rename_later_checkpoints(folder: Path, step: int) -> None:
    """Rename the damaged checkpoints that a resumed run is about to save again."""
    for later in saved_steps(folder):
        if later > step:
            names = (folder / "checkpoints" / f"damaged-{later}-{count}" for count in itertools.count(1))
            _path(folder, later).rename(next(name for name in names if not name.exists()))


def check_saving(folder: Path) -> None:
    """Fail early if folders can't be renamed, as on some mounted buckets. Orbax ends each save with a rename."""
    if is_bucket(folder):
        return
    checkpoints = folder / "checkpoints"  # It may be a link to another disk.
    parent = checkpoints if checkpoints.is_dir() else folder
    with (
        os_errors_for(parent),
        tempfile.TemporaryDirectory(dir=parent, prefix=".trial-", ignore_cleanup_errors=True) as name,
    ):
        partial = Path(name, "partial")
        partial.mkdir()
        (partial / "file").touch()
        try:
            partial.rename(partial.with_name("whole"))
        except OSError as error:
            raise TransformerError(
                f"{parent}: folders can't be renamed there ({error.strerror or first_line(error)}), so no checkpoint "
                "could be saved. Choose another --out. A mounted bucket needs a hierarchical namespace."
            ) from error


class CheckpointWriter:
    """Saves checkpoints in the background. With several hosts, all of them must call every method."""

    def __init__(self, folder: Path, keep_latest: int, frozen_checksum: int | None = None) -> None:
        self._folder, self._frozen_checksum = folder, frozen_checksum
        self._policy = _KeepLatestAndPinned(keep_latest)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        self._copies_first = True
        handlers = {item: arrays.saving_handler(lambda: self._copies_first) for item in ITEMS}
        handlers["record"] = ocp.JsonCheckpointHandler()
        with self._reporting_failure():
            self._manager = ocp.CheckpointManager(
                _orbax_path(folder / "checkpoints"), options=options, item_handlers=handlers
            )

    def save(
        self,
        step: int,
        items: dict[str, Any],
        record: dict[str, Any],
        keep: Sequence[int] = (),
        finite: Sequence[str] = (),
    ) -> None:
        """An item is a Padded or a tree of arrays, which may change once this returns.

        Checkpoints in `keep` stay, however old they are. If an item that `finite` names isn't, NotFinite is raised.
        """
        padded = {name: item if isinstance(item, Padded) else Padded(item, item) for name, item in items.items()}
        summaries = {name: arrays.summarize(item) for name, item in padded.items()}
        if not all(summaries[name].is_finite for name in finite):
            raise NotFinite
        contents = record | {"checksums": {name: summary.checksum for name, summary in summaries.items()}}
        if self._frozen_checksum is not None:
            contents["base"] = self._frozen_checksum
        # Orbax refuses a tree with no arrays, such as plain SGD's state.
        if empty := [name for name, item in padded.items() if not item.arrays]:
            contents["empty"] = empty
        if rows := {name: item.rows() for name, item in padded.items() if item.rows()}:
            contents["rows"] = rows
        stored_record = _with_checksum(contents)
        trees = {name: ocp.args.PyTreeSave(item.arrays) for name, item in padded.items() if item.arrays}
        self.wait()
        self._policy.pinned = keep
        self._copies_first = sum(item.host_bytes() for item in padded.values()) <= MAX_COPY_SHARE * host_memory()
        with self._reporting_failure():
            self._manager.save(
                step, args=ocp.args.Composite(record=ocp.args.JsonSave(stored_record), **trees), force=True
            )
        if not self._copies_first:
            self.wait()

    def prune(self, keep: Sequence[int]) -> None:
        """Delete the old checkpoints that are not in `keep`, as the next save would."""
        with self._reporting_failure():
            for step in sorted(self._manager.all_steps())[: -self._policy.latest]:
                if step not in keep:
                    self._manager.delete(step)

    def wait(self) -> None:
        with self._reporting_failure():
            self._manager.wait_until_finished()

    def check(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one in progress."""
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
            full = any(phrase in str(error) for phrase in ("No space left", "ENOSPC", "quota", "File too large"))
            raise SaveFailed(self._folder, "the disk is full" if full else first_line(error)) from error


@dataclass
class _KeepLatestAndPinned(ocp.checkpoint_managers.PreservationPolicy):
    latest: int
    pinned: Sequence[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in self.pinned or step in sorted(steps)[-self.latest :] for step in steps]


def _read_with_retry(folder: Path, step: int, item: str, read: Callable[[], Result]) -> Result:
    """Call `read`, and once more if it fails, since the failure may be transient or the run may be deleting it."""
    with contextlib.suppress(Exception):
        return read()
    time.sleep(SECONDS_BEFORE_RETRY)
    try:
        return read()
    except TransformerError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        if not _path(folder, step).exists():
            raise PrunedCheckpoint(f"{folder}: its run deleted checkpoint {step} as it was being read.") from error
        if reason := _system_error(error):
            raise TransformerError(
                f"The checkpoint {_path(folder, step)} can't be read now ({reason}). Nothing was changed."
            ) from error
        reason = textwrap.shorten(first_line(error), 80, placeholder="…")
        raise DamagedCheckpoint(folder, step, item, reason) from error


def _system_error(error: BaseException | None) -> str | None:
    """Describe the error if the machine caused it. Return None if the files' contents did."""
    if error is None:
        return None
    if is_out_of_memory(error):
        return "out of memory"
    if is_failed_request(error):
        return first_line(error)
    tensorstore_code = re.search(r"os_error_code='(\d+)'", str(error))
    code = int(tensorstore_code[1]) if tensorstore_code else getattr(error, "errno", None)
    if code and code not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
        return os.strerror(code)
    return _system_error(error.__cause__)


def _path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / str(step)


def _orbax_path(path: Path) -> epath.Path:
    """Orbax needs an absolute path, and `absolute` would put the working directory before a URL."""
    return epath.Path(path if is_bucket(path) else path.absolute())


def _record_path(folder: Path, step: int) -> Path:
    return _path(folder, step) / "record" / "metadata"


def _with_checksum(contents: dict[str, Any]) -> dict[str, Any]:
    return {"contents": contents, "checksum": _record_checksum(contents)}


def _record_checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())

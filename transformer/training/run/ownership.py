"""Users may keep their own files in a run's folder. Only what a run made is ever replaced."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from transformer.atomic import write_json
from transformer.data.preparation import MANIFEST, read_manifest
from transformer.data.store import STORE_FILES
from transformer.errors import TransformerError
from transformer.storage.base import BASE
from transformer.storage.folder import CONFIG, is_model_folder

LOCK = ".lock"
CLAIMS = ".made.json"  # Lists the names that runs have begun to write.
PREPARED_DATA = tuple(f"data/{name}" for name in (*STORE_FILES, MANIFEST))
MODEL_AND_LOGS = (CONFIG, "tokenizer", "checkpoints", "metrics.jsonl", "curves.png")
HELD_OUT = "held_out.jsonl"


def check_usable(folder: Path) -> None:
    _check_free(folder, (*MODEL_AND_LOGS, *PREPARED_DATA))
    if (folder / LOCK).exists() and (folder / LOCK).stat().st_size:  # Locking would empty it.
        raise _not_ours(folder, LOCK)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    check_usable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise TransformerError(f"{folder}: is in use by another training run.") from error
    try:
        yield
    finally:
        lock.release()


def claim(folder: Path, names: Sequence[str]) -> None:
    """Call it just before writing them, so that a start that fails sooner leaves no claim on the names."""
    _check_free(folder, names)
    if not (claimed := _claimed(folder)).issuperset(names):
        write_json(folder / CLAIMS, sorted(claimed.union(names)))


def discard(folder: Path, name: str) -> None:
    """Remove a file that an earlier start made, and this one has no use for."""
    if name in _claimed(folder):
        (folder / name).unlink(missing_ok=True)


def _check_free(folder: Path, names: Sequence[str]) -> None:
    claimed = _claimed(folder)
    for name in names:
        if os.path.lexists(folder / name) and name not in claimed:
            raise _not_ours(folder, name)
    # A run's data may have been deleted, and the user's put in its place.
    if _is_json(folder / "data" / MANIFEST) and not read_manifest(folder / "data"):
        raise _not_ours(folder, f"data/{MANIFEST}")
    if (folder / CONFIG).exists() and not is_model_folder(folder):
        raise _not_ours(folder, CONFIG)


def _claimed(folder: Path) -> set[str]:
    # Release 0.1 kept no list, and a copy of a folder may lack its hidden files.
    if not _is_json(folder / CLAIMS):
        if not is_model_folder(folder):
            was_preparing = all((folder / name).exists() for name in (LOCK, *PREPARED_DATA[:-1]))
            return set(PREPARED_DATA) if was_preparing else set()
        settings = (json.loads((folder / CONFIG).read_bytes()).get("training") or {}).get("settings", {})
        asked = {HELD_OUT: settings.get("valid_split"), BASE: settings.get("lora_rank") or settings.get("freeze")}
        return {*MODEL_AND_LOGS, *PREPARED_DATA, *filter(asked.get, asked)}
    return set(json.loads((folder / CLAIMS).read_bytes()))


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _not_ours(folder: Path, name: str) -> TransformerError:
    return TransformerError(
        f"{folder}: has a {name} that isn't from one of our runs. Move it, or choose another --out."
    )

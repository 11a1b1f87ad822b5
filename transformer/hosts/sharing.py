"""Whether the hosts see one and the same folder. Its name can't tell, since each node may have a disk of its own."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from transformer.errors import TransformerError
from transformer.hosts.messages import from_all, from_leader, is_leader, note_once

SECONDS_TO_APPEAR = 3.0  # A network's file system may be slow to show what another node has made.


def check_shared(folder: Path) -> None:
    """The leader must have made the folder."""
    if jax.process_count() > 1 and (apart := _hosts_apart(folder, SECONDS_TO_APPEAR)):
        others = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
        raise TransformerError(
            f"--out {folder} isn't shared: host {apart[0]}{others} can't see what the first host writes there. "
            "Choose a folder that all the hosts mount."
        )


def drop_unshared_cache() -> None:
    """Call it before anything is compiled for several hosts.

    Only the leader writes JAX's compilation cache, and GPUs' kernels are tuned by all hosts together. So hosts that
    lack a program would wait for ever for a leader that has it.
    """
    if jax.process_count() == 1:
        return
    was_on = jax.config.values["jax_enable_compilation_cache"]
    name = jax.config.values["jax_compilation_cache_dir"] if was_on else None
    _turn_cache(False)  # The messages are compiled programs too.
    names = from_all(name)
    if not any(names):
        return
    # The folder's name is a part of each program's key.
    if len(set(names)) == 1 and ("://" in str(name) or not _hosts_apart(Path(str(name)), seconds=0)):
        _turn_cache(True)
    else:
        note_once(
            "The hosts don't share a compilation cache, so none is used. For faster starts, set "
            "JAX_COMPILATION_CACHE_DIR to a folder that they all mount under one name."
        )


def _turn_cache(on: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", on)
    compilation_cache.reset_cache()  # JAX reads the setting only once.


def _hosts_apart(folder: Path, seconds: float) -> list[int]:
    """Those whose `folder` doesn't show a mark that the leader makes in its own. If it can make none, all."""
    with contextlib.ExitStack() as stack:
        mark = None
        if is_leader():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                mark = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".shared-"))).name
        mark = from_leader(mark)
        seen = from_all(bool(mark and _appears(folder / mark, seconds)))
    return [host for host, sees in enumerate(seen) if not sees]


def _appears(path: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
    return os.path.exists(path)

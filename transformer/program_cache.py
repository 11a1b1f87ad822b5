"""The folder in which JAX keeps our compiled programs."""

import contextlib
import os
from pathlib import Path

import filelock
import jax
import platformdirs

MOST_BYTES = 2**30


def cache_programs() -> None:
    # Not "compiled", where release 0.1's entries lack the times of use that a bounded cache needs.
    folder = platformdirs.user_cache_path("transformer") / "programs"
    folder.mkdir(parents=True, exist_ok=True)
    # Another process has the lock, or a later JAX keeps its entries in another way.
    with contextlib.suppress(filelock.Timeout, ImportError):
        remove_damaged(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for name, jaxs_default, ours in (
        ("jax_compilation_cache_max_size", -1, MOST_BYTES),
        ("jax_persistent_cache_min_compile_time_secs", 1.0, 0.0),
    ):
        if jax.config.values[name] == jaxs_default and name.upper() not in os.environ:
            jax.config.update(name, ours)


def remove_damaged(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk has cut short. Each is read once, after it changes."""
    from jax._src.compilation_cache import decompress_executable

    stamp = folder / ".checked"
    with filelock.FileLock(folder / ".lockfile", timeout=1):  # JAX's own lock.
        checked = stamp.stat().st_ctime_ns if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            if entry.stat().st_ctime_ns < checked:
                continue
            last_use = entry.with_name(entry.name.removesuffix("cache") + "atime")
            try:
                decompress_executable(entry.read_bytes())
                last_use.stat()  # Without it, JAX can add no other entry.
            except Exception:  # Each compressor has an error of its own.
                entry.unlink()
                last_use.unlink(missing_ok=True)
        stamp.touch()

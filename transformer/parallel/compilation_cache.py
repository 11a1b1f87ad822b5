"""Two caches in the user's cache folder, which shorten later starts.

JAX's persistent compilation cache saves compiling, but finds a program only after tracing it again. The executable
cache has keys that need no tracing, and so saves that too.
"""

import contextlib
import functools
import hashlib
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import flax
import jax
import jaxlib
import platformdirs
from jax.experimental import serialize_executable

from transformer import _IMPORT_TIME
from transformer.files import prune_cache, write_atomically

MAX_JAX_CACHE_BYTES = 2**30
MAX_EXECUTABLE_CACHE_BYTES = 2**28
DIGEST_BYTES = 32
MIN_COMPILE_TIME = "jax_persistent_cache_min_compile_time_secs"
MAX_SIZE = "jax_compilation_cache_max_size"

_compiling = threading.Lock()


def enable_jax_cache() -> None:
    """Turn on JAX's persistent compilation cache, with our defaults for the settings that the user hasn't changed."""
    # Release 0.1 used the folder "compiled". Its entries lack the access times that a size limit needs.
    folder = platformdirs.user_cache_path("transformer") / "programs"
    folder.mkdir(parents=True, exist_ok=True)
    # The check is skipped if another process has the lock, or if a later JAX stores its entries differently.
    with contextlib.suppress(filelock.Timeout, ImportError):
        remove_damaged_entries(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for name, jax_default, our_default in (
        (MAX_SIZE, -1, MAX_JAX_CACHE_BYTES),
        (MIN_COMPILE_TIME, 1.0, 0.0),
    ):
        if jax.config.values[name] == jax_default and name.upper() not in os.environ:
            jax.config.update(name, our_default)


def use_cache_without_lock(tidies: bool) -> None:
    """Replace JAX's size limit with our own, for several hosts. One of them `tidies`, before any reads the cache.

    Under a limit, each read takes an exclusive lock, and a timeout counts as a miss. The host that missed would then
    wait for ever for the others to autotune with it. Entries that are written without a limit lack the access times
    that a limit needs, so they get a folder of their own.
    """
    limit, parent = jax.config.values[MAX_SIZE], jax.config.values["jax_compilation_cache_dir"]
    if limit <= 0 or not parent:
        return
    folder = os.path.join(parent, "several-hosts")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update(MAX_SIZE, -1)
    if tidies and os.path.isdir(folder):
        with contextlib.suppress(OSError, ImportError):
            prune_cache(Path(folder), limit, "*-cache")
            remove_damaged_entries(Path(folder), has_access_times=False)


def remove_damaged_entries(folder: Path, has_access_times: bool = True) -> None:
    """JAX never replaces an entry that a kill or a full disk has truncated. Only new and changed entries are read."""
    from jax._src.compilation_cache import decompress_executable

    stamp = folder / ".checked"
    with filelock.FileLock(folder / ".lockfile", timeout=1):  # This is JAX's own lock.
        last_check = stamp.stat().st_ctime_ns if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            if entry.stat().st_ctime_ns < last_check:
                continue
            atime_file = entry.with_name(entry.name.removesuffix("cache") + "atime")
            try:
                decompress_executable(entry.read_bytes())
                if has_access_times:
                    atime_file.stat()  # While this file is missing, JAX can't add any entry.
            except Exception:  # Each compressor has an error of its own.
                entry.unlink()
                atime_file.unlink(missing_ok=True)
        stamp.touch()


def cached_executable(program: Any, devices: Sequence[Any], description: str) -> Callable[..., Any]:
    """Wrap a pmap program so that its executables are stored on disk, and later processes needn't trace it.

    `description` must name everything that the program depends on, besides the source code and the arguments' shapes.
    The first argument must be the weights. Their shapes aren't in the key, so the description must determine them.
    """
    by_shapes: dict[Any, Any] = {}

    def run(weights: Any, *arguments: Any) -> Any:
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments))
        if shapes not in by_shapes:
            key = repr([description, shapes, devices, _code_digest(), os.environ.get("XLA_FLAGS"), jax.config.values])
            path = _executables_folder() / hashlib.sha256(key.encode()).hexdigest()
            stored = _read_executable(path, devices)
            by_shapes[shapes] = stored or _compile_and_store(path, program.lower(weights, *arguments))
        return by_shapes[shapes](weights, *arguments)

    return run if jax.config.values["jax_enable_compilation_cache"] and _code_digest() else program


def _executables_folder() -> Path:
    return platformdirs.user_cache_path("transformer") / "executables"


@functools.cache
def _code_digest() -> str | None:
    """Hash the libraries' versions and all our source files. Return None if a file changed after the import."""
    digest = hashlib.sha256(repr([sys.version, jax.__version__, jaxlib.__version__, flax.__version__]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
        if path.stat().st_ctime > _IMPORT_TIME:
            return None
    return digest.hexdigest()


def _read_executable(path: Path, devices: Sequence[Any]) -> Any:
    """Return None if the file is missing or damaged. A pickle can run code, so the user must also own the file."""
    with contextlib.suppress(Exception), path.open("rb") as file:
        status, digest, contents = os.fstat(file.fileno()), file.read(DIGEST_BYTES), file.read()
        if status.st_uid == os.getuid() and digest == hashlib.sha256(contents).digest():
            with contextlib.suppress(OSError):
                path.touch()
            code, arguments, results = pickle.loads(contents)
            return serialize_executable.deserialize_and_load(code, arguments, results, execution_devices=devices)
    return None


def _compile_and_store(path: Path, lowered: Any) -> Any:
    """Compile without adding to JAX's cache: an executable read from there loses its code when it is serialized."""
    events: list[str] = []

    def listener(event: str, **_: Any) -> None:
        events.append(event)

    with _compiling:
        before = jax.config.values[MIN_COMPILE_TIME]
        jax.monitoring.register_event_listener(listener)
        jax.config.update(MIN_COMPILE_TIME, math.inf)
        try:
            compiled = _compile_for_low_memory(lowered)
        finally:
            jax.config.update(MIN_COMPILE_TIME, before)
            jax.monitoring.unregister_event_listener(listener)
    if not any(event.endswith("cache_hits") for event in events):
        _write_executable(path, compiled)
    return compiled


def _compile_for_low_memory(lowered: Any) -> Any:
    """XLA's default schedule takes four times the scratch space, which glibc would then map again for each call."""
    try:
        return lowered.compile({"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"})
    except jax.errors.JaxRuntimeError:  # This version of XLA may lack the option.
        return lowered.compile()


def _write_executable(path: Path, compiled: Any) -> None:
    with contextlib.suppress(Exception):  # A failure only makes the next start slower.
        contents = pickle.dumps(serialize_executable.serialize(compiled))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(contents).digest() + contents)
        prune_cache(path.parent, MAX_EXECUTABLE_CACHE_BYTES)

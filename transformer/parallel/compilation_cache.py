"""Two caches in the user's cache folder: JAX's compiled programs, and whole executables that need no tracing."""

import contextlib
import functools
import hashlib
import math
import os
import pickle
import sys
import tempfile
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

MAX_PROGRAM_CACHE_BYTES = 2**30

MAX_EXECUTABLE_CACHE_BYTES = 2**28
DIGEST_BYTES = 32
WORTH_CACHING = "jax_persistent_cache_min_compile_time_secs"
_compiling = threading.Lock()


# The folder in which JAX keeps our compiled programs.


def cache_programs() -> None:
    # Not "compiled", where release 0.1's entries lack the times of use that a bounded cache needs.
    folder = platformdirs.user_cache_path("transformer") / "programs"
    folder.mkdir(parents=True, exist_ok=True)
    # Another process has the lock, or a later JAX keeps its entries in another way.
    with contextlib.suppress(filelock.Timeout, ImportError):
        remove_damaged(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for name, jaxs_default, ours in (
        ("jax_compilation_cache_max_size", -1, MAX_PROGRAM_CACHE_BYTES),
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


# Keeps whole executables in the user's cache. JAX's own cache finds a program only after tracing it again.


def cached_executable(program: Any, devices: Sequence[Any], description: str) -> Callable[..., Any]:
    """The same pmap program. `description` must name all that it depends on, besides the code and its arguments.

    Its first argument is taken to be the weights, whose shapes the description fixes.
    """
    by_shapes: dict[Any, Any] = {}

    def run(weights: Any, *arguments: Any) -> Any:
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments))
        if shapes not in by_shapes:
            named = repr([description, shapes, devices, _code(), os.environ.get("XLA_FLAGS"), jax.config.values])
            path = _folder() / hashlib.sha256(named.encode()).hexdigest()
            by_shapes[shapes] = _read(path, devices) or _compile(path, program.lower(weights, *arguments))
        return by_shapes[shapes](weights, *arguments)

    return run if jax.config.values["jax_enable_compilation_cache"] and _code() else program


def _folder() -> Path:
    return platformdirs.user_cache_path("transformer") / "executables"


@functools.cache
def _code() -> str | None:
    """None if the package was edited or upgraded under this process."""
    digest = hashlib.sha256(repr([sys.version, jax.__version__, jaxlib.__version__, flax.__version__]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
        if path.stat().st_ctime > _IMPORT_TIME:
            return None
    return digest.hexdigest()


def _read(path: Path, devices: Sequence[Any]) -> Any:
    """None unless it is whole. It is a pickle, so it must also be the user's own."""
    with contextlib.suppress(Exception), path.open("rb") as file:
        found, digest, contents = os.fstat(file.fileno()), file.read(DIGEST_BYTES), file.read()
        if found.st_uid == os.getuid() and digest == hashlib.sha256(contents).digest():
            with contextlib.suppress(OSError):
                path.touch()
            code, arguments, results = pickle.loads(contents)
            return serialize_executable.deserialize_and_load(code, arguments, results, execution_devices=devices)
    return None


def _compile(path: Path, lowered: Any) -> Any:
    """An executable that came from JAX's cache loses its code when it is stored again, so these stay out of it."""
    events: list[str] = []

    def listener(event: str, **_: Any) -> None:
        events.append(event)

    with _compiling:
        before = jax.config.values[WORTH_CACHING]
        jax.monitoring.register_event_listener(listener)
        jax.config.update(WORTH_CACHING, math.inf)
        try:
            compiled = _compiled_for_little_memory(lowered)
        finally:
            jax.config.update(WORTH_CACHING, before)
            jax.monitoring.unregister_event_listener(listener)
    if not any(event.endswith("cache_hits") for event in events):
        _write(path, compiled)
    return compiled


def _compiled_for_little_memory(lowered: Any) -> Any:
    """XLA's usual order takes four times the scratch space, which glibc would then map anew for each call."""
    try:
        return lowered.compile({"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"})
    except jax.errors.JaxRuntimeError:  # XLA's options come and go.
        return lowered.compile()


def _write(path: Path, compiled: Any) -> None:
    with contextlib.suppress(Exception):  # Without it, the next start is only slower.
        contents = pickle.dumps(serialize_executable.serialize(compiled))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(contents).digest() + contents)
        os.replace(file.name, path)
        _prune(path.parent)


def _prune(folder: Path) -> None:
    total = 0
    for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > MAX_EXECUTABLE_CACHE_BYTES:
            path.unlink()

"""Settings of the whole process. They are the program's to choose, so only the commands apply them unasked."""

import atexit
import ctypes
import gc
import importlib.util
import logging
import mmap
import os
import platform
import sys
import warnings

# Huge pages back this much of the heap. It is below the size at which glibc would give the heap's end back.
HUGE_PAGE_BYTES = 3 * 2**29
OBJECTS_BETWEEN_COLLECTIONS = 50_000
TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # From malloc.h.

_tuned = _heap_is_ours = False


def tune_process() -> None:
    """Set the process up as the commands do, for speed on a CPU and for quiet. Call it before JAX starts.

    It makes glibc keep freed memory in one heap, keeps `tokenizers` to one thread, runs Python's garbage
    collector less often, and stops orbax from logging the failures that it also raises.
    """
    global _tuned, _heap_is_ours
    if _tuned:
        return
    _tuned, _heap_is_ours = True, _heap_gains()
    _quieten_libraries()
    # Importing and tracing make millions of objects that stay, and each collection would visit them again.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or they would all be visited once more, as the process ends.
    if _heap_is_ours:
        _keep_freed_memory()


def release_freed_memory() -> None:
    """Give back the gaps that compiling and other one-off work have left in a heap that we have tuned."""
    if _heap_is_ours:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(HUGE_PAGE_BYTES))


def _quieten_libraries() -> None:
    for orbaxs in ("absl", "asyncio"):
        logging.getLogger(orbaxs).setLevel(logging.CRITICAL + 1)
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # The next start is only slower.
    # When one read fails, orbax closes its event loop, and each read still under way would print a traceback.
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


def _heap_gains() -> bool:
    # Asking JAX for its backend would start its threads, which would then have heaps of their own.
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    return on_cpu and platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)


def _keep_freed_memory() -> None:
    """XLA's CPU backend allocates its scratch space anew for each call, and fresh pages are slow."""
    libc = ctypes.CDLL(None)
    libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(MMAP_MAX, 0)
    libc.mallopt(ARENA_MAX, 1)
    # The tokenizer's threads would queue for the one heap's lock, and be slower than a single thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # The stretch takes up no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    if stretch := libc.malloc(ctypes.c_size_t(HUGE_PAGE_BYTES)):
        first_page = ctypes.c_void_p(stretch - stretch % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(HUGE_PAGE_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(stretch))

"""Settings of the whole process. They are the program's to choose, so only the commands apply them unasked."""

import atexit
import ctypes
import gc
import importlib.util
import logging
import mmap
import os
import pkgutil
import platform
import sys
import warnings

# Huge pages back this much of the heap. It is below the size at which glibc would give the heap's end back.
HUGE_PAGE_BYTES = 3 * 2**29
OBJECTS_BETWEEN_COLLECTIONS = 50_000
TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # From malloc.h.
NVIDIA_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # By which JAX knows that there is a card.

_tuned = _heap_is_ours = False


def tune_process() -> None:
    """Set the process up as the commands do, for speed on a CPU and for quiet. Call it before JAX starts.

    It makes glibc keep freed memory in one heap, keeps `tokenizers` to one thread, runs Python's garbage
    collector less often, and stops orbax from logging the failures that it also raises. If JAX's CUDA plugin
    is installed on a machine with no card, it keeps JAX to the CPU.
    """
    global _tuned, _heap_is_ours
    if _tuned:
        return
    _leave_out_absent_gpus()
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


def accelerator_plugins() -> list[str]:
    """The names of those that are installed for JAX. None is imported."""
    namespace = importlib.util.find_spec("jax_plugins")
    plugins = [each.name for each in pkgutil.iter_modules(namespace.submodule_search_locations)] if namespace else []
    return plugins + (["libtpu"] if importlib.util.find_spec("libtpu") else [])


def is_cuda(plugin: str) -> bool:
    return plugin.startswith("xla_cuda")


def _leave_out_absent_gpus() -> None:
    """The extra `compile` brings the CUDA plugin to machines with no card, where it would log a traceback."""
    plugins = accelerator_plugins()
    if plugins and all(map(is_cuda, plugins)) and not any(map(os.path.exists, NVIDIA_DRIVER_FILES)):
        if jax := sys.modules.get("jax"):  # It has read the environment already.
            jax.config.update("jax_platforms", jax.config.jax_platforms or "cpu")
        os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"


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
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerator_plugins()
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

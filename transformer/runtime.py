"""Tunes the whole process. A library shouldn't change its host, so only the commands do this automatically."""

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
AMPLE_LIMIT_BYTES = 2**34  # Under a memory limit of this size, the heap can afford to keep freed memory.
GC_THRESHOLD, SERVING_GC_THRESHOLD = 50_000, 2000
# These are mallopt's parameters, from malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
NVIDIA_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX detects a GPU by these files.

_tuned = _heap_is_tuned = False


def tune_process() -> None:
    """Set the process up as the commands do, for CPU speed and fewer log messages. Call it before JAX starts.

    It makes glibc keep freed memory in one heap, keeps `tokenizers` to one thread, runs Python's garbage
    collector less often, and stops orbax from logging the failures that it also raises. If JAX's CUDA plugin
    is installed on a machine with no GPU, it keeps JAX to the CPU.
    """
    global _tuned, _heap_is_tuned
    if _tuned:
        return
    _use_cpu_if_no_gpu()
    _tuned, _heap_is_tuned = True, _should_tune_heap()
    _silence_libraries()
    # Importing and tracing make millions of long-lived objects, and each collection would visit them again.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Otherwise they would all be visited once more at exit.
    if _heap_is_tuned:
        _tune_heap()


def tune_for_serving() -> None:
    """Call this once the start-up is done. Garbage is then collected often, and only among the objects made later.

    A failed request leaves reference cycles that hold its texts. The rare collections of a tuned process would let
    them pile up.
    """
    if _tuned:
        gc.collect()
        gc.freeze()
        gc.set_threshold(SERVING_GC_THRESHOLD)


def memory_limits() -> dict[str, int]:
    """The limits that `ulimit` has set, in bytes. Each has the name of the size in /proc/self/status that it limits."""
    if sys.platform != "linux":
        return {}
    import resource

    kinds = {"VmData": resource.RLIMIT_DATA, "VmSize": resource.RLIMIT_AS}
    limits = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


def release_freed_memory() -> None:
    """Return to the system the memory that one-off work, such as compiling, has freed in the tuned heap."""
    if _heap_is_tuned:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(HUGE_PAGE_BYTES))


def accelerator_plugins() -> list[str]:
    """Return the names of JAX's installed accelerator plugins, without importing them."""
    namespace = importlib.util.find_spec("jax_plugins")
    plugins = [each.name for each in pkgutil.iter_modules(namespace.submodule_search_locations)] if namespace else []
    return plugins + (["libtpu"] if importlib.util.find_spec("libtpu") else [])


def is_cuda(plugin: str) -> bool:
    return plugin.startswith("xla_cuda")


def _use_cpu_if_no_gpu() -> None:
    """The extra `compile` brings the CUDA plugin to machines with no GPU, where it would log a traceback."""
    plugins = accelerator_plugins()
    if plugins and all(map(is_cuda, plugins)) and not any(map(os.path.exists, NVIDIA_DRIVER_FILES)):
        if jax := sys.modules.get("jax"):  # It has read the environment already.
            jax.config.update("jax_platforms", jax.config.jax_platforms or "cpu")
        os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"


def _silence_libraries() -> None:
    for orbax_logger in ("absl", "asyncio"):
        logging.getLogger(orbax_logger).setLevel(logging.CRITICAL + 1)
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # That only slows the next start.
    # After a failed save or an interrupted read, orbax closes its event loop. Each unfinished task would then print
    # a warning or a traceback.
    warnings.filterwarnings("ignore", "coroutine 'async_serialize_from_host.* was never awaited")
    previous_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else previous_hook(event)


def _should_tune_heap() -> bool:
    # Asking JAX for its backend would start its threads, which would then have heaps of their own.
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerator_plugins()
    return on_cpu and platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)


def _tune_heap() -> None:
    """Keep freed memory, since XLA's CPU backend allocates scratch space for each call, and fresh pages are slow."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_ARENA_MAX, 1)
    # The tokenizer's threads would queue for the one heap's lock, and be slower than a single thread.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if min(memory_limits().values(), default=AMPLE_LIMIT_BYTES) < AMPLE_LIMIT_BYTES:
        # Freed memory in the heap counts towards the limit, and a new thread can't use it. So it is given back.
        libc.mallopt(M_MMAP_THRESHOLD, 2**20)
        return
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_MAX, 0)
    # Allocate a block, mark it for huge pages and free it. It takes up no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(HUGE_PAGE_BYTES)):
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(HUGE_PAGE_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))

"""Tunes glibc's allocator for XLA's CPU backend, which allocates its scratch space anew for each call."""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform

# Huge pages back this much of the heap. It is below the size at which glibc would give the heap's end back.
HUGE_PAGE_BYTES = 3 * 2**29
TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # From malloc.h.


@functools.cache
def keep_freed_memory() -> None:
    """Fresh pages are slow, so all threads share one heap that holds on to them."""
    if not _ours_to_tune():
        return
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


def release_freed_memory() -> None:
    """Give back the gaps that compiling and other one-off work have left in the heap."""
    if _ours_to_tune():
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(HUGE_PAGE_BYTES))


@functools.cache
def _ours_to_tune() -> bool:
    # Asking JAX for its backend would start its threads, which would then have heaps of their own.
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    return on_cpu and platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)

"""Checks that a process has the memory for its next piece of work.

A large array that doesn't fit raises an error, but XLA's compiler aborts the process when it can't start a thread or
make a small allocation. So under a limit, room is always kept for the compiler.
"""

import gc
import re
from pathlib import Path

from transformer.errors import TransformerError
from transformer.parallel.devices import Devices, cpu_count
from transformer.runtime import memory_limits

MEGABYTE = 2**20
STATUS = Path("/proc/self/status")
# These were measured with t5-small. The first compilation takes more, and keeps it.
COMPILER_BYTES, FIRST_COMPILATION_BYTES = 64 * MEGABYTE, 128 * MEGABYTE
COMPILER_BYTES_PER_LAYER = 3 * MEGABYTE
THREAD_STACK_BYTES = 8 * MEGABYTE


def compiler_bytes(layers: int, is_first: bool) -> int:
    """The memory that compiling a model's program may take, with the stacks of the compiler's threads."""
    threads = (4 if is_first else 1) * cpu_count()
    fixed = COMPILER_BYTES + is_first * FIRST_COMPILATION_BYTES
    return fixed + layers * COMPILER_BYTES_PER_LAYER + threads * THREAD_STACK_BYTES


def free_device_bytes(devices: Devices) -> int | None:
    """Return the least memory that any of the devices has left. A CPU reports none."""
    reported = [stats for device in devices if "bytes_limit" in (stats := device.memory_stats() or {})]
    return min((stats["bytes_limit"] - stats["bytes_in_use"] for stats in reported), default=None)


def has_room_for(size: int) -> bool:
    """Whether the limits that `ulimit` or `prlimit` set let the process grow by `size` bytes."""
    if size <= _room():
        return True
    gc.collect()  # An earlier batch's arrays may be waiting in a reference cycle.
    return size <= _room()


def require_room(size: int, purpose: str) -> None:
    if not has_room_for(size):
        raise TransformerError(
            f"Out of memory: {purpose} needs {size // MEGABYTE:,} MB, and this process's limit leaves "
            f"{max(_room(), 0) // MEGABYTE:,.0f} MB. Raise the limit (ulimit -d or -v)."
        )


def _room() -> float:
    limits = memory_limits()
    if not limits or not STATUS.exists():
        return float("inf")
    used = dict(re.findall(r"^(Vm\w+):\s+(\d+) kB", STATUS.read_text(errors="replace"), re.MULTILINE))
    return min(limit - 1024 * int(used.get(name, 0)) for name, limit in limits.items())

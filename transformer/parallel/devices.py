"""Configures JAX's devices, runs programs on them with pmap, and places arrays on them."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer.errors import TransformerError
from transformer.parallel.compilation_cache import enable_jax_cache
from transformer.runtime import memory_limits

AXIS = "devices"
Devices = tuple[Any, ...]

# In training each CPU device holds its own weights, gradients and optimizer state. Past this number of
# devices, XLA's thread pool uses the remaining cores.
MAX_CPU_DEVICES_BY_DEFAULT = 4
MAX_CPU_DEVICES = 64
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
MEMORY_QUOTA = Path("/sys/fs/cgroup/memory.max")
PROCESS_ADVICE = (
    "Use threads, which can share one model. Or use multiprocessing.get_context('spawn'), "
    "and load the model in each process."
)

_jax_process: int | None = None  # The id of the process in which JAX starts its threads.


def check_not_forked() -> None:
    """A forked process lacks its parent's threads, so JAX would wait for them for ever."""
    if _jax_process not in (None, os.getpid()):
        raise TransformerError(f"JAX can't run in a process that was forked after a model was used. {PROCESS_ADVICE}")


def configure(cpu_devices: int | None = None, exactly: bool = False) -> None:
    """Set JAX's compilation cache and number of CPU devices, unless the caller has. This starts no backend.

    The number of devices is fixed once JAX starts. So unless `exactly` is set, asking for fewer than the default still
    creates the default number, which a later call may need.
    """
    global _jax_process
    check_not_forked()
    _jax_process = os.getpid()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # Without a cache, starts are only slower.
            enable_jax_cache()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        default = min(cpu_count(), MAX_CPU_DEVICES_BY_DEFAULT)
        count = cpu_devices if cpu_devices and exactly else max(cpu_devices or 0, default)
        with contextlib.suppress(RuntimeError):  # The caller has already started JAX.
            jax.config.update("jax_num_cpu_devices", min(count, MAX_CPU_DEVICES))


def local_devices(count: int | None = None) -> Devices:
    """Return the first `count` devices of this host, or all of them. A CPU is split into several devices."""
    configure(count)
    available = jax.local_devices()
    if count is not None and not 1 <= count <= len(available):
        raise TransformerError(f"--devices can't be {count}: JAX has {len(available)} on this host.")
    return tuple(available[:count])


def local_span(devices: Devices) -> slice:
    """Return where this host's devices are among those of all hosts, which are in the hosts' order."""
    indices = [index for index, device in enumerate(devices) if device.process_index == jax.process_index()]
    return slice(indices[0], indices[-1] + 1)


def on_this_host(devices: Devices) -> Devices:
    return devices[local_span(devices)]


def pmap(
    function: Callable[..., Any],
    devices: Devices,
    in_axes: Any,
    out_axes: Any = 0,
    donate: Sequence[int] = (),
) -> Callable[..., Any]:
    """Apply `jax.pmap` over `devices`. An axis of None marks a value that is the same on all of them."""
    return jax.pmap(function, AXIS, in_axes=in_axes, out_axes=out_axes, devices=devices, donate_argnums=tuple(donate))


def replicate(tree: Any, devices: Devices) -> Any:
    """Put the same arrays on each device, so that calls to pmapped functions needn't copy them."""
    return jax.device_put(tree, _sharding(devices, PartitionSpec()))


def replicate_read_only(tree: Any, devices: Devices) -> Any:
    """Like `replicate`, but CPU devices share one copy, so the arrays must not be changed or donated."""
    return replicate(align_arrays(tree) if devices[0].platform == "cpu" else tree, devices)


def shard_by_device(tree: Any, devices: Devices) -> Any:
    """Give each device its entry of every array's first axis."""
    return jax.device_put(tree, _sharding(devices, PartitionSpec(AXIS)))


@functools.lru_cache(maxsize=16)
def mesh_of(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def _sharding(devices: Devices, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(mesh_of(devices), spec)


def align_arrays(tree: Any) -> Any:
    """Align the arrays in memory so that CPU devices can use them without a copy. Tied arrays stay tied."""
    distinct = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}
    aligned = jax.tree.map(_align, distinct)
    return jax.tree.map(lambda leaf: aligned[id(leaf)], tree)


def _align(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.ctypes.data % 64 == 0:
        return array
    aligned = aligned_empty(array.shape, array.dtype)
    aligned[...] = array
    return aligned


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, but aligned to 64 bytes, which lets XLA use the memory without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def cpu_count() -> int:
    """Return the number of CPU cores that this process may use."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, _container_cores() or visible)


@functools.cache
def _container_cores() -> int | None:
    """A container may see every core but have a CPU quota of only a few, which spinning threads would use up."""
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    return None if quota == "max" else math.ceil(int(quota) / int(period))


def host_memory() -> int:
    """Return the total bytes that this process may use. Free memory would differ from one start to the next."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**34
    quota = MEMORY_QUOTA.read_text().strip() if MEMORY_QUOTA.exists() else "max"
    return min(physical, physical if quota == "max" else int(quota), *memory_limits().values())

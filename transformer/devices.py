"""Device set-up, pmap and the compilation cache."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer.allocator import keep_freed_memory
from transformer.errors import TransformerError

AXIS = "devices"
Devices = tuple[Any, ...]

# In training each CPU device holds its own weights, gradients and optimizer state. Past this number of
# devices, XLA's thread pool uses the remaining cores.
MOST_CPU_DEVICES_BY_DEFAULT = 4
MOST_CPU_DEVICES = 64


def configure(cpu_devices: int | None = None) -> None:
    """Apply our defaults, wherever the caller has set up nothing. Starts no backend."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = platformdirs.user_cache_path("transformer") / "compiled"
        with contextlib.suppress(OSError):  # Without a cache, starts are only slower.
            cache.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        count = min(cpu_devices or min(_cores(), MOST_CPU_DEVICES_BY_DEFAULT), MOST_CPU_DEVICES)
        with contextlib.suppress(RuntimeError):  # The caller has already started JAX.
            jax.config.update("jax_num_cpu_devices", count)
    keep_freed_memory()


def local_devices(count: int | None = None) -> Devices:
    """The first `count` devices of this host, or all. On a CPU, each core is a device."""
    configure(count)
    available = jax.local_devices()
    if count is not None and not 1 <= count <= len(available):
        raise TransformerError(f"--devices can't be {count}: JAX has {len(available)} on this host.")
    return tuple(available[:count])


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def gains_from_bfloat16() -> bool:
    if on_cpu():
        return "avx512_bf16" in _cpu_features()
    # NVIDIA cards have bfloat16 from Ampere on. TPUs, which report no capability, all have it.
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not capability.startswith(("5.", "6.", "7."))


def has_vnni() -> bool:
    """Whether this is a CPU with AVX-512's instructions for 8-bit products."""
    return on_cpu() and "avx512_vnni" in _cpu_features()


def parallel(
    function: Callable[..., Any],
    devices: Devices,
    in_axes: Any,
    out_axes: Any = 0,
    donate: Sequence[int] = (),
) -> Callable[..., Any]:
    """pmap over `devices`. An axis of None marks a value that is the same on all of them."""
    return jax.pmap(function, AXIS, in_axes=in_axes, out_axes=out_axes, devices=devices, donate_argnums=tuple(donate))


def replicate(tree: Any, devices: Devices) -> Any:
    """Put the same arrays on each device, so that calls to `parallel` functions needn't copy them."""
    return jax.device_put(tree, _sharding(devices, PartitionSpec()))


def share(tree: Any, devices: Devices) -> Any:
    """`replicate`, for arrays that are only read: CPU devices all use one copy."""
    return replicate(jax.tree.map(_aligned, tree) if on_cpu() else tree, devices)


def distribute(tree: Any, devices: Devices) -> Any:
    """Give each device its entry of every array's first axis."""
    return jax.device_put(tree, _sharding(devices, PartitionSpec(AXIS)))


def _sharding(devices: Devices, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), spec)


def _aligned(array: Any) -> np.ndarray:
    """XLA uses numpy's memory in place if it begins at a multiple of 64 bytes."""
    array = np.asarray(array)
    if array.ctypes.data % 64 == 0:
        return array
    memory = np.empty(array.nbytes + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


@functools.cache
def _cpu_features() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Coordinates several hosts through `jax.distributed`.

A host is a process, and a node may run several. The main host is process 0. Every function also works with one host.
With more, the functions that communicate are collective: all hosts must call them in the same order.
"""

import collections
import concurrent.futures
import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from transformer.buckets import is_bucket
from transformer.errors import TransformerError, first_line
from transformer.parallel import slurm
from transformer.parallel.compilation_cache import use_cache_without_lock
from transformer.parallel.devices import Devices
from transformer.terminal import note

MESSAGE_BYTES = 2048  # Messages are padded to a multiple of this, so that few shapes are compiled.
SHARED_FOLDER_TIMEOUT = 3.0  # A network file system may take seconds to show what another node has created.
# XLA's errors have no specific types, so a lost host is recognised by the messages of Gloo, NCCL and the coordinator.
LOST_HOST = re.compile(
    r"Gloo.*(closed|reset|refused|broken pipe|timed out|timeout)|remote process exited|heartbeat|coordination service",
    re.IGNORECASE | re.DOTALL,
)


def join(coordinator: str, hosts: int | None, host_id: int | None, peer_timeout: int) -> None:
    """With "auto" for the coordinator, JAX finds the other hosts of a TPU pod or a Slurm job."""
    if jax.distributed.is_initialized():
        return
    # JAX would take SIGTERM for itself, and training needs it in order to save.
    jax.config.update("jax_enable_preemption_service", False)
    address = None if coordinator == "auto" else coordinator
    # Otherwise the coordinator listens on every interface, even for a run within one machine.
    bind = address if coordinator.startswith(("127.", "localhost:", "[::1]:")) else None
    gpus = None
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        gpus = slurm.task_gpus(os.environ)
        slurm.check_gpus_not_hidden(os.environ)
    try:
        jax.distributed.initialize(
            address,
            hosts,
            host_id,
            local_device_ids=gpus.local_ids if gpus else None,
            heartbeat_timeout_seconds=peer_timeout,
            coordinator_bind_address=bind,
        )
    except (ValueError, RuntimeError) as error:
        advice = " Give --coordinator HOST:PORT, --hosts and --host-id." if address is None else ""
        raise TransformerError(f"Couldn't join the other hosts: {first_line(error)}{advice}") from error
    counts = collections.Counter(device.process_index for device in jax.devices()).values()
    if min(counts) != max(counts):
        raise TransformerError(f"Hosts need equal numbers of devices, but have from {min(counts)} to {max(counts)}.")


def count_devices() -> int:
    """Count the devices on all nodes, including any GPUs that Slurm gave the job and no host uses."""
    gpus = slurm.task_gpus(os.environ) if jax.process_count() > 1 and jax.default_backend() == "gpu" else None
    return max(sum(from_all_hosts(gpus.contribution if gpus else 0)), jax.device_count())


def is_lost_host(error: BaseException) -> bool:
    return jax.process_count() > 1 and LOST_HOST.search(str(error)) is not None


def is_main_host() -> bool:
    return jax.process_index() == 0


def note_once(message: str) -> None:
    """Print the message on the main host only."""
    if is_main_host():
        note(message)


def from_all_hosts(value: Any) -> list[Any]:
    """Gather one JSON value from each host, in the hosts' order."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps([jax.process_index(), value], ensure_ascii=False).encode(errors="surrogatepass")
    blocks = multihost_utils.process_allgather(np.int32(len(text) // MESSAGE_BYTES + 1)).max()
    gathered = multihost_utils.process_allgather(np.frombuffer(text.ljust(blocks * MESSAGE_BYTES), np.uint8))
    by_host = dict(json.loads(message.tobytes()) for message in gathered)
    return [by_host[host] for host in range(jax.process_count())]


def from_all_devices(array: jax.Array, devices: Devices) -> np.ndarray:
    """Fetch a result of pmap. If `devices` are those of several hosts, each gets the entries of them all."""
    if all(device.process_index == jax.process_index() for device in devices):
        return np.asarray(array)
    return multihost_utils.process_allgather(np.asarray(array), tiled=True)


def from_main_host(value: Any) -> Any:
    return from_all_hosts(value)[0]


def on_main_host(work: Callable[[], Any]) -> Any:
    """Run `work` on the main host. The other hosts wait for it, and get None."""
    return on_all_hosts(work if is_main_host() else lambda: None)


def main_host_first(work: Callable[[], Any]) -> Any:
    """Run `work` on the main host, and then on the others, which can reuse the files that it made."""
    main_result = on_main_host(work)
    return on_all_hosts((lambda: main_result) if is_main_host() else work)


def on_all_hosts(work: Callable[[], Any]) -> Any:
    """Wait until `work` has ended on every host. If it fails on one, all of them raise an error."""
    if jax.process_count() == 1:
        return work()
    # The work may take hours, which is longer than a barrier waits, so the hosts poll once a second.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while not all(from_all_hosts(future.done())):
            concurrent.futures.wait([future], timeout=1)
    error = future.exception()
    failures = from_all_hosts(error and first_line(error))
    for host, failure in enumerate(failures):
        if failure and not error:
            name = f"host {host}" if host else "the first host"
            raise TransformerError(f"On {name}: {failure}")
    return future.result()


def check_shared(folder: Path) -> None:
    """Raise an error unless all hosts see the same folder. The main host must have created it."""
    if is_bucket(folder):
        return
    if jax.process_count() > 1 and (not_sharing := _hosts_not_sharing(folder, SHARED_FOLDER_TIMEOUT)):
        others = f" and {len(not_sharing) - 1} more" if len(not_sharing) > 1 else ""
        raise TransformerError(
            f"--out {folder} isn't shared: host {not_sharing[0]}{others} can't see what the first host writes there. "
            "Choose a folder that all the hosts mount, or gs://BUCKET/RUN."
        )


def drop_unshared_cache() -> None:
    """Turn JAX's compilation cache off unless all hosts share it. Call this before compiling for several hosts.

    Only the main host writes the cache, and all hosts autotune GPU kernels together. So hosts that miss the cache
    would wait for ever for a main host that hits it.
    """
    if jax.process_count() == 1:
        return
    use_cache_without_lock(tidies=is_main_host())
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    name = jax.config.values["jax_compilation_cache_dir"] if was_enabled else None
    _set_cache_enabled(False)  # Sending a message compiles a program too.
    names = from_all_hosts(name)
    if not any(names):
        return
    # The folder's name is a part of each program's key.
    if len(set(names)) == 1 and ("://" in str(name) or not _hosts_not_sharing(Path(str(name)), timeout=0)):
        _set_cache_enabled(True)
    else:
        note_once(
            "The hosts don't share a compilation cache, so none is used. For faster starts, set "
            "JAX_COMPILATION_CACHE_DIR to a folder that they all mount under one name."
        )


def _set_cache_enabled(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX reads the setting only once.


def _hosts_not_sharing(folder: Path, timeout: float) -> list[int]:
    """Return the hosts that can't see a marker which the main host creates in `folder`, or all if it can't create one.

    Comparing paths isn't enough, since each node may have its own disk.
    """
    with contextlib.ExitStack() as stack:
        marker = None
        if is_main_host():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                marker = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".shared-"))).name
        marker = from_main_host(marker)
        seen = from_all_hosts(bool(marker and _wait_for_path(folder / marker, timeout)))
    return [host for host, sees in enumerate(seen) if not sees]


def _wait_for_path(path: Path, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
    return os.path.exists(path)

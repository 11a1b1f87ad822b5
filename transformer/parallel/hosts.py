"""Several hosts, through `jax.distributed`. A host is a process, and a node may hold several.

With one host, each function does the obvious thing. Otherwise all hosts must make the same calls in the same order.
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

from transformer.errors import TransformerError, first_line
from transformer.parallel import slurm
from transformer.terminal import note

MESSAGE_BYTES = 2048

# XLA's errors have no types of their own. These words are Gloo's, NCCL's and the coordinator's.
LOST_HOST = re.compile(
    r"Gloo.*(closed|reset|refused|broken pipe|timed out|timeout)|remote process exited|heartbeat|coordination service",
    re.IGNORECASE | re.DOTALL,
)

SECONDS_TO_APPEAR = 3.0  # A network's file system may be slow to show what another node has made.


# Small messages between the hosts, and work whose failure on one of them stops them all.


def is_main_host() -> bool:
    return jax.process_index() == 0


def note_once(message: str) -> None:
    """For what every host would say."""
    if is_main_host():
        note(message)


def from_all_hosts(value: Any) -> list[Any]:
    """Each host's small JSON value, in the hosts' order."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps([jax.process_index(), value], ensure_ascii=False).encode(errors="surrogatepass")
    gathered = multihost_utils.process_allgather(np.frombuffer(text.ljust(MESSAGE_BYTES), np.uint8))
    by_host = dict(json.loads(message.tobytes()) for message in gathered)
    return [by_host[host] for host in range(jax.process_count())]


def from_main_host(value: Any) -> Any:
    return from_all_hosts(value)[0]


def on_main_host(work: Callable[[], Any]) -> Any:
    """The other hosts wait for it, and get None."""
    return _together(work if is_main_host() else lambda: None)


def main_host_first(work: Callable[[], Any]) -> Any:
    """Run `work` on the leader, and then on the others, which find its files made."""
    leaders = on_main_host(work)
    return _together((lambda: leaders) if is_main_host() else work)


def _together(work: Callable[[], Any]) -> Any:
    if jax.process_count() == 1:
        return work()
    # The work may take hours, which no single barrier would wait for, so the hosts ask once a second.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not all(from_all_hosts(running.done())):
            concurrent.futures.wait([running], timeout=1)
    error = running.exception()
    failures = from_all_hosts(error and first_line(error))
    for host, failure in enumerate(failures):
        if failure and not error:
            name = f"host {host}" if host else "the first host"
            raise TransformerError(f"On {name}: {failure}")
    return running.result()


# Joining the other hosts, and telling when one is lost.


def join(coordinator: str, hosts: int | None, host_id: int | None, peer_timeout: int) -> None:
    """With "auto" for the coordinator, JAX finds the other hosts of a TPU pod or a Slurm job."""
    if jax.distributed.is_initialized():
        return
    # JAX would take SIGTERM for itself, and training needs it in order to save.
    jax.config.update("jax_enable_preemption_service", False)
    address = None if coordinator == "auto" else coordinator
    # Otherwise the coordinator listens on every interface, even for a run within one machine.
    bind = address if coordinator.startswith(("127.", "localhost:", "[::1]:")) else None
    gpus = None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else slurm.task_gpus(os.environ)
    try:
        jax.distributed.initialize(
            address,
            hosts,
            host_id,
            local_device_ids=gpus.own if gpus else None,
            heartbeat_timeout_seconds=peer_timeout,
            coordinator_bind_address=bind,
        )
    except (ValueError, RuntimeError) as error:
        advice = " Give --coordinator HOST:PORT, --hosts and --host-id." if address is None else ""
        raise TransformerError(f"Couldn't join the other hosts: {first_line(error)}{advice}") from error
    counts = collections.Counter(device.process_index for device in jax.devices()).values()
    if min(counts) != max(counts):
        raise TransformerError(f"Hosts need equal numbers of devices, but have from {min(counts)} to {max(counts)}.")


def devices_found() -> int:
    """On all the nodes, with any GPUs that Slurm gave the job and no host has taken."""
    gpus = slurm.task_gpus(os.environ) if jax.process_count() > 1 and jax.default_backend() == "gpu" else None
    return max(sum(from_all_hosts(gpus.counted if gpus else 0)), jax.device_count())


def is_lost_host(error: BaseException) -> bool:
    return jax.process_count() > 1 and LOST_HOST.search(str(error)) is not None


# Whether the hosts see one and the same folder. Its name can't tell, since each node may have a disk of its own.


def check_shared(folder: Path) -> None:
    """The leader must have made the folder."""
    if jax.process_count() > 1 and (apart := _hosts_apart(folder, SECONDS_TO_APPEAR)):
        others = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
        raise TransformerError(
            f"--out {folder} isn't shared: host {apart[0]}{others} can't see what the first host writes there. "
            "Choose a folder that all the hosts mount."
        )


def drop_unshared_cache() -> None:
    """Call it before anything is compiled for several hosts.

    Only the leader writes JAX's compilation cache, and GPUs' kernels are tuned by all hosts together. So hosts that
    lack a program would wait for ever for a leader that has it.
    """
    if jax.process_count() == 1:
        return
    was_on = jax.config.values["jax_enable_compilation_cache"]
    name = jax.config.values["jax_compilation_cache_dir"] if was_on else None
    _turn_cache(False)  # The messages are compiled programs too.
    names = from_all_hosts(name)
    if not any(names):
        return
    # The folder's name is a part of each program's key.
    if len(set(names)) == 1 and ("://" in str(name) or not _hosts_apart(Path(str(name)), seconds=0)):
        _turn_cache(True)
    else:
        note_once(
            "The hosts don't share a compilation cache, so none is used. For faster starts, set "
            "JAX_COMPILATION_CACHE_DIR to a folder that they all mount under one name."
        )


def _turn_cache(on: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", on)
    compilation_cache.reset_cache()  # JAX reads the setting only once.


def _hosts_apart(folder: Path, seconds: float) -> list[int]:
    """Those whose `folder` doesn't show a mark that the leader makes in its own. If it can make none, all."""
    with contextlib.ExitStack() as stack:
        mark = None
        if is_main_host():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                mark = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".shared-"))).name
        mark = from_main_host(mark)
        seen = from_all_hosts(bool(mark and _appears(folder / mark, seconds)))
    return [host for host, sees in enumerate(seen) if not sees]


def _appears(path: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
    return os.path.exists(path)

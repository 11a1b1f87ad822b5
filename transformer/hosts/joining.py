"""Joining the other hosts, and telling when one is lost."""

import collections
import os
import re

import jax

from transformer.errors import TransformerError, first_line
from transformer.hosts import slurm
from transformer.hosts.messages import from_all

# XLA's errors have no types of their own. These words are Gloo's, NCCL's and the coordinator's.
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
    return max(sum(from_all(gpus.counted if gpus else 0)), jax.device_count())


def is_lost_host(error: BaseException) -> bool:
    return jax.process_count() > 1 and LOST_HOST.search(str(error)) is not None

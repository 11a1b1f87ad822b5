"""Several hosts, through `jax.distributed`. With one host, each function does the obvious thing."""

import concurrent.futures
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer.errors import TransformerError, first_line

MESSAGE_BYTES = 2048


def join(coordinator: str, hosts: int | None, host_id: int | None, peer_timeout: int) -> None:
    """With "auto" for the coordinator, JAX finds the other hosts of a TPU pod or a Slurm job."""
    if jax.distributed.is_initialized():
        return
    # JAX would take SIGTERM for itself, and training needs it in order to save.
    jax.config.update("jax_enable_preemption_service", False)
    address = None if coordinator == "auto" else coordinator
    # Otherwise the coordinator listens on every interface, even for a run within one machine.
    bind = address if coordinator.startswith(("127.", "localhost:", "[::1]:")) else None
    try:
        jax.distributed.initialize(
            address, hosts, host_id, heartbeat_timeout_seconds=peer_timeout, coordinator_bind_address=bind
        )
    except (ValueError, RuntimeError) as error:
        advice = " Give --coordinator HOST:PORT, --hosts and --host-id." if address is None else ""
        raise TransformerError(f"Couldn't join the other hosts: {first_line(error)}{advice}") from error


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(value: Any) -> Any:
    """The leader's small JSON value, on every host."""
    if jax.process_count() == 1:
        return value
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(message), np.uint8).tobytes())


def from_all(value: Any) -> list[Any]:
    """Each host's small JSON value, on every host."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
    return [json.loads(each.tobytes()) for each in multihost_utils.process_allgather(message)]


def leader_first(work: Callable[[], Any]) -> Any:
    """Run `work` on the leader, and then on the others, which find its files made. Its error stops them all."""
    if jax.process_count() == 1:
        return work()
    # The work may take hours, which no single barrier would wait for, so the hosts ask once a second.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(work if is_leader() else lambda: None)
        while True:
            concurrent.futures.wait([running], timeout=1)
            done = running.done()
            error = running.exception() if done else None
            done, failure = from_leader([done, error and first_line(error)])
            if done:
                break
    if is_leader():
        return running.result()
    if failure:
        raise TransformerError(f"On the first host: {failure}")
    return work()

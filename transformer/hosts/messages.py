"""Small messages between the hosts, and work whose failure on one of them stops them all."""

import concurrent.futures
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer.errors import TransformerError, first_line
from transformer.terminal import note

MESSAGE_BYTES = 2048


def is_leader() -> bool:
    return jax.process_index() == 0


def note_once(message: str) -> None:
    """For what every host would say."""
    if is_leader():
        note(message)


def from_all(value: Any) -> list[Any]:
    """Each host's small JSON value, in the hosts' order."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps([jax.process_index(), value], ensure_ascii=False).encode(errors="surrogatepass")
    gathered = multihost_utils.process_allgather(np.frombuffer(text.ljust(MESSAGE_BYTES), np.uint8))
    by_host = dict(json.loads(message.tobytes()) for message in gathered)
    return [by_host[host] for host in range(jax.process_count())]


def from_leader(value: Any) -> Any:
    return from_all(value)[0]


def on_leader(work: Callable[[], Any]) -> Any:
    """The other hosts wait for it, and get None."""
    return _together(work if is_leader() else lambda: None)


def leader_first(work: Callable[[], Any]) -> Any:
    """Run `work` on the leader, and then on the others, which find its files made."""
    leaders = on_leader(work)
    return _together((lambda: leaders) if is_leader() else work)


def _together(work: Callable[[], Any]) -> Any:
    if jax.process_count() == 1:
        return work()
    # The work may take hours, which no single barrier would wait for, so the hosts ask once a second.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not all(from_all(running.done())):
            concurrent.futures.wait([running], timeout=1)
    error = running.exception()
    failures = from_all(error and first_line(error))
    for host, failure in enumerate(failures):
        if failure and not error:
            name = f"host {host}" if host else "the first host"
            raise TransformerError(f"On {name}: {failure}")
    return running.result()

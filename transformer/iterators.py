"""Splits streams into chunks, and prefetches them in a background thread."""

import atexit
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
CHUNK_CHARACTERS = 2**18  # This much text is tokenised at once.
JOIN_TIMEOUT_SECONDS = 0.25  # A thread that is still waiting for input after this long is abandoned.
_END = object()


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def chunked_by_size(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Yield chunks that end as soon as the sum of their items' sizes reaches `limit`."""
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= limit:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def chunked_with_timeout(
    items: Iterable[Item], size: int, pause: float, ahead: int
) -> Generator[list[Item], None, None]:
    """Read up to `ahead` items in a thread. A chunk ends early after `pause` idle seconds, or when reading fails."""
    buffer: queue.Queue[Any] = queue.Queue(ahead)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                buffer.put(item)
                if abandoned.is_set():
                    return
            buffer.put(_END)
        except Exception as error:
            buffer.put(error)

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    try:
        chunk: list[Item] = []
        while True:
            try:
                item = buffer.get(timeout=pause if chunk else None)
            except queue.Empty:
                yield chunk
                chunk = []
                continue
            if item is _END or isinstance(item, Exception):
                break
            chunk.append(item)
            if len(chunk) == size:
                yield chunk
                chunk = []
        if chunk:
            yield chunk
        if isinstance(item, Exception):
            raise item
    finally:
        abandoned.set()
        while not buffer.empty():  # This unblocks a producer that is waiting on a full queue.
            buffer.get()
        if producer is not threading.current_thread() and not sys.is_finalizing():
            producer.join(JOIN_TIMEOUT_SECONDS)


def prefetched(items: Iterable[Item], work: Callable[[Item], Result], ahead: int = 2) -> Generator[Result, None, None]:
    """Yield `work(item)` for each item, computed in a background thread.

    Python aborts if a thread returns from native code during interpreter shutdown, and freeing a JAX array is native
    code. So closing the generator waits for a running `work`, and then drops the thread's reference to it, which might
    otherwise be the last reference to a model. Closing doesn't wait long for the next item, which may never come.
    """
    lock = threading.RLock()  # It is reentrant, since the garbage collector may close this generator inside `work`.
    work_ref = [work]
    del work

    def results() -> Iterator[Result]:
        for item in items:
            with lock:
                if not work_ref:
                    raise RuntimeError("The stream was closed before its end.")
                result = work_ref[0](item)
            yield result

    def release_work() -> None:
        if work_ref:  # Lock only once, since a thread that was killed at exit may still hold the lock.
            with lock:
                work_ref.clear()

    chunks = chunked_with_timeout(results(), size=1, pause=0, ahead=ahead)
    atexit.register(release_work)  # An error's traceback may keep this generator open until exit.
    try:
        for (result,) in chunks:
            yield result
    finally:
        release_work()
        chunks.close()
        atexit.unregister(release_work)

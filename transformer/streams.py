"""Reading ahead in a thread, and cutting streams into chunks."""

import atexit
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
CHUNK_CHARACTERS = 2**18  # Of text that is tokenised at once.
ENDING_SECONDS = 0.25  # For a thread to free what it holds. One that waits for input is left behind.
_END = object()


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def chunked_by_size(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Chunks that end once their items' sizes reach the limit."""
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= limit:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def prefetched(items: Iterable[Item], work: Callable[[Item], Result], ahead: int = 2) -> Generator[Result, None, None]:
    """The result for each item, made in another thread while the caller works.

    Python aborts if a thread comes back from native code while it exits, and freeing a JAX array is native code.
    So closing waits for `work`, and takes it from the thread, which might otherwise be the last to hold a model.
    It doesn't wait long for the next item, which may never come.
    """
    working, task = threading.RLock(), [work]  # The garbage collector may close it from within `work`.
    del work

    def results() -> Iterator[Result]:
        for item in items:
            with working:
                if not task:
                    raise RuntimeError("The stream was closed before its end.")
                result = task[0](item)
            yield result

    def end_work() -> None:
        if task:  # Only once, since a thread that Python's exit has ended may still hold the lock.
            with working:
                task.clear()

    chunks = chunked_with_timeout(results(), size=1, pause=0, ahead=ahead)
    atexit.register(end_work)  # An error's traceback may keep this generator open to the end.
    try:
        for (result,) in chunks:
            yield result
    finally:
        end_work()
        chunks.close()
        atexit.unregister(end_work)


def chunked_with_timeout(
    items: Iterable[Item], size: int, pause: float, ahead: int
) -> Generator[list[Item], None, None]:
    """Chunks that end early when no item has come for `pause` seconds, or when reading fails."""
    waiting: queue.Queue[Any] = queue.Queue(ahead)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                waiting.put(item)
                if abandoned.is_set():
                    return
            waiting.put(_END)
        except Exception as error:
            waiting.put(error)

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    try:
        chunk: list[Item] = []
        while True:
            try:
                item = waiting.get(timeout=pause if chunk else None)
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
        while not waiting.empty():  # Frees a producer that waits for room.
            waiting.get()
        if producer is not threading.current_thread() and not sys.is_finalizing():
            producer.join(ENDING_SECONDS)

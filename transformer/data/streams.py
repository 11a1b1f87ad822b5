"""Reading ahead in a thread, and cutting streams into chunks."""

import atexit
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
CHUNK_CHARACTERS = 2**18  # Of text that is tokenised at once.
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

    Closing it waits for `work`, since Python aborts if a thread comes back from native code while it exits.
    It doesn't wait for the next item, which may never come.
    """
    working, closed = threading.Lock(), False

    def results() -> Iterator[Result]:
        for item in items:
            with working:
                if closed:
                    return
                result = work(item)
            yield result

    def close() -> None:
        nonlocal closed
        closed = True
        with working:
            pass

    atexit.register(close)  # An error's traceback may keep this generator open to the end.
    try:
        for (result,) in chunks_as_they_come(results(), size=1, pause=0, ahead=ahead):
            yield result
    finally:
        close()
        atexit.unregister(close)


def chunks_as_they_come(items: Iterable[Item], size: int, pause: float, ahead: int) -> Iterator[list[Item]]:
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

    threading.Thread(target=produce, daemon=True).start()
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

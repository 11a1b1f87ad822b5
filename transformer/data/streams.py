"""Reading ahead in a thread, and cutting streams into chunks."""

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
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


def prefetched(items: Iterable[Item], ahead: int = 2) -> Generator[Item, None, None]:
    """The same items, made in another thread while the caller works."""
    for (item,) in chunks_as_they_come(items, size=1, pause=0, ahead=ahead):
        yield item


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

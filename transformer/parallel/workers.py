"""Spreads work on text over the CPU's cores, in worker processes, and returns the results in order.

`multiprocessing` can't do this for a library. Forking is unsafe once JAX or `tokenizers` has threads, and spawning runs
the user's script again unless it has a `__main__` guard. So each worker is a new interpreter that imports only what its
function needs. It ends as soon as its input is closed, and so can't outlive a parent that was killed.
"""

import contextlib
import itertools
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import IO, Any, TypeVar

from transformer.errors import TransformerError
from transformer.runtime import tune_process

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_AHEAD = 3  # A worker is given this many items at once, so that it never waits for the next.
RESULTS_AHEAD = 64  # A worker pauses when this many of its results wait to be taken.
MIN_CHUNKS = 8  # Fewer chunks of text are done sooner than workers would start.
# `tokenizers` makes and frees many small blocks. One thread gains from caching more of them, but several would then
# share cache lines. They get a heap with huge pages instead, since `tune_process` would make them queue for its lock.
MALLOC_FOR_ONE_THREAD = "glibc.malloc.tcache_count=512"
MALLOC_FOR_THREADS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"
RESULT, END_OF_ITEM, ERROR = range(3)


def map_in_workers(function: Callable[[Item], Result], chunks: Iterable[Item], workers: int) -> Iterator[Result]:
    """Like `map`, for chunks that each take a fraction of a second. The function and the chunks must be picklable."""
    chunks = iter(chunks)
    head = list(itertools.islice(chunks, MIN_CHUNKS if workers > 1 else 0))
    count = workers if len(head) == MIN_CHUNKS else 1
    return stream_from_workers(partial(_one_result, function), itertools.chain(head, chunks), count)


def with_results(
    function: Callable[[Item], Result], chunks: Iterable[Item], workers: int
) -> Iterator[tuple[Item, Result]]:
    """Like `map_in_workers`, but yield each chunk beside its result."""
    sent: deque[Item] = deque()  # `itertools.tee` would hold on to dozens of chunks that are done.

    def remembered() -> Iterator[Item]:
        for chunk in chunks:
            sent.append(chunk)
            yield chunk

    return ((sent.popleft(), result) for result in map_in_workers(function, remembered(), workers))


def stream_from_workers(
    function: Callable[[Item], Iterable[Result]], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Yield all that `function` yields for each item in turn. With one worker, it runs in this process."""
    if workers < 2 or not _can_start_workers():
        for item in items:
            yield from function(item)
        return
    setup, started, waiting = pickle.dumps(function), list[_Worker](), deque[_Worker]()
    with contextlib.ExitStack() as stack:
        # All are started before any is waited for, so that they import their modules side by side.
        head = list(itertools.islice(items := iter(items), workers))
        started += (stack.enter_context(contextlib.closing(_Worker())) for _ in head)
        for worker in started:
            worker.send(setup)
        for item, worker in zip(itertools.chain(head, items), itertools.cycle(started)):
            if len(waiting) == ITEMS_AHEAD * workers:
                yield from waiting.popleft().results()
            worker.send(pickle.dumps(item))
            waiting.append(worker)
        for worker in waiting:
            yield from worker.results()


def call_with_threads(function: Callable[[Item], Result], item: Item, threads: int) -> Result:
    """Call a function in which `tokenizers` may use threads. In the commands' own heap, they would block each other."""
    if threads < 2 or not _can_start_workers():
        return function(item)
    with contextlib.closing(_Worker(threads)) as worker:
        worker.send(pickle.dumps(partial(_one_result, function)))
        worker.send(pickle.dumps(item))
        (result,) = worker.results()
    return result


def _one_result(function: Callable[[Item], Result], item: Item) -> list[Result]:
    return [function(item)]


def _can_start_workers() -> bool:
    """An application that embeds or bundles Python has no interpreter to start."""
    return os.path.basename(sys.executable or "").lower().startswith("python") and not getattr(sys, "frozen", False)


class _Worker:
    def __init__(self, threads: int = 1) -> None:
        environment = (
            {"GLIBC_TUNABLES": MALLOC_FOR_THREADS if threads > 1 else MALLOC_FOR_ONE_THREAD}
            | os.environ
            | {
                "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
                "TOKENIZERS_PARALLELISM": str(threads > 1).lower(),
                "RAYON_NUM_THREADS": str(threads),
                "OPENBLAS_NUM_THREADS": "1",
            }
        )
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        # In its own session it doesn't get the terminal's Ctrl-C, which is for the parent to handle.
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )

    def send(self, message: bytes) -> None:
        try:
            _write(self._process.stdin, message)
        except OSError as error:
            raise self._ended() from error

    def results(self) -> Iterator[Any]:
        """Yield the results of the oldest item that was sent."""
        while message := _read(self._process.stdout):
            kind, value = pickle.loads(message)
            if kind == END_OF_ITEM:
                return
            if kind == ERROR:
                raise value
            yield value
        raise self._ended()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _ended(self) -> TransformerError:
        return TransformerError(
            f"A process that prepares the data ended with status {self._process.wait()}. "
            "If memory ran out, give the command fewer cores, as with taskset."
        )


def serve() -> None:
    """Run a worker. The first message is the function, and each later one is an item."""
    inbox: queue.Queue[bytes] = queue.Queue()
    outbox: queue.Queue[bytes] = queue.Queue(RESULTS_AHEAD)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Nothing that a library prints may be taken for a result.
    if os.environ["TOKENIZERS_PARALLELISM"] == "false":
        tune_process()
    sys.setswitchinterval(2e-4)  # The parent waits while these two threads wait for the interpreter's lock.

    def receive() -> None:
        while message := _read(sys.stdin.buffer):
            inbox.put(message)
        os._exit(0)

    def reply() -> None:
        with contextlib.suppress(OSError):
            while True:
                _write(output, outbox.get())

    for target in (receive, reply):
        threading.Thread(target=target, daemon=True).start()
    try:
        function = pickle.loads(inbox.get())
        while True:
            for result in function(pickle.loads(inbox.get())):
                outbox.put(pickle.dumps((RESULT, result)))
            outbox.put(pickle.dumps((END_OF_ITEM, None)))
    except Exception as error:
        outbox.put(pickle.dumps((ERROR, _portable(error))))
        threading.Event().wait()


def _portable(error: Exception) -> Exception:
    """Many errors can't be unpickled. The parent needs only the kinds that it reports in a line."""
    for kind in (TransformerError, MemoryError, OSError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError("A worker process failed:\n" + "".join(traceback.format_exception(error)))


def _write(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8))
    pipe.write(message)
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes | None:
    """Return the next message, or None if the other process has ended."""
    size = int.from_bytes(pipe.read(8))
    message = pipe.read(size)
    return message if size and len(message) == size else None

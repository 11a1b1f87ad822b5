"""Requests to stop: SIGTERM, Ctrl-C and the time limit."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A request is a number, so that the step can carry it to other hosts: 0 for none, a signal's, or this.
TIME_LIMIT = 1


@contextlib.contextmanager
def stop_requests(deadline: float) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the current request. Signals wait for it instead of ending the process."""
    received = 0

    def remember(number: int, _: Any) -> None:
        nonlocal received
        received = number

    catchable = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, remember) for number in catchable}
    try:
        yield lambda: received or (TIME_LIMIT if time.monotonic() >= deadline else 0)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

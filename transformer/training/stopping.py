"""Requests to stop a run before its end: signals and the time limit."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from transformer.parallel import hosts

Result = TypeVar("Result")

# A stop reason is a number, so that the step can send it to the other hosts. It is 0 for none, TIME_LIMIT, or the exit
# status for a signal, which is SIGNAL_STATUS plus the signal's number.
TIME_LIMIT, SIGNAL_STATUS = 1, 128


class Stopped(BaseException):
    """A signal has interrupted work that can be done again. It is no Exception, so that nothing else catches it."""

    def __init__(self, reason: int) -> None:
        self.reason = reason


class StopRequests:
    def __init__(self, deadline: float) -> None:
        self._deadline, self._signalled, self._may_interrupt = deadline, 0, False

    def reason(self) -> int:
        return self._signalled or (TIME_LIMIT if time.monotonic() >= self._deadline else 0)

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Keep Ctrl-C, SIGTERM and SIGHUP from ending the process, so that the run can save first."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Windows has no SIGHUP, and under nohup it must stay ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        previous_handlers = {number: signal.signal(number, self._handle) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def interruptible(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which must not communicate with other hosts. If any host gets a signal, all raise Stopped."""
        results = []
        with contextlib.suppress(Stopped):
            try:
                self._may_interrupt = True
                if not self._signalled:
                    results.append(work())
            finally:
                self._may_interrupt = False
        self.check()
        return results[0]

    def check(self) -> None:
        """Raise Stopped on all hosts if any has had a signal."""
        if reason := max(hosts.from_all_hosts(self._signalled)):
            raise Stopped(reason)

    def _handle(self, number: int, _: Any) -> None:
        self._signalled = SIGNAL_STATUS + number
        if self._may_interrupt:
            self._may_interrupt = False  # A second signal must not interrupt the clean-up.
            raise Stopped(self._signalled)


def describe_stop(reason: int) -> str:
    return "the time limit" if reason == TIME_LIMIT else signal.Signals(reason - SIGNAL_STATUS).name


def exit_if_signalled(reason: int) -> None:
    if reason == SIGNAL_STATUS + signal.SIGINT:
        raise KeyboardInterrupt
    if reason > SIGNAL_STATUS:
        raise SystemExit(reason)

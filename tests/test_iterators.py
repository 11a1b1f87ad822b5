import subprocess
import sys
import threading
import time

import pytest

from transformer.iterators import prefetched


def test_prefetching_gives_the_items_and_then_the_error():
    items = prefetched(range(5), lambda n: 1 // (3 - n))
    assert [next(items) for _ in range(3)] == [0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_closing_waits_for_work_in_progress():
    begun, ended = threading.Event(), []

    def work(item):
        if item:
            begun.set()
            time.sleep(0.1)
        ended.append(item)

    results = prefetched(range(9), work)
    next(results)
    begun.wait()
    results.close()
    assert ended[:2] == [0, 1]


def test_closing_does_not_wait_for_an_item():
    more = threading.Event()

    def items():
        yield 1
        more.wait()

    results = prefetched(items(), str)
    assert next(results) == "1"
    results.close()
    more.set()


def test_exiting_waits_for_the_work_of_a_stream_that_was_left_open():
    program = """
import atexit, threading, time
from transformer.iterators import prefetched

begun, ended = threading.Event(), []
atexit.register(lambda: print(ended))

def work(item):
    if item:
        begun.set()
        time.sleep(0.5)
    ended.append(item)

results = prefetched(range(2), work)
next(results)
begun.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout == "[0, 1]\n"


def test_the_thread_is_never_the_last_to_hold_the_work():
    more, freed_by = threading.Event(), []

    class Model:
        def work(self, item):
            return item

        def __del__(self):
            freed_by.append(threading.current_thread())

    def items():
        yield 1
        more.wait()

    results = prefetched(items(), Model().work)
    next(results)
    results.close()
    assert freed_by == [threading.current_thread()]
    more.set()


def test_closing_lets_the_thread_end(monkeypatch):
    monkeypatch.setattr("transformer.iterators.JOIN_TIMEOUT_SECONDS", 60)
    results = prefetched(range(9), lambda _: threading.current_thread())
    thread = next(results)
    results.close()
    assert not thread.is_alive()


def test_a_stream_that_is_cut_short_at_exit_raises(monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    results = prefetched(range(99), str)
    next(results)
    at_exit[-1]()
    with pytest.raises(RuntimeError, match="before its end"):
        list(results)

import threading
import time

from transformer.data.streams import prefetched


def test_closing_waits_for_the_work_under_way():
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

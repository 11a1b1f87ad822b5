"""How `make gpu-report` runs its parts."""

import time

import pytest
from filelock import FileLock

from benchmarks.parts import Part, run_parts

PARTS = """
import fcntl, os, time

def fail(record):
    record(before=1)
    raise ValueError("no such kernel")

def crash(record):
    os.abort()

def hang_with_a_child(record, lock):
    fcntl.flock(held := open(lock, "w"), fcntl.LOCK_EX)
    record(before=2)
    os.fork()
    time.sleep(600)

def work(record, number):
    print("working")
    record(double=2 * number)
"""


@pytest.mark.slow
def test_a_part_that_fails_crashes_or_hangs_keeps_its_results_and_stops_no_other(tmp_path, monkeypatch):
    (tmp_path / "trial.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    parts = [
        Part("a", "trial.fail", share=40),
        Part("b", "trial.crash", share=40),
        Part("c", "trial.hang_with_a_child", (str(tmp_path / "lock"),)),
        Part("d", "trial.work", (1,), needs=("no_such_package",)),
        Part("e", "trial.work", (21,), share=29),
    ]
    deadline = time.monotonic() + 60
    with (tmp_path / "log").open("w") as log:
        failed, crashed, hung, missing, worked = found = list(run_parts(parts, deadline, log))
    assert time.monotonic() < deadline
    assert [each["status"] for each in found] == ["failed", "failed", "timed out", "not installed", "ok"]
    assert (failed["before"], failed["error"]) == (1, "ValueError: no such kernel")
    assert "status -6" in crashed["error"]
    assert "no_such_package" in missing["error"]
    assert (hung["before"], worked["double"]) == (2, 42)
    assert (tmp_path / "log").read_text().endswith("=== e\nworking\n")
    with FileLock(tmp_path / "lock", timeout=10):  # The child held it too, so it has ended.
        pass

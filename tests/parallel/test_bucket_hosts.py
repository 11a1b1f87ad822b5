"""Two processes that share only an emulated bucket. Each has its own working, temporary and cache folder."""

import contextlib
import json
import threading

import pytest

from tests.support.runs import SMALL, flags, start, wait_until, write_corpus
from tests.support.slurm import free_port
from transformer.buckets import connected, run_path
from transformer.storage.checkpoints import read_record, saved_steps

pytestmark = pytest.mark.slow
SETTINGS = SMALL | {"train": "train.tsv", "steps": 6, "save_every": 2, "log_every": 1, "devices": 1, "hosts": 2}
# Each host trains the runs in turn, since starting is slow. A shorter lease ends the wait for a killed run's lock.
SCRIPT = """
import sys
from transformer import buckets
from transformer.cli.main import main

buckets.LEASE_SECONDS = 3
sys.exit(max(main(["train", *sys.argv[2:], "--out", "gs://bucket/" + run]) for run in sys.argv[1].split(",")))
"""


@contextlib.contextmanager
def two_hosts(scratch, runs):
    settings, children = SETTINGS | {"coordinator": f"127.0.0.1:{free_port()}"}, []
    try:
        for host in range(2):
            (disk := scratch / f"{runs}-{host}").mkdir()
            write_corpus(disk)
            (disk / "host.py").write_text(SCRIPT)
            with pytest.MonkeyPatch.context() as patch:
                for name in ("TMPDIR", "XDG_CACHE_HOME"):
                    patch.setenv(name, str(disk))
                patch.setenv("TRANSFORMER_KERNELS", "off")
                arguments = ["--fsdp", *flags(settings | {"host_id": host})]
                children.append(start(disk / "host.py", runs, *arguments, devices=1, cwd=disk))
        yield children
    finally:
        for child in children:
            child.kill()
            child.wait()


def test_hosts_that_are_killed_during_a_save_resume_bit_for_bit(bucket, tmp_path):
    is_saving, was_killed = threading.Event(), threading.Event()

    def stall(method, name):
        if method == "POST" and name == "killed/checkpoints/4/optimizer/manifest.ocdbt":
            is_saving.set()
            was_killed.wait()
            return 503

    bucket.intercept = stall
    with two_hosts(tmp_path, "whole,killed") as children:
        wait_until(is_saving.is_set, children[0])
    bucket.intercept = None
    was_killed.set()
    unfinished = bucket.names("killed/checkpoints/4/")
    assert unfinished and "commit_success.txt" not in unfinished

    with two_hosts(tmp_path, "killed") as children:
        outputs = [child.communicate(timeout=180) for child in children]
    assert [child.returncode for child in children] == [0, 0], outputs
    assert "is locked" in outputs[0][1] and "Resuming from step 2." in outputs[0][1]

    def outcome(run):
        with connected(folder := run_path(f"gs://bucket/{run}")):
            checksums = {step: read_record(folder, step)["checksums"] for step in saved_steps(folder)}
        lines = map(json.loads, bucket.read(f"{run}/metrics.jsonl").splitlines())
        return checksums, [(line["step"], line["loss"], line["gradient_norm"]) for line in lines]

    checksums, log = outcome("killed")
    assert (checksums, log) == outcome("whole")
    assert list(checksums) == [2, 4, 6] and checksums[4] != checksums[6] and len(log) == 6
    assert not list(tmp_path.rglob("*.tokens"))

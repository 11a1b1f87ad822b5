"""Two processes on the loopback address, which Slurm's variables describe as one task on each of two nodes."""

import json

import pytest
from filelock import FileLock

from tests.support.runs import SMALL, start, write_corpus
from tests.support.slurm import free_port, task_variables

pytestmark = pytest.mark.slow


def meet_faults(scratch):
    settings = SMALL | {"train": str(write_corpus(scratch)["train"]), "steps": 2, "coordinator": "auto"}
    port, children = free_port(), []
    try:
        for task in range(2):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in (task_variables(task, 2, 1, port) | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}).items():
                    patch.setenv(name, value)
                children.append(start("tests/parallel/faults.py", json.dumps(settings), scratch, devices=2))
        outputs = [child.communicate(timeout=180) for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0], outputs
    return [json.loads(printed.splitlines()[-1]) | {"said": said} for printed, said in outputs]


@pytest.fixture(scope="module")
def scratch(shared):
    (shared / "faults").mkdir(exist_ok=True)
    return shared / "faults"


@pytest.fixture(scope="module")
def both(scratch):
    """What each host found."""
    with FileLock(scratch / "lock"):
        if not (scratch / "found.json").exists():
            (scratch / "found.json").write_text(json.dumps(meet_faults(scratch)))
    return json.loads((scratch / "found.json").read_text())


def test_a_task_that_is_alone_on_its_node_takes_all_its_gpus(both):
    assert [host["gpus"] for host in both] == ["0,1,2,3"] * 2
    assert "Devices: 4 found, 4 used, 2 in each of 2 processes." in both[0]["said"]


def test_a_folder_that_is_not_shared_is_refused_before_any_work(both, scratch):
    assert all("isn't shared: host 1 can't see" in host["unshared"] for host in both)
    assert {path.name for path in (scratch / "disk0").iterdir()} <= {".lock"}
    assert not (scratch / "disk1").exists()


def test_a_folder_that_cannot_be_saved_in_is_refused_before_any_work(both, scratch):
    assert all("folders can't be renamed there" in host["no renaming"] for host in both)
    assert {path.name for path in (scratch / "bucket").iterdir()} <= {".lock"}


def test_another_hosts_mistake_stops_the_leader(both):
    assert both[0]["missing data"].startswith("TransformerError: On host 1: absent.tsv")
    assert both[1]["missing data"].startswith("TransformerError: absent.tsv")


def test_only_a_broken_connection_is_blamed_on_a_lost_host(both):
    assert all(host["lost"].startswith("TransformerError: Lost another host") for host in both)
    assert [host["bug"] for host in both] == ["ValueError: a bug"] * 2


def test_running_out_of_memory_names_the_number_to_start_again_with(both):
    assert all("Start all hosts again with --accumulate 2" in host["out of memory"] for host in both)


def test_all_hosts_take_the_micro_batches_that_the_smallest_needs(both):
    assert [host["one small host"] for host in both] == [2, 2]
    assert not both[0]["said"].split("A step runs in ")[-1].startswith("1 ")


def test_a_checkpoint_that_one_host_cannot_read_stops_all_and_is_kept(both):
    assert both[0]["lagging mount"].startswith("TransformerError: On host 1: The checkpoint")
    assert all(host["checkpoints kept"][-1] == 2 for host in both)


def test_accelerators_that_choose_different_kernels_are_refused(both):
    assert all("chose differently" in host["other kernels"] for host in both)


def test_a_compilation_cache_is_used_only_if_it_is_shared(both):
    is_on_and_written = {"each node's": [False, False], "only the leader's": [False, False], "shared": [True, True]}
    assert [host["caches"] for host in both] == [is_on_and_written] * 2
    assert both[0]["said"].count("don't share a compilation cache") == 2

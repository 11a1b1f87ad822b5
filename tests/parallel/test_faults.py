"""Two processes on the loopback address, which Slurm's variables describe as one task on each of two nodes."""

import json

import pytest
from filelock import FileLock

from tests.support.runs import SMALL, start, write_corpus
from tests.support.slurm import free_port, task_variables

pytestmark = pytest.mark.slow


def inject_faults(scratch):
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
    return [json.loads(stdout.splitlines()[-1]) | {"stderr": stderr} for stdout, stderr in outputs]


@pytest.fixture(scope="module")
def scratch(shared):
    (shared / "faults").mkdir(exist_ok=True)
    return shared / "faults"


@pytest.fixture(scope="module")
def results(scratch):
    """Return each host's results."""
    with FileLock(scratch / "lock"):
        if not (scratch / "results.json").exists():
            (scratch / "results.json").write_text(json.dumps(inject_faults(scratch)))
    return json.loads((scratch / "results.json").read_text())


def test_a_task_that_is_alone_on_its_node_takes_all_its_gpus(results):
    assert [host["gpus"] for host in results] == ["0,1,2,3"] * 2
    assert "Devices: 4 found, 4 used, 2 in each of 2 processes." in results[0]["stderr"]


def test_a_folder_that_is_not_shared_is_refused_before_any_work(results, scratch):
    assert all("isn't shared: host 1 can't see" in host["unshared"] for host in results)
    assert {path.name for path in (scratch / "disk0").iterdir()} <= {".lock"}
    assert not (scratch / "disk1").exists()


def test_a_folder_that_cannot_be_saved_in_is_refused_before_any_work(results, scratch):
    assert all("folders can't be renamed there" in host["no renaming"] for host in results)
    assert {path.name for path in (scratch / "bucket").iterdir()} <= {".lock"}


def test_another_hosts_mistake_stops_the_main_host(results):
    assert results[0]["missing data"].startswith("TransformerError: On host 1: absent.tsv")
    assert results[1]["missing data"].startswith("TransformerError: absent.tsv")


def test_hosts_that_disagree_all_refuse_and_name_the_difference(results, scratch):
    for host in results:
        assert "Host 1 disagrees with the first host: the training data differs" in host["other data"]
        assert "--learning-rate is 0.5 instead of 0.01" in host["other settings"]
        assert "--seed is 7 instead of 0" in host["other settings"]
        assert "the plan's steps is" in host["other plan"]
    assert {path.name for path in (scratch / "disagreeing").iterdir()} <= {".lock"}


def test_only_the_first_host_writes_the_prepared_data(results):
    assert all("doesn't hold the data that this host expects" in host["unseen data"] for host in results)


def test_a_signal_to_one_host_in_a_validation_stops_all_with_the_step_saved(results):
    assert [host["signal"] for host in results] == [["SystemExit: 129", [1]]] * 2


def test_only_a_broken_connection_is_blamed_on_a_lost_host(results):
    assert all(host["lost"].startswith("TransformerError: Lost another host") for host in results)
    assert [host["bug"] for host in results] == ["ValueError: a bug"] * 2


def test_running_out_of_memory_names_the_number_to_start_again_with(results):
    assert all("Start all hosts again with --accumulate 2" in host["out of memory"] for host in results)


def test_all_hosts_take_the_micro_batches_that_the_smallest_needs(results):
    assert [host["one small host"] for host in results] == [2, 2]
    assert not results[0]["stderr"].split("A step runs in ")[-1].startswith("1 ")


def test_a_checkpoint_that_one_host_cannot_read_stops_all_and_is_kept(results):
    assert results[0]["lagging mount"].startswith("TransformerError: On host 1: The checkpoint")
    assert all(host["checkpoints kept"][-1] == 2 for host in results)


def test_accelerators_that_choose_different_kernels_are_refused(results):
    assert all("chose different kernels" in host["other kernels"] for host in results)


def test_a_compilation_cache_is_used_only_if_it_is_shared(results):
    is_on_and_written = {"each node's": [False, False], "main host only": [False, False], "shared": [True, True]}
    assert [host["caches"] for host in results] == [is_on_and_written] * 2
    assert results[0]["stderr"].count("don't share a compilation cache") == 2

import os
import signal
import subprocess

import pytest

from tests.support.runs import ROOT, wait_until
from tests.support.slurm import task_variables
from transformer import TransformerError
from transformer.cli.flags import parse
from transformer.cli.train import TrainFlags
from transformer.parallel import hosts
from transformer.parallel.slurm import check_gpus_not_hidden, task_gpus

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}
FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
LAYOUTS = {
    "one task a node": (1, EIGHT, [list(range(8))], 8),
    "one task a node, with no list": (1, {"SLURM_GPUS_ON_NODE": "4"}, [[0, 1, 2, 3]], 4),
    "one task a GPU": (8, EIGHT, [[task] for task in range(8)], 8),
    "two tasks a node": (2, EIGHT, [[0, 1, 2, 3], [4, 5, 6, 7]], 8),
    "three tasks for eight GPUs": (3, EIGHT, [[0, 1], [2, 3], [4, 5]], 8),
    "--gpus-per-task=1": (8, {"CUDA_VISIBLE_DEVICES": "5"}, [[0]] * 8, 8),
    "--gpus-per-task=4": (2, FOUR | {"SLURM_GPUS_PER_TASK": "h100:4"}, [[0, 1, 2, 3]] * 2, 8),
    "--tres-per-task": (2, FOUR | {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu:a100=4"}, [[0, 1, 2, 3]] * 2, 8),
    "--gpu-bind=per_task:4": (2, EIGHT | FOUR, [[0, 1, 2, 3]] * 2, 8),
    "--gpus-per-task=1 --gpu-bind=none": (8, EIGHT | {"SLURM_GPUS_PER_TASK": "1"}, [[task] for task in range(8)], 8),
    "the user's own list": (4, EIGHT | FOUR, [[0], [1], [2], [3]], 4),
    "GPUs that Slurm doesn't manage, one task": (1, {}, [[]], 0),
    "GPUs that Slurm doesn't manage, two tasks": (2, {}, [[0], [1]], 0),
}


@pytest.mark.parametrize(("tasks", "variables", "local_ids", "total"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_nodes_tasks_share_out_its_gpus(tasks, variables, local_ids, total):
    second_node = [task_gpus(task_variables(tasks + task, 2, tasks) | variables) for task in range(tasks)]
    assert [gpus.local_ids for gpus in second_node] == local_ids
    assert sum(gpus.contribution for gpus in second_node) == total


def test_more_tasks_than_gpus_are_refused():
    with pytest.raises(TransformerError, match="8 tasks on a node with 4 GPUs"):
        task_gpus(task_variables(0, 1, 8) | FOUR | {"SLURM_GPUS_ON_NODE": "4"})


def test_nodes_may_have_different_numbers_of_tasks():
    uneven = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2", "SLURM_LOCALID": "3"}
    assert task_gpus(task_variables(19, 3, 8) | FOUR | uneven).local_ids == [3]


def test_tasks_are_taken_to_be_spread_evenly_where_no_list_is_given():
    variables = task_variables(1, 2, 1) | EIGHT
    del variables["SLURM_STEP_TASKS_PER_NODE"]
    assert task_gpus(variables).local_ids == list(range(8))


def test_other_launchers_are_left_to_jax():
    assert task_gpus(EIGHT | {"SLURM_JOB_ID": "1", "SLURM_LOCALID": "0"}) is None
    assert task_gpus(task_variables(0, 2, 1) | EIGHT | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"}) is None


ONE = {"CUDA_VISIBLE_DEVICES": "0"}
HIDDEN = {
    "--gpus-per-task=1": ONE | {"SLURM_GPUS_PER_TASK": "1"},
    "--tres-per-task": FOUR | {"SLURM_TRES_PER_TASK": "gres/gpu=4"},
    "--gpu-bind=single:1": ONE | {"SLURM_GPU_BIND": "single:1"},
    "--tres-bind": ONE | {"SLURM_TRES_BIND": "gres/gpu:per_task:1"},
}


@pytest.mark.parametrize("variables", HIDDEN.values(), ids=HIDDEN)
def test_gpus_that_are_hidden_from_nccl_are_refused_before_the_hosts_join(monkeypatch, variables):
    for name, value in (task_variables(1, 1, 2) | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("The hosts were joined."))
    with pytest.raises(TransformerError, match="--gpu-bind=none"):
        hosts.join("auto", None, None, 60)


@pytest.mark.parametrize(
    ("tasks", "variables"),
    [
        (1, EIGHT | {"SLURM_GPUS_PER_TASK": "8"}),
        (8, EIGHT | {"SLURM_GPUS_PER_TASK": "1"}),
        (8, ONE | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}),
        (8, ONE | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GRES_FLAGS": "allow-task-sharing"}),
        (8, ONE),
        (2, {}),
    ],
)
def test_gpus_that_nccl_can_reach_are_accepted(tasks, variables):
    assert check_gpus_not_hidden(task_variables(0, 2, tasks) | variables) is None


def submit(folder, srun):
    """Run the manual's batch script, with commands that record their arguments in place of Slurm's."""
    for name, ending in (("srun", srun), ("scontrol", "")):
        (folder / name).write_text(f'#!/bin/sh\necho "$@" > {folder / name}.called\n{ending}\n')
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    return subprocess.Popen(["bash", ROOT / "docs/example/train.sbatch"], env=environment, start_new_session=True)


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (2, False), (128 + signal.SIGTERM, True)])
def test_the_batch_script_requeues_only_a_run_that_was_told_to_stop(tmp_path, status, requeues):
    assert submit(tmp_path, f"exit {status}").wait() == (0 if requeues else status)
    assert [path.read_text() for path in tmp_path.glob("scontrol.called")] == ["requeue 7\n"] * requeues
    arguments = (tmp_path / "srun.called").read_text().partition(" train ")[2].split()
    assert parse(TrainFlags, "train", arguments)["coordinator"] == "auto"


def test_the_batch_script_does_not_requeue_a_cancelled_job(tmp_path):
    job = submit(tmp_path, "exec sleep 60")
    wait_until((tmp_path / "srun.called").exists, job)
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait() != 0 and not (tmp_path / "scontrol.called").exists()


def test_the_manual_shows_the_script_that_is_tested():
    assert (ROOT / "docs/example/train.sbatch").read_text() in (ROOT / "docs/accelerators.md").read_text("utf-8")

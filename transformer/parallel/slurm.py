"""A Slurm task's place in its job, and its GPUs. By default, JAX would take only GPU number SLURM_LOCALID."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from transformer.errors import TransformerError

Environment = Mapping[str, str]
VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class TaskGpus(NamedTuple):
    local_ids: list[int]  # These index the GPUs that the task sees. To JAX, an empty list means all of them.
    contribution: int  # Summed over the tasks, this gives the job's GPUs.


def task_shard(environment: Environment) -> tuple[int, int]:
    """Return this task's number, from 1, among the tasks of a job array, of srun, or of srun inside an array."""
    if not {"SLURM_ARRAY_TASK_ID", "SLURM_PROCID"} & environment.keys():
        raise TransformerError("--shard auto needs a Slurm job array or srun. Elsewhere, give --shard I/N.")

    def number(name: str, default: int) -> int:
        return int(environment.get(f"SLURM_{name}") or default)

    first, step, jobs = number("ARRAY_TASK_MIN", 0), number("ARRAY_TASK_STEP", 1), number("ARRAY_TASK_COUNT", 1)
    job, rest = divmod(number("ARRAY_TASK_ID", 0) - first, step)
    last = first + (jobs - 1) * step
    if rest or not 0 <= job < jobs or number("ARRAY_TASK_MAX", last) != last:
        raise TransformerError("--shard auto needs a job array with evenly spaced indices, such as --array 1-8.")
    tasks = number("STEP_NUM_TASKS", number("NTASKS", 1))
    return job * tasks + number("PROCID", 0) + 1, jobs * tasks


def own_gpus(environment: Environment) -> dict[str, str]:
    """Return the variables that keep a task that works alone from taking the GPUs of the other tasks on its node."""
    gpus, name = task_gpus(environment), next(filter(environment.get, VISIBLE_GPUS), None)
    if not (gpus and name):
        return {}
    return {name: ",".join(environment[name].split(",")[index] for index in gpus.local_ids)}


def task_gpus(environment: Environment) -> TaskGpus | None:
    """Return None outside an srun task. Under mpirun, Slurm's variables describe MPI's daemons, not our processes."""
    if not {"SLURM_STEP_NODELIST", "SLURM_LOCALID"} <= environment.keys() or "OMPI_MCA_orte_hnp_uri" in environment:
        return None
    task, tasks = int(environment["SLURM_LOCALID"]), _tasks_on_node(environment)
    on_node, visible = int(environment.get("SLURM_GPUS_ON_NODE") or 0), _visible_gpus(environment)
    if not visible:
        return TaskGpus([] if tasks == 1 else [task], 0)
    if 1 < visible == on_node < tasks and not _gpus_per_task(environment):
        raise TransformerError(f"Slurm started {tasks} tasks on a node with {on_node} GPUs. Lower --ntasks-per-node.")
    sees_only_its_own = visible < tasks or visible == _gpus_per_task(environment) or visible * tasks <= on_node
    if sees_only_its_own:
        return TaskGpus(list(range(visible)), visible)
    per_task = visible // tasks
    return TaskGpus(list(range(task * per_task, (task + 1) * per_task)), 0 if task else visible)


def check_gpus_not_hidden(environment: Environment) -> None:
    """Slurm binds GPUs to tasks with cgroups, and NCCL then fails when it opens the GPU of a task on the same node."""
    gpus = task_gpus(environment)
    if not gpus or _tasks_on_node(environment) == 1 or len(gpus.local_ids) != _visible_gpus(environment):
        return
    binding = environment.get("SLURM_GPU_BIND") or "".join(re.findall("gpu:.*", environment.get("SLURM_TRES_BIND", "")))
    is_shared = "none" in binding or "allow-task-sharing" in environment.get("SLURM_GRES_FLAGS", "")
    if (binding or _gpus_per_task(environment)) and not is_shared:
        raise TransformerError(
            "Slurm hides each task's GPUs from the other tasks on its node, so NCCL can't connect them. Add "
            "--gpu-bind=none to srun, or use --gpus-per-node in place of --gpus-per-task. If your cluster doesn't "
            f"confine devices, set JAX_LOCAL_DEVICE_IDS={','.join(map(str, gpus.local_ids))} to go on."
        )


def _visible_gpus(environment: Environment) -> int:
    listed = next(filter(None, map(environment.get, VISIBLE_GPUS)), None)
    return len(listed.split(",")) if listed else int(environment.get("SLURM_GPUS_ON_NODE") or 0)


def _tasks_on_node(environment: Environment) -> int:
    """Slurm lists the tasks of each node: "2(x3),1" is two on each of three nodes, and then one."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    counts = [
        int(count) for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(nodes or 1))
    ]
    node = int(environment.get("SLURM_NODEID") or 0)
    if node < len(counts):
        return counts[node]
    nodes = environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES") or 1
    return math.ceil(int(environment.get("SLURM_NTASKS") or 1) / int(nodes))


def _gpus_per_task(environment: Environment) -> int | None:
    """Parse the count from a value such as "2", "h100:2" or "cpu=8,gres/gpu:h100=2"."""
    resources = [each for each in environment.get("SLURM_TRES_PER_TASK", "").split(",") if "gpu" in each]
    count = re.search(r"(?:^|[:=])(\d+)$", environment.get("SLURM_GPUS_PER_TASK") or "".join(resources[:1]))
    return int(count[1]) if count else None

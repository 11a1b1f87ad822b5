"""Slurm's variables, set for tasks that all run on this machine."""

import socket


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def task_variables(task, nodes, tasks_on_node, port=0):
    """The coordinator is on the loopback address, and JAX is told never to ask a cloud who it is."""
    variables = {
        "SLURM_JOB_ID": 1,
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_on_node}(x{nodes})",
        "SLURM_NTASKS": nodes * tasks_on_node,
        "SLURM_PROCID": task,
        "SLURM_NODEID": task // tasks_on_node,
        "SLURM_LOCALID": task % tasks_on_node,
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "TPU_SKIP_MDS_QUERY": 1,
    }
    return {name: str(value) for name, value in variables.items()}

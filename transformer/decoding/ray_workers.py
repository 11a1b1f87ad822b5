"""Runs a folder's shards as Ray tasks. Ray starts a task again if its worker dies, and the task then resumes."""

import contextlib
import logging
import os
import secrets
import site
from collections.abc import Iterator
from typing import Any

from transformer.decoding.folders import FolderJob
from transformer.errors import TransformerError, first_line, import_extra
from transformer.files import temporary_folder
from transformer.runtime import tune_process
from transformer.terminal import note, plural, progress

MAX_RETRIES = 100  # Machines may be preempted often, but a shard that always crashes must end.
POLL_SECONDS = 5
# Ray reads these when it is imported.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def decode_with_ray(job: FolderJob, address: str) -> None:
    os.environ.update(QUIET)
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(private_cluster()) if address == "local" else {}
        ray = import_extra("ray", "ray", "--ray")
        try:
            ray.init(address, logging_level=logging.ERROR, **({"include_dashboard": False} if environment else {}))
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise TransformerError(f"--ray {address}: {first_line(error)}") from error
        stack.callback(ray.shutdown)
        os.environ.update(environment)
        try:
            failed = _run_shards(ray, job, environment)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), TransformerError):
                raise cause from None
            raise TransformerError(f"A Ray worker failed: {first_line(cause or error)}") from error
    job.conclude(failed, is_whole_job=True)


@contextlib.contextmanager
def private_cluster() -> Iterator[dict[str, str]]:
    """A cluster that is imported and started in here stays on 127.0.0.1, and takes work only from this job.

    Even with usage reports off, Ray asks which cloud it is on, unless its home has a certain file. So it gets a home of
    its own. This yields the variable that brings the user's back.
    """
    users = {"HOME": os.path.expanduser("~")}
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # This keeps it on 127.0.0.1, on Linux too.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with temporary_folder() as home:
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = str(home)
        try:
            yield users
        finally:
            os.environ.update(users)


def _run_shards(ray: Any, job: FolderJob, environment: dict[str, str]) -> list[str]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [node["CPU"] for node in nodes if node.get("CPU")]
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        count, needs = gpus, {"num_gpus": 1, "num_cpus": 0}
    elif cpus:
        count, needs = len(cpus), {"num_cpus": min(cpus)}  # Then any node can take over from one that is lost.
    else:
        raise TransformerError("The Ray cluster has no node with a CPU or a GPU. Start its workers first.")
    note(f"Decoding with {plural(count, 'Ray worker')}.")
    task = ray.remote(max_retries=MAX_RETRIES, scheduling_strategy="SPREAD", **needs)(_decode_shard)
    shared = ray.put(job)
    waiting = [task.remote(shared, index, count, os.getcwd(), environment) for index in range(1, count + 1)]
    failed: list[str] = []
    with progress("Decoding, in files", len(job.sources)) as show:
        while waiting:
            ended, waiting = ray.wait(waiting, timeout=POLL_SECONDS)
            failed += [name for names in ray.get(ended) for name in names]
            show(min(job.output.count_finished(), len(job.sources)))
    return failed


def _decode_shard(job: FolderJob, index: int, count: int, folder: str, environment: dict[str, str]) -> list[str]:
    os.environ.update(environment)
    with contextlib.suppress(OSError):  # Only a model with a relative path needs the node to have this folder.
        os.chdir(folder)
    tune_process()
    return job.decode_shard(index, count, shows_progress=False)

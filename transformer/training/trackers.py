"""--report-to: sends a run's settings and metrics to Weights & Biases and MLflow."""

import contextlib
import json
import os
import queue
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from transformer.errors import TransformerError, first_line, import_extra
from transformer.files import write_json
from transformer.storage.checkpoints import saved_steps
from transformer.terminal import note, without_secrets
from transformer.training.record import claim
from transformer.training.spec import Callback, RunSpec

IDS_FILE = "trackers.json"  # It holds the run's id in each tracker.
PROJECT = "transformer"  # Each tracker has an environment variable that names another.
SECONDS_TO_CLOSE = 30


class _Wandb:
    def __init__(self, name: str, settings: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            name=os.environ.get("WANDB_NAME") or name,
            id=run_id,
            resume="allow",
            reinit="create_new",  # The caller may have a wandb run of its own.
            # wandb would upload the command line and the console, where a URL may have its key.
            settings=wandb.Settings(x_disable_meta=True, console="off", save_code=False),
        )
        self.run_id = self._run.id
        self._run.config.update(settings, allow_val_change=True)
        # wandb drops a line whose own step has been logged, and a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step} | metrics)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _Mlflow:
    """It uses a client, since MLflow's module-level functions would change the caller's active run."""

    def __init__(self, name: str, settings: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if run_id:
            client.update_run(run_id, status="RUNNING")
        else:
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
            experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
            if not experiment_id:
                found = client.get_experiment_by_name(title)
                experiment_id = found.experiment_id if found else client.create_experiment(title)
            run_id = client.create_run(experiment_id, run_name=name).info.run_id
            # MLflow's parameters can't change, so they are those of the first start.
            client.log_batch(run_id, params=[mlflow.entities.Param(key, str(value)) for key, value in settings.items()])
        self.run_id = run_id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        # MLflow refuses most punctuation, and its file store can't hold both valid_loss and valid_loss/NAME.
        named = {re.sub(r"[^\w.-]", ".", name): value for name, value in metrics.items()}
        self._client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in named.items()])

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if failed else "FINISHED")


TRACKERS: dict[str, type[_Wandb | _Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def import_trackers(spec: RunSpec) -> None:
    """Name a missing extra before the data is prepared."""
    for name in spec.report_to:
        import_extra(name, name, f"--report-to {name}")


@contextlib.contextmanager
def open_trackers(spec: RunSpec) -> Iterator[list[Callback]]:
    """Yield a callback for each tracker. A run that has a checkpoint continues its tracked runs."""
    if not spec.report_to:
        yield []
        return
    import_trackers(spec)
    claim(spec.folder, [IDS_FILE])
    path, resumes = spec.folder / IDS_FILE, bool(saved_steps(spec.folder))
    run_ids = json.loads(path.read_bytes()) if resumes and path.exists() else {}
    with contextlib.ExitStack() as stack:
        callbacks = []
        for name in dict.fromkeys(spec.report_to):
            try:
                tracker = TRACKERS[name](spec.folder.name, spec.to_json(), run_ids.get(name))
            except Exception as error:  # Each library has errors of its own.
                if not resumes:
                    raise TransformerError(f"--report-to {name} couldn't start: {_describe(error)}") from error
                note(f"Warning: {name} couldn't start, so the run resumes without it: {_describe(error)}")
                continue
            callbacks.append(stack.enter_context(_in_background(name, tracker)))
            run_ids[name] = tracker.run_id
            write_json(path, run_ids)
        yield callbacks


@contextlib.contextmanager
def _in_background(name: str, tracker: _Wandb | _Mlflow) -> Iterator[Callback]:
    """Send the lines from a thread, so that a slow or broken tracker can't hold up training or stop it."""
    lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    failed = has_warned = False

    @contextlib.contextmanager
    def warning_once() -> Iterator[None]:
        nonlocal has_warned
        try:
            yield
        except Exception as error:
            if not has_warned:
                note(f"Warning: {name} failed, and may lack some lines of metrics.jsonl: {_describe(error)}")
            has_warned = True

    def send() -> None:
        for line in iter(lines.get, None):
            metrics = {key: value for key, value in line.items() if key != "step" and value is not None}
            with warning_once():
                tracker.log(line["step"], metrics)
        with warning_once():
            tracker.close(failed)

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    try:
        yield lines.put
    except Exception:
        failed = True
        raise
    finally:
        lines.put(None)
        thread.join(SECONDS_TO_CLOSE)
        if thread.is_alive():
            note(f"Warning: {name} doesn't answer, and may lack the last lines of metrics.jsonl.")


def _describe(error: Exception) -> str:
    """The URL of a tracking server may hold a password."""
    return first_line(Exception(without_secrets(str(error)) or type(error).__name__))

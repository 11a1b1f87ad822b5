"""`transformer.train`: starts or resumes a run, and sees it to its end."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import msgspec
import optax

from transformer import hosts
from transformer.devices import Devices, configure, local_devices
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.kernels.hardware import hardware_of
from transformer.model.network import count_params, initial_params, param_shapes
from transformer.storage import checkpoints
from transformer.storage.weights import best_origin
from transformer.terminal import note
from transformer.training.config import TrainConfig
from transformer.training.inputs import gather_inputs
from transformer.training.loop import Loop
from transformer.training.reporting import Log
from transformer.training.run.ownership import exclusive
from transformer.training.run.progress import Progress
from transformer.training.run.run import Run, open_run
from transformer.training.run.step_settings import step_settings
from transformer.training.step.state import DeviceState, micro_batches
from transformer.training.stopping import TIME_LIMIT, stop_requests


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int
    finished: bool  # False after the time limit: training again goes on.


def train(
    config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str],
    *,
    optimizer: optax.GradientTransformation | None = None,
    pairs: Iterable[Sequence[str]] | None = None,
) -> TrainResult:
    """Do all that `train.py` does. `config` may also be a dict of settings, or the path of a TOML file.

    `optimizer` is any optax optimizer, in place of ours. `pairs` are (source, target) texts, in place of files.
    After Ctrl-C or SIGTERM, it saves and then raises KeyboardInterrupt or SystemExit.
    """
    if not isinstance(config, TrainConfig):
        config = TrainConfig(**config) if isinstance(config, Mapping) else TrainConfig(config=config)
    inputs = gather_inputs(config, optimizer, pairs)
    config = inputs.config
    deadline = time.monotonic() + 60 * (config.time_limit or math.inf)
    devices = _all_devices(config)
    folder = Path(config.out).expanduser()
    with _explained_failures(folder), contextlib.ExitStack() as stack:

        def opened() -> Run:
            if hosts.is_leader():
                stack.enter_context(exclusive(folder))
            return open_run(inputs, folder, hardware_of(devices[0]))

        return _train(hosts.leader_first(opened), devices, deadline)


def _train(run: Run, devices: Devices, deadline: float) -> TrainResult:
    config, plan, folder = run.config, run.plan, run.folder
    say = note if hosts.is_leader() else lambda _: None
    state, progress = _restore(run, devices)
    size, kernels = count_params(param_shapes(run.model.config)), state.settings.kernels
    accumulate = config.accumulate or micro_batches(
        run.model.config, size, plan.rows, plan.row_shape, devices, kernels.hardware
    )
    accumulate = min(accumulate, math.ceil(plan.rows / len(devices)))
    say(
        f"{size:,} parameters, {run.model.config.vocab_size:,} pieces. {plan.steps:,} steps "
        f"({plan.steps / plan.steps_in_epoch:.1f} epochs) of {plan.rows} rows, in {accumulate} micro-batch(es), "
        f"in {kernels.precision} on {len(devices)} × {devices[0].device_kind}, with {kernels.description}."
    )
    if progress.step:
        say(f"Resuming from step {progress.step}.")

    with stop_requests(deadline) as requested_stop, contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(Log(folder, progress.step))) if hosts.is_leader() else None
        writer = stack.enter_context(contextlib.closing(checkpoints.CheckpointWriter(folder, config.keep_latest)))
        loop = Loop(run, state, progress, writer, log)
        loop.catch_up()
        stop = 0 if loop.out_of_patience() else loop.run(accumulate, requested_stop)

    finished = progress.step == plan.steps or loop.out_of_patience()
    if progress.skipped:
        say(f"{progress.skipped} steps were skipped, because their loss or gradient wasn't finite.")
    used = f"Decoding will use {best_origin(folder)}." if checkpoints.saved_steps(folder) else ""
    if finished:
        early = f" early, after {config.patience} validations without a new best," if loop.out_of_patience() else ""
        say(f"Finished{early} at step {progress.step}. The model is in {folder}. {used}")
    else:
        cause = "the time limit" if stop == TIME_LIMIT else signal.Signals(stop).name
        saved = f"saved step {progress.step} of {plan.steps}"
        say(f"Stopped by {cause}, and {saved}. Run the same command to resume. {used}")
    if stop == signal.SIGINT:
        raise KeyboardInterrupt
    if stop == signal.SIGTERM:
        raise SystemExit(128 + stop)
    return TrainResult(folder, progress.step, finished)


def _restore(run: Run, devices: Devices) -> tuple[DeviceState, Progress]:
    folder = run.folder
    if not checkpoints.saved_steps(folder):
        params = run.model.params or initial_params(run.model.config, run.config.seed)
        return DeviceState(step_settings(run, devices), devices, params), Progress()

    def read(step: int) -> list[Any]:
        return [checkpoints.read_item(folder, step, item) for item in ("params", "optimizer")]

    def newest() -> tuple[int, list[Any]]:
        step, arrays = checkpoints.first_whole(folder, checkpoints.saved_steps(folder)[::-1], read)
        checkpoints.set_aside_after(folder, step)
        return step, arrays

    step, arrays = hosts.leader_first(newest)
    progress = msgspec.convert(checkpoints.read_record(folder, step)["progress"], Progress)
    return DeviceState(step_settings(run, devices), devices, *arrays), progress


def _all_devices(config: TrainConfig) -> Devices:
    configure(config.devices, exactly=config.coordinator is not None)
    if config.coordinator:
        hosts.join(config.coordinator, config.hosts, config.host_id, config.peer_timeout)
    local = local_devices(config.devices)
    if jax.process_count() == 1:
        return local
    if len(local) < jax.local_device_count():
        raise TransformerError("With several hosts, each uses all its devices. Leave out --devices.")
    return tuple(jax.devices())


@contextlib.contextmanager
def _explained_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransformerError(f"{error.filename or folder}: {error.strerror or first_line(error)}.") from error
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            raise TransformerError(
                "Out of memory. Try a higher --accumulate, --remat or --shard-optimizer: none changes the result."
            ) from error
        if jax.process_count() > 1:
            raise TransformerError(
                f"Lost another host ({first_line(error)}). Run the same commands to resume."
            ) from error
        raise

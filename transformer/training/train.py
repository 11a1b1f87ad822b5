"""`transformer.train`: starts or resumes a run, and sees it to its end."""

import contextlib
import gc
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import optax

from transformer.data.demo import demo_pairs
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.loading import load
from transformer.model.network import count_params, initial_params, param_shapes
from transformer.parallel import hosts
from transformer.parallel.devices import Devices, configure
from transformer.storage import checkpoints
from transformer.storage.checkpoints import best_origin, frozen_params_of
from transformer.storage.params import FROZEN_FILE, FlatParams, frozen_checksum, write_frozen
from transformer.training.logging import MetricsLogger
from transformer.training.loop import TIME_LIMIT, StepOutOfMemory, TrainLoop, stop_requests
from transformer.training.lora import count_trained, partition_params
from transformer.training.record import Progress, ValidationScores, claim, discard, lock_folder
from transformer.training.setup import Run, all_devices, describe_devices, open_run, step_settings
from transformer.training.spec import RunSpec, TrainConfig
from transformer.training.state import TrainState, micro_batches_at_least
from transformer.training.validation import closing_summary

SHOWN = 8


# `transformer.train`: starts or resumes a run, and sees it to its end.


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int
    finished: bool  # False after the time limit or --prepare-only: training again goes on.


class _Ending(NamedTuple):
    progress: Progress
    stop: int  # The request that ended the loop, or 0.
    out_of_patience: bool


def train(
    config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str],
    *,
    optimizer: optax.GradientTransformation | None = None,
    pairs: Iterable[Sequence[str]] | None = None,
) -> TrainResult:
    """Do all that `train.py` does: start a run, or resume the one in its folder.

    After Ctrl-C or SIGTERM, it saves a checkpoint and then raises KeyboardInterrupt or SystemExit.

    Args:
        config: A TrainConfig, a dict of settings, or the path of a TOML file.
        optimizer: Any optax optimizer, in place of the built-in ones. Pass it again when you resume.
        pairs: (source, target) texts, in place of training files.
    """
    if isinstance(config, TrainConfig):
        config = vars(config)
    return run_training(
        RunSpec.resolve(config if isinstance(config, Mapping) else {"config": config}, optimizer, pairs)
    )[1]


def run_training(spec: RunSpec) -> tuple[Run, TrainResult]:
    deadline, folder = time.monotonic() + 60 * (spec.time_limit or math.inf), spec.folder
    with _explained_failures(folder), contextlib.ExitStack() as stack:
        if spec.prepare_only:
            configure(spec.devices)
            hosts.on_main_host(lambda: stack.enter_context(lock_folder(folder)))
            return hosts.main_host_first(lambda: _prepare_only(spec))
        devices = all_devices(spec)
        hosts.on_main_host(lambda: stack.enter_context(lock_folder(folder)))
        hosts.on_main_host(lambda: checkpoints.check_saving(folder))
        hosts.check_shared(folder)
        run = hosts.main_host_first(lambda: open_run(spec, hardware_of(devices[0])))
        hosts.note_once(describe_devices(devices))
        with stop_requests(deadline) as requested_stop:
            ending = _train_within_memory(run, devices, requested_stop)
        return run, _conclude(run, ending)


def _prepare_only(spec: RunSpec) -> tuple[Run, TrainResult]:
    # Until a run has a checkpoint, each start makes a new plan, so the hardware that is named here decides nothing.
    run = open_run(spec, Hardware("cpu"))
    hosts.note_once(f"Prepared {spec.folder}. To train, run the same command without --prepare-only, on any devices.")
    return run, TrainResult(spec.folder, max(checkpoints.saved_steps(spec.folder), default=0), finished=False)


def _train_within_memory(run: Run, devices: Devices, requested_stop: Callable[[], int]) -> _Ending:
    """Nothing on the devices outlives a step that failed, so each try begins from the last checkpoint."""
    accumulate = run.spec.accumulate
    at_start: list[ValidationScores] = []
    while True:
        try:
            return _train(run, devices, accumulate, at_start, requested_stop)
        except StepOutOfMemory as failure:
            accumulate, at_start = _more_micro_batches(run, devices, failure.accumulate), failure.at_start
            hosts.note_once(f"Out of memory in {failure.accumulate} micro-batch(es). Trying again in {accumulate}.")
        gc.collect()  # The failed try's arrays must leave the devices first.


def _more_micro_batches(run: Run, devices: Devices, failed: int) -> int:
    device_rows = math.ceil(run.plan.rows / len(devices))
    if failed == device_rows:
        raise TransformerError(
            "Out of memory, with only one row in a micro-batch. Try --remat or --shard-optimizer, neither of which "
            "changes the result, or a smaller model or --max-length."
        )
    more = micro_batches_at_least(2 * failed, device_rows)
    # The user's own number is followed. And other hosts may still be inside the step, where no message reaches them.
    if run.spec.accumulate or jax.process_count() > 1:
        raise TransformerError(
            f"Out of memory in {failed} micro-batch(es). Start {'all hosts ' if jax.process_count() > 1 else ''}again "
            f"with --accumulate {more}, --remat or --shard-optimizer: none changes the result."
        )
    return more


def _train(
    run: Run,
    devices: Devices,
    accumulate: int | None,
    at_start: list[ValidationScores],
    requested_stop: Callable[[], int],
) -> _Ending:
    """`at_start` is what an earlier try measured at step 0."""
    spec, plan, folder = run.spec, run.plan, run.folder
    state, progress = _restore(run, devices)
    progress.at_start = progress.at_start or at_start
    size, backend = count_params(param_shapes(run.model.config)), state.settings.backend
    hosts.note_once(
        f"{size:,} parameters, {run.model.config.vocab_size:,} pieces. {plan.steps:,} steps "
        f"({plan.steps / plan.steps_in_epoch:.1f} epochs) of {plan.rows} rows, "
        f"in {backend.precision} on {len(devices)} × {devices[0].device_kind}, with {backend.description}."
    )
    if state.frozen:
        trained = count_trained(run.trainable, run.model.config)
        hosts.note_once(f"{trained:,} weights train, which is {trained / size:.1%} of the model's number.")
    if progress.step:
        hosts.note_once(f"Resuming from step {progress.step}.")

    with contextlib.ExitStack() as stack:
        # A step 0 that is logged, but in no checkpoint, may be from a start with other settings.
        last_kept = progress.step if progress.step or progress.at_start else -1
        sets = [data.text.name for data in run.validations]
        log = (
            stack.enter_context(contextlib.closing(MetricsLogger(folder, last_kept, sets)))
            if hosts.is_main_host()
            else None
        )
        frozen = frozen_checksum(state.frozen) if state.frozen else None
        writer = stack.enter_context(contextlib.closing(checkpoints.CheckpointWriter(folder, spec.keep_latest, frozen)))
        loop = TrainLoop(run, state, progress, writer, log)
        loop.catch_up()
        stop = 0 if loop.out_of_patience() else loop.run(accumulate, requested_stop)
    return _Ending(progress, stop, loop.out_of_patience())


def _conclude(run: Run, ending: _Ending) -> TrainResult:
    spec, plan, folder = run.spec, run.plan, run.folder
    progress, stop, out_of_patience = ending
    finished = progress.step == plan.steps or out_of_patience
    if progress.skipped:
        hosts.note_once(f"{progress.skipped} steps were skipped, because their loss or gradient wasn't finite.")
    for line in closing_summary(run, progress):
        hosts.note_once(line)
    used = f"Decoding will use {best_origin(folder)}." if checkpoints.saved_steps(folder) else ""
    if finished:
        early = f" early, after {spec.patience} validations without a new best," if out_of_patience else ""
        hosts.note_once(f"Finished{early} at step {progress.step}. The model is in {folder}. {used}")
    else:
        cause = "the time limit" if stop == TIME_LIMIT else signal.Signals(stop).name
        saved = f"saved step {progress.step} of {plan.steps}"
        hosts.note_once(f"Stopped by {cause}, and {saved}. Run the same command to resume. {used}")
    if stop == signal.SIGINT:
        raise KeyboardInterrupt
    if stop == signal.SIGTERM:
        raise SystemExit(128 + stop)
    return TrainResult(folder, progress.step, finished)


def _restore(run: Run, devices: Devices) -> tuple[TrainState, Progress]:
    """The leader alone chooses the checkpoint: to a host whose mount lags, a whole one may look damaged."""
    folder = run.folder

    def read(step: int) -> list[Any]:
        return [checkpoints.read_item(folder, step, item) for item in ("params", "optimizer")]

    def newest() -> tuple[int, list[Any]] | None:
        if not (steps := checkpoints.saved_steps(folder)):
            return None
        step, arrays = checkpoints.first_intact(folder, steps[::-1], read)
        checkpoints.rename_later_checkpoints(folder, step)
        return step, arrays

    found = hosts.on_main_host(newest)
    step = hosts.from_main_host(found and found[0])
    if step is None:
        params = run.model.params or initial_params(run.model.config, run.spec.seed)
        params, frozen = partition_params(run.trainable, run.model.config, params, run.spec.seed)
        hosts.on_main_host(lambda: _store_frozen(folder, frozen))
        progress = Progress(fine_tunes=bool(run.spec.init_from))
        return TrainState(step_settings(run, devices), devices, params, frozen=frozen), progress
    arrays = hosts.main_host_first(lambda: [*(found[1] if found else read(step)), frozen_params_of(folder, step)])
    progress = msgspec.convert(checkpoints.read_record(folder, step)["progress"], Progress)
    return TrainState(step_settings(run, devices), devices, *arrays), progress


def _store_frozen(folder: Path, frozen: FlatParams) -> None:
    """Before the first checkpoint, which needs it. Until then, each start may have another."""
    if frozen:
        claim(folder, [FROZEN_FILE])
        write_frozen(folder, frozen)
    else:
        discard(folder, FROZEN_FILE)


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
        if hosts.is_lost_host(error):
            raise TransformerError(
                f"Lost another host ({first_line(error)}). Run the same commands to resume."
            ) from error
        raise


# What the demo prints at its end.


def demo_report(folder: Path) -> str:
    sources, references = zip(*demo_pairs("test"), strict=True)
    outputs = load(folder).translate(sources, beam=1)
    right = sum(output == reference for output, reference in zip(outputs, references, strict=True))
    samples = "".join(f"{source}\n    {output}\n" for source, output in zip(sources[:SHOWN], outputs, strict=False))
    share = right / len(sources)
    return f"{samples}{right} of {len(sources)} unseen synthetic sentences are exactly right ({share:.1%})."

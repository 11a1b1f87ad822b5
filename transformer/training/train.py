"""`transformer.train`: starts or resumes a run, and trains it to the end."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import optax

from transformer.buckets import connected
from transformer.data.demo import demo_pairs
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.loading import load
from transformer.model.network import Params, count_params, initial_params, param_shapes
from transformer.parallel import hosts
from transformer.parallel.devices import Devices, configure
from transformer.storage import checkpoints
from transformer.storage.checkpoints import read_frozen_params
from transformer.storage.models import describe_best_checkpoint
from transformer.storage.params import FROZEN_FILE, FlatParams, frozen_checksum, write_frozen
from transformer.terminal import plural
from transformer.training.launch import all_devices, check_same_inputs, check_same_plan, describe_devices, step_settings
from transformer.training.logging import MetricsLogger
from transformer.training.loop import StepDoesNotFit, StepOutOfMemory, TrainLoop
from transformer.training.lora import count_trained, partition_params, partition_shapes
from transformer.training.memory import (
    MemoryOptions,
    describe_micro_batches,
    describe_savings,
    memory_advice,
    memory_limit,
    micro_batches_at_least,
)
from transformer.training.record import Progress, ValidationScores, claim, discard, lock_folder, score_name
from transformer.training.setup import Run, open_run
from transformer.training.spec import Callback, RunSpec, TokenLoss, TrainConfig
from transformer.training.state import OnDevices, TrainState, checkpoint_targets, random_shards
from transformer.training.step import StepSettings
from transformer.training.stopping import Stopped, StopRequests, describe_stop, exit_if_signalled
from transformer.training.trackers import import_trackers, open_trackers
from transformer.training.validation import closing_summary

DEMO_SAMPLES = 8


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int
    finished: bool  # It is False after the time limit or --prepare-only. Calling `train` again continues the run.


class _Start(NamedTuple):
    state: TrainState
    progress: Progress
    frozen_checksum: int | None


class _LoopResult(NamedTuple):
    progress: Progress
    stop: int  # The stop reason that ended the loop, or 0.
    out_of_patience: bool


def train(
    config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str],
    *,
    optimizer: optax.GradientTransformation | None = None,
    pairs: Iterable[Sequence[str]] | None = None,
    callbacks: Sequence[Callback] = (),
    loss: TokenLoss | None = None,
) -> TrainResult:
    """Do all that `train.py` does: start a run, or resume the one in its folder.

    After Ctrl-C, SIGTERM or SIGHUP, it saves a checkpoint and then raises KeyboardInterrupt or SystemExit.

    Args:
        config: A TrainConfig, a dict of settings, or the path of a TOML file.
        optimizer: Any optax optimizer, in place of the built-in ones. Pass it again when you resume.
        pairs: (source, target) texts, in place of training files.
        callbacks: Functions that the first host calls with each line of `metrics.jsonl`, as a dict.
        loss: A JAX function of the logits and the batch, which gives each target token's loss. It replaces the
            cross-entropy in training, but not in validation. Pass it again when you resume.
    """
    if isinstance(config, TrainConfig):
        config = vars(config)
    settings = config if isinstance(config, Mapping) else {"config": config}
    return run_training(RunSpec.resolve(settings, optimizer, pairs, callbacks, loss))[1]


def run_training(spec: RunSpec) -> tuple[Run, TrainResult]:
    deadline, folder = time.monotonic() + 60 * (spec.time_limit or math.inf), spec.folder
    with _explain_errors(spec), connected(folder), contextlib.ExitStack() as stack:
        if spec.prepare_only:
            configure(spec.devices)
            hosts.on_main_host(lambda: stack.enter_context(lock_folder(folder)))
            return hosts.main_host_first(lambda: _prepare_only(spec))
        devices = all_devices(spec)
        hosts.on_main_host(lambda: stack.enter_context(lock_folder(folder)))
        hosts.on_main_host(lambda: import_trackers(spec))
        hosts.on_main_host(lambda: checkpoints.check_saving(folder))
        hosts.check_shared(folder)
        check_same_inputs(spec)
        run = hosts.main_host_first(lambda: open_run(spec, hardware_of(devices[0])))
        check_same_plan(run)
        hosts.note_once(describe_devices(devices))
        trackers = hosts.on_main_host(lambda: stack.enter_context(open_trackers(run.spec))) or ()
        run = replace(run, spec=replace(run.spec, callbacks=(*trackers, *spec.callbacks)))
        requests = StopRequests(deadline)
        with requests.deferring_signals():
            result = _train_within_memory(run, devices, requests)
        return run, _report_end(run, result)


def _prepare_only(spec: RunSpec) -> tuple[Run, TrainResult]:
    # Until a run has a checkpoint, each start makes a new plan, so the hardware given here has no effect.
    run = open_run(spec, Hardware("cpu"))
    hosts.note_once(f"Prepared {spec.folder}. To train, run the same command without --prepare-only, on any devices.")
    return run, TrainResult(spec.folder, max(checkpoints.saved_steps(spec.folder), default=0), finished=False)


def _train_within_memory(run: Run, devices: Devices, requests: StopRequests) -> _LoopResult:
    """Start again with more savings while the step doesn't fit. Each attempt restores the state, in its own layout."""
    memory = MemoryOptions(step_settings(run, devices), run.spec, devices, memory_limit(devices))
    _report_start(run, memory.current, devices)
    accumulate, device_rows = run.spec.accumulate, math.ceil(run.plan.rows / len(devices))
    at_start: list[ValidationScores] = []
    while True:
        try:
            return _train(run, devices, accumulate, memory, at_start, requests)
        except StepDoesNotFit as failure:
            at_start = failure.at_start
            _save_more(memory, failure.needed)
        except StepOutOfMemory as failure:
            at_start, failed = failure.at_start, describe_micro_batches(failure.accumulate)
            has_one_row = failure.accumulate == device_rows
            more = None if has_one_row else micro_batches_at_least(2 * failure.accumulate, device_rows)
            # An explicit --accumulate is never changed. Nor can several hosts retry: some may be inside the step.
            can_accumulate = more and not run.spec.accumulate
            if jax.process_count() > 1 or not (can_accumulate or memory.has_next):
                start = "Start all hosts again" if jax.process_count() > 1 else "Start again"
                raise TransformerError(f"Out of memory with {failed}. {start} with {memory.advice(more)}.") from failure
            if can_accumulate:
                accumulate = more
                hosts.note_once(f"Out of memory with {failed}. Trying again with {more}.")
            else:
                accumulate = run.spec.accumulate
                _save_more(memory)
        gc.collect()  # The failed attempt's arrays must be freed first.


def _save_more(memory: MemoryOptions, needed: int = 0) -> None:
    failed = describe_savings(memory.current)
    memory.advance(needed)
    hosts.note_once(f"The step doesn't fit in memory with {failed}. Trying {describe_savings(memory.current)}.")


def _train(
    run: Run,
    devices: Devices,
    accumulate: int | None,
    memory: MemoryOptions,
    at_start: list[ValidationScores],
    requests: StopRequests,
) -> _LoopResult:
    """`at_start` has the scores of step 0, if an earlier attempt measured them."""
    spec, folder = run.spec, run.folder
    state, progress, frozen = _restore(run, memory.current, devices) or _initialize(run, memory.current, devices)
    progress.at_start = progress.at_start or at_start
    with contextlib.ExitStack() as stack:
        # Without a checkpoint, a logged step 0 may be from a start with other settings, so it is dropped.
        last_logged_step = progress.step if progress.step or progress.at_start else -1
        set_names = [data.text.name for data in run.validations]
        logger = None
        if hosts.is_main_host():
            metric = "bleu" if spec.best_by == "loss" else score_name(spec.best_by)
            drawn = None if spec.pre_trains else metric
            logger = stack.enter_context(MetricsLogger(folder, last_logged_step, set_names, drawn, spec.callbacks))
        writer = stack.enter_context(contextlib.closing(checkpoints.CheckpointWriter(folder, spec.keep_latest, frozen)))
        loop = TrainLoop(run, state, progress, writer, logger, requests)
        try:
            loop.validate_pending()
            stop = 0 if loop.out_of_patience() else loop.run(accumulate, memory)
        except Stopped as stopped:
            stop = stopped.reason
    return _LoopResult(progress, stop, loop.out_of_patience())


def _report_start(run: Run, settings: StepSettings, devices: Devices) -> None:
    plan, config, backend = run.plan, run.model.config, settings.backend
    size = count_params(param_shapes(config))
    hosts.note_once(f"Model: {size:,} parameters, with a vocabulary of {config.vocab_size:,} tokens.")
    if partition_shapes(run.trainable, config)[1]:
        trained = count_trained(run.trainable, config)
        hosts.note_once(f"Trainable parameters: {trained:,} ({trained / size:.1%} of the model's size).")
    hosts.note_once(
        f"Training for {plural(plan.steps, 'step')} ({plan.steps / plan.steps_in_epoch:.1f} epochs), "
        f"in batches of {plural(plan.rows, 'row')} of packed sentences.\n"
        f"Computing in {backend.precision} on {len(devices)} × {devices[0].device_kind}, with {backend.description}."
    )


def _report_end(run: Run, result: _LoopResult) -> TrainResult:
    spec, plan, folder = run.spec, run.plan, run.folder
    progress, stop, out_of_patience = result
    finished = (progress.step == plan.steps or out_of_patience) and not progress.owes_validation
    if progress.skipped:
        hosts.note_once(f"Skipped {plural(progress.skipped, 'step')} whose loss or gradient wasn't finite.")
    for line in closing_summary(run, progress):
        hosts.note_once(line)
    best = f"Decoding will use {describe_best_checkpoint(folder)}." if checkpoints.saved_steps(folder) else ""
    if finished:
        early = f" early, after {spec.patience} validations without a new best," if out_of_patience else ""
        hosts.note_once(f"Finished{early} at step {progress.step}. The model is in {folder}. {best}")
    else:
        saved = f", and saved step {progress.step} of {plan.steps}" if progress.step else " before the first step"
        hosts.note_once(f"Stopped by {describe_stop(stop)}{saved}. Run the same command to resume. {best}")
    exit_if_signalled(stop)
    return TrainResult(folder, progress.step, finished)


def _restore(run: Run, settings: StepSettings, devices: Devices) -> _Start | None:
    folder = run.folder
    if not (latest := checkpoints.restore_latest(folder, checkpoint_targets(settings, devices))):
        return None
    step, items = latest
    record, frozen = hosts.on_all_hosts(
        lambda: (checkpoints.read_record(folder, step), read_frozen_params(folder, step, lazily=True))
    )
    hosts.note_once(f"Resuming from step {step}.")
    state = TrainState(settings, devices, OnDevices.restored(**items), frozen)
    return _Start(state, msgspec.convert(record["progress"], Progress), record.get("base"))


def _initialize(run: Run, settings: StepSettings, devices: Devices) -> _Start:
    config, seed = run.model.config, run.spec.seed
    params: Params | OnDevices
    if settings.fsdp and not (run.spec.init_from or run.spec.freeze):
        params, frozen = random_shards(settings, devices, seed), dict[str, Any]()
    else:
        params, frozen = partition_params(run.trainable, config, run.model.params or initial_params(config, seed), seed)
    hosts.on_main_host(lambda: _store_frozen(run.folder, frozen))
    progress = Progress(fine_tunes=bool(run.spec.init_from))
    return _Start(TrainState(settings, devices, params, frozen), progress, frozen_checksum(frozen) if frozen else None)


def _store_frozen(folder: Path, frozen: FlatParams) -> None:
    """Checkpoints leave out the frozen parameters. Until the first checkpoint, each start replaces their file."""
    if frozen:
        claim(folder, [FROZEN_FILE])
        write_frozen(folder, frozen)
    else:
        discard(folder, FROZEN_FILE)


@contextlib.contextmanager
def _explain_errors(spec: RunSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransformerError(f"{error.filename or spec.folder}: {error.strerror or first_line(error)}.") from error
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = memory_advice(spec, None, can_remat=not spec.remat, can_shard=not spec.fsdp and spec.devices != 1)
            raise TransformerError(f"Out of memory. Try {advice}.") from error
        if hosts.is_lost_host(error):
            raise TransformerError(
                f"Lost another host ({first_line(error)}). Run the same commands to resume."
            ) from error
        raise


def demo_report(folder: Path) -> str:
    """The sample translations and the accuracy that the demo prints at its end."""
    sources, references = zip(*demo_pairs("test"), strict=True)
    outputs = load(folder).translate(sources, beam=1)
    correct = sum(output == reference for output, reference in zip(outputs, references, strict=True))
    shown = zip(sources[:DEMO_SAMPLES], outputs, strict=False)
    samples = "".join(f"{source}\n    {output}\n" for source, output in shown)
    share = correct / len(sources)
    return f"{samples}{correct} of {len(sources)} unseen synthetic sentences are exactly right ({share:.1%})."

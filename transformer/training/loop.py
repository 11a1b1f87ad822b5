"""The training loop: step, log, validate, save."""

import contextlib
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np

from transformer import terminal
from transformer.data.batching import Position, training_rows
from transformer.data.prepare import PreparedData
from transformer.decoding.results import NoFiniteScore
from transformer.decoding.translator import Translator
from transformer.errors import TransformerError, is_out_of_memory
from transformer.parallel import hosts
from transformer.runtime import release_freed_memory
from transformer.storage.checkpoints import CheckpointWriter, update_record
from transformer.streams import chunked, prefetched
from transformer.training.logging import MetricsLogger, ThroughputMeter, Work, step_work
from transformer.training.lora import flop_multipliers
from transformer.training.optimizer import schedule_factor
from transformer.training.plan import Plan
from transformer.training.record import Progress, ValidationScores
from transformer.training.setup import Run
from transformer.training.state import TrainState, memory_limit
from transformer.training.step import StepBatch, StepMetrics
from transformer.training.validation import Validation, score_table, validate, validation_loss

# A request is a number, so that the step can carry it to other hosts: 0 for none, a signal's, or this.
TIME_LIMIT = 1

MAX_SKIPPED_IN_A_ROW = 20
PROFILE_AFTER, PROFILE_STEPS = 2, 3


# Requests to stop: SIGTERM, Ctrl-C and the time limit.


@contextlib.contextmanager
def stop_requests(deadline: float) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the current request. Signals wait for it instead of ending the process."""
    received = 0

    def remember(number: int, _: Any) -> None:
        nonlocal received
        received = number

    catchable = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, remember) for number in catchable}
    try:
        yield lambda: received or (TIME_LIMIT if time.monotonic() >= deadline else 0)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


# Prepares each step's batch while the devices work on the one before.


class PreparedStep(NamedTuple):
    step: int
    feed: StepBatch
    work: Work
    position: Position  # After this step.


def prepared_steps(
    state: TrainState, data: PreparedData, plan: Plan, seed: int, accumulate: int, done: int, position: Position
) -> Generator[PreparedStep, None, None]:
    store, shape = data.store, plan.row_shape
    cost = flop_multipliers(state.settings.trainable, state.settings.model)

    def prepare(numbered: tuple[int, list[tuple[Any, Position]]]) -> PreparedStep:
        step, batch = numbered
        rows = [row for row, _ in batch]
        seeds = np.random.default_rng([seed, step, 0, 1]).integers(2**32, size=len(rows), dtype=np.uint32)
        feed = state.put_batch(store, rows, shape, seeds, accumulate)
        pairs = np.concatenate(rows)
        places = feed.dropout_seeds.size // len(state.local) * len(state.devices) * sum(shape)
        lengths = store.source.lengths[pairs], store.target.lengths[pairs]
        return PreparedStep(step, feed, step_work(state.settings.model, *lengths, places, cost), batch[-1][1])

    batches = chunked(training_rows(store, data.shares, shape, seed, position), plan.rows)
    return prefetched(zip(range(done + 1, plan.steps + 1), batches, strict=False), prepare)


# The training loop: step, log, validate, save.


class StepOutOfMemory(Exception):
    """The weights and state went with the step, which was given them to overwrite."""

    def __init__(self, accumulate: int, at_start: list[ValidationScores]) -> None:
        self.accumulate, self.at_start = accumulate, at_start


class TrainLoop:
    def __init__(
        self, run: Run, state: TrainState, progress: Progress, writer: CheckpointWriter, log: MetricsLogger | None
    ) -> None:
        """Only the leading host has a log."""
        self._run, self._state, self._progress, self._writer, self._log = run, state, progress, writer, log
        self._meter = ThroughputMeter()
        self._under_way: deque[tuple[PreparedStep, StepMetrics]] = deque()
        self._agreed_stop = 0
        self._accumulate = 0

    def out_of_patience(self) -> bool:
        return self._progress.validations_since_best() >= (self._run.spec.patience or math.inf)

    def catch_up(self) -> None:
        """Make the validation of step 0, or the one that failed at the step from which the run goes on."""
        if self._run.validations and not self._progress.step and not self._progress.at_start:
            self._validate_start()
        if self._progress.owes_validation:
            record = self._validate(self._state.params()) | {"progress": msgspec.to_builtins(self._progress)}
            if hosts.is_main_host():
                update_record(self._run.folder, self._progress.step, record)

    def run(self, accumulate: int | None, requested_stop: Callable[[], int]) -> int:
        """Train to the end, or to a request to stop, which it returns. By default, in as few micro-batches as fit."""
        run, progress = self._run, self._progress
        spec, plan, first = run.spec, run.plan, progress.step
        if first == plan.steps:
            return 0
        self._accumulate = self._compile(accumulate)
        batches = prepared_steps(self._state, run.data, plan, spec.seed, self._accumulate, first, progress.position)
        bar = terminal.progress("Training", plan.steps, first) if self._log else contextlib.nullcontext(lambda *_: None)
        with contextlib.closing(batches), bar as show, contextlib.ExitStack() as profiling:
            for fed in batches:
                if spec.profile and fed.step - first == PROFILE_AFTER + 1:
                    profiling.enter_context(jax.profiler.trace(spec.profile))
                with self._stepping():
                    self._under_way.append((fed, self._state.step(fed.feed, self._rate(fed.step), requested_stop())))
                if fed.step == first + 1:
                    self._meter.reset()  # Compiling isn't training.
                # The steps' scratch space moves about in the heap at first, and then less and less.
                if (fed.step - first).bit_count() == 1:
                    release_freed_memory()
                # One step stays queued, so that the devices never wait for the host.
                self._settle(show, leave=1)
                if spec.profile and fed.step - first == PROFILE_AFTER + PROFILE_STEPS:
                    self._settle(show)
                    profiling.close()
                stop = self._agreed_stop if jax.process_count() > 1 else requested_stop()
                validates = run.validation is not None and (fed.step % plan.valid_every == 0 or fed.step == plan.steps)
                if stop or validates or fed.step % (spec.save_every or plan.valid_every) == 0 or fed.step == plan.steps:
                    self._settle(show)
                    self._checkpoint(validates)
                if stop or self.out_of_patience():
                    return stop
                self._writer.check()
        return 0

    def _compile(self, accumulate: int | None) -> int:
        """Gives the number of micro-batches."""
        hosts.note_once("Compiling the training step, which can take minutes. Estimates leave that time out.")
        plan, limit = self._run.plan, memory_limit(self._state.devices)
        fit = self._state.fit(plan.rows, plan.row_shape, limit, accumulate)
        hosts.note_once(
            f"A step runs in {fit.accumulate} micro-batch(es), and needs {fit.bytes / 2**20:,.0f} MiB of the "
            f"{limit / 2**20:,.0f} that each device can give it."
        )
        if not fit.fits:
            hosts.note_once("Warning: that is unlikely to fit. See --accumulate, --remat and --shard-optimizer.")
        return fit.accumulate

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """A step's failure shows either as it is queued, or when its outcome is read."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            if is_out_of_memory(error):
                raise StepOutOfMemory(self._accumulate, self._progress.at_start) from error
            raise

    def _rate(self, step: int) -> float:
        return schedule_factor(self._run.spec.schedule, step, self._run.plan.warmup_steps, self._run.plan.steps)

    def _settle(self, show: Callable[..., None], leave: int = 0) -> None:
        """Wait for steps that are under way, and account for them."""
        progress, plan = self._progress, self._run.plan
        while len(self._under_way) > leave:
            fed, outcome = self._under_way.popleft()
            with self._stepping():
                totals, norm, skipped, stop = jax.device_get(outcome)
            progress.step, progress.position = fed.step, fed.position
            self._agreed_stop = max(self._agreed_stop, int(stop))
            self._meter.add(fed.work)
            progress.skipped += int(skipped)
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
            if not skipped:
                progress.loss += float(totals.loss)
                progress.cross_entropy += float(totals.cross_entropy)
                progress.tokens += float(totals.tokens)
            tokens, rates = progress.tokens or math.nan, self._meter.rates()
            show(fed.step, f"loss {progress.loss / tokens:.3f}, {rates['tokens_per_second']:,.0f} tokens/s")
            diverged = progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, math.ceil(plan.steps / 2))
            if fed.step % self._run.spec.log_every == 0 or fed.step == plan.steps or diverged:
                self._write(
                    loss=progress.loss / tokens,
                    cross_entropy=progress.cross_entropy / tokens,
                    # Only the user's own optimizer knows its rate.
                    learning_rate=math.nan
                    if self._run.spec.custom_optimizer
                    else plan.learning_rate * self._rate(fed.step),
                    gradient_norm=float(norm),
                    epoch=fed.step / plan.steps_in_epoch,
                    skipped_steps=progress.skipped,
                    **rates,
                )
                progress.loss = progress.cross_entropy = progress.tokens = 0.0
                self._meter.reset()
            if diverged:
                raise _diverged(f"The loss or gradient wasn't finite for {progress.skipped_in_a_row} steps in a row")

    def _checkpoint(self, validates: bool) -> None:
        started = time.perf_counter()
        params = self._state.params()
        items = {"params": params, "optimizer": self._state.optimizer_state()}
        # An optimizer of the user's may hold infinity on purpose, as the best loss so far.
        if not all(
            np.isfinite(leaf).all() for leaf in jax.tree.leaves(params if self._run.spec.custom_optimizer else items)
        ):
            raise _diverged("The weights are no longer finite, and weren't saved")
        try:
            record = self._validate(params) if validates else {}
        except NoFiniteScore as error:
            raise _diverged("The model's scores on the validation data are no longer finite") from error
        except Exception:
            # Hosts save together, and the others may not have failed.
            if jax.process_count() == 1:
                self._progress.owes_validation = True
                self._save(items, {})
                self._writer.wait()
                terminal.note(f"Validation failed, but step {self._progress.step} is saved.")
            raise
        self._save(items, record)
        if self._log:
            self._log.draw()
        release_freed_memory()
        self._meter.exclude(time.perf_counter() - started)

    def _save(self, items: dict[str, Any], record: dict[str, Any]) -> None:
        record = record | {"progress": msgspec.to_builtins(self._progress)}
        self._writer.save(self._progress.step, items, record, self._progress.best_steps(self._run.spec.keep_best))

    def _validate_start(self) -> None:
        try:
            # Random weights would write nonsense up to the length cap, which is slow, and has no BLEU.
            self._progress.at_start = self._measure(self._state.params(), decodes=self._progress.fine_tunes)
        except NoFiniteScore as error:
            raise TransformerError("The initial model's scores on the validation data aren't finite.") from error
        if self._log:
            self._log.draw()
        release_freed_memory()

    def _validate(self, params: Any) -> dict[str, Any]:
        progress, measures = self._progress, self._measure(params)
        score = measures[0].bleu if self._run.spec.best_by == "bleu" else -measures[0].loss
        progress.scores.append((progress.step, score))
        progress.owes_validation = False
        if progress.best_steps(1) == [progress.step]:
            progress.at_best = measures
        return {"score": score, "summary": _summary(measures[0])}

    def _measure(self, params: Any, decodes: bool = True) -> list[ValidationScores]:
        """Of each validation set. They are also logged and printed."""
        run, progress = self._run, self._progress
        model = Translator(replace(run.model, params=self._state.merged(params)), run.plan.precision, self._state.local)
        found = [
            validate(model, data, run.spec.bleu_lines) if decodes else Validation(validation_loss(model, data), 0.0, [])
            for data in run.validations
        ]
        # Hosts that rounded differently could disagree about when to stop.
        measures = [ValidationScores(*hosts.from_main_host([each.loss, each.bleu])) for each in found]
        if self._log:
            self._log.write_validation(progress.step, measures)
        said = _summary(measures[0]) if decodes else f"validation loss {measures[0].loss:.3f}, with random weights"
        start = progress.at_start if progress.fine_tunes else []
        if start or len(measures) > 1:
            said += score_table(run, measures, start)
        said += "".join(f"\n  {source[:200]!r} → {output[:200]!r}" for source, output in found[0].samples)
        hosts.note_once(f"Step {progress.step}: {said}")
        return measures

    def _write(self, **values: float) -> None:
        if self._log:
            self._log.write(self._progress.step, **values)


def _summary(measure: ValidationScores) -> str:
    return f"validation loss {measure.loss:.3f}, BLEU {measure.bleu:.2f}"


def _diverged(what: str) -> TransformerError:
    return TransformerError(f"{what}. Start a new run with a lower --learning-rate or more --warmup-steps.")

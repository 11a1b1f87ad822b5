"""The training loop: step, log, validate, save."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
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
from transformer.iterators import chunked, prefetched
from transformer.parallel import hosts
from transformer.runtime import release_freed_memory
from transformer.storage.checkpoints import CheckpointWriter, NotFinite, update_record
from transformer.training.borrowed import validation_model
from transformer.training.logging import MetricsLogger, ThroughputMeter, Work, step_work
from transformer.training.lora import flop_multipliers
from transformer.training.memory import MemoryOptions, describe_micro_batches, describe_savings
from transformer.training.optimizer import schedule_factor
from transformer.training.plan import Plan
from transformer.training.record import Progress, ValidationScores
from transformer.training.setup import Run
from transformer.training.state import TrainState
from transformer.training.step import StepBatch, StepMetrics
from transformer.training.stopping import StopRequests
from transformer.training.validation import (
    ValidationResult,
    describe_scores,
    loss_result,
    score_table,
    untrained_result,
    validate,
)

MAX_SKIPPED_IN_A_ROW = 20
PROFILE_AFTER, PROFILE_STEPS = 2, 3


class PreparedStep(NamedTuple):
    step: int
    batch: StepBatch
    work: Work
    position: Position  # The position in the data after this step.


def prepared_steps(
    state: TrainState, data: PreparedData, plan: Plan, seed: int, accumulate: int, done: int, position: Position
) -> Generator[PreparedStep, None, None]:
    """Yield the batches after step `done`. A thread prepares each while the devices work on the one before."""
    store, shape = data.store, plan.row_shape
    multipliers = flop_multipliers(state.settings.trainable, state.settings.model)

    def prepare(numbered: tuple[int, list[tuple[Any, Position]]]) -> PreparedStep:
        step, positioned = numbered
        rows = [row for row, _ in positioned]
        seeds = np.random.default_rng([seed, step, 0, 1]).integers(2**32, size=len(rows), dtype=np.uint32)
        examples = store, rows
        if data.corruption:
            examples = data.corruption.redraw(store, rows, np.random.default_rng([seed, step, 0, 2]))
        batch = state.put_batch(*examples, shape, seeds, accumulate)
        pairs = np.concatenate(rows)
        padded_tokens = batch.dropout_seeds.size // len(state.local) * len(state.devices) * sum(shape)
        lengths = store.source.lengths[pairs], store.target.lengths[pairs]
        work = step_work(state.settings.model, *lengths, padded_tokens, multipliers)
        return PreparedStep(step, batch, work, positioned[-1][1])

    batches = chunked(training_rows(store, data.corpus_weights, shape, seed, position), plan.rows)
    return prefetched(zip(range(done + 1, plan.steps + 1), batches, strict=False), prepare)


class StepOutOfMemory(Exception):
    """The training state is lost, since its buffers were donated to the step that failed."""

    def __init__(self, accumulate: int, at_start: list[ValidationScores]) -> None:
        self.accumulate, self.at_start = accumulate, at_start


class StepDoesNotFit(Exception):
    """By the compiler's count, the step needs more memory than there is, and another of the MemoryOptions is left."""

    def __init__(self, needed: int, at_start: list[ValidationScores]) -> None:
        self.needed, self.at_start = needed, at_start


class TrainLoop:
    def __init__(
        self,
        run: Run,
        state: TrainState,
        progress: Progress,
        writer: CheckpointWriter,
        logger: MetricsLogger | None,
        stop: StopRequests,
    ) -> None:
        """Only the main host has a logger."""
        self._run, self._state, self._progress, self._writer, self._logger = run, state, progress, writer, logger
        self._stop, self._meter = stop, ThroughputMeter()
        self._in_flight: deque[tuple[PreparedStep, StepMetrics]] = deque()
        self._agreed_stop = 0
        self._accumulate = 0

    def out_of_patience(self) -> bool:
        return self._progress.validations_since_best() >= (self._run.spec.patience or math.inf)

    def validate_pending(self) -> None:
        """Validate step 0 of a new run, or the step that a run resumes from, if its validation didn't end."""
        if self._run.validations and not self._progress.step and not self._progress.at_start:
            self._validate_start()
        if self._progress.owes_validation:
            self._validate_saved()
            if self._logger:
                self._logger.draw()

    def run(self, accumulate: int | None, memory: MemoryOptions) -> int:
        """Train until the run ends or is stopped, and return the stop reason."""
        run, progress = self._run, self._progress
        spec, plan, first = run.spec, run.plan, progress.step
        if first == plan.steps:
            return 0
        self._accumulate = self._compile(accumulate, memory)
        batches = prepared_steps(self._state, run.data, plan, spec.seed, self._accumulate, first, progress.position)
        no_bar = contextlib.nullcontext(lambda *_: None)
        bar = terminal.progress("Training", plan.steps, first) if self._logger else no_bar
        with contextlib.closing(batches), bar as show_progress, contextlib.ExitStack() as profiling:
            for prepared in batches:
                step = prepared.step
                if spec.profile and step - first == PROFILE_AFTER + 1:
                    profiling.enter_context(jax.profiler.trace(spec.profile))
                with self._catch_out_of_memory():
                    metrics = self._state.step(prepared.batch, self._schedule_factor(step), self._stop.reason())
                self._in_flight.append((prepared, metrics))
                if step == first + 1:
                    self._meter.reset()  # The first step's time is mostly compilation.
                # The steps' scratch memory moves about in the heap at first, so it is released at steps 1, 2, 4, 8…
                if (step - first).bit_count() == 1:
                    release_freed_memory()
                # One step stays queued, so that the devices never wait for the host.
                self._finish_steps(show_progress, leave_queued=1)
                if spec.profile and step - first == PROFILE_AFTER + PROFILE_STEPS:
                    self._finish_steps(show_progress)
                    profiling.close()
                stop = self._agreed_stop if jax.process_count() > 1 else self._stop.reason()
                validates = run.validation is not None and (step % plan.valid_every == 0 or step == plan.steps)
                if stop or validates or step % (spec.save_every or plan.valid_every) == 0 or step == plan.steps:
                    self._finish_steps(show_progress)
                    self._checkpoint(validates)
                if stop or self.out_of_patience():
                    return stop
                self._writer.check()
        return 0

    def _compile(self, accumulate: int | None, memory: MemoryOptions) -> int:
        """Return the number of micro-batches: `accumulate`, or else the smallest number that fits in memory."""
        hosts.note_once("Compiling the training step. This can take minutes, which the time estimates don't include.")
        try:
            fit = self._state.fit(self._run.plan.rows, self._run.plan.row_shape, memory.limit, accumulate)
        except MemoryError as error:
            if memory.has_next:
                raise StepDoesNotFit(0, self._progress.at_start) from error
            raise
        if not fit.fits and memory.has_next:
            raise StepDoesNotFit(fit.bytes, self._progress.at_start)
        hosts.note_once(
            f"A step runs in {describe_micro_batches(fit.accumulate)}, and needs {fit.bytes / 2**20:,.0f} MiB of the "
            f"{memory.limit / 2**20:,.0f} MiB available on each device, with {describe_savings(memory.current)}."
        )
        if not fit.fits:
            hosts.note_once(f"Warning: that is unlikely to fit. Try {memory.advice()}.")
        return fit.accumulate

    @contextlib.contextmanager
    def _catch_out_of_memory(self) -> Iterator[None]:
        """JAX reports a step's failure either when the step is dispatched, or when its metrics are read."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            if is_out_of_memory(error):
                raise StepOutOfMemory(self._accumulate, self._progress.at_start) from error
            raise

    def _schedule_factor(self, step: int) -> float:
        return schedule_factor(self._run.spec.schedule, step, self._run.plan.warmup_steps, self._run.plan.steps)

    def _finish_steps(self, show_progress: Callable[..., None], leave_queued: int = 0) -> None:
        """Wait for the dispatched steps, add them to the run's progress, and log them."""
        progress, plan = self._progress, self._run.plan
        while len(self._in_flight) > leave_queued:
            prepared, metrics = self._in_flight.popleft()
            with self._catch_out_of_memory():
                totals, norm, skipped, stop = jax.device_get(metrics)
            progress.step, progress.position = prepared.step, prepared.position
            self._agreed_stop = max(self._agreed_stop, int(stop))
            self._meter.add(prepared.work)
            progress.skipped += int(skipped)
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
            if not skipped:
                progress.loss += float(totals.loss)
                progress.cross_entropy += float(totals.cross_entropy)
                progress.tokens += float(totals.tokens)
            tokens, throughput = progress.tokens or math.nan, self._meter.throughput()
            speed = f"{throughput['tokens_per_second']:,.0f} tokens/s"
            show_progress(prepared.step, f"loss {progress.loss / tokens:.3f}, {speed}")
            diverged = progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, math.ceil(plan.steps / 2))
            if prepared.step % self._run.spec.log_every == 0 or prepared.step == plan.steps or diverged:
                # The learning rate of a custom optimizer is unknown.
                peak_rate = math.nan if self._run.spec.custom_optimizer else plan.learning_rate
                self._log_metrics(
                    loss=progress.loss / tokens,
                    cross_entropy=progress.cross_entropy / tokens,
                    learning_rate=peak_rate * self._schedule_factor(prepared.step),
                    gradient_norm=float(norm),
                    epoch=prepared.step / plan.steps_in_epoch,
                    skipped_steps=progress.skipped,
                    **throughput,
                )
                progress.loss = progress.cross_entropy = progress.tokens = 0.0
                self._meter.reset()
            if diverged:
                raise _diverged(f"The loss or gradient wasn't finite for {progress.skipped_in_a_row} steps in a row")

    def _checkpoint(self, validates: bool) -> None:
        started = time.perf_counter()
        items = self._state.checkpoint_items()
        # A custom optimizer's state may hold infinity on purpose, as the best loss so far.
        finite = ["params"] if self._run.spec.custom_optimizer else list(items)
        # The step is saved first, since a validation may take longer than a scheduler waits after its SIGTERM.
        self._progress.owes_validation = validates
        if self._logger:
            self._logger.flush()
        record = {"progress": msgspec.to_builtins(self._progress)}
        try:
            self._writer.save(self._progress.step, items, record, self._best(), finite)
        except NotFinite as error:
            raise _diverged("The parameters are no longer finite, and weren't saved") from error
        del items  # With FSDP, its parameters are a copy.
        if validates:
            self._writer.wait()
            self._validate_saved()
        if self._logger:
            self._logger.draw()
        release_freed_memory()
        self._meter.exclude(time.perf_counter() - started)

    def _best(self) -> list[int]:
        return self._progress.best_steps(self._run.spec.keep_best)

    def _validate_start(self) -> None:
        try:
            self._progress.at_start = self._evaluate(decodes=self._progress.fine_tunes)
        except NoFiniteScore as error:
            raise TransformerError("The initial model's scores on the validation data aren't finite.") from error
        if self._logger:
            self._logger.draw()
        release_freed_memory()

    def _validate_saved(self) -> None:
        """Validate the step that was saved last, and add the scores to its checkpoint."""
        progress, best_by = self._progress, self._run.spec.best_by
        try:
            scores = self._evaluate()
        except NoFiniteScore as error:
            raise _diverged("The model's scores on the validation data are no longer finite") from error
        except Exception:
            terminal.note(f"Validation failed, but step {progress.step} is saved.")
            raise
        progress.scores.append((progress.step, scores[0].rank(best_by)))
        progress.owes_validation = False
        if progress.best_steps(1) == [progress.step]:
            progress.at_best = scores
        record = {"score": scores[0].rank(best_by), "summary": describe_scores(scores[0], best_by)}
        record["progress"] = msgspec.to_builtins(progress)
        if hosts.is_main_host():
            update_record(self._run.folder, progress.step, record)
        self._writer.prune(self._best())

    def _evaluate(self, decodes: bool = True) -> list[ValidationScores]:
        """Score each validation set, and log and print the results."""
        run, progress, precision = self._run, self._progress, self._run.plan.precision

        def measure() -> list[ValidationResult]:
            placed = validation_model(self._state, precision)
            model = Translator(run.model, precision, placed.devices, placed)
            if run.spec.pre_trains:
                return [loss_result(model, data, self._share_out) for data in run.validations]
            if decodes:
                return [validate(model, data, run.spec.bleu_lines, self._share_out) for data in run.validations]
            return [untrained_result(model, data, self._share_out) for data in run.validations]

        results = self._stop.interruptible(measure) if jax.process_count() == 1 else measure()
        # All hosts use the main host's scores. Otherwise, rounding could make them disagree about when to stop.
        scores = [ValidationScores(*each) for each in hosts.from_main_host([each.scores for each in results])]
        if self._logger:
            self._logger.write_validation(progress.step, scores)
        untrained = f"validation loss {scores[0].loss:.3f} (untrained model)"
        message = describe_scores(scores[0], run.spec.best_by) if decodes else untrained
        start = progress.at_start if progress.fine_tunes else []
        if start or len(scores) > 1:
            message += score_table(run, scores, start)
        message += "".join(f"\n  {source[:200]!r} → {output[:200]!r}" for source, output in results[0].samples)
        hosts.note_once(f"Step {progress.step}: {message}")
        return scores

    def _share_out(self, work: Callable[[slice], Any]) -> list[Any]:
        if self._state.settings.fsdp or jax.process_count() == 1:
            # One engine spans all the devices, and shares the sentences out itself. No host can leave it alone.
            self._stop.check()
            return [work(slice(None))]
        share = slice(jax.process_index(), None, jax.process_count())
        return hosts.from_all_hosts(self._stop.interruptible(lambda: work(share)))

    def _log_metrics(self, **values: float) -> None:
        if self._logger:
            self._logger.write(self._progress.step, **values)


def _diverged(what: str) -> TransformerError:
    return TransformerError(
        f"{what}. Resume with a lower --learning-rate (and --muon-rate, if it uses Muon), "
        "or start again with more --warmup-steps."
    )

"""Times the training step, fed as `train` feeds it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from transformer.benchmarking.speeds import Pass, Speed, product_peak, speed_of, while_patient
from transformer.benchmarking.step import Step, fitted_step
from transformer.benchmarking.workload import Workload, planned_training
from transformer.data.batches import Position
from transformer.devices import Devices
from transformer.model.network import initial_params
from transformer.terminal import note
from transformer.training.feeding import Fed, feeds
from transformer.training.step.memory import memory_limit
from transformer.training.step.state import DeviceState


@dataclass(frozen=True)
class TimedTraining:
    step: Step
    speed: Speed
    first_step_seconds: float  # With compiling.
    first_loss: float
    first_gradient_norm: float


def time_training(workload: Workload, devices: Devices, steps: int, profile: Path | None = None) -> TimedTraining:
    """Up to `steps` steps, after one that isn't timed. `profile` is a folder for a JAX profiler trace of them."""
    training = planned_training(workload, devices, 1 + steps)
    settings, plan, data = training.settings, training.plan, training.data
    state = DeviceState(settings, devices, initial_params(workload.model, seed=0))
    note("Compiling and timing training.")
    started, limit = time.perf_counter(), memory_limit(devices)
    step = fitted_step(settings, plan, data, devices, state.fit(plan.rows, plan.row_shape, limit), limit)
    with contextlib.closing(feeds(state, data, plan, 0, step.micro_batches, 0, Position())) as batches:
        first = jax.device_get(state.step(next(batches).feed, 1.0))
        first_seconds = time.perf_counter() - started
        with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
            passes = while_patient(_steps(state, batches))
    state.params()  # Waits for the step that may still be queued, which would slow the product.
    speed = speed_of(passes, settings.kernels, product_peak(settings.kernels, devices))
    loss = float(first.totals.loss / first.totals.tokens)
    return TimedTraining(step, speed, first_seconds, loss, float(first.gradient_norm))


def _steps(state: DeviceState, batches: Iterator[Fed]) -> Iterator[Pass]:
    """As in the training loop, one step is queued behind the one that is waited for."""
    queued = ((fed.work, state.step(fed.feed, 1.0)) for fed in batches)
    started, waiting = time.perf_counter(), next(queued, None)
    while waiting:
        (work, outcome), waiting = waiting, next(queued, None)
        jax.block_until_ready(outcome)
        ended = time.perf_counter()
        yield Pass(ended - started, work.target_tokens, work.flops)
        started = ended

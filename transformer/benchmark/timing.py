"""Times training and decoding on the local devices."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.benchmark.compiled import Step, fitted_step
from transformer.benchmark.workload import Workload, planned_training, seeded_pairs
from transformer.data.batching import Position
from transformer.decoding.options import DecodeOptions
from transformer.engine.engine import Engine
from transformer.engine.model import DeviceModel
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.model.config import ModelConfig
from transformer.model.network import initial_params
from transformer.parallel.devices import Devices, pmap, replicate
from transformer.search.state import Sentence, SpecialTokens
from transformer.terminal import note
from transformer.training.logging import step_work
from transformer.training.loop import PreparedStep, prepared_steps
from transformer.training.state import TrainState, memory_limit

# Timing ends after this long, so that a large model on a slow machine gets fewer passes.
PATIENCE_SECONDS = 15
PEAK_TRIES = 8
CPU_PRODUCT, ACCELERATOR_PRODUCT = 1536, 8192  # The side of the square matrices.

BEAMS = (1, 4)
PASSES = 3


# Rates that were timed, and the peak that they are held against.


class Pass(NamedTuple):
    """A step of training, or the decoding of a set of sentences."""

    seconds: float
    tokens: int
    flops: float


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float
    runs: int


@dataclass(frozen=True)
class Speed:
    precision: str
    kernels: str
    tokens_per_second: Spread
    model_flops_per_second: float  # Of real tokens only.
    peak_flops: float
    share_of_peak: float


def within_time_budget(passes: Iterable[Pass]) -> list[Pass]:
    taken = []
    for each in passes:
        taken.append(each)
        if sum(done.seconds for done in taken) > PATIENCE_SECONDS:
            break
    return taken


def speed_of(passes: list[Pass], backend: XlaBackend | NativeBackend, peak: float) -> Speed:
    rates = [each.tokens / each.seconds for each in passes]
    flops = statistics.median(each.flops / each.seconds for each in passes)
    spread = Spread(statistics.median(rates), min(rates), max(rates), len(rates))
    return Speed(backend.precision, backend.description, spread, flops, peak, flops / peak)


def matmul_peak(backend: XlaBackend | NativeBackend, devices: Devices) -> float:
    """The FLOP/s of a large matrix product, on all the devices at once."""
    size = CPU_PRODUCT if backend.hardware.is_cpu else ACCELERATOR_PRODUCT
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    multiply = pmap(lambda rows, kernel, _: backend.matmul(rows, kernel), devices, (None, None, 0))
    arguments = *replicate(_operands(backend, matrix), devices), np.zeros(len(devices))

    def seconds() -> float:
        started = time.perf_counter()
        jax.block_until_ready(multiply(*arguments))
        return time.perf_counter() - started

    return len(devices) * 2 * size**3 / min(seconds() for _ in range(PEAK_TRIES))


def _operands(backend: XlaBackend | NativeBackend, matrix: Any) -> tuple[Any, Any]:
    """In the forms that the product takes, so that converting them isn't timed."""
    if isinstance(backend, NativeTrainingBackend):
        return matrix, matrix
    rows = backend.rounded(matrix) if isinstance(backend, XlaBackend) else matrix
    return rows, backend.converted(matrix)


def peak_memory(devices: Devices) -> int | None:
    """The most bytes that any of the devices has held so far. For a CPU, it is the whole process's."""
    if devices[0].platform != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices) or None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


# Times the training step, fed as `train` feeds it.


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
    state = TrainState(settings, devices, initial_params(workload.model, seed=0))
    note("Compiling and timing training.")
    started, limit = time.perf_counter(), memory_limit(devices)
    step = fitted_step(settings, plan, data, devices, state.fit(plan.rows, plan.row_shape, limit), limit)
    with contextlib.closing(prepared_steps(state, data, plan, 0, step.micro_batches, 0, Position())) as batches:
        first = jax.device_get(state.step(next(batches).feed, 1.0))
        first_seconds = time.perf_counter() - started
        with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
            passes = within_time_budget(_steps(state, batches))
    state.params()  # Waits for the step that may still be queued, which would slow the product.
    speed = speed_of(passes, settings.backend, matmul_peak(settings.backend, devices))
    loss = float(first.totals.loss / first.totals.tokens)
    return TimedTraining(step, speed, first_seconds, loss, float(first.gradient_norm))


def _steps(state: TrainState, batches: Iterator[PreparedStep]) -> Iterator[Pass]:
    """As in the training loop, one step is queued behind the one that is waited for."""
    queued = ((fed.work, state.step(fed.feed, 1.0)) for fed in batches)
    started, waiting = time.perf_counter(), next(queued, None)
    while waiting:
        (work, outcome), waiting = waiting, next(queued, None)
        jax.block_until_ready(outcome)
        ended = time.perf_counter()
        yield Pass(ended - started, work.target_tokens, work.flops)
        started = ended


# Times decoding with seeded weights. They never choose to stop, so each output is held to its seeded length.


def time_decoding(workload: Workload, devices: Devices, count: int) -> dict[int, Speed]:
    """For `count` sentences, by the beam's width."""
    config = workload.model
    model = DeviceModel(config, initial_params(config, seed=0), workload.precision, devices)
    engine = Engine(model, SpecialTokens(config.start_id, config.end_id, banned=(config.end_id,)))
    sentences = [Sentence(source, len(target)) for source, target in zip(*seeded_pairs(config, count), strict=True)]
    sources = np.array([len(sentence.ids) for sentence in sentences])
    peak = matmul_peak(model.model_def.backend, devices)

    def decode(beam: int) -> Pass:
        started = time.perf_counter()
        written = np.array([len(best.ids) for (best,) in engine.generate(sentences, DecodeOptions(beam=beam))])
        return Pass(time.perf_counter() - started, int(written.sum()), _flops(config, sources, written, beam))

    def speed(beam: int) -> Speed:
        note(f"Compiling and timing decoding at beam {beam}.")
        decode(beam)
        return speed_of(within_time_budget(decode(beam) for _ in range(PASSES)), model.model_def.backend, peak)

    return {beam: speed(beam) for beam in BEAMS}


def _flops(config: ModelConfig, sources: np.ndarray, targets: np.ndarray, beam: int) -> float:
    """The forward pass is a third of a training step. Beams share the work on their source."""
    on_sources, on_both = (step_work(config, sources, lengths, 0).flops / 3 for lengths in (0 * targets, targets))
    return on_sources + beam * (on_both - on_sources)

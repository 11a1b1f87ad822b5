"""Times training on the local devices, and measures what decoding shares with it: the peak speed and the memory."""

import contextlib
import re
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.benchmark.compiled import Step, describe_step
from transformer.benchmark.results import Latency, Speed, Spread
from transformer.benchmark.workload import Workload, plan_training
from transformer.data.batching import Position
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.model.network import initial_params
from transformer.parallel.devices import Devices, pmap, replicate
from transformer.parallel.memory import STATUS
from transformer.training.loop import PreparedStep, prepared_steps
from transformer.training.memory import MemoryFit, MemoryOptions, memory_limit
from transformer.training.plan import Plan
from transformer.training.state import TrainState, random_shards

# Timing ends after this long, so that a large model on a slow machine gets fewer passes.
TIME_BUDGET_SECONDS = 15
# The peak FLOP/s is the best of several multiplications of square matrices of this size.
CPU_MATMUL_SIZE, ACCELERATOR_MATMUL_SIZE = 1536, 8192
PEAK_TRIES = 8


class Pass(NamedTuple):
    """A step of training, or the decoding of a set of sentences."""

    seconds: float
    tokens: int
    flops: float


@dataclass(frozen=True)
class TimedTraining:
    step: Step
    speed: Speed
    latency: Latency
    peak_memory_bytes: int | None
    first_step_seconds: float  # This includes initialisation and compilation.
    first_loss: float
    first_gradient_norm: float


def time_training(workload: Workload, devices: Devices, steps: int, profile: Path | None = None) -> TimedTraining:
    """Time up to `steps` steps after a warm-up step, fed as in `train`. `profile` is a folder for a profiler trace."""
    training = plan_training(workload, devices, 1 + steps)
    plan, data = training.plan, training.data
    memory = MemoryOptions(training.settings, workload.requested, devices, memory_limit(devices))
    started = time.perf_counter()
    state, fit = _fitting_state(memory, plan, devices)
    settings, step = state.settings, describe_step(state.settings, plan, data, devices, fit, memory.limit)
    with contextlib.closing(prepared_steps(state, data, plan, 0, step.micro_batches, 0, Position())) as batches:
        first = jax.device_get(state.step(next(batches).batch, 1.0))
        first_seconds = time.perf_counter() - started
        with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
            passes = within_time_budget(_time_steps(state, batches))
    state.params()  # This waits for any queued step, which would slow down the measurement of the peak.
    held, latency = peak_memory(devices), Latency.of([each.seconds for each in passes])
    speed = summarize(passes, settings.backend, devices)
    loss = float(first.totals.loss / first.totals.tokens)
    return TimedTraining(step, speed, latency, held, first_seconds, loss, float(first.gradient_norm))


def _fitting_state(memory: MemoryOptions, plan: Plan, devices: Devices) -> tuple[TrainState, MemoryFit]:
    """Start a run with the first option that fits, as `train` does."""
    while True:
        settings = memory.current
        params = random_shards(settings, devices, seed=0) if settings.fsdp else initial_params(settings.model, seed=0)
        state = TrainState(settings, devices, params)
        fit = state.fit(plan.rows, plan.row_shape, memory.limit)
        if fit.fits or not memory.has_next:
            return state, fit
        del state, params  # Two states wouldn't fit.
        memory.advance(fit.bytes)


def _time_steps(state: TrainState, batches: Iterator[PreparedStep]) -> Iterator[Pass]:
    """As in the training loop, the next step is queued before the current one is awaited."""
    queued = ((batch.work, state.step(batch.batch, 1.0)) for batch in batches)
    started, waiting = time.perf_counter(), next(queued, None)
    while waiting:
        (work, outcome), waiting = waiting, next(queued, None)
        jax.block_until_ready(outcome)
        ended = time.perf_counter()
        yield Pass(ended - started, work.target_tokens, work.flops)
        started = ended


def within_time_budget(passes: Iterable[Pass]) -> list[Pass]:
    finished = []
    for each in passes:
        finished.append(each)
        if sum(done.seconds for done in finished) > TIME_BUDGET_SECONDS:
            break
    return finished


def summarize(passes: list[Pass], backend: XlaBackend | NativeBackend, devices: Devices) -> Speed:
    """This runs a large matmul, so memory must be read before it."""
    spread, peak = Spread.of([each.tokens / each.seconds for each in passes]), matmul_peak(backend, devices)
    flops = statistics.median(each.flops / each.seconds for each in passes)
    return Speed(backend.precision, backend.description, spread, flops, peak, flops / peak)


def matmul_peak(backend: XlaBackend | NativeBackend, devices: Devices) -> float:
    """Measure the FLOP/s of a large matmul on all the devices at once."""
    size = CPU_MATMUL_SIZE if backend.hardware.is_cpu else ACCELERATOR_MATMUL_SIZE
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    multiply = pmap(lambda rows, kernel, _: backend.matmul(rows, kernel), devices, (None, None, 0))
    arguments = *replicate(_matmul_operands(backend, matrix), devices), np.zeros(len(devices))

    def seconds() -> float:
        started = time.perf_counter()
        jax.block_until_ready(multiply(*arguments))
        return time.perf_counter() - started

    return len(devices) * 2 * size**3 / min(seconds() for _ in range(PEAK_TRIES))


def _matmul_operands(backend: XlaBackend | NativeBackend, matrix: Any) -> tuple[Any, Any]:
    """Convert the operands to the backend's formats beforehand, so that the conversion isn't timed."""
    if isinstance(backend, NativeTrainingBackend):
        return matrix, matrix
    rows = backend.cast_kernel(matrix) if isinstance(backend, XlaBackend) else matrix
    return rows, backend.convert_kernel(matrix)


def peak_memory(devices: Devices) -> int | None:
    """Return the most bytes that any device has held so far. On a CPU, it is the peak of the whole process."""
    if devices[0].platform != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices) or None
    if sys.platform == "win32":
        return None
    # On Linux, getrusage would start from the peak of the parent process.
    if STATUS.exists() and (found := re.search(r"VmHWM:\s+(\d+) kB", STATUS.read_text(errors="replace"))):
        return 1024 * int(found[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

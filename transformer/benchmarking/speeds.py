"""Rates that were timed, and the peak that they are held against."""

import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.devices import Devices, parallel, replicate
from transformer.kernels.cpu.forms import NativeKernels
from transformer.kernels.cpu.training import NativeTraining
from transformer.kernels.forms import Kernels

# Timing ends after this long, so that a large model on a slow machine gets fewer passes.
PATIENCE_SECONDS = 15
PEAK_TRIES = 8
CPU_PRODUCT, ACCELERATOR_PRODUCT = 1536, 8192  # The side of the square matrices.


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


def while_patient(passes: Iterable[Pass]) -> list[Pass]:
    taken = []
    for each in passes:
        taken.append(each)
        if sum(done.seconds for done in taken) > PATIENCE_SECONDS:
            break
    return taken


def speed_of(passes: list[Pass], kernels: Kernels | NativeKernels, peak: float) -> Speed:
    rates = [each.tokens / each.seconds for each in passes]
    flops = statistics.median(each.flops / each.seconds for each in passes)
    spread = Spread(statistics.median(rates), min(rates), max(rates), len(rates))
    return Speed(kernels.precision, kernels.description, spread, flops, peak, flops / peak)


def product_peak(kernels: Kernels | NativeKernels, devices: Devices) -> float:
    """The FLOP/s of a large matrix product, on all the devices at once."""
    size = CPU_PRODUCT if kernels.hardware.is_cpu else ACCELERATOR_PRODUCT
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    multiply = parallel(lambda rows, kernel, _: kernels.product(rows, kernel), devices, (None, None, 0))
    arguments = *replicate(_operands(kernels, matrix), devices), np.zeros(len(devices))

    def seconds() -> float:
        started = time.perf_counter()
        jax.block_until_ready(multiply(*arguments))
        return time.perf_counter() - started

    return len(devices) * 2 * size**3 / min(seconds() for _ in range(PEAK_TRIES))


def _operands(kernels: Kernels | NativeKernels, matrix: Any) -> tuple[Any, Any]:
    """In the forms that the product takes, so that converting them isn't timed."""
    if isinstance(kernels, NativeTraining):
        return matrix, matrix
    rows = kernels.rounded(matrix) if isinstance(kernels, Kernels) else matrix
    return rows, kernels.converted(matrix)


def peak_memory(devices: Devices) -> int | None:
    """The most bytes that any of the devices has held so far. For a CPU, it is the whole process's."""
    if devices[0].platform != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices) or None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""Chooses a step's micro-batches, from the compiler's count of the memory that it needs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from transformer import hosts
from transformer.data.packing import RowShape
from transformer.devices import Devices, host_memory
from transformer.errors import is_out_of_memory
from transformer.training.step.compiling import base_on_devices, lowered_step
from transformer.training.step.step import StepSettings
from transformer.training.step.tuning import count_trained

USABLE_SHARE = 0.9  # The rest is for the batches that wait, and the allocator's gaps.
UNKNOWN_DEVICE_BYTES = 2**34
CPU_ACTIVATION_BYTES = 2**30  # Larger micro-batches are no faster on a CPU.


class Fit(NamedTuple):
    accumulate: int  # Micro-batches in a step.
    compiled: Any
    bytes: int  # On each device, with the weights and the optimizer's state.
    fits: bool


def memory_limit(devices: Devices) -> int:
    """The bytes that a step may take on each of these devices, which must be real ones."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        whole = host_memory() // len(local)
    else:
        whole = min((device.memory_stats() or {}).get("bytes_limit", UNKNOWN_DEVICE_BYTES) for device in local)
    return min(hosts.from_all(int(USABLE_SHARE * whole)))


def shared_bytes(settings: StepSettings, local: Devices) -> int:
    """A host's CPU devices all read one copy of the base. This much of each one's count is the others' share of it."""
    if local[0].platform != "cpu":
        return 0
    whole = sum(like.size * like.dtype.itemsize for like in base_on_devices(settings).values())
    return whole - whole // len(local)


def fit_step(
    settings: StepSettings,
    devices: Devices,
    rows: int,
    shape: RowShape,
    limit_bytes: int,
    accumulate: int | None = None,
    compiler_options: dict[str, Any] | None = None,
) -> Fit:
    """The step in as few micro-batches as fit, or in `accumulate`. If nothing fits, the smallest that was tried.

    It is compiled from shapes alone, for the devices of one process, which may be compile-only.
    """

    def compiled(count: int) -> Any:
        return lowered_step(settings, devices, rows, shape, count).compile(compiler_options)

    device_rows, shared = math.ceil(rows / len(devices)), shared_bytes(settings, devices)
    return fit_compiled(compiled, settings, device_rows, shape, limit_bytes, accumulate, shared)


def fit_compiled(
    compiled: Callable[[int], Any],
    settings: StepSettings,
    device_rows: int,
    shape: RowShape,
    limit_bytes: int,
    accumulate: int | None = None,
    shared: int = 0,
) -> Fit:
    """`compiled` makes the step for a number of micro-batches. All hosts try the same numbers, and choose alike.

    `shared` bytes of the compiler's count aren't the device's own.
    """
    limit_bytes += shared
    count = min(accumulate or _first_try(settings, device_rows, shape), device_rows)
    tried: list[Fit] = []
    while True:
        is_last = bool(accumulate) or count == device_rows
        fit = _attempt(functools.partial(compiled, count), count, limit_bytes)
        tried += [fit] if fit else []
        if is_last and not tried:
            raise MemoryError("The compiler ran out of memory.")
        if is_last or (fit and fit.fits):
            smallest = min(tried, key=lambda each: each.bytes)
            return smallest._replace(bytes=max(smallest.bytes - shared, 0))
        count = _next_try(settings, fit, device_rows, limit_bytes) if fit else at_least(2 * count, device_rows)


def at_least(count: int, device_rows: int) -> int:
    """A number of micro-batches from `count` up to one for each row, such that none is only padding."""
    return next(
        (more for more in range(count, device_rows) if (more - 1) * math.ceil(device_rows / more) < device_rows),
        device_rows,
    )


def _attempt(compile_step: Callable[[], Any], count: int, limit_bytes: int) -> Fit | None:
    """A TPU's compiler refuses a program that is too large, and a GPU's may run out as it tries its kernels."""
    try:
        step = compile_step()
        counted = step.memory_analysis()  # A backend may have none, and then only running out can tell.
        needed = _held_bytes(counted) + counted.temp_size_in_bytes if counted else 0
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        step = needed = None
    counts = hosts.from_all(needed)
    return None if None in counts else Fit(count, step, max(counts), max(counts) <= limit_bytes)


def _held_bytes(counted: Any) -> int:
    """Of the arguments and results. The new weights and state take the old ones' place."""
    return counted.argument_size_in_bytes + counted.output_size_in_bytes - counted.alias_size_in_bytes


def _next_try(settings: StepSettings, fit: Fit, device_rows: int, limit_bytes: int) -> int:
    """Takes all but the state and the gradients to shrink with the rows, so that the second try usually fits."""
    gradients = 4 * count_trained(settings.tuning, settings.model)
    held = max(hosts.from_all(_held_bytes(fit.compiled.memory_analysis())))
    activations, room = fit.bytes - held - gradients, limit_bytes - held - 2 * gradients  # One is their running sum.
    if min(activations, room) <= 0:
        return device_rows
    rows = math.ceil(device_rows / fit.accumulate)
    # Some of the rest doesn't shrink. A tenth fewer rows at the least keeps that from costing many tries.
    fewer = max(int(rows * min(room / activations, 0.9)), 1)
    return math.ceil(device_rows / fewer)


def _first_try(settings: StepSettings, device_rows: int, shape: RowShape) -> int:
    """An accelerator is fastest with one. A CPU's number is a rough one, since a second try would slow its start.

    It leaves out `remat`, which saves nothing by the count of XLA's CPU compiler.
    """
    if not settings.kernels.hardware.is_cpu:
        return 1
    config = settings.model

    def floats(layers: int, length: int, attentions: int) -> int:
        return layers * length * (attentions * (9 * config.width + 3 * config.heads * length) + 3 * config.feed_forward)

    row_bytes = 4 * (floats(config.encoder_layers, shape.source, 1) + floats(config.decoder_layers, shape.target, 2))
    return math.ceil(device_rows / max(CPU_ACTIVATION_BYTES // row_bytes, 1))

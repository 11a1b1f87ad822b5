"""Makes a step fit in memory: with micro-batches (gradient accumulation), sharding, and gradient checkpointing.

The compiler's memory analysis decides. None of the three changes the step's result.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from transformer.data.batching import RowShape
from transformer.errors import is_out_of_memory
from transformer.parallel import hosts
from transformer.parallel.devices import Devices, host_memory, on_this_host
from transformer.parallel.sharding import Layout
from transformer.settings import flag
from transformer.training.config import HardwareSettings
from transformer.training.programs import layouts, lowered_step, state_shapes
from transformer.training.step import StepSettings

USABLE_MEMORY_FRACTION = 0.9  # The rest of the memory is left for queued batches and fragmentation.
UNKNOWN_DEVICE_BYTES = 2**34
CPU_ACTIVATION_BYTES = 2**30  # Larger micro-batches are no faster on a CPU.


class MemoryFit(NamedTuple):
    """A compiled step, and whether it fits in memory."""

    accumulate: int  # Micro-batches in a step.
    compiled: Any
    bytes: int  # On each device, with the parameters and the optimizer's state.
    fits: bool


class MemoryOptions:
    """The combinations of sharding and gradient checkpointing that the user's flags allow, fastest first.

    Sharding comes before gradient checkpointing, which adds a third to the arithmetic.
    """

    def __init__(self, settings: StepSettings, requested: HardwareSettings, devices: Devices, limit: int) -> None:
        self.requested, self.limit, self._devices = requested, limit, devices
        remats = (False, True) if requested.remat is None else (requested.remat,)
        self._options = [
            replace(settings, remat=remat, shard_optimizer=shard_optimizer, fsdp=fsdp)
            for remat, (shard_optimizer, fsdp) in itertools.product(remats, _shardings(requested, len(devices)))
        ]
        self._skip_while(lambda option: self._least_bytes(option) > limit)

    @property
    def current(self) -> StepSettings:
        return self._options[0]

    @property
    def has_next(self) -> bool:
        return len(self._options) > 1

    def advance(self, needed: int = 0) -> None:
        """Go on to the next option that may fit, now that the current one `needed` this many bytes."""
        failed = self._options.pop(0)
        activations = max(needed - self._least_bytes(failed), 0)
        self._skip_while(lambda each: self._least_bytes(each) + activations * (each.remat == failed.remat) > self.limit)

    def search(self, rows: int, shape: RowShape, compiler_options: dict[str, Any] | None = None) -> MemoryFit:
        """Advance to the first option that fits, or to the last. Like `fit_step`, this needs no arrays."""
        accumulate = self.requested.accumulate
        while True:
            fit = fit_step(self.current, self._devices, rows, shape, self.limit, accumulate, compiler_options)
            if fit.fits or not self.has_next:
                return fit
            self.advance(fit.bytes)

    def advice(self, accumulate: int | None = None) -> str:
        """Say what else could save memory. `accumulate` is a number of micro-batches to suggest."""
        can_shard = not self.current.fsdp and len(self._devices) > 1
        return memory_advice(self.requested, accumulate, not self.current.remat, can_shard)

    def _skip_while(self, is_too_large: Callable[[StepSettings], bool]) -> None:
        while self.has_next and is_too_large(self.current):
            del self._options[0]

    def _least_bytes(self, settings: StepSettings) -> int:
        """What a device needs besides activations. Accumulation holds a micro-batch's gradients, and their sum."""
        shapes, (params, state) = state_shapes(settings), layouts(settings, self._devices)
        held = params.device_bytes((shapes.params, shapes.frozen)) + state.device_bytes(shapes.optimizer)
        return held + 2 * gradient_bytes(settings, self._devices) - shared_bytes(settings, self._devices)


def _shardings(requested: HardwareSettings, devices: int) -> list[tuple[bool, bool]]:
    """Return the allowed values of (shard_optimizer, fsdp). FSDP shards the optimizer's state too."""
    allowed = [
        (shard_optimizer, fsdp)
        for shard_optimizer, fsdp in ((False, False), (True, False), (True, True))
        if requested.shard_optimizer in (None, shard_optimizer) and requested.fsdp in (None, fsdp)
    ]
    return allowed[:1] if devices == 1 else allowed


def memory_advice(requested: HardwareSettings, accumulate: int | None, can_remat: bool, can_shard: bool) -> str:
    """List the remedies, beginning with those that leave the result as it is."""
    refusals = [flag(f"no_{name}") for name in ("shard_optimizer", "fsdp") if getattr(requested, name) is False]
    remedies = {
        f"--accumulate {accumulate}" if accumulate else "a higher --accumulate": accumulate or requested.accumulate,
        f"--remat {'in place of --no-remat' if requested.remat is False else '(gradient checkpointing)'}": can_remat,
        f"--fsdp in place of {' and '.join(refusals)}" if refusals else "--fsdp (full sharding)": can_shard,
    }
    harmless = [remedy for remedy, helps in remedies.items() if helps]
    others = "more devices, a smaller model or a lower --max-length"
    return f"{' or '.join(harmless)}, which won't change the result, or else {others}" if harmless else others


def describe_savings(settings: Any) -> str:
    """`settings` has the fields `shard_optimizer`, `fsdp` and `remat`."""
    sharding = "a sharded optimizer (ZeRO-1)" if settings.shard_optimizer else "no sharding"
    sharding = "FSDP (ZeRO-3)" if settings.fsdp else sharding
    return f"gradient checkpointing and {sharding}" if settings.remat else f"{sharding} and no gradient checkpointing"


def describe_micro_batches(count: int) -> str:
    return "1 micro-batch" if count == 1 else f"{count} micro-batches"


def gradient_bytes(settings: StepSettings, devices: Devices) -> int:
    return Layout(devices, settings.fsdp).device_bytes(state_shapes(settings).params)


def shared_bytes(settings: StepSettings, devices: Devices) -> int:
    """A host's CPU devices share one copy of whole frozen parameters. Return how much that saves each device."""
    if devices[0].platform != "cpu" or settings.fsdp:
        return 0
    total = Layout(devices, is_sharded=False).device_bytes(state_shapes(settings).frozen)
    return total - total // len(on_this_host(devices))


def memory_limit(devices: Devices) -> int:
    """Return the bytes that a step may use on each device. The devices can't be compile-only ones."""
    local = on_this_host(devices)
    if local[0].platform == "cpu":
        total = host_memory() // len(local)
    else:
        total = min((device.memory_stats() or {}).get("bytes_limit", UNKNOWN_DEVICE_BYTES) for device in local)
    return min(hosts.from_all_hosts(int(USABLE_MEMORY_FRACTION * total)))


def fit_step(
    settings: StepSettings,
    devices: Devices,
    rows: int,
    shape: RowShape,
    limit_bytes: int,
    accumulate: int | None = None,
    compiler_options: dict[str, Any] | None = None,
) -> MemoryFit:
    """Compile the step with the fewest micro-batches that fit, or with `accumulate` if it is given.

    If nothing fits, return the smallest step that was tried. It is compiled from shapes alone, for the devices of
    one process, which may be compile-only.
    """

    def compiled(count: int) -> Any:
        return lowered_step(settings, devices, rows, shape, count).compile(compiler_options)

    return fit_compiled(compiled, settings, devices, rows, shape, limit_bytes, accumulate)


def fit_compiled(
    compiled: Callable[[int], Any],
    settings: StepSettings,
    devices: Devices,
    rows: int,
    shape: RowShape,
    limit_bytes: int,
    accumulate: int | None = None,
) -> MemoryFit:
    """Search for the number of micro-batches. All hosts try the same numbers, and choose the same one.

    `compiled` compiles the step for a number of micro-batches.
    """
    device_rows, shared = math.ceil(rows / len(devices)), shared_bytes(settings, devices)
    limit_bytes += shared
    count = min(accumulate or _first_guess(settings, device_rows, shape), device_rows)
    tried: list[MemoryFit] = []
    while True:
        is_last = bool(accumulate) or count == device_rows
        fit = _try_compile(functools.partial(compiled, count), count, limit_bytes)
        tried += [fit] if fit else []
        if is_last and not tried:
            raise MemoryError("The compiler ran out of memory.")
        if is_last or (fit and fit.fits):
            smallest = min(tried, key=lambda each: each.bytes)
            return smallest._replace(bytes=max(smallest.bytes - shared, 0))
        if fit:
            count = _next_guess(gradient_bytes(settings, devices), fit, device_rows, limit_bytes)
        else:
            count = micro_batches_at_least(2 * count, device_rows)


def micro_batches_at_least(count: int, device_rows: int) -> int:
    """Return the smallest number from `count` to `device_rows` that leaves no micro-batch with only padding."""
    return next(
        (more for more in range(count, device_rows) if (more - 1) * math.ceil(device_rows / more) < device_rows),
        device_rows,
    )


def _try_compile(compile_step: Callable[[], Any], count: int, limit_bytes: int) -> MemoryFit | None:
    """Return None if compiling runs out of memory.

    A TPU's compiler refuses a program that is too large, and a GPU's may run out while it autotunes.
    """
    try:
        step = compile_step()
        analysis = step.memory_analysis()  # Some platforms have none. The step is then assumed to fit.
        needed = _persistent_bytes(analysis) + analysis.temp_size_in_bytes if analysis else 0
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        step = needed = None
    counts = hosts.from_all_hosts(needed)
    return None if None in counts else MemoryFit(count, step, max(counts), max(counts) <= limit_bytes)


def _persistent_bytes(analysis: Any) -> int:
    """Count the arguments and results. The new parameters and state reuse the buffers of the old ones."""
    return analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def _next_guess(gradients: int, fit: MemoryFit, device_rows: int, limit_bytes: int) -> int:
    """Assume that all but the state and the gradients shrinks with the rows, so the second guess usually fits."""
    persistent = max(hosts.from_all_hosts(_persistent_bytes(fit.compiled.memory_analysis())))
    # Accumulation holds the gradients twice: one micro-batch's, and their running sum.
    activations, room = fit.bytes - persistent - gradients, limit_bytes - persistent - 2 * gradients
    if min(activations, room) <= 0:
        return device_rows
    rows = math.ceil(device_rows / fit.accumulate)
    # Some of the activations don't shrink. Dropping at least a tenth of the rows limits the number of attempts.
    fewer = max(int(rows * min(room / activations, 0.9)), 1)
    return math.ceil(device_rows / fewer)


def _first_guess(settings: StepSettings, device_rows: int, shape: RowShape) -> int:
    """An accelerator is fastest with one micro-batch. A CPU gets an estimate, since compiling twice is slow.

    The estimate ignores `remat` (gradient checkpointing), which saves nothing according to XLA's CPU compiler.
    """
    if not settings.backend.hardware.is_cpu:
        return 1
    config = settings.model

    def floats(layers: int, length: int, attentions: int) -> int:
        return layers * length * (attentions * (9 * config.width + 3 * config.heads * length) + 3 * config.feed_forward)

    row_bytes = 4 * (floats(config.encoder_layers, shape.source, 1) + floats(config.decoder_layers, shape.target, 2))
    return math.ceil(device_rows / max(CPU_ACTIVATION_BYTES // row_bytes, 1))

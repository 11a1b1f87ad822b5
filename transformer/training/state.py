"""The training state on the devices, and the choice of micro-batches that fit their memory.

The number of micro-batches (gradient accumulation steps) is chosen from the compiler's memory analysis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.data.batching import RowShape
from transformer.data.store import TokenStore
from transformer.errors import TransformerError, is_out_of_memory
from transformer.model.network import Params
from transformer.parallel import hosts
from transformer.parallel.devices import (
    AXIS,
    Devices,
    host_memory,
    pmap,
    replicate,
    replicate_read_only,
    shard_by_device,
)
from transformer.storage.params import FlatParams, merge_params
from transformer.training import step
from transformer.training.lora import count_trained
from transformer.training.optimizer import make_optimizer, state_names
from transformer.training.step import (
    StepBatch,
    StepMetrics,
    StepSettings,
    frozen_on_devices,
    lowered_step,
    step_program,
)

USABLE_MEMORY_FRACTION = 0.9  # The rest of the memory is left for queued batches and fragmentation.
UNKNOWN_DEVICE_BYTES = 2**34
CPU_ACTIVATION_BYTES = 2**30  # Larger micro-batches are no faster on a CPU.


class MemoryFit(NamedTuple):
    """A compiled step, and whether it fits in memory."""

    accumulate: int  # Micro-batches in a step.
    compiled: Any
    bytes: int  # On each device, with the parameters and the optimizer's state.
    fits: bool


class TrainState:
    """The parameters and optimizer state on the devices, and the compiled step that updates them."""

    def __init__(
        self,
        settings: StepSettings,
        devices: Devices,
        params: Params,
        saved_state: dict[str, Any] | None = None,
        frozen: FlatParams | None = None,
    ) -> None:
        """`devices` are those of all hosts. `saved_state` is a checkpoint's optimizer state.

        `params` are the trainable parameters, and `frozen` holds the frozen ones.
        """
        self.settings, self.devices, self.frozen = settings, devices, frozen or {}
        host = jax.process_index()
        self._local_indices = [index for index, device in enumerate(devices) if device.process_index == host]
        self.local = tuple(devices[index] for index in self._local_indices)
        optimizer = make_optimizer(settings.optimizer)
        self._state_shapes = jax.eval_shape(optimizer.init, params)
        self._names = state_names(settings.optimizer, self._state_shapes)
        if saved_state is None:
            with jax.default_device(self.local[0]):
                state = jax.device_get(optimizer.init(params))
        else:
            state = self._unflatten_state(saved_state)
        if settings.shard_optimizer:
            shards = jax.tree.map(lambda leaf: step.to_shards(leaf, len(devices))[self._local_indices], state)
            self._state = shard_by_device(shards, self.local)
        else:
            self._state = replicate(state, self.local)
        self._params = replicate(params, self.local)
        self._frozen_on_devices = {
            name: self._put_frozen(name, like.dtype) for name, like in frozen_on_devices(settings).items()
        }

    def _put_frozen(self, name: str, dtype: Any) -> jax.Array:
        """The host keeps its exact copy too. If CPU devices hold the same type, the host shares their memory."""
        on_devices = replicate_read_only(self.frozen[name].astype(dtype, copy=False), self.local)
        if self.local[0].platform == "cpu" and dtype == self.frozen[name].dtype:
            self.frozen[name] = np.asarray(on_devices)
        return on_devices

    def put_batch(
        self,
        store: TokenStore,
        rows: Sequence[Sequence[int]],
        shape: RowShape,
        seeds: np.ndarray,
        accumulate: int,
    ) -> StepBatch:
        """Put this host's share of a step's rows on its devices, padded with empty rows to divide evenly."""
        per_device = accumulate * math.ceil(len(rows) / (len(self.devices) * accumulate))
        row_indices = [index * per_device + row for index in self._local_indices for row in range(per_device)]
        local_rows = [rows[row] if row < len(rows) else [] for row in row_indices]
        batch = store.batch(local_rows, shape, self.settings.model.start_id)
        step_batch = StepBatch(batch, seeds.take(row_indices, mode="clip"))
        split = jax.tree.map(lambda leaf: leaf.reshape(len(self.local), accumulate, -1, *leaf.shape[1:]), step_batch)
        return shard_by_device(split, self.local)

    def fit(self, rows: int, shape: RowShape, limit_bytes: int, accumulate: int | None = None) -> MemoryFit:
        """Like `fit_step`, but on the real arrays, so that the first step reuses the compiled program."""
        program: Any = step_program(self.settings, self.devices)

        def compiled(count: int) -> Any:
            empty = self.put_batch(TokenStore.of([], []), [[]] * rows, shape, np.zeros(rows, np.uint32), count)
            return program.lower(*self._arguments(empty, 1.0, 0)).compile()

        device_rows, shared = math.ceil(rows / len(self.devices)), shared_bytes(self.settings, self.local)
        return fit_compiled(compiled, self.settings, device_rows, shape, limit_bytes, accumulate, shared)

    def step(self, step_batch: StepBatch, schedule_factor: float, stop: int = 0) -> StepMetrics:
        """Dispatch a step without waiting. Reading the metrics waits for it. If either fails, the state is lost."""
        program = step_program(self.settings, self.devices)
        self._params, self._state, metrics = program(*self._arguments(step_batch, schedule_factor, stop))
        return metrics

    def _arguments(self, step_batch: StepBatch, schedule_factor: float, stop: int) -> tuple[Any, ...]:
        stops = np.full(len(self.local), stop, np.int32)
        return self._params, self._state, self._frozen_on_devices, step_batch, np.float32(schedule_factor), stops

    def params(self) -> Params:
        """Copy the trainable parameters to the host."""
        return _copy_to_host(self._params)

    def merged(self, params: Params) -> Params:
        """Return the whole model's parameters: these trainable ones, merged with the frozen ones."""
        return merge_params(dict(self.frozen), params, self.settings.trainable.added_rows)

    def optimizer_state(self) -> dict[str, Any]:
        """Copy the state to the host in unsharded shapes, so that a run can resume on any number of devices."""
        if not self.settings.shard_optimizer:
            return self._flatten_state(_copy_to_host(self._state))
        gather = _compiled_gather(self.devices)

        # Gather one array at a time, since the whole state may not fit on a device.
        def unshard(shards: Any, like: Any) -> np.ndarray:
            return step.from_shards(np.array(gather(shards)), like)

        return self._flatten_state(jax.tree.map(unshard, self._state, self._state_shapes))

    def _flatten_state(self, state: Any) -> dict[str, Any]:
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))

    def _unflatten_state(self, saved_state: dict[str, Any]) -> Any:
        shapes, structure = jax.tree.flatten(self._state_shapes)
        fits = (
            _is_random_key(like) or saved_state[name].shape == like.shape
            for name, like in zip(self._names, shapes, strict=True)
        )
        if saved_state.keys() != set(self._names) or not all(fits):
            raise TransformerError("The run was started with another kind of optimizer. Pass the same one to resume.")
        arrays = [saved_state[name] for name in self._names]
        leaves = [
            jax.random.wrap_key_data(a) if _is_random_key(like) else a for a, like in zip(arrays, shapes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)


@functools.lru_cache(maxsize=8)
def _compiled_gather(devices: Devices) -> Callable[..., Any]:
    return pmap(lambda shard: jax.lax.all_gather(shard, AXIS), devices, in_axes=0, out_axes=None)


def _copy_to_host(tree: Any) -> Any:
    # A view would share memory that the next step overwrites, since the buffers are donated.
    return jax.tree.map(lambda leaf: np.array(jax.random.key_data(leaf) if _is_random_key(leaf) else leaf), tree)


def _is_random_key(leaf: Any) -> bool:
    """Optimizers that add noise have one in their state, and numpy has no type for it."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def memory_limit(devices: Devices) -> int:
    """Return the bytes that a step may use on each device. The devices can't be compile-only ones."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        total = host_memory() // len(local)
    else:
        total = min((device.memory_stats() or {}).get("bytes_limit", UNKNOWN_DEVICE_BYTES) for device in local)
    return min(hosts.from_all_hosts(int(USABLE_MEMORY_FRACTION * total)))


def shared_bytes(settings: StepSettings, local: Devices) -> int:
    """A host's CPU devices share one copy of the frozen parameters. Return how much that saves each device."""
    if local[0].platform != "cpu":
        return 0
    total = sum(like.size * like.dtype.itemsize for like in frozen_on_devices(settings).values())
    return total - total // len(local)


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
) -> MemoryFit:
    """Search for the number of micro-batches. All hosts try the same numbers, and choose the same one.

    `compiled` compiles the step for a number of micro-batches. `shared` bytes are taken off the compiler's count.
    """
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
            count = _next_guess(settings, fit, device_rows, limit_bytes)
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


def _next_guess(settings: StepSettings, fit: MemoryFit, device_rows: int, limit_bytes: int) -> int:
    """Assume that all but the state and the gradients shrinks with the rows, so the second guess usually fits."""
    gradients = 4 * count_trained(settings.trainable, settings.model)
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

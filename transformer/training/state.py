"""The training state on the devices, and the choice of micro-batches that fit their memory."""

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
from transformer.storage.params import FlatParams, merge_into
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

USABLE_SHARE = 0.9  # The rest is for the batches that wait, and the allocator's gaps.
UNKNOWN_DEVICE_BYTES = 2**34
CPU_ACTIVATION_BYTES = 2**30  # Larger micro-batches are no faster on a CPU.


@functools.lru_cache(maxsize=8)
def _compiled_gather(devices: Devices) -> Callable[..., Any]:
    return pmap(lambda shard: jax.lax.all_gather(shard, AXIS), devices, in_axes=0, out_axes=None)


def _copy_to_host(tree: Any) -> Any:
    # A view would share memory that the next step is given to overwrite.
    return jax.tree.map(lambda leaf: np.array(jax.random.key_data(leaf) if _is_random_key(leaf) else leaf), tree)


def _is_random_key(leaf: Any) -> bool:
    """Optimizers that add noise have one in their state, and numpy has no type for it."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


# Chooses a step's micro-batches, from the compiler's count of the memory that it needs.


class MemoryFit(NamedTuple):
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
    return min(hosts.from_all_hosts(int(USABLE_SHARE * whole)))


def shared_bytes(settings: StepSettings, local: Devices) -> int:
    """A host's CPU devices all read one copy of the base. This much of each one's count is the others' share of it."""
    if local[0].platform != "cpu":
        return 0
    whole = sum(like.size * like.dtype.itemsize for like in frozen_on_devices(settings).values())
    return whole - whole // len(local)


def fit_step(
    settings: StepSettings,
    devices: Devices,
    rows: int,
    shape: RowShape,
    limit_bytes: int,
    accumulate: int | None = None,
    compiler_options: dict[str, Any] | None = None,
) -> MemoryFit:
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
) -> MemoryFit:
    """`compiled` makes the step for a number of micro-batches. All hosts try the same numbers, and choose alike.

    `shared` bytes of the compiler's count aren't the device's own.
    """
    limit_bytes += shared
    count = min(accumulate or _first_try(settings, device_rows, shape), device_rows)
    tried: list[MemoryFit] = []
    while True:
        is_last = bool(accumulate) or count == device_rows
        fit = _attempt(functools.partial(compiled, count), count, limit_bytes)
        tried += [fit] if fit else []
        if is_last and not tried:
            raise MemoryError("The compiler ran out of memory.")
        if is_last or (fit and fit.fits):
            smallest = min(tried, key=lambda each: each.bytes)
            return smallest._replace(bytes=max(smallest.bytes - shared, 0))
        count = (
            _next_try(settings, fit, device_rows, limit_bytes)
            if fit
            else micro_batches_at_least(2 * count, device_rows)
        )


def micro_batches_at_least(count: int, device_rows: int) -> int:
    """A number of micro-batches from `count` up to one for each row, such that none is only padding."""
    return next(
        (more for more in range(count, device_rows) if (more - 1) * math.ceil(device_rows / more) < device_rows),
        device_rows,
    )


def _attempt(compile_step: Callable[[], Any], count: int, limit_bytes: int) -> MemoryFit | None:
    """A TPU's compiler refuses a program that is too large, and a GPU's may run out as it tries its kernels."""
    try:
        step = compile_step()
        counted = step.memory_analysis()  # A backend may have none, and then only running out can tell.
        needed = _held_bytes(counted) + counted.temp_size_in_bytes if counted else 0
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        step = needed = None
    counts = hosts.from_all_hosts(needed)
    return None if None in counts else MemoryFit(count, step, max(counts), max(counts) <= limit_bytes)


def _held_bytes(counted: Any) -> int:
    """Of the arguments and results. The new weights and state take the old ones' place."""
    return counted.argument_size_in_bytes + counted.output_size_in_bytes - counted.alias_size_in_bytes


def _next_try(settings: StepSettings, fit: MemoryFit, device_rows: int, limit_bytes: int) -> int:
    """Takes all but the state and the gradients to shrink with the rows, so that the second try usually fits."""
    gradients = 4 * count_trained(settings.trainable, settings.model)
    held = max(hosts.from_all_hosts(_held_bytes(fit.compiled.memory_analysis())))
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
    if not settings.backend.hardware.is_cpu:
        return 1
    config = settings.model

    def floats(layers: int, length: int, attentions: int) -> int:
        return layers * length * (attentions * (9 * config.width + 3 * config.heads * length) + 3 * config.feed_forward)

    row_bytes = 4 * (floats(config.encoder_layers, shape.source, 1) + floats(config.decoder_layers, shape.target, 2))
    return math.ceil(device_rows / max(CPU_ACTIVATION_BYTES // row_bytes, 1))


# The weights and optimizer state on the devices, and the compiled step that moves them.


class TrainState:
    def __init__(
        self,
        settings: StepSettings,
        devices: Devices,
        params: Params,
        named: dict[str, Any] | None = None,
        base: FlatParams | None = None,
    ) -> None:
        """`devices` are those of all hosts. `named` is a checkpoint's optimizer state.

        `params` are the weights that train, and `base` is the rest.
        """
        self.settings, self.devices, self.base = settings, devices, base or {}
        self._places = [place for place, device in enumerate(devices) if device.process_index == jax.process_index()]
        self.local = tuple(devices[place] for place in self._places)
        optimizer = make_optimizer(settings.optimizer)
        self._state_shapes = jax.eval_shape(optimizer.init, params)
        self._names = state_names(settings.optimizer, self._state_shapes)
        if named is None:
            with jax.default_device(self.local[0]):
                state = jax.device_get(optimizer.init(params))
        else:
            state = self._from_named(named)
        if settings.shard_optimizer:
            shards = jax.tree.map(lambda leaf: step.in_shards(leaf, len(devices))[self._places], state)
            self._state = shard_by_device(shards, self.local)
        else:
            self._state = replicate(state, self.local)
        self._params = replicate(params, self.local)
        self._base = {name: self._placed(name, like.dtype) for name, like in frozen_on_devices(settings).items()}

    def _placed(self, name: str, dtype: Any) -> jax.Array:
        """The host keeps its weights as they were given. If a CPU's devices have the same, that is their memory."""
        placed = replicate_read_only(self.base[name].astype(dtype, copy=False), self.local)
        if self.local[0].platform == "cpu" and dtype == self.base[name].dtype:
            self.base[name] = np.asarray(placed)
        return placed

    def feed(
        self,
        store: TokenStore,
        rows: Sequence[Sequence[int]],
        shape: RowShape,
        seeds: np.ndarray,
        accumulate: int,
    ) -> StepBatch:
        """This host's share of a step's rows, with empty rows added so that they divide evenly."""
        per_device = accumulate * math.ceil(len(rows) / (len(self.devices) * accumulate))
        own = [place * per_device + row for place in self._places for row in range(per_device)]
        own_rows = [rows[row] if row < len(rows) else [] for row in own]
        feed = StepBatch(store.batch(own_rows, shape, self.settings.model.start_id), seeds.take(own, mode="clip"))
        divided = jax.tree.map(lambda leaf: leaf.reshape(len(self.local), accumulate, -1, *leaf.shape[1:]), feed)
        return shard_by_device(divided, self.local)

    def fit(self, rows: int, shape: RowShape, limit_bytes: int, accumulate: int | None = None) -> MemoryFit:
        """`fit_step`, on these very arrays, so that JAX has the compiled program at hand for the first step."""
        program: Any = step_program(self.settings, self.devices)

        def compiled(count: int) -> Any:
            empty = self.feed(TokenStore.of([], []), [[]] * rows, shape, np.zeros(rows, np.uint32), count)
            return program.lower(*self._arguments(empty, 1.0, 0)).compile()

        device_rows, shared = math.ceil(rows / len(self.devices)), shared_bytes(self.settings, self.local)
        return fit_compiled(compiled, self.settings, device_rows, shape, limit_bytes, accumulate, shared)

    def step(self, feed: StepBatch, schedule_factor: float, stop: int = 0) -> StepMetrics:
        """Returns at once. Reading the outcome waits for the devices. If either fails, the state is lost."""
        program = step_program(self.settings, self.devices)
        self._params, self._state, outcome = program(*self._arguments(feed, schedule_factor, stop))
        return outcome

    def _arguments(self, feed: StepBatch, schedule_factor: float, stop: int) -> tuple[Any, ...]:
        stops = np.full(len(self.local), stop, np.int32)
        return self._params, self._state, self._base, feed, np.float32(schedule_factor), stops

    def params(self) -> Params:
        """Those that train."""
        return _copy_to_host(self._params)

    def merged(self, params: Params) -> Params:
        """The whole model's weights, from those that train."""
        return merge_into(dict(self.base), params, self.settings.trainable.added_rows)

    def optimizer_state(self) -> dict[str, Any]:
        """In unsharded shapes, so that any number of devices can go on from it."""
        if not self.settings.shard_optimizer:
            return self._named(_copy_to_host(self._state))
        gather = _compiled_gather(self.devices)

        # An array at a time, since the whole state may not fit on a device.
        def whole(shards: Any, like: Any) -> np.ndarray:
            return step.from_shards(np.array(gather(shards)), like)

        return self._named(jax.tree.map(whole, self._state, self._state_shapes))

    def _named(self, state: Any) -> dict[str, Any]:
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))

    def _from_named(self, named: dict[str, Any]) -> Any:
        shapes, structure = jax.tree.flatten(self._state_shapes)
        fits = (
            _is_random_key(like) or named[name].shape == like.shape
            for name, like in zip(self._names, shapes, strict=True)
        )
        if named.keys() != set(self._names) or not all(fits):
            raise TransformerError("The run was begun with another kind of optimizer. Give the same one again.")
        arrays = [named[name] for name in self._names]
        leaves = [
            jax.random.wrap_key_data(a) if _is_random_key(like) else a for a, like in zip(arrays, shapes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)

"""The training state on the devices. It is created, restored and saved in its shards, so no host holds all of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.data.batching import RowShape
from transformer.data.store import TokenStore
from transformer.model.network import Params, initialize
from transformer.parallel.devices import Devices, local_span, on_this_host, replicate_read_only, shard_by_device
from transformer.runtime import release_freed_memory
from transformer.storage.arrays import Padded
from transformer.storage.params import FlatParams, merge_params
from transformer.training.memory import MemoryFit, fit_compiled
from transformer.training.optimizer import AVERAGE, FlatState, initial_state
from transformer.training.programs import layouts, state_shapes, step_program
from transformer.training.step import StepBatch, StepMetrics, StepSettings

LARGE_STEP_BYTES = 2**30


class OnDevices(NamedTuple):
    """Global arrays, in the step's layouts. A new run has no optimizer state yet."""

    params: Params
    optimizer: FlatState | None = None

    @classmethod
    def restored(cls, params: Params, optimizer: FlatState, **average: Params) -> "OnDevices":
        return cls(params, optimizer | average)


def _state_items(state: FlatState, shapes: FlatState) -> dict[str, Padded]:
    """The moving average is an item of its own, so that decoding can read it without the optimizer's state."""
    rest = ({name: each for name, each in tree.items() if name != AVERAGE} for tree in (state, shapes))
    average = {AVERAGE: Padded(state[AVERAGE], shapes[AVERAGE])} if AVERAGE in state else {}
    return {"optimizer": Padded(*rest)} | average


def checkpoint_targets(settings: StepSettings, devices: Devices) -> dict[str, Padded]:
    """Return the shapes and shardings in which to restore each item of a checkpoint."""
    shapes, (params, state) = state_shapes(settings), layouts(settings, devices)
    return {
        "params": Padded(params.global_shapes(shapes.params), shapes.params),
        **_state_items(state.global_shapes(shapes.optimizer), shapes.optimizer),
    }


def random_shards(settings: StepSettings, devices: Devices, seed: int) -> OnDevices:
    """Like `initial_params`, but each device draws only its own shards. No parameter may be frozen."""
    layout, shapes = layouts(settings, devices)[0], state_shapes(settings).params
    draw = jax.jit(lambda: layout.pad(initialize(settings.model, seed)), out_shardings=layout.shardings(shapes))
    return OnDevices(draw())


class TrainState:
    """The parameters and optimizer state on the devices, and the compiled step that updates them."""

    def __init__(
        self, settings: StepSettings, devices: Devices, params: Params | OnDevices, frozen: FlatParams | None = None
    ) -> None:
        """`devices` are those of all hosts. `params` are the trainable parameters. They and `frozen` may be lazy."""
        self.settings, self.devices, self.local = settings, devices, on_this_host(devices)
        self._shapes, (self._layout, self._state_layout) = state_shapes(settings), layouts(settings, devices)
        state = None
        if isinstance(params, OnDevices):
            self._params, state = self._layout.to_pmap(params.params), params.optimizer
        else:
            self._params = self._layout.place(params, self._shapes.params)
        state = self._initial_state() if state is None else state
        self._state = state if settings.shards_state else self._state_layout.to_host_local(state)
        self._has_large_scratch = False
        self._frozen = jax.tree.map(self._put_frozen, frozen or {}, self._shapes.frozen)

    def _initial_state(self) -> FlatState:
        return _initializer(self.settings, self.devices)(self._layout.from_host_local(self._params))

    def _put_frozen(self, array: Any, like: Any) -> jax.Array:
        if self.settings.fsdp:
            return self._layout.place(array, like)
        return jax.block_until_ready(replicate_read_only(np.asarray(array).astype(like.dtype, copy=False), self.local))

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
        span = local_span(self.devices)
        row_indices = np.arange(span.start * per_device, span.stop * per_device)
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

        fit = fit_compiled(compiled, self.settings, self.devices, rows, shape, limit_bytes, accumulate)
        self._has_large_scratch = fit.bytes > LARGE_STEP_BYTES
        return fit

    def step(self, step_batch: StepBatch, schedule_factor: float, stop: int = 0) -> StepMetrics:
        """Dispatch a step. Reading the metrics waits for it. If either fails, the state is lost."""
        program = step_program(self.settings, self.devices)
        # A CPU gives a program its scratch memory when it is queued, so a step that is queued early can't reuse any.
        if self.settings.backend.hardware.is_cpu:
            jax.block_until_ready(jax.tree.leaves(self._params)[0])
        self._params, self._state, metrics = program(*self._arguments(step_batch, schedule_factor, stop))
        if self._has_large_scratch:
            # glibc often can't reuse the last step's aligned block for this step's, and would keep both in memory.
            release_freed_memory()
        return metrics

    def _arguments(self, step_batch: StepBatch, schedule_factor: float, stop: int) -> tuple[Any, ...]:
        stops = np.full(len(self.local), stop, np.int32)
        return self._params, self._state, self._frozen, step_batch, np.float32(schedule_factor), stops

    def checkpoint_items(self) -> dict[str, Padded]:
        """Return the state as global arrays, which are valid until the next step."""
        state = self._state if self.settings.shards_state else self._state_layout.from_host_local(self._state)
        return {
            "params": Padded(self._layout.from_pmap(self._params, self._shapes.params), self._shapes.params),
            **_state_items(state, self._shapes.optimizer),
        }

    def on_devices(self) -> tuple[Params, FlatParams]:
        """Return the trainable parameters, or their moving average, and the frozen ones, as pmap takes them.

        They are valid until the next step.
        """
        if AVERAGE not in self._state or not self.settings.shards_state:
            return self._state.get(AVERAGE, self._params), self._frozen
        return self._layout.to_pmap(_in_params_layout(self.settings, self.devices)(self._state[AVERAGE])), self._frozen

    def params(self) -> Params:
        """Copy the trainable parameters to the host. With FSDP, there must be only one host."""
        return _copy_to_host(self._layout, self._params, self._shapes.params)

    def optimizer_state(self) -> FlatState:
        """Copy the optimizer's state to the host. If it is sharded, there must be only one host."""
        return _copy_to_host(self._state_layout, self._state, self._shapes.optimizer)

    def merged(self) -> Params:
        """Return the whole model's parameters on the host, as `on_devices` has them, merged lazily."""
        frozen = self._layout.unpad(jax.device_get(self._frozen), self._shapes.frozen)
        frozen = {name: array.astype(np.float32, copy=False) for name, array in frozen.items()}
        trained = _copy_to_host(self._layout, self.on_devices()[0], self._shapes.params)
        return merge_params(frozen, trained, self.settings.trainable.added_rows)


@functools.lru_cache(maxsize=8)
def _initializer(settings: StepSettings, devices: Devices) -> Any:
    shapes, (params, state) = state_shapes(settings), layouts(settings, devices)
    return jax.jit(
        lambda stacked: state.pad(initial_state(settings.optimizer, params.unpad(stacked, shapes.params))),
        out_shardings=state.shardings(shapes.optimizer),
    )


@functools.lru_cache(maxsize=8)
def _in_params_layout(settings: StepSettings, devices: Devices) -> Any:
    shapes, (params, state) = state_shapes(settings).params, layouts(settings, devices)
    return jax.jit(lambda tree: params.pad(state.unpad(tree, shapes)), out_shardings=params.shardings(shapes))


def _copy_to_host(layout: Any, tree: Any, shapes: Any) -> Any:
    # A view would share memory that the next step overwrites, since the buffers are donated.
    return layout.unpad(jax.tree.map(np.array, tree), shapes)

"""The compiled programs that run a training step on all the devices.

Without sharding, a step is one pmap. With it, pmap computes the gradient, and a second program applies it. That one is
a jit over global arrays, so an optimizer sees whole matrices, as Muon and many others must.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from transformer.data.batching import Batch, Packed, RowShape
from transformer.model.network import Params
from transformer.parallel.devices import Devices, pmap
from transformer.parallel.sharding import Layout
from transformer.runtime import release_freed_memory
from transformer.storage.params import FlatParams
from transformer.training.lora import partition_shapes
from transformer.training.optimizer import FlatState, initial_state
from transformer.training.step import StepBatch, StepMetrics, StepSettings, apply_gradients, mean_gradients


class StateShapes(NamedTuple):
    """The shapes and types of what the devices hold, without sharding or padding."""

    params: Params
    optimizer: FlatState
    frozen: FlatParams


@functools.lru_cache(maxsize=8)
def state_shapes(settings: StepSettings) -> StateShapes:
    params, frozen = partition_shapes(settings.trainable, settings.model)
    frozen = {
        name: like.update(dtype=settings.backend.operand_dtype) if name.endswith("/kernel") else like
        for name, like in frozen.items()
    }
    return StateShapes(params, jax.eval_shape(functools.partial(initial_state, settings.optimizer), params), frozen)


def layouts(settings: StepSettings, devices: Devices) -> tuple[Layout, Layout]:
    """Return the layout of the parameters, and that of the optimizer's state."""
    return Layout(devices, settings.fsdp), Layout(devices, settings.shards_state)


@functools.lru_cache(maxsize=8)
def step_program(settings: StepSettings, devices: Devices) -> Callable[..., Any]:
    """The program has the arguments and results of `train_step`, and a `lower` method as jit's functions have."""
    if settings.shards_state:
        return ShardedStep(settings, devices)
    return pmap(functools.partial(train_step, settings), devices, (None, None, None, 0, None, 0), None, donate=(0, 1))


def train_step(
    settings: StepSettings,
    params: Params,
    state: FlatState,
    frozen: FlatParams,
    step_batch: StepBatch,
    schedule_factor: Array,
    stop: Array,
) -> tuple[Params, FlatState, StepMetrics]:
    gradients, metrics = mean_gradients(settings, params, frozen, step_batch, stop)
    return *apply_gradients(settings, params, state, gradients, metrics, schedule_factor), metrics


def _gradient_leaves(settings: StepSettings, *arguments: Any) -> tuple[tuple[Array, ...], StepMetrics]:
    """With several hosts, pmap hashes its `out_axes`, so they can't be a dict."""
    gradients, metrics = mean_gradients(settings, *arguments)
    return tuple(jax.tree.leaves(gradients)), metrics


class ShardedStep:
    """The optimizer's state is global arrays. Everything else is as pmap takes it."""

    def __init__(self, settings: StepSettings, devices: Devices) -> None:
        self._settings, self._shapes = settings, state_shapes(settings)
        self._params, self._state = layouts(settings, devices)
        shapes = self._shapes
        in_axes = self._params.pmap_axes(shapes.params), self._params.pmap_axes(shapes.frozen), 0, 0
        out_axes = self._state.pmap_axes(tuple(jax.tree.leaves(shapes.params))), None
        self._gradients: Any = pmap(functools.partial(_gradient_leaves, settings), devices, in_axes, out_axes)
        updated = self._params.shardings(shapes.params), self._state.shardings(shapes.optimizer)
        whole = self._state.shardings(np.float32(0))
        in_shardings = *updated, self._state.shardings(shapes.params), whole, whole
        self._update = jax.jit(self._apply, in_shardings=in_shardings, out_shardings=updated, donate_argnums=(0, 1))

    def __call__(
        self, params: Params, state: FlatState, frozen: FlatParams, step_batch: StepBatch, factor: Array, stop: Array
    ) -> tuple[Params, FlatState, StepMetrics]:
        leaves, metrics = self._gradients(params, frozen, step_batch, stop)
        self._release_scratch(metrics)
        gradients = jax.tree.unflatten(jax.tree.structure(self._shapes.params), leaves)
        joined = self._state.from_host_local((gradients, metrics, factor))
        params, state = self._update(self._params.from_host_local(params), state, *joined)
        del leaves, gradients, joined
        self._release_scratch(params)
        return self._params.to_host_local(params), state, metrics

    def _release_scratch(self, results: Any) -> None:
        """In a CPU's heap, the two programs' scratch memory would lie side by side, though only one is in use."""
        if self._settings.backend.hardware.is_cpu:
            jax.block_until_ready(results)
            release_freed_memory()

    def lower(
        self, params: Params, _: FlatState, frozen: FlatParams, step_batch: StepBatch, factor: Array, stop: Array
    ) -> "ProgramPair":
        """Several hosts can lower pmap only from real arrays, but the update from shapes too."""
        lowered, shapes = self._gradients.lower(params, frozen, step_batch, stop), self._shapes
        metrics = jax.tree.map(lambda like: jax.ShapeDtypeStruct((), like.dtype), lowered.out_info[1])

        def placed(layout: Layout, tree: Any) -> Any:
            """Without their shardings, the shapes would differ from the real arrays, which would compile again."""
            shaped = layout.stacked_shapes(tree)
            return jax.tree.map(lambda like, where: like.update(sharding=where), shaped, layout.shardings(tree))

        arguments = placed(self._params, shapes.params), self._state.global_shapes(shapes.optimizer)
        update = self._update.lower(*arguments, *placed(self._state, (shapes.params, metrics)), factor)
        return ProgramPair(lowered, update, self._state.device_bytes(shapes.optimizer))

    def _apply(
        self, params: Params, state: FlatState, gradients: Params, metrics: StepMetrics, factor: Array
    ) -> tuple[Params, FlatState]:
        layout, shapes = self._state, self._shapes
        params = layout.constrain(self._params.unpad(params, shapes.params))
        state, gradients = layout.unpad((state, gradients), (shapes.optimizer, shapes.params))
        params, state = apply_gradients(self._settings, params, state, gradients, metrics, factor, layout)
        return self._params.stack(layout.constrain(params)), layout.pad(state)


class MemoryAnalysis(NamedTuple):
    """The fields of XLA's analysis that training reads."""

    argument_size_in_bytes: int
    temp_size_in_bytes: int
    output_size_in_bytes: int = 0
    alias_size_in_bytes: int = 0


@dataclass(frozen=True)
class ProgramPair:
    """A sharded step's two programs, lowered or compiled, with the methods that JAX gives one."""

    gradients: Any
    update: Any
    state_bytes: int  # The optimizer's state, which each device holds while it computes the gradient.

    def compile(self, options: dict[str, Any] | None = None) -> "ProgramPair":
        return ProgramPair(self.gradients.compile(options), self.update.compile(options), self.state_bytes)

    def as_text(self) -> str:
        return f"{self.gradients.as_text()}\n{self.update.as_text()}"

    def memory_analysis(self) -> MemoryAnalysis | None:
        first, second = self.gradients.memory_analysis(), self.update.memory_analysis()
        if not (first and second):
            return None
        updating = second.temp_size_in_bytes + second.output_size_in_bytes - second.alias_size_in_bytes
        scratch = first.output_size_in_bytes + max(first.temp_size_in_bytes, updating)
        return MemoryAnalysis(first.argument_size_in_bytes + self.state_bytes, scratch)


def lowered_step(settings: StepSettings, devices: Devices, rows: int, shape: RowShape, accumulate: int) -> Any:
    """Lower a step of `rows` rows over all the devices from shapes alone, with no parameters or data.

    This needs a single host. With several, pmap can lower only from real arrays.
    """
    leading = len(devices), accumulate, math.ceil(rows / (len(devices) * accumulate))

    def packed(length: int) -> Any:
        return Packed(*[jax.ShapeDtypeStruct((*leading, length), np.int32)] * 3)

    shapes, target = state_shapes(settings), packed(shape.target)
    params, frozen = Layout(devices, settings.fsdp).stacked_shapes((shapes.params, shapes.frozen))
    batch = Batch(packed(shape.source), target, target.tokens, jax.ShapeDtypeStruct(target.tokens.shape, bool))
    step_batch = StepBatch(batch, jax.ShapeDtypeStruct(leading, np.uint32))
    program: Any = step_program(settings, devices)
    return program.lower(params, shapes.optimizer, frozen, step_batch, np.float32(1), np.zeros(len(devices), np.int32))

"""The step as a program for all the devices. It can be compiled from shapes alone, with no weights or data."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from transformer.data.packing import Batch, Packed, RowShape
from transformer.devices import Devices, parallel
from transformer.storage.base import Named
from transformer.training.step import sharding
from transformer.training.step.optimizer import make_optimizer
from transformer.training.step.step import Feed, StepSettings, train_step
from transformer.training.step.tuning import divided_shapes


@functools.lru_cache(maxsize=8)
def step_program(settings: StepSettings, devices: Devices) -> Callable[..., Any]:
    state_axis = 0 if settings.shard_optimizer else None
    step = functools.partial(train_step, settings)
    return parallel(step, devices, (None, state_axis, None, 0, None, 0), (None, state_axis, None), donate=(0, 1))


def base_on_devices(settings: StepSettings) -> Named:
    """The shapes and types in which the devices hold the base. Matrices that only enter products are kept rounded."""
    return {
        name: like.update(dtype=settings.kernels.frozen_dtype) if name.endswith("/kernel") else like
        for name, like in divided_shapes(settings.tuning, settings.model)[1].items()
    }


def lowered_step(settings: StepSettings, devices: Devices, rows: int, shape: RowShape, accumulate: int) -> Any:
    """For a step of `rows` rows over all the devices. With several hosts, pmap can lower only from real arrays."""
    leading = len(devices), accumulate, math.ceil(rows / (len(devices) * accumulate))

    def packed(length: int) -> Any:
        return Packed(*[jax.ShapeDtypeStruct((*leading, length), np.int32)] * 3)

    def in_shards(state: Any) -> Any:
        return jax.tree.map(lambda leaf: sharding.in_shards(leaf, len(devices)), state)

    params = divided_shapes(settings.tuning, settings.model)[0]
    state = jax.eval_shape(make_optimizer(settings.optimizer).init, params)
    if settings.shard_optimizer:
        state = jax.eval_shape(in_shards, state)
    target = packed(shape.target)
    batch = Batch(packed(shape.source), target, target.tokens, jax.ShapeDtypeStruct(target.tokens.shape, bool))
    feed = Feed(batch, jax.ShapeDtypeStruct(leading, np.uint32))
    program: Any = step_program(settings, devices)
    return program.lower(
        params, state, base_on_devices(settings), feed, np.float32(1), np.zeros(len(devices), np.int32)
    )

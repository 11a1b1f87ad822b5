"""One training step, as each device runs it, and the pmap program that runs it on all.

`params` are the trainable parameters, and `frozen` are the rest. `remat` turns on gradient checkpointing.
`shard_optimizer` is ZeRO-1: each device holds one shard of the optimizer's state, and computes that shard's updates.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, UInt32

from transformer.data.batching import Batch, Packed, RowShape
from transformer.kernels.backend import XlaBackend
from transformer.model.config import ModelConfig
from transformer.model.dropout import keep_mask
from transformer.model.network import Params, Transformer
from transformer.parallel.devices import AXIS, Devices, pmap
from transformer.storage.params import FlatParams
from transformer.training import lora
from transformer.training.config import TrainSettings
from transformer.training.lora import FULL_TRAINING, Trainable, partition_shapes
from transformer.training.loss import Totals, frozen_output_sums, output_sums, summed_loss
from transformer.training.optimizer import OptimizerSettings, decay_per_step, make_optimizer, scale_added_rows


class TokenDropout(NamedTuple):
    source: float
    target: float


NO_TOKEN_DROPOUT = TokenDropout(0.0, 0.0)


@dataclass(frozen=True)
class StepSettings:
    model: ModelConfig
    backend: XlaBackend
    optimizer: OptimizerSettings
    label_smoothing: float = TrainSettings.label_smoothing
    clip_norm: float = TrainSettings.clip_norm
    remat: bool = False
    shard_optimizer: bool = False
    frozen_rows: tuple[int, ...] = ()  # Of the embedding table.
    trainable: Trainable = FULL_TRAINING
    # The family's usual learning rate for fine-tuning. If it is set, added embedding rows get larger updates.
    default_learning_rate: float | None = None
    token_dropout: TokenDropout = NO_TOKEN_DROPOUT


class StepBatch(NamedTuple):
    """A device's share of a step. Its arrays begin with (micro-batches, rows)."""

    batch: Batch
    dropout_seeds: Any


class StepMetrics(NamedTuple):
    totals: Totals
    gradient_norm: Array
    skipped: Array
    stop: Array  # The highest of the devices' requests to stop, so that all hosts see it at the same step.


def local_gradients(
    settings: StepSettings, params: Params, frozen: FlatParams, step_batch: StepBatch
) -> tuple[Params, Totals]:
    """Return the gradients and totals of the loss, summed over this device's micro-batches."""
    model = Transformer(settings.model, settings.backend.operations, settings.remat)
    added_rows, is_frozen = settings.trainable.added_rows, lora.has_frozen_output(settings.model, frozen)
    sums = functools.partial(frozen_output_sums, added_rows) if is_frozen else output_sums

    def loss(params: Params, micro_batch: StepBatch) -> tuple[Array, Totals]:
        bound = model.bind(lora.model_variables(settings.model, params, frozen, added_rows))
        batch = drop_tokens(micro_batch.batch, settings.token_dropout, settings.model, micro_batch.dropout_seeds)
        with lora.adapter_context(added_rows):
            totals = summed_loss(
                bound, settings.backend, batch, micro_batch.dropout_seeds, settings.label_smoothing, sums
            )
        return totals.loss, totals

    gradients = jax.grad(loss, has_aux=True)
    if len(step_batch.dropout_seeds) == 1:
        return gradients(params, jax.tree.map(lambda leaf: leaf[0], step_batch))

    def add(sums: tuple[Params, Totals], micro_batch: StepBatch) -> tuple[tuple[Params, Totals], None]:
        return jax.tree.map(jnp.add, sums, gradients(params, micro_batch)), None

    zeros = jax.tree.map(jnp.zeros_like, params), Totals(*jnp.zeros(3))
    return jax.lax.scan(add, zeros, step_batch)[0]


def mean_gradients(
    settings: StepSettings, params: Params, frozen: FlatParams, step_batch: StepBatch
) -> tuple[Params, Totals, Array]:
    """Return the step's gradient per token (with ZeRO-1, this device's shard), the totals, and the gradient norm."""
    gradients, totals = local_gradients(settings, params, frozen, step_batch)
    if settings.shard_optimizer:
        gradients, totals = reduce_scatter(gradients), jax.lax.psum(totals, AXIS)
    else:
        gradients, totals = jax.lax.psum((gradients, totals), AXIS)
    gradients = jax.tree.map(lambda leaf: leaf / totals.tokens, gradients)
    squares = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradients))
    return gradients, totals, jnp.sqrt(jax.lax.psum(squares, AXIS) if settings.shard_optimizer else squares)


def train_step(
    settings: StepSettings,
    params: Params,
    state: Any,
    frozen: FlatParams,
    step_batch: StepBatch,
    schedule_factor: Array,
    stop: Array,
) -> tuple[Params, Any, StepMetrics]:
    gradients, totals, norm = mean_gradients(settings, params, frozen, step_batch)
    if settings.clip_norm:
        gradients = jax.tree.map(lambda leaf: leaf * jnp.minimum(1, settings.clip_norm / norm), gradients)

    local_params = local_shard(params) if settings.shard_optimizer else params
    # Some of optax's optimizers also take the loss.
    optimizer = optax.with_extra_args_support(make_optimizer(settings.optimizer))
    # By default, accelerators round the float32 operands of Muon's matmuls to fewer bits.
    is_exact = settings.backend.precision == "float32" and not settings.backend.hardware.is_cpu
    with jax.default_matmul_precision("highest" if is_exact else None):
        updates, new_state = optimizer.update(gradients, state, local_params, value=totals.loss / totals.tokens)
    if settings.shard_optimizer:
        updates = all_gather(updates, like=params)
    if settings.default_learning_rate and (rows := settings.trainable.added_rows):
        decay = decay_per_step(settings.optimizer)
        updates["embedding"] = scale_added_rows(
            updates["embedding"], params["embedding"], rows, settings.default_learning_rate, decay
        )
    updates = jax.tree.map(lambda leaf: leaf * schedule_factor, updates)
    if settings.frozen_rows and "embedding/table" not in frozen:
        table = updates["embedding"]["table"]
        updates["embedding"]["table"] = table.at[jnp.array(settings.frozen_rows)].set(0)

    finite = jnp.isfinite(totals.loss) & jnp.isfinite(norm)
    updated = optax.apply_updates(params, updates), new_state
    params, state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, (params, state))
    # `stop` shares a collective with a result of the step. Alone, XLA would run it earlier, as an extra barrier.
    skipped, stop = jax.lax.pmax(jnp.stack([~finite, stop]), AXIS)
    return params, state, StepMetrics(totals, norm, skipped > 0, stop)


def drop_tokens(batch: Batch, rates: TokenDropout, config: ModelConfig, seeds: UInt32[Array, " rows"]) -> Batch:
    """Replace random input tokens with the padding token. Labels, start tokens and end tokens are never dropped."""

    def drop(rows: Packed, rate: float, site: str) -> Packed:
        if rate == 0:
            return rows
        is_special = (rows.tokens == config.start_id) | (rows.tokens == config.end_id)
        stays = is_special | keep_mask(rows.tokens.shape, rate, seeds, site)
        return rows._replace(tokens=jnp.where(stays, rows.tokens, config.pad_id))

    return batch._replace(
        source=drop(batch.source, rates.source, "source"), target=drop(batch.target, rates.target, "target")
    )


def to_shards(array: Any, count: int) -> Any:
    """Flatten, pad and split an array into (count, shard size). A scalar, such as Adam's step count, is copied."""
    xp = np if isinstance(array, np.ndarray | np.generic) else jax.numpy
    if not array.ndim:
        return xp.full(count, array)
    return xp.pad(array.ravel(), (0, -array.size % count)).reshape(count, -1)


def local_shard(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: to_shards(leaf, jax.lax.axis_size(AXIS))[jax.lax.axis_index(AXIS)], tree)


def reduce_scatter(tree: Any) -> Any:
    """Return this device's shard of the sum over devices."""
    return jax.tree.map(lambda leaf: jax.lax.psum_scatter(to_shards(leaf, jax.lax.axis_size(AXIS)), AXIS), tree)


def all_gather(shards: Any, like: Any) -> Any:
    return jax.tree.map(lambda shard, full: from_shards(jax.lax.all_gather(shard, AXIS), full), shards, like)


def from_shards(shards: Any, like: Any) -> Any:
    return shards.ravel()[: like.size].reshape(like.shape)


@functools.lru_cache(maxsize=8)
def step_program(settings: StepSettings, devices: Devices) -> Callable[..., Any]:
    state_axis = 0 if settings.shard_optimizer else None
    step = functools.partial(train_step, settings)
    return pmap(step, devices, (None, state_axis, None, 0, None, 0), (None, state_axis, None), donate=(0, 1))


def frozen_on_devices(settings: StepSettings) -> FlatParams:
    """Return the shapes and types of the frozen parameters on the devices. Kernels may be stored in bfloat16."""
    return {
        name: like.update(dtype=settings.backend.frozen_dtype) if name.endswith("/kernel") else like
        for name, like in partition_shapes(settings.trainable, settings.model)[1].items()
    }


def lowered_step(settings: StepSettings, devices: Devices, rows: int, shape: RowShape, accumulate: int) -> Any:
    """Lower a step of `rows` rows over all the devices from shapes alone, with no parameters or data.

    This needs a single host. With several, pmap can lower only from real arrays.
    """
    leading = len(devices), accumulate, math.ceil(rows / (len(devices) * accumulate))

    def packed(length: int) -> Any:
        return Packed(*[jax.ShapeDtypeStruct((*leading, length), np.int32)] * 3)

    def sharded(state: Any) -> Any:
        return jax.tree.map(lambda leaf: to_shards(leaf, len(devices)), state)

    params = partition_shapes(settings.trainable, settings.model)[0]
    state = jax.eval_shape(make_optimizer(settings.optimizer).init, params)
    if settings.shard_optimizer:
        state = jax.eval_shape(sharded, state)
    target = packed(shape.target)
    batch = Batch(packed(shape.source), target, target.tokens, jax.ShapeDtypeStruct(target.tokens.shape, bool))
    step_batch = StepBatch(batch, jax.ShapeDtypeStruct(leading, np.uint32))
    program: Any = step_program(settings, devices)
    return program.lower(
        params, state, frozen_on_devices(settings), step_batch, np.float32(1), np.zeros(len(devices), np.int32)
    )

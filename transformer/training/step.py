"""One training step: the gradient, as each device computes it, and the update.

`params` are the trainable parameters, and `frozen` are the rest. `remat` turns on gradient checkpointing.
`shard_optimizer` (ZeRO-1) shards the optimizer's state, and `fsdp` (ZeRO-3) the parameters and gradients as well.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, UInt32

from transformer.data.batching import Batch, Packed
from transformer.kernels.backend import XlaBackend
from transformer.model.config import ModelConfig
from transformer.model.dropout import keep_mask
from transformer.model.network import Params, Transformer
from transformer.parallel.devices import AXIS
from transformer.parallel.sharding import Layout, scatter_rows
from transformer.storage.params import FlatParams
from transformer.training import fsdp, lora
from transformer.training.config import TrainSettings
from transformer.training.lora import FULL_TRAINING, Trainable, partition_shapes
from transformer.training.loss import Totals, custom_loss, frozen_output_sums, output_sums, summed_loss
from transformer.training.optimizer import (
    FlatState,
    OptimizerSettings,
    decay_per_step,
    flatten_state,
    make_optimizer,
    scale_added_rows,
    unflatten_state,
    updated_average,
)
from transformer.training.spec import TokenLoss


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
    fsdp: bool = False
    custom_loss: TokenLoss | None = None

    @property
    def shards_state(self) -> bool:
        return self.shard_optimizer or self.fsdp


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
    """Return the gradients and totals of the loss, summed over this device's micro-batches.

    With FSDP, a matrix's gradient is instead this device's shard of the sum over all devices.
    """
    operations = settings.backend.operations
    if settings.fsdp:
        operations = replace(operations, matmul=fsdp.sharded_matmul(settings.backend))
    model = Transformer(settings.model, operations, settings.remat)
    added_rows, is_frozen = settings.trainable.added_rows, lora.has_frozen_output(settings.model, frozen)
    sums = functools.partial(frozen_output_sums, added_rows) if is_frozen else output_sums

    def loss(params: Params, micro_batch: StepBatch) -> tuple[Array, Totals]:
        bound = model.bind(_model_variables(settings, params, frozen))
        seeds = micro_batch.dropout_seeds
        batch = drop_tokens(micro_batch.batch, settings.token_dropout, settings.model, seeds)
        with lora.adapter_context(added_rows):
            if settings.custom_loss:
                totals = custom_loss(bound, batch, seeds, settings.custom_loss, added_rows if is_frozen else ())
            else:
                totals = summed_loss(bound, settings.backend, batch, seeds, settings.label_smoothing, sums)
        return totals.loss, totals

    gradients = jax.grad(loss, has_aux=True)
    if len(step_batch.dropout_seeds) == 1:
        return gradients(params, jax.tree.map(lambda leaf: leaf[0], step_batch))

    def add(sums: tuple[Params, Totals], micro_batch: StepBatch) -> tuple[tuple[Params, Totals], None]:
        return jax.tree.map(jnp.add, sums, gradients(params, micro_batch)), None

    zeros = jax.tree.map(jnp.zeros_like, params), Totals(*jnp.zeros(3))
    return jax.lax.scan(add, zeros, step_batch)[0]


def _model_variables(settings: StepSettings, params: Params, frozen: FlatParams) -> dict[str, Params]:
    if settings.fsdp:
        trained_shapes, frozen_shapes = partition_shapes(settings.trainable, settings.model)
        flat = fsdp.for_model(flatten_dict(params, sep="/"), flatten_dict(trained_shapes, sep="/"), trains=True)
        params, frozen = unflatten_dict(flat, sep="/"), fsdp.for_model(frozen, frozen_shapes, trains=False)
    return lora.model_variables(settings.model, params, frozen, settings.trainable.added_rows)


def mean_gradients(
    settings: StepSettings, params: Params, frozen: FlatParams, step_batch: StepBatch, stop: Array
) -> tuple[Params, StepMetrics]:
    """Return the step's gradient per token. If the optimizer's state is sharded, so is the gradient."""
    gradients, totals = local_gradients(settings, params, frozen, step_batch)
    leaves, structure = jax.tree.flatten(gradients)
    shards = {index: leaf for index, leaf in enumerate(leaves) if settings.shards_state and leaf.ndim >= 2}
    whole = {index: leaf for index, leaf in enumerate(leaves) if index not in shards}
    whole, totals = jax.lax.psum((whole, totals), AXIS)
    shards = shards if settings.fsdp else jax.tree.map(scatter_rows, shards)
    whole, shards = jax.tree.map(lambda leaf: leaf / totals.tokens, (whole, shards))
    norm = jnp.sqrt(_sum_of_squares(whole) + (jax.lax.psum(_sum_of_squares(shards), AXIS) if shards else 0))
    finite = jnp.isfinite(totals.loss) & jnp.isfinite(norm)
    # `stop` shares a collective with a result of the step. Alone, XLA would run it earlier, as an extra barrier.
    skipped, stop = jax.lax.pmax(jnp.stack([~finite, stop]), AXIS)
    gradients = jax.tree.unflatten(structure, jax.tree.leaves(whole | shards))
    return gradients, StepMetrics(totals, norm, skipped > 0, stop)


def _sum_of_squares(tree: Any) -> Any:
    return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(tree))


def apply_gradients(
    settings: StepSettings,
    params: Params,
    state: FlatState,
    gradients: Params,
    metrics: StepMetrics,
    schedule_factor: Array,
    layout: Layout | None = None,
) -> tuple[Params, FlatState]:
    """Return the new parameters and optimizer state. The arrays have their whole shapes, even if they are sharded."""
    if settings.clip_norm:
        scale = jnp.minimum(1, settings.clip_norm / metrics.gradient_norm)
        gradients = jax.tree.map(lambda leaf: leaf * scale, gradients)

    # Some of optax's optimizers also take the loss.
    optimizer = optax.with_extra_args_support(make_optimizer(settings.optimizer, layout))
    old_state, loss = unflatten_state(settings.optimizer, state, params), metrics.totals.loss / metrics.totals.tokens
    # By default, accelerators round the float32 operands of Muon's matmuls to fewer bits.
    is_exact = settings.backend.precision == "float32" and not settings.backend.hardware.is_cpu
    with jax.default_matmul_precision("highest" if is_exact else None):
        updates, new_state = optimizer.update(gradients, old_state, params, value=loss)
    if settings.default_learning_rate and (rows := settings.trainable.added_rows):
        decay = decay_per_step(settings.optimizer)
        updates["embedding"] = scale_added_rows(
            updates["embedding"], params["embedding"], rows, settings.default_learning_rate, decay
        )
    updates = jax.tree.map(lambda leaf: leaf * schedule_factor, updates)
    if settings.frozen_rows and (table := updates.get("embedding", {}).get("table")) is not None:
        is_frozen = np.isin(np.arange(len(table)), settings.frozen_rows)
        updates["embedding"]["table"] = jnp.where(is_frozen[:, None], 0, table)

    new_params, flat = optax.apply_updates(params, updates), flatten_state(settings.optimizer, new_state)
    if settings.optimizer.ema:
        flat |= updated_average(settings.optimizer.ema, state, new_params)
    updated = new_params, flat
    return jax.tree.map(lambda new, old: jnp.where(metrics.skipped, old, new), updated, (params, state))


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

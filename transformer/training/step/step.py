"""One step of training, as each device runs it. `params` are the weights that train, and `base` is the rest."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from transformer.data.packing import Batch
from transformer.devices import AXIS
from transformer.kernels.forms import Kernels
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.storage.base import Named
from transformer.training.step import adapting, sharding
from transformer.training.step.added_rows import quickened
from transformer.training.step.loss import Totals, frozen_output_sums, output_sums, summed_loss
from transformer.training.step.optimizer import OptimizerSettings, decay_in_step, make_optimizer
from transformer.training.step.token_dropout import NO_TOKEN_DROPOUT, TokenDropout, with_tokens_dropped
from transformer.training.step.tuning import ALL_WEIGHTS, Tuning


@dataclass(frozen=True)
class StepSettings:
    model: ModelConfig
    kernels: Kernels
    optimizer: OptimizerSettings
    label_smoothing: float = 0.1
    clip_norm: float = 1.0
    remat: bool = False
    shard_optimizer: bool = False
    frozen_rows: tuple[int, ...] = ()  # Of the embedding table.
    tuning: Tuning = ALL_WEIGHTS
    usual_rate: float | None = None  # The family's. With it, added rows take longer steps than the other weights.
    token_dropout: TokenDropout = NO_TOKEN_DROPOUT


class Feed(NamedTuple):
    """A device's share of a step. Its arrays begin with (micro-batches, rows)."""

    batch: Batch
    dropout_seeds: Any


class Outcome(NamedTuple):
    totals: Totals
    gradient_norm: Array
    skipped: Array
    stop: Array  # The highest of the devices' requests to stop, so that all hosts hear it at the same step.


def local_gradients(settings: StepSettings, params: Params, base: Named, feed: Feed) -> tuple[Params, Totals]:
    """Of the loss summed over this device's micro-batches."""
    model = Transformer(settings.model, settings.kernels.operations, settings.remat)
    added_rows, is_frozen = settings.tuning.added_rows, adapting.has_frozen_output(settings.model, base)
    sums = functools.partial(frozen_output_sums, added_rows) if is_frozen else output_sums

    def loss(params: Params, micro: Feed) -> tuple[Array, Totals]:
        bound = model.bind(adapting.variables(settings.model, params, base, added_rows))
        batch = with_tokens_dropped(micro.batch, settings.token_dropout, settings.model, micro.dropout_seeds)
        with adapting.with_changes(added_rows):
            totals = summed_loss(bound, settings.kernels, batch, micro.dropout_seeds, settings.label_smoothing, sums)
        return totals.loss, totals

    gradients = jax.grad(loss, has_aux=True)
    if len(feed.dropout_seeds) == 1:
        return gradients(params, jax.tree.map(lambda leaf: leaf[0], feed))

    def add(sums: tuple[Params, Totals], micro: Feed) -> tuple[tuple[Params, Totals], None]:
        return jax.tree.map(jnp.add, sums, gradients(params, micro)), None

    zeros = jax.tree.map(jnp.zeros_like, params), Totals(*jnp.zeros(3))
    return jax.lax.scan(add, zeros, feed)[0]


def mean_gradients(settings: StepSettings, params: Params, base: Named, feed: Feed) -> tuple[Params, Totals, Array]:
    """The whole step's gradient for each token (or this device's shard of it), the totals, and its norm."""
    gradients, totals = local_gradients(settings, params, base, feed)
    if settings.shard_optimizer:
        gradients, totals = sharding.sum_and_scatter(gradients), jax.lax.psum(totals, AXIS)
    else:
        gradients, totals = jax.lax.psum((gradients, totals), AXIS)
    gradients = jax.tree.map(lambda leaf: leaf / totals.tokens, gradients)
    squares = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradients))
    return gradients, totals, jnp.sqrt(jax.lax.psum(squares, AXIS) if settings.shard_optimizer else squares)


def train_step(
    settings: StepSettings, params: Params, state: Any, base: Named, feed: Feed, rate_factor: Array, stop: Array
) -> tuple[Params, Any, Outcome]:
    gradients, totals, norm = mean_gradients(settings, params, base, feed)
    if settings.clip_norm:
        gradients = jax.tree.map(lambda leaf: leaf * jnp.minimum(1, settings.clip_norm / norm), gradients)

    own = sharding.own_shard(params) if settings.shard_optimizer else params
    # Some of optax's optimizers also follow the loss.
    optimizer = optax.with_extra_args_support(make_optimizer(settings.optimizer))
    # Left to themselves, accelerators round the float32 operands of Muon's products to fewer bits.
    is_exact = settings.kernels.precision == "float32" and not settings.kernels.hardware.is_cpu
    with jax.default_matmul_precision("highest" if is_exact else None):
        updates, new_state = optimizer.update(gradients, state, own, value=totals.loss / totals.tokens)
    if settings.shard_optimizer:
        updates = sharding.gather(updates, like=params)
    if settings.usual_rate and (rows := settings.tuning.added_rows):
        decay = decay_in_step(settings.optimizer)
        updates["embedding"] = quickened(updates["embedding"], params["embedding"], rows, settings.usual_rate, decay)
    updates = jax.tree.map(lambda leaf: leaf * rate_factor, updates)
    if settings.frozen_rows and "embedding/table" not in base:
        table = updates["embedding"]["table"]
        updates["embedding"]["table"] = table.at[jnp.array(settings.frozen_rows)].set(0)

    finite = jnp.isfinite(totals.loss) & jnp.isfinite(norm)
    updated = optax.apply_updates(params, updates), new_state
    params, state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, (params, state))
    # Joined to a result of the step, or XLA would hold the devices up for the request at some earlier point too.
    skipped, stop = jax.lax.pmax(jnp.stack([~finite, stop]), AXIS)
    return params, state, Outcome(totals, norm, skipped > 0, stop)

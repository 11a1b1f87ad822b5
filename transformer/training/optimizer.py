"""The optimizers, and the learning-rate schedules (paper §5.3)."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from transformer.model.network import Params
from transformer.parallel.devices import AXIS
from transformer.storage.params import DOWN, UP

ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.98, "eps": 1e-9}
MATRICES = ("kernel", "kernel" + DOWN, "kernel" + UP)

MOMENTUM = 0.95

RELATIVE_STEP = 0.03  # At the family's own rate, as a share of the size of the old rows' numbers.
ROWS_SAMPLED = 1000


# The optimizers, and the schedules of their rates (paper §5.3).


class OptimizerSettings(NamedTuple):
    name: str
    learning_rate: float
    muon_rate: float = 0.0
    weight_decay: float = 0.0
    own: optax.GradientTransformation | None = None  # The user's, in place of all the above.


def schedule_factor(schedule: str, step: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate at a step, counted from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    if schedule == "constant":
        return 1.0
    if schedule == "inverse_sqrt":
        return (max(warmup_steps, 1) / step) ** 0.5
    return (steps + 1 - step) / (steps + 1 - warmup_steps)


def make_optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    """At its peak rate. The step scales the updates, so that extending a run changes no stored state."""
    if settings.own:
        return settings.own
    if settings.name == "adam":
        return optax.adam(settings.learning_rate, **ADAM)
    adamw = optax.adamw(settings.learning_rate, **ADAM, weight_decay=settings.weight_decay, mask=_decayed)
    if settings.name == "adamw":
        return adamw
    return optax.partition({"muon": muon(settings.muon_rate, settings.weight_decay), "adamw": adamw}, _muon_or_adamw)


def decay_in_step(settings: OptimizerSettings) -> float:
    """The share of the embedding that an update of ours takes away, at the peak rate."""
    return 0.0 if settings.name == "adam" else settings.learning_rate * settings.weight_decay


def state_names(settings: OptimizerSettings, state: Any) -> list[str]:
    """The stored name of each of the state's arrays. Ours don't depend on how optax nests its transformations."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    if settings.own:
        # A chain may hold two states of one kind, which only their places tell apart.
        return [f"own-{jax.tree_util.keystr(path, simple=True, separator='-')}" for path in paths]
    return list(map(_name, paths))


def _name(path: tuple) -> str:
    parts = [getattr(part, "key", None) or getattr(part, "name", "") for part in path]
    return "-".join(part for part in parts if part and not part.startswith("inner_state"))


def _decayed(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key in MATRICES or _name(path) == "embedding-table", params)


def _muon_or_adamw(params: Params) -> Params:
    def label(path: tuple, _: Any) -> str:
        return "muon" if path[-1].key in MATRICES and path[0].key != "embedding" else "adamw"

    return jax.tree.map_with_path(label, params)


# Muon, with optax's orthogonalisation shared out among the devices instead of repeated on each.


def muon(rate: float, weight_decay: float) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(MOMENTUM, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalised(updates)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )


def orthogonalised(backend: Any) -> Any:
    leaves, structure = jax.tree.flatten(backend)
    by_shape = defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    for (outputs, inputs), indices in by_shape.items():
        stack = _in_shares(jnp.stack([leaves[index] for index in indices]))
        for place, index in enumerate(indices):
            leaves[index] = stack[place] * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, leaves)


def _in_shares(stack: Float[Array, "count outputs inputs"]) -> Array:
    devices = jax.lax.axis_size(AXIS)
    padded = jnp.pad(stack, ((0, -len(stack) % devices), (0, 0), (0, 0)))
    own = padded.reshape(devices, -1, *stack.shape[1:])[jax.lax.axis_index(AXIS)]
    # With no momentum of its own, this is the Newton-Schulz iteration alone.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    newton_schulz = optax.contrib.scale_by_muon(
        ns_steps=4, preconditioning="aol", beta=0, nesterov=False, weight_dimension_numbers=axes
    )
    return jax.lax.all_gather(newton_schulz.update(own, newton_schulz.init(own))[0], AXIS, tiled=True)


# Lets the rows that --extend-vocabulary added learn fast, where the whole embedding trains.
# An Adam step has the size of the rate, which suits weights that need only be tuned. T5's embeddings are over ten
# thousand such steps long, and a new row has all that way to go.


def scale_added_rows(
    updates: Params, weights: Params, rows: tuple[int, ...], usual_rate: float, decay: float
) -> Params:
    """The embedding's updates. `decay` is the share of each matrix that they take away, which added rows are spared."""

    def quicken(update: Array, weight: Array) -> Array:
        is_added = np.isin(np.arange(len(weight)), rows)
        if weight.ndim == 1:  # The bias, whose unit is a logit in every model.
            return jnp.where(is_added, update * max(RELATIVE_STEP / usual_rate, 1), update)
        old = weight[: min(rows) : min(rows) // ROWS_SAMPLED + 1]
        factor = jnp.maximum(RELATIVE_STEP * jnp.sqrt(jnp.square(old).mean()) / usual_rate, 1)
        return jnp.where(is_added[:, None], factor * (update + decay * weight), update)

    whole = updates.keys() & {"table", "kernel", "bias"}
    return updates | {name: quicken(updates[name], weights[name]) for name in sorted(whole)}

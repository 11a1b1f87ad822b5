"""The optimizers, and the learning-rate schedules (paper §5.3)."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from transformer.model.network import Params
from transformer.parallel.devices import AXIS, mesh_of
from transformer.parallel.sharding import Layout, pad_rows
from transformer.storage.params import DOWN, UP

ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.98, "eps": 1e-9}
MUON_MOMENTUM = 0.95
MATRICES = ("kernel", "kernel" + DOWN, "kernel" + UP)  # LoRA's adapters are optimized as kernels are.
# An added row's step at the family's default learning rate, relative to the RMS of the old rows.
RELATIVE_STEP = 0.03
ROWS_SAMPLED = 1000  # The RMS is estimated from about this many rows.

# With a moving average, the state also has these: a tree like the parameters, and the sum of its terms' weights.
AVERAGE, AVERAGE_WEIGHT = "average", "average-weight"

FlatState = dict[str, Any]


class OptimizerSettings(NamedTuple):
    name: str
    learning_rate: float
    muon_rate: float = 0.0
    weight_decay: float = 0.0
    custom: optax.GradientTransformation | None = None  # The user's optimizer, which replaces all the above.
    ema: float | None = None  # The decay of the parameters' moving average.


def schedule_factor(schedule: str, step: int, warmup_steps: int, steps: int) -> float:
    """Return the fraction of the peak learning rate at a step, counted from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    if schedule == "constant":
        return 1.0
    if schedule == "inverse_sqrt":
        return (max(warmup_steps, 1) / step) ** 0.5
    return (steps + 1 - step) / (steps + 1 - warmup_steps)


def make_optimizer(settings: OptimizerSettings, layout: Layout | None = None) -> optax.GradientTransformation:
    """Build the optimizer at its peak learning rate. It runs inside pmap, or inside jit on arrays in this `layout`.

    The training step applies the schedule to the updates, so that extending a run changes no stored state.
    """
    if settings.custom:
        return settings.custom
    if settings.name == "adam":
        return optax.adam(settings.learning_rate, **ADAM)
    adamw = optax.adamw(settings.learning_rate, **ADAM, weight_decay=settings.weight_decay, mask=_weight_decay_mask)
    if settings.name == "adamw":
        return adamw
    matrices = muon(settings.muon_rate, settings.weight_decay, layout)
    return optax.partition({"muon": matrices, "adamw": adamw}, _muon_or_adamw)


def decay_per_step(settings: OptimizerSettings) -> float:
    """Return the fraction of the embedding that weight decay removes in one step at the peak learning rate."""
    return 0.0 if settings.name == "adam" else settings.learning_rate * settings.weight_decay


def flatten_state(settings: OptimizerSettings, state: Any) -> FlatState:
    """Return the state as a checkpoint stores it, which is also how the devices hold it between steps."""

    def plain(leaf: Any) -> Array:
        array = jnp.asarray(leaf)
        # A weak type would be lost in a checkpoint, and a resumed run would then compile another step.
        return jax.random.key_data(array) if _is_random_key(array) else jax.lax.convert_element_type(array, array.dtype)

    return dict(zip(_state_names(settings, state), map(plain, jax.tree.leaves(state)), strict=True))


def unflatten_state(settings: OptimizerSettings, flat: FlatState, params: Params) -> Any:
    like = jax.eval_shape(make_optimizer(settings).init, params)
    leaves = [
        jax.random.wrap_key_data(flat[name]) if _is_random_key(leaf) else flat[name]
        for name, leaf in zip(_state_names(settings, like), jax.tree.leaves(like), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def initial_state(settings: OptimizerSettings, params: Params) -> FlatState:
    state = flatten_state(settings, make_optimizer(settings).init(params))
    if settings.ema:
        state |= {AVERAGE: jax.tree.map(jnp.copy, params), AVERAGE_WEIGHT: jnp.zeros((), jnp.float32)}
    return state


def updated_average(decay: float, state: FlatState, params: Params) -> FlatState:
    """It is corrected for bias, as Adam's moments are, so the initial parameters have no part in it."""
    weight = state[AVERAGE_WEIGHT] + (1 - decay) * (1 - state[AVERAGE_WEIGHT])
    share = (1 - decay) / weight
    average = jax.tree.map(lambda old, new: old + share * (new - old), state[AVERAGE], params)
    return {AVERAGE: average, AVERAGE_WEIGHT: weight}


def _is_random_key(leaf: Any) -> bool:
    """Optimizers that add noise have one in their state, and numpy has no type for it."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _state_names(settings: OptimizerSettings, state: Any) -> list[str]:
    """Return the name under which a checkpoint stores each array of the state.

    For the built-in optimizers, the names don't depend on how optax nests its transformations.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    if settings.custom:
        # A chain may hold two states of one kind, which only their positions in it tell apart.
        return [f"own-{jax.tree_util.keystr(path, simple=True, separator='-')}" for path in paths]
    return list(map(_path_name, paths))


def _path_name(path: tuple) -> str:
    parts = [getattr(part, "key", None) or getattr(part, "name", "") for part in path]
    return "-".join(part for part in parts if part and not part.startswith("inner_state"))


def _weight_decay_mask(params: Params) -> Params:
    def decays(path: tuple, _: Any) -> bool:
        return path[-1].key in MATRICES or _path_name(path) == "embedding-table"

    return jax.tree.map_with_path(decays, params)


def _muon_or_adamw(params: Params) -> Params:
    def label(path: tuple, _: Any) -> str:
        return "muon" if path[-1].key in MATRICES and path[0].key != "embedding" else "adamw"

    return jax.tree.map_with_path(label, params)


def muon(learning_rate: float, weight_decay: float, layout: Layout | None) -> optax.GradientTransformation:
    """Muon, with optax's orthogonalisation divided among the devices instead of repeated on each."""
    return optax.chain(
        optax.trace(MUON_MOMENTUM, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalize(updates, layout)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def orthogonalize(updates: Any, layout: Layout | None = None) -> Any:
    """Each device works on some of the matrices of each shape, whole."""
    divided = functools.partial(_divided_in_jit, layout) if layout else _divided_in_pmap
    leaves, structure = jax.tree.flatten(updates)
    by_shape = defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    for (outputs, inputs), indices in by_shape.items():
        stack = divided(jnp.stack([leaves[index] for index in indices]))
        for position, index in enumerate(indices):
            leaves[index] = stack[position] * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, leaves)


def _divided_in_pmap(stack: Array) -> Array:
    devices = jax.lax.axis_size(AXIS)
    local = pad_rows(stack, devices).reshape(devices, -1, *stack.shape[1:])[jax.lax.axis_index(AXIS)]
    return jax.lax.all_gather(_newton_schulz(local), AXIS, tiled=True)


def _divided_in_jit(layout: Layout, stack: Array) -> Array:
    """The matrices come and go sharded by rows. Saying so makes each exchange one all-to-all."""
    by_rows = NamedSharding(mesh_of(layout.devices), PartitionSpec(None, AXIS))
    count, rows = len(layout.devices), stack.shape[1]
    padded = jnp.pad(stack, ((0, -len(stack) % count), (0, -rows % count), (0, 0)))
    whole = layout.constrain(jax.lax.with_sharding_constraint(padded, by_rows))[:, :rows]
    result = layout.constrain(jnp.pad(_newton_schulz(whole), ((0, 0), (0, -rows % count), (0, 0))))
    return jax.lax.with_sharding_constraint(result, by_rows)[:, :rows]


def _newton_schulz(stack: Float[Array, "count outputs inputs"]) -> Array:
    # With beta=0, this is the Newton-Schulz iteration alone.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    newton_schulz = optax.contrib.scale_by_muon(
        ns_steps=4, preconditioning="aol", beta=0, nesterov=False, weight_dimension_numbers=axes
    )
    return newton_schulz.update(stack, newton_schulz.init(stack))[0]


def scale_added_rows(
    updates: Params, params: Params, rows: tuple[int, ...], default_learning_rate: float, decay: float
) -> Params:
    """Enlarge the embedding's updates in the rows that --extend-vocabulary added, and undo their weight `decay`.

    An Adam step is about as large as the learning rate, which suits parameters that only need fine-tuning. But T5's
    embeddings are over ten thousand such steps long, and a new row has to move that far.
    """

    def scale(update: Array, param: Array) -> Array:
        is_added = np.isin(np.arange(len(param)), rows)
        if param.ndim == 1:  # The bias, whose unit is a logit in every model.
            return jnp.where(is_added, update * max(RELATIVE_STEP / default_learning_rate, 1), update)
        old = param[: min(rows) : min(rows) // ROWS_SAMPLED + 1]
        factor = jnp.maximum(RELATIVE_STEP * jnp.sqrt(jnp.square(old).mean()) / default_learning_rate, 1)
        return jnp.where(is_added[:, None], factor * (update + decay * param), update)

    names = updates.keys() & {"table", "kernel", "bias"}
    return updates | {name: scale(updates[name], params[name]) for name in sorted(names)}

"""Muon, with optax's orthogonalisation shared out among the devices instead of repeated on each."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from transformer.devices import AXIS

MOMENTUM = 0.95


def muon(rate: float, weight_decay: float) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(MOMENTUM, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalised(updates)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )


def orthogonalised(kernels: Any) -> Any:
    leaves, structure = jax.tree.flatten(kernels)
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

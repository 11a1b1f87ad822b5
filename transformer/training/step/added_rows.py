"""Lets the rows that --extend-vocabulary added learn fast, where the whole embedding trains.

An Adam step has the size of the rate, which suits weights that need only be tuned. T5's embeddings are over ten
thousand such steps long, and a new row has all that way to go.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer.model.network import Params

RELATIVE_STEP = 0.03  # At the family's own rate, as a share of the size of the old rows' numbers.
ROWS_SAMPLED = 1000


def quickened(updates: Params, weights: Params, rows: tuple[int, ...], usual_rate: float, decay: float) -> Params:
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

"""log Σ exp in one pass. The usual form reads its input twice: for the maximum, and then for the sum."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.model.attention import MASKED

Sum = tuple[Array, Array]  # The highest x so far, and Σ exp(x - highest).


def logsumexp(x: Float[Array, "... summed"]) -> Float[Array, "..."]:
    # With MASKED for -inf, since the difference of two infinities is NaN.
    each = jnp.maximum(x, MASKED), jnp.ones_like(x)
    highest, total = jax.lax.reduce(each, (np.float32(MASKED), np.float32(0)), _joined, [x.ndim - 1])
    return highest + jnp.log(total)


def _joined(a: Sum, b: Sum) -> Sum:
    highest = jnp.maximum(a[0], b[0])
    return highest, a[1] * jnp.exp(a[0] - highest) + b[1] * jnp.exp(b[0] - highest)

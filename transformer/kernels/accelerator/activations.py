"""Decoding with bfloat16 activations. Products' sums, norms' statistics and the logits are float32."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.products import summed_in_float32
from transformer.model import residual


def product(x: Float[Array, "... inputs"], kernel: Float[Array, "outputs inputs"]) -> Float[Array, "... outputs"]:
    rows = x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])
    return summed_in_float32("ri,oi->ro", rows, kernel, jnp.bfloat16).reshape(*x.shape[:-1], -1)


def normalise(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    """With no backward pass, it needs none of the barriers of training's norm, and is one kernel."""
    return residual.normalise(x.astype(jnp.float32), scale, shift, epsilon).astype(jnp.bfloat16)

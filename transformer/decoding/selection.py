"""Picks tokens from rows of logits, in few passes over the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 128


def top_tokens(logits: Float[Array, "... vocab"], count: int) -> tuple[Array, Int[Array, "... count"]]:
    """Like `lax.top_k`, but quicker: the best `count` tokens lie in the `count` blocks with the best maxima."""
    *rows, vocab = logits.shape
    if vocab <= 2 * count * BLOCK:
        return jax.lax.top_k(logits, min(count, vocab))
    whole = vocab - vocab % BLOCK
    maxima = logits[..., :whole].reshape(*rows, -1, BLOCK).max(axis=-1)
    blocks = jnp.sort(jax.lax.top_k(maxima, count)[1], axis=-1)  # In order, so that ties go to the lowest id.
    tokens = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(*rows, -1)
    tokens = jnp.concatenate([tokens, jnp.broadcast_to(jnp.arange(whole, vocab), (*rows, vocab - whole))], axis=-1)
    values, places = jax.lax.top_k(jnp.take_along_axis(logits, tokens, axis=-1), count)
    return values, jnp.take_along_axis(tokens, places, axis=-1)


def nucleus(logits: Float[Array, "... vocab"], mass: float) -> Float[Array, "... vocab"]:
    """Keep the fewest likeliest tokens whose probabilities reach `mass`.

    Sorting a vocabulary is slow. Positive floats are ordered as their bits are, so the least probability
    to keep is instead found a bit at a time.
    """
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, least: Array) -> Array:
        higher = least | 1 << (29 - index)
        enough = jnp.where(bits >= higher, probabilities, 0).sum(axis=-1, keepdims=True) >= mass
        return jnp.where(enough, higher, least)

    least = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((*logits.shape[:-1], 1), jnp.int32))
    return jnp.where(bits >= least, logits, -jnp.inf)

"""Picks tokens from rows of logits, in few passes over the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 64
FEW_COLUMNS = 5
# The vocabulary comes first: that is how the output layer's product leaves it, and reductions over it then
# run on many rows at once.
Logits = Float[Array, "vocab slots*beams"]
Tokens = Int[Array, "slots beams count"]


def places_of(tokens: Tokens) -> tuple[Array, Array]:
    """An index into the logits, of each beam's own tokens."""
    slots, beams, _ = tokens.shape
    return tokens, jnp.arange(slots * beams).reshape(slots, beams, 1)


def normalisers(logits: Logits, beams: int) -> Float[Array, "slots beams"]:
    # A reduction down a few columns doesn't fill the processor's vectors.
    few = logits.shape[1] < FEW_COLUMNS
    columns = [jax.nn.logsumexp(column) for column in logits.T] if few else jax.nn.logsumexp(logits, axis=0)
    return jnp.asarray(columns).reshape(-1, beams)


def top_tokens(logits: Logits, beams: int, count: int) -> tuple[Float[Array, "slots beams count"], Tokens]:
    """Like `lax.top_k`, but quicker: the best `count` tokens lie in the `count` blocks with the best maxima."""
    vocab, rows = logits.shape
    tokens = jnp.broadcast_to(jnp.arange(vocab), (rows, vocab))
    if vocab > 2 * count * BLOCK:
        whole = vocab - vocab % BLOCK
        maxima = logits[:whole].reshape(-1, BLOCK, rows).max(axis=1).T
        blocks = jnp.sort(jax.lax.top_k(maxima, count)[1], axis=-1)  # In order, so that ties go to the lowest id.
        in_blocks = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(rows, -1)
        tokens = jnp.concatenate([in_blocks, tokens[:, whole:]], axis=-1)
    values, places = jax.lax.top_k(logits[tokens, jnp.arange(rows)[:, None]], min(count, vocab))
    shape = (rows // beams, beams, -1)
    return values.reshape(shape), jnp.take_along_axis(tokens, places, axis=-1).reshape(shape)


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

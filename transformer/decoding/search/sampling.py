"""Draws each slot's next token, at its own temperature, top-k and top-p."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.decoding.search.rules import Rules, ruled_logits
from transformer.decoding.search.settings import Search, Settings
from transformer.decoding.search.state import Slots
from transformer.kernels.prediction import NO_TOKEN, Columns, Prediction, logits_of, normalisers, top_tokens

# Top-k sorts the first of these numbers of tokens that is enough for every slot, or else all of them.
SHORT_LISTS = (16, 64, 128, 1024)
FLOAT_BITS = 30  # Of a float32 that is below 2.


def drawn_choice(
    search: Search, settings: Settings, slots: Slots, rules: Rules, prediction: Prediction
) -> tuple[Int[Array, "slots 1"], Float[Array, "slots 1"]]:
    """The tokens, and the model's log-probabilities of them."""
    logits = prediction.logits()
    normaliser = normalisers(logits)
    ruled = ruled_logits(rules, logits)
    tokens = jnp.where(rules.forced == NO_TOKEN, _draw(search, settings, slots, ruled)[:, None], rules.forced)
    chosen = logits_of(ruled, tokens)
    # Only the penalty changes a chosen token's logit. Not needing the original lets XLA rule in place.
    if rules.penalised is not None:
        chosen = jnp.where(jnp.isneginf(chosen), chosen, logits_of(logits, tokens))
    return tokens, chosen - normaliser[:, None]


def _draw(search: Search, settings: Settings, slots: Slots, ruled: Columns) -> Int[Array, " slots"]:
    seeds = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), slots.position)

    def draw(logits: Float[Array, "slots tokens"]) -> Array:
        logits = (logits - logits.max(axis=-1, keepdims=True)) / settings.temperature[:, None]
        return jax.vmap(jax.random.categorical)(seeds, nucleus(logits, settings.top_p) if search.has_top_p else logits)

    def among_best(count: int) -> Array:
        logits, tokens = top_tokens(ruled, count)
        drawn = draw(jnp.where(jnp.arange(count) < settings.top_k[:, None], logits, -jnp.inf))
        return jnp.take_along_axis(tokens, drawn[:, None], axis=-1)[:, 0]

    if not search.has_top_k:
        return draw(ruled.T)
    counts = [count for count in SHORT_LISTS if count < len(ruled)] + [len(ruled)]
    too_short = jnp.where(slots.running, settings.top_k, 0).max() > np.array(counts)
    # An index past the last branch takes the last.
    return jax.lax.switch(too_short.sum(), [functools.partial(among_best, count) for count in counts])


def nucleus(logits: Float[Array, "rows tokens"], mass: Float[Array, " rows"]) -> Float[Array, "rows tokens"]:
    """Keep the fewest likeliest tokens whose probabilities reach `mass`.

    Sorting a vocabulary is slow. Positive floats are ordered as their bits are, so the least probability
    to keep is instead found a bit at a time.
    """
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, least: Array) -> Array:
        higher = least | 1 << (FLOAT_BITS - 1 - index)
        enough = jnp.where(bits >= higher[:, None], probabilities, 0).sum(axis=-1) >= mass
        return jnp.where(enough, higher, least)

    least = jax.lax.fori_loop(0, FLOAT_BITS, try_bit, jnp.zeros(len(logits), jnp.int32))
    return jnp.where(bits >= least[:, None], logits, -jnp.inf)

"""Greedy decoding and sampling: one hypothesis for each sentence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.kernels.logits import NO_TOKEN, Columns, Prediction, log_normalizers, logits_of, top_tokens
from transformer.search.logits_processors import (
    Choices,
    LogitsProcessors,
    best_choices,
    next_token_processors,
    processed_logits,
    with_forced_end,
)
from transformer.search.state import Finished, SearchConfig, Slots, SlotSettings, extended, ranked

# Top-k sorts the first of these numbers of tokens that is enough for every slot, or else all of them.
SHORT_LISTS = (16, 64, 128, 1024)
FLOAT_BITS = 30  # Of a float32 that is below 2.


# Greedy decoding and sampling: one hypothesis for each sentence.


def greedy_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots 1"]]:
    """Write one token in each slot. Like `beam_step`, it also returns the parents, which here never change."""
    rules, end = next_token_processors(search, settings, slots), search.special.end
    if search.samples:
        tokens, log_probs = drawn_choice(search, settings, slots, rules, prediction)
    else:
        tokens, log_probs, _ = (each[..., 0] for each in best_choices(search, rules, prediction, count=1))
    # The rules may have left no token at all.
    stuck = jnp.isneginf(log_probs)
    tokens, log_probs = jnp.where(stuck, end, tokens), jnp.where(stuck, 0, log_probs)
    choice = Choices(tokens[..., None], log_probs[..., None], log_probs[..., None])
    tokens, log_probs, _ = (each[..., 0] for each in with_forced_end(search, settings, slots, choice))

    live = extended(search, slots.live, slots.position, tokens, log_probs, log_probs)
    position = slots.position + 1
    length = position[:, None]
    finished = Finished(live.tokens, length - (tokens == NO_TOKEN), live.log_prob, ranked(settings, live.score, length))
    running = (tokens[:, 0] != end) & (position < settings.cap)
    return slots._replace(running=running, position=position, live=live, finished=finished), jnp.zeros_like(tokens)


# Draws each slot's next token, at its own temperature, top-k and top-p.


def drawn_choice(
    search: SearchConfig, settings: SlotSettings, slots: Slots, rules: LogitsProcessors, prediction: Prediction
) -> tuple[Int[Array, "slots 1"], Float[Array, "slots 1"]]:
    """The tokens, and the model's log-probabilities of them."""
    logits = prediction.logits()
    log_normalizer = log_normalizers(logits)
    ruled = processed_logits(rules, logits)
    tokens = jnp.where(rules.forced == NO_TOKEN, _draw(search, settings, slots, ruled)[:, None], rules.forced)
    chosen = logits_of(ruled, tokens)
    # Only the penalty changes a chosen token's logit. Not needing the original lets XLA rule in place.
    if rules.penalised is not None:
        chosen = jnp.where(jnp.isneginf(chosen), chosen, logits_of(logits, tokens))
    return tokens, chosen - log_normalizer[:, None]


def _draw(search: SearchConfig, settings: SlotSettings, slots: Slots, ruled: Columns) -> Int[Array, " slots"]:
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

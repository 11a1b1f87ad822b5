"""Greedy decoding and sampling: one hypothesis for each sentence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.kernels.logits import NO_TOKEN, Columns, Prediction, column_logsumexp, logits_of, top_tokens
from transformer.search.logits_processors import (
    Choices,
    LogitsProcessors,
    best_choices,
    force_end,
    next_token_processors,
    processed_logits,
)
from transformer.search.state import Finished, SearchConfig, Slots, SlotSettings, append_tokens, apply_length_penalty

# k is data, so top-k is compiled for these sizes and the whole vocabulary. The smallest that suits every slot runs.
TOP_K_SIZES = (16, 64, 128, 1024)
FLOAT_BITS = 30  # A positive float32 below 2 uses only this many bits.


def greedy_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots 1"]]:
    """Write one token in each slot. Like `beam_step`, it also returns the parents, which here never change."""
    processors, end = next_token_processors(search, settings, slots), search.special.end
    if search.do_sample:
        tokens, log_probs = _sample_tokens(search, settings, slots, processors, prediction)
    else:
        tokens, log_probs, _ = (each[..., 0] for each in best_choices(search, processors, prediction, count=1))
    # The processors may have banned every token.
    stuck = jnp.isneginf(log_probs)
    tokens, log_probs = jnp.where(stuck, end, tokens), jnp.where(stuck, 0, log_probs)
    choice = Choices(tokens[..., None], log_probs[..., None], log_probs[..., None])
    tokens, log_probs, _ = (each[..., 0] for each in force_end(search, settings, slots, choice))

    live = append_tokens(search, slots.live, slots.position, tokens, log_probs, log_probs)
    position = slots.position + 1
    length = position[:, None]
    output_length = length - (tokens == NO_TOKEN)
    finished = Finished(live.tokens, output_length, live.log_prob, apply_length_penalty(settings, live.score, length))
    running = (tokens[:, 0] != end) & (position < settings.max_new_tokens)
    return slots._replace(running=running, position=position, live=live, finished=finished), jnp.zeros_like(tokens)


def _sample_tokens(
    search: SearchConfig, settings: SlotSettings, slots: Slots, processors: LogitsProcessors, prediction: Prediction
) -> tuple[Int[Array, "slots 1"], Float[Array, "slots 1"]]:
    """Sample with each slot's temperature, top-k and top-p. Also return the model's log-probabilities."""
    logits = prediction.logits()
    log_normalizer = column_logsumexp(logits)
    processed = processed_logits(processors, logits)
    forced = processors.forced
    tokens = jnp.where(forced == NO_TOKEN, _draw(search, settings, slots, processed)[:, None], forced)
    token_logits = logits_of(processed, tokens)
    # Only the penalty changes a chosen token's logit. Without it, XLA can process the logits in place.
    if processors.penalized is not None:
        token_logits = jnp.where(jnp.isneginf(token_logits), token_logits, logits_of(logits, tokens))
    return tokens, token_logits - log_normalizer[:, None]


def _draw(search: SearchConfig, settings: SlotSettings, slots: Slots, processed: Columns) -> Int[Array, " slots"]:
    seeds = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), slots.position)

    def draw(logits: Float[Array, "slots tokens"]) -> Array:
        logits = (logits - logits.max(axis=-1, keepdims=True)) / settings.temperature[:, None]
        if search.has_top_p:
            logits = top_p_filter(logits, settings.top_p)
        return jax.vmap(jax.random.categorical)(seeds, logits)

    def draw_from_top(count: int) -> Array:
        logits, tokens = top_tokens(processed, count)
        drawn = draw(jnp.where(jnp.arange(count) < settings.top_k[:, None], logits, -jnp.inf))
        return jnp.take_along_axis(tokens, drawn[:, None], axis=-1)[:, 0]

    if not search.has_top_k:
        return draw(processed.T)
    counts = [count for count in TOP_K_SIZES if count < len(processed)] + [len(processed)]
    too_short = jnp.where(slots.running, settings.top_k, 0).max() > np.array(counts)
    # An index past the last branch takes the last.
    return jax.lax.switch(too_short.sum(), [functools.partial(draw_from_top, count) for count in counts])


def top_p_filter(logits: Float[Array, "rows tokens"], mass: Float[Array, " rows"]) -> Float[Array, "rows tokens"]:
    """Keep the smallest set of likeliest tokens whose probabilities reach `mass` (nucleus sampling).

    Sorting a vocabulary is slow. Positive floats are ordered as their bits are, so the lowest probability
    to keep is instead found one bit at a time.
    """
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        higher = threshold | 1 << (FLOAT_BITS - 1 - index)
        enough = jnp.where(bits >= higher[:, None], probabilities, 0).sum(axis=-1) >= mass
        return jnp.where(enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, FLOAT_BITS, try_bit, jnp.zeros(len(logits), jnp.int32))
    return jnp.where(bits >= threshold[:, None], logits, -jnp.inf)

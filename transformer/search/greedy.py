"""Greedy decoding and sampling: one hypothesis for each sentence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.kernels.logits import NO_TOKEN, Prediction, column_logsumexp, logits_of, top_tokens
from transformer.search.logits_processors import (
    Choices,
    LogitsProcessors,
    best_choices,
    force_end,
    next_token_processors,
    processed_logits,
)
from transformer.search.state import SearchConfig, Slots, SlotSettings, append_tokens, apply_length_penalty

# k is data, so top-k is compiled for these sizes and the whole vocabulary. The smallest that suits every slot runs.
# The first two are so few that the backend can find them without storing any logits.
CANDIDATE_SIZES, TOP_K_SIZES = (16, 64), (128, 1024)
BLOCK = 128  # Sampling draws a block of this many tokens, and then one of its tokens.

Drawn = tuple[Int[Array, "slots 1"], Float[Array, "slots 1"]]  # The tokens, and the model's log-probabilities of them.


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
    finished = live.finished(output_length, apply_length_penalty(settings, live.score, length))
    running = (tokens[:, 0] != end) & (position < settings.max_new_tokens)
    return slots._replace(running=running, position=position, live=live, finished=finished), jnp.zeros_like(tokens)


def _sample_tokens(
    search: SearchConfig, settings: SlotSettings, slots: Slots, processors: LogitsProcessors, prediction: Prediction
) -> Drawn:
    """Sample with each slot's temperature, top-k and top-p."""
    seeds = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), slots.position)

    def draw(logits: Float[Array, "slots tokens"]) -> Int[Array, "slots 1"]:
        weights = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / settings.temperature[:, None])
        return sample(seeds, weights, settings.top_p if search.has_top_p else None)[:, None]

    def draw_among(best_first: Float[Array, "slots count"]) -> Int[Array, "slots 1"]:
        return draw(jnp.where(jnp.arange(best_first.shape[1]) < settings.top_k[:, None], best_first, -jnp.inf))

    def from_candidates(count: int) -> Drawn:
        tokens, log_probs, scores = (each[:, 0] for each in best_choices(search, processors, prediction, count))
        drawn = draw_among(scores)
        return jnp.take_along_axis(tokens, drawn, axis=-1), jnp.take_along_axis(log_probs, drawn, axis=-1)

    def from_logits(count: int | None) -> Drawn:
        logits = prediction.logits()
        log_normalizer = column_logsumexp(logits)
        processed = processed_logits(processors, logits)
        if count is None:
            tokens = draw(processed.T)
        else:
            best, tokens = top_tokens(processed, count)
            tokens = jnp.take_along_axis(tokens, draw_among(best), axis=-1)
        tokens = jnp.where(processors.forced == NO_TOKEN, tokens, processors.forced)
        token_logits = logits_of(processed, tokens)
        # Only the penalty changes a chosen token's logit. Without it, XLA can process the logits in place.
        if processors.penalized is not None:
            token_logits = jnp.where(jnp.isneginf(token_logits), token_logits, logits_of(logits, tokens))
        return tokens, token_logits - log_normalizer[:, None]

    if not search.has_top_k:
        return from_logits(None)
    vocab = len(jax.eval_shape(prediction.logits))
    counts = [count for count in (*CANDIDATE_SIZES, *TOP_K_SIZES) if count < vocab] + [vocab]
    branches = [functools.partial(from_candidates if n in CANDIDATE_SIZES else from_logits, n) for n in counts]
    too_short = jnp.where(slots.running, settings.top_k, 0).max() > np.array(counts)
    return jax.lax.switch(too_short.sum(), branches)  # An index past the last branch takes the last.


def sample(seeds: Array, weights: Float[Array, "rows tokens"], top_p: Float[Array, " rows"] | None) -> Array:
    """Draw an index for each row, in proportion to its weights. Drawing in two stages needs few random numbers.

    The nucleus is the smallest set of likeliest tokens that holds `top_p` of the weight. Sorting a vocabulary to find
    it is slow. Instead, a token is drawn again, from among the likelier ones, for as long as those alone hold `top_p`.
    """
    rows, count = weights.shape
    blocks = jnp.pad(weights, ((0, 0), (0, -count % BLOCK))).reshape(rows, -1, BLOCK)
    every_row = jnp.arange(rows)

    def choose(stage: Array, among: Array) -> Array:
        return jax.vmap(lambda seed, row: jax.random.categorical(jax.random.fold_in(seed, stage), jnp.log(row)))(
            seeds, among
        )

    def draw_above(floor: Array, block_weights: Array, attempt: Array) -> tuple[Array, Array]:
        block = choose(2 * attempt, block_weights)
        inside = blocks[every_row, block]
        offset = choose(2 * attempt + 1, jnp.where(inside > floor[:, None], inside, 0))
        return block * BLOCK + offset, inside[every_row, offset]

    block_weights = blocks.sum(axis=-1)
    first = draw_above(jnp.zeros(rows), block_weights, jnp.int32(0))
    if top_p is None:
        return first[0]
    needed = top_p * block_weights.sum(axis=-1)

    def draw_again(state: tuple) -> tuple:
        attempt, (index, weight), _ = state
        likelier = jnp.where(blocks > weight[:, None, None], blocks, 0).sum(axis=-1)
        is_outside = (likelier.sum(axis=-1) >= needed) & (needed > 0)
        new_index, new_weight = draw_above(weight, likelier, attempt)
        kept = jnp.where(is_outside, new_index, index), jnp.where(is_outside, new_weight, weight)
        return attempt + 1, kept, is_outside.any()

    return jax.lax.while_loop(lambda state: state[2], draw_again, (jnp.int32(1), first, jnp.bool_(True)))[1][0]

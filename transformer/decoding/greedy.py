"""Greedy decoding and sampling: one hypothesis for each sentence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer.decoding.rules import apply_rules
from transformer.decoding.selection import Logits, normalisers, nucleus, places_of, top_tokens
from transformer.decoding.state import Finished, Search, Slots, extended


def greedy_step(search: Search, slots: Slots, logits: Logits) -> tuple[Slots, Int[Array, "slots 1"]]:
    normaliser = normalisers(logits, beams=1)
    ruled = apply_rules(search, slots, logits, zero=jnp.zeros_like(normaliser))
    tokens = _draw(search, slots, ruled)[:, None] if search.sample else top_tokens(ruled, 1, 1)[1][..., 0]
    # Only the penalty changes a chosen token's logit. Not needing the original lets XLA rule in place.
    unpenalised = ruled if search.repetition_penalty == 1 else logits
    log_probs = unpenalised[places_of(tokens[..., None])][..., 0] - normaliser
    # The rules may have left no token at all.
    stuck = jnp.isneginf(log_probs)
    tokens, log_probs = jnp.where(stuck, search.end_id, tokens), jnp.where(stuck, 0, log_probs)

    live = extended(search, slots.live, slots.position, tokens, log_probs, log_probs)
    position = slots.position + 1
    length = position[:, None]
    finished = Finished(live.tokens, length, live.log_prob, search.normalised(live.score, length))
    running = (tokens[:, 0] != search.end_id) & (position < slots.cap)
    return slots._replace(running=running, position=position, live=live, finished=finished), jnp.zeros_like(tokens)


def _draw(search: Search, slots: Slots, ruled: Logits) -> Int[Array, " slots"]:
    logits, candidates = ruled.T, None
    if search.top_k:
        logits, candidates = (each[:, 0] for each in top_tokens(ruled, 1, search.top_k))
    logits = (logits - logits.max(axis=-1, keepdims=True)) / search.temperature
    if search.top_p < 1:
        logits = nucleus(logits, search.top_p)
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key, impl="threefry2x32"), slots.position)
    drawn = jax.vmap(jax.random.categorical)(keys, logits)
    return drawn if candidates is None else jnp.take_along_axis(candidates, drawn[:, None], axis=-1)[:, 0]

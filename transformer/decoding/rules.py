"""The rules that change logits before a token is chosen."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.selection import Logits, places_of
from transformer.decoding.state import Search, Slots

MOST_LEADING_BLANKS = 3


def apply_rules(search: Search, slots: Slots, logits: Logits, zero: Float[Array, "slots beams"]) -> Logits:
    """`zero` is the logit that the repetition penalty scales away from."""
    ruled = logits
    if search.repetition_penalty != 1:
        ruled = _penalise_repeats(search.repetition_penalty, slots, ruled, zero[..., None])
    bans = [_fixed_bans(search, slots)]
    if search.no_repeat_ngram:
        bans.append((slots.live.tokens, _completes_repeat(search.no_repeat_ngram, slots)))
    for tokens, banned in bans:
        ruled = _set(ruled, tokens, banned, -jnp.inf)
    if search.forced_ids:
        forced = jnp.array([*search.forced_ids, -1])[jnp.minimum(slots.position, len(search.forced_ids))]
        forced = jnp.repeat(forced, search.beam)
        ruled = jnp.where(forced < 0, ruled, jnp.where(jnp.arange(len(logits))[:, None] == forced, logits, -jnp.inf))
    return ruled


def _fixed_bans(search: Search, slots: Slots) -> tuple[Int[Array, "..."], Bool[Array, "slots beams tokens"]]:
    position = slots.position[:, None]
    needs_text = ~slots.live.has_text & bool(search.blank_ids)
    must_write = needs_text & ((position >= MOST_LEADING_BLANKS) | (position >= slots.cap[:, None] - 1))
    groups = (
        ((search.end_id,), needs_text | (position < search.min_length)),
        (search.blank_ids, must_write),
        (search.banned_ids, jnp.ones_like(needs_text)),
    )
    tokens = np.array([token for ids, _ in groups for token in ids], np.int32)
    return jnp.asarray(tokens), jnp.concatenate([jnp.repeat(when[..., None], len(ids), -1) for ids, when in groups], -1)


def _penalise_repeats(penalty: float, slots: Slots, logits: Logits, zero: Array) -> Logits:
    tokens = slots.live.tokens
    values = logits[places_of(tokens)] - zero
    lowered = jnp.where(values < 0, values * penalty, values / penalty) + zero
    return _set(logits, tokens, jnp.arange(tokens.shape[-1]) < slots.position[:, None, None], lowered)


def _completes_repeat(size: int, slots: Slots) -> Bool[Array, "slots beams length"]:
    """Which written tokens came after the same `size - 1` tokens that the hypothesis now ends with."""
    tokens, position = slots.live.tokens, slots.position[:, None, None]
    places = jnp.arange(tokens.shape[-1])
    matches = (places >= size - 1) & (places < position)
    for back in range(1, size):
        latest = jnp.take_along_axis(tokens, jnp.maximum(position - back, 0), axis=-1)
        matches = matches & (jnp.roll(tokens, back, axis=-1) == latest)
    return matches


def _set(logits: Logits, tokens: Array, chosen: Array, values: Array | float) -> Logits:
    return logits.at[places_of(jnp.where(chosen, tokens, len(logits)))].set(values, mode="drop")

"""Beam search (paper §6.1)."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.decoding.rules import apply_rules
from transformer.decoding.selection import Logits, normalisers, places_of, top_tokens
from transformer.decoding.state import Finished, Search, Slots, extended

Tree = TypeVar("Tree")


def beam_step(search: Search, slots: Slots, logits: Logits) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Extend every beam by one token. Also returns which old beam each new one continues."""
    beams = search.beam
    normaliser = normalisers(logits, beams)
    ruled = apply_rules(search, slots, logits, zero=normaliser)
    # A beam has one way to end, so its best `beams + 1` tokens hold all that can go on.
    values, tokens = top_tokens(ruled, beams, beams + 1)
    unpenalised = values if search.repetition_penalty == 1 else logits[places_of(tokens)]
    scores, log_probs = values - normaliser[..., None], unpenalised - normaliser[..., None]

    # Twice the beam's width, since up to half of them may end here.
    count = len(tokens)
    best = jax.lax.top_k((slots.live.score[..., None] + scores).reshape(count, -1), 2 * beams)[1]
    parents = best // tokens.shape[-1]
    tokens, log_probs, scores = _take([each.reshape(count, -1) for each in (tokens, log_probs, scores)], best)
    candidates = extended(search, _take(slots.live, parents), slots.position, tokens, log_probs, scores)

    position = slots.position + 1
    at_cap = position >= slots.cap
    stops = tokens == search.end_id
    ends = (stops | at_cap[:, None]) & (jnp.arange(2 * beams) < beams) & (candidates.score > -jnp.inf)
    length = jnp.broadcast_to(position[:, None], ends.shape)
    rank = jnp.where(ends, search.normalised(candidates.score, length), -jnp.inf)
    ended = Finished(candidates.tokens, length, candidates.log_prob, rank)
    pooled = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), slots.finished, ended)
    finished = _take(pooled, jax.lax.top_k(pooled.rank, search.n_best)[1])

    score, going_on = jax.lax.top_k(jnp.where(stops, -jnp.inf, candidates.score), beams)
    live = _take(candidates, going_on)._replace(score=score)
    slots = slots._replace(
        position=position,
        live=live,
        finished=finished,
        finished_count=slots.finished_count + ends.sum(axis=1),
    )
    return slots._replace(running=~at_cap & _worth_going_on(search, slots)), _take(parents, going_on)


def _worth_going_on(search: Search, slots: Slots) -> Bool[Array, " slots"]:
    best = slots.live.score[:, 0]
    if search.stopping == "finished":
        return (slots.finished_count < search.beam) & (best > -jnp.inf)
    # A score can only fall, so none can rank above the best live one at the most favoured length.
    bound = search.normalised(best, slots.cap if search.alpha > 0 else slots.position + 1)
    return bound > slots.finished.rank[:, -1]


def _take(tree: Tree, hypotheses: Int[Array, "slots chosen"]) -> Tree:
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(hypotheses))[:, None], hypotheses], tree)

"""Beam search (paper §6.1), and its constrained form."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import Prediction
from transformer.search.constraints import advance_constraints, constraints_met, meets_all, wanted_tokens
from transformer.search.logits_processors import (
    Choices,
    best_and_wanted,
    best_choices,
    next_token_processors,
    with_forced_end,
    with_free_start,
)
from transformer.search.state import Live, SearchConfig, Slots, SlotSettings, extended, ranked, taken, with_ended

FREE_CHOICES, WANTED_CHOICES = 4, 3  # For each beam.
# What a constraint may be worth, in log-probability. The last keeps the hypothesis that has met the most.
WORTHS = np.array([0, 2, 4, 7, 11, 16, 24, 40, 1000], np.float32)
TACKED_ON = 10.0  # The cost of going on where the model would have ended.
_FAR = 1e4


# Beam search (paper §6.1).


def beam_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Extend every beam by one token. Also returns which old beam each new one continues."""
    beams, count = search.beam, len(slots.running)
    # A beam has one way to end, so its best `beams + 1` tokens hold all that can go on.
    choices = best_choices(search, next_token_processors(search, settings, slots), prediction, beams + 1)
    choices = with_forced_end(search, settings, slots, with_free_start(settings, slots, choices))

    # Twice the beam's width, since up to half of them may end here.
    best = jax.lax.top_k((slots.live.score[..., None] + choices.scores).reshape(count, -1), 2 * beams)[1]
    parents = best // choices.tokens.shape[-1]
    tokens, log_probs, scores = taken([each.reshape(count, -1) for each in choices], best)
    candidates = extended(search, taken(slots.live, parents), slots.position, tokens, log_probs, scores)

    position = slots.position + 1
    at_cap = position >= settings.cap
    stops = tokens == search.special.end
    ends = (stops | at_cap[:, None]) & (jnp.arange(2 * beams) < beams) & (candidates.score > -jnp.inf)
    score, going_on = jax.lax.top_k(jnp.where(stops, -jnp.inf, candidates.score), beams)
    live = taken(candidates, going_on)._replace(score=score)
    slots = with_ended(search, settings, slots._replace(position=position, live=live), candidates, tokens, ends)
    return slots._replace(running=~at_cap & _worth_going_on(search, settings, slots)), taken(parents, going_on)


def _worth_going_on(search: SearchConfig, settings: SlotSettings, slots: Slots) -> Bool[Array, " slots"]:
    best = slots.live.score[:, :1]
    too_few = (slots.finished_count < search.beam) & (best[:, 0] > -jnp.inf)
    # A score can only fall, so none can rank above the best live one at the most favoured length.
    favoured = jnp.where(settings.alpha > 0, settings.cap, slots.position + 1)
    to_beat = taken(slots.finished.rank, settings.n_best[:, None] - 1)
    could_win = (ranked(settings, best, favoured[:, None]) > to_beat)[:, 0]
    # transformers' guess: a beam that would rank below all the finished ones if it ended now won't catch up.
    promising = ranked(settings, best, slots.position[:, None])[:, 0] > slots.finished.rank[:, -1]
    return could_win & (settings.stops_at_bound | too_few | (settings.stops_by_heuristic & promising))


# Beam search for outputs that must hold some phrases.
# As in Post and Vilar (2018) and Hu and others (2019), hypotheses compete only with those that have met as many
# constraints: their bank. So one that has paid for a phrase isn't pushed out by those that have yet to.


def constrained_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Like `beam_step`. Only a hypothesis that has met all its constraints can end."""
    phrases, count = settings.phrases, len(slots.running)
    assert phrases is not None and slots.live.progress is not None and search.word_edges is not None
    choices = with_forced_end(search, settings, slots, _choices(search, settings, slots, prediction))
    parents = jnp.broadcast_to(np.arange(search.beam).repeat(choices.tokens.shape[-1]), (count, choices.tokens[0].size))
    tokens, log_probs, scores = (each.reshape(count, -1) for each in choices)

    edges = jnp.asarray(np.frombuffer(search.word_edges, np.uint8))
    progress, breaks = advance_constraints(phrases, edges, taken(slots.live.progress, parents), tokens)
    totals = jnp.where(breaks, -jnp.inf, taken(slots.live.score, parents) + scores)
    position = slots.position + 1
    at_cap, stops = position >= settings.cap, tokens == search.special.end

    def candidates(chosen: Array, score: Array) -> tuple[Live, Array, Array]:
        parent, token, log_prob, own = taken((parents, tokens, log_probs, progress), chosen)
        live = extended(search, taken(slots.live, parent), slots.position, token, log_prob, log_prob)
        return live._replace(score=taken(score, chosen), progress=own), token, parent

    ending = jnp.where((stops | at_cap[:, None]) & meets_all(phrases, progress), totals, -jnp.inf)
    ended, last_tokens, _ = candidates(jax.lax.top_k(ending, search.beam)[1], ending)
    going_on = jnp.where(stops, -jnp.inf, totals)
    live, _, parents = candidates(_allotted(going_on, constraints_met(phrases, progress), search.beam), going_on)
    slots = with_ended(
        search, settings, slots._replace(position=position, live=live), ended, last_tokens, ended.score > -jnp.inf
    )

    # A hypothesis that would rank below the best finished one, even if it could end now, is unlikely to catch up.
    promising = ranked(settings, live.score.max(axis=1, keepdims=True), position[:, None]) > slots.finished.rank[:, :1]
    return slots._replace(running=~at_cap & promising[:, 0]), parents


def _choices(search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction) -> Choices:
    """Each beam's likeliest tokens, and the likeliest of those that bring a constraint nearer."""
    phrases, progress = settings.phrases, slots.live.progress
    assert phrases is not None and progress is not None
    rules = next_token_processors(search, settings, slots)
    free, wanted = best_and_wanted(search, rules, prediction, FREE_CHOICES, wanted_tokens(phrases, progress))
    is_free_too = (wanted.tokens[..., None] == free.tokens[:, :, None]).any(axis=-1)
    wanted = wanted._replace(scores=jnp.where(is_free_too, -jnp.inf, wanted.scores))
    # A phrase that is under way comes first.
    best = jax.lax.top_k(wanted.scores + _FAR * (progress.matched > 0), WANTED_CHOICES)[1]
    wanted = jax.tree.map(lambda each: jnp.take_along_axis(each, best, axis=-1), wanted)
    choices = with_free_start(settings, slots, jax.tree.map(lambda *both: jnp.concatenate(both, -1), free, wanted))
    would_end = free.tokens[..., :1] == search.special.end
    tacks_on = would_end & ~meets_all(phrases, progress)[..., None]
    return choices._replace(scores=choices.scores - TACKED_ON * tacks_on)


def _allotted(
    scores: Float[Array, "slots candidates"], banks: Float[Array, "slots candidates"], beams: int
) -> Int[Array, "slots beams"]:
    """Each bank's best, then each one's second best, and so on.

    There may be more banks than beams. Those go first that would be the best of all at some worth of a constraint.
    """
    ahead = (banks[:, None] == banks[..., None]) & (scores[:, None] > scores[..., None])
    values = scores[:, None] + WORTHS[:, None] * banks[:, None]
    shortfall = (values.max(axis=-1, keepdims=True) - values).min(axis=1)
    priority = -(_FAR * ahead.sum(axis=-1) + jnp.minimum(shortfall, _FAR - 1))
    return jax.lax.top_k(jnp.where(jnp.isneginf(scores), -jnp.inf, priority), beams)[1]

"""Beam search for outputs that must hold some phrases.

As in Post and Vilar (2018) and Hu and others (2019), hypotheses compete only with those that have met as many
constraints: their bank. So one that has paid for a phrase isn't pushed out by those that have yet to.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.decoding.search.constraints import advanced, constraints_met, meets_all, wanted_tokens
from transformer.decoding.search.rules import Choices, best_and_wanted, next_rules, with_forced_end, with_free_start
from transformer.decoding.search.settings import Search, Settings
from transformer.decoding.search.state import Live, Slots, extended, ranked, taken, with_ended
from transformer.kernels.prediction import Prediction

FREE_CHOICES, WANTED_CHOICES = 4, 3  # For each beam.
# What a constraint may be worth, in log-probability. The last keeps the hypothesis that has met the most.
WORTHS = np.array([0, 2, 4, 7, 11, 16, 24, 40, 1000], np.float32)
TACKED_ON = 10.0  # The cost of going on where the model would have ended.
_FAR = 1e4


def constrained_step(
    search: Search, settings: Settings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Like `beam_step`. Only a hypothesis that has met all its constraints can end."""
    phrases, count = settings.phrases, len(slots.running)
    assert phrases is not None and slots.live.progress is not None and search.word_edges is not None
    choices = with_forced_end(search, settings, slots, _choices(search, settings, slots, prediction))
    parents = jnp.broadcast_to(np.arange(search.beam).repeat(choices.tokens.shape[-1]), (count, choices.tokens[0].size))
    tokens, log_probs, scores = (each.reshape(count, -1) for each in choices)

    edges = jnp.asarray(np.frombuffer(search.word_edges, np.uint8))
    progress, breaks = advanced(phrases, edges, taken(slots.live.progress, parents), tokens)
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


def _choices(search: Search, settings: Settings, slots: Slots, prediction: Prediction) -> Choices:
    """Each beam's likeliest tokens, and the likeliest of those that bring a constraint nearer."""
    phrases, progress = settings.phrases, slots.live.progress
    assert phrases is not None and progress is not None
    rules = next_rules(search, settings, slots)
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

"""Beam search (paper §6.1)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.decoding.search.rules import best_choices, next_rules, with_forced_end, with_free_start
from transformer.decoding.search.settings import Search, Settings
from transformer.decoding.search.state import Slots, extended, ranked, taken, with_ended
from transformer.kernels.prediction import Prediction


def beam_step(
    search: Search, settings: Settings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Extend every beam by one token. Also returns which old beam each new one continues."""
    beams, count = search.beam, len(slots.running)
    # A beam has one way to end, so its best `beams + 1` tokens hold all that can go on.
    choices = best_choices(search, next_rules(search, settings, slots), prediction, beams + 1)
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


def _worth_going_on(search: Search, settings: Settings, slots: Slots) -> Bool[Array, " slots"]:
    best = slots.live.score[:, :1]
    too_few = (slots.finished_count < search.beam) & (best[:, 0] > -jnp.inf)
    # A score can only fall, so none can rank above the best live one at the most favoured length.
    favoured = jnp.where(settings.alpha > 0, settings.cap, slots.position + 1)
    to_beat = taken(slots.finished.rank, settings.n_best[:, None] - 1)
    could_win = (ranked(settings, best, favoured[:, None]) > to_beat)[:, 0]
    # transformers' guess: a beam that would rank below all the finished ones if it ended now won't catch up.
    promising = ranked(settings, best, slots.position[:, None])[:, 0] > slots.finished.rank[:, -1]
    return could_win & (settings.stops_at_bound | too_few | (settings.stops_by_heuristic & promising))

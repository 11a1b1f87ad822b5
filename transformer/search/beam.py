"""Beam search (paper §6.1), and constrained beam search for outputs that must contain given phrases."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import Prediction
from transformer.search.constraints import advance_constraints, advancing_tokens, constraints_met, meets_all
from transformer.search.logits_processors import (
    Choices,
    best_and_advancing,
    best_choices,
    force_end,
    next_token_processors,
    zero_free_scores,
)
from transformer.search.state import (
    LiveBeams,
    SearchConfig,
    Slots,
    SlotSettings,
    append_tokens,
    apply_length_penalty,
    gather_beams,
    update_finished,
)

# Constrained search extends each beam by its likeliest tokens, and by the likeliest that advance a constraint.
TOP_CHOICES, ADVANCING_CHOICES = 4, 3
# Rewards to try for each constraint met, in log-probability. The last keeps the hypothesis that has met the most.
CONSTRAINT_REWARDS = np.array([0, 2, 4, 7, 11, 16, 24, 40, 1000], np.float32)
OVERRUN_PENALTY = 10.0  # The cost of continuing for a constraint's sake where the model would have ended.
_LARGE = 1e4  # Outweighs any difference between scores.


def beam_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Extend every beam by one token. Also returns which old beam each new one continues."""
    beams, count = search.beam, len(slots.running)
    # Only one token ends a beam, so its best `beams + 1` tokens include every continuation that can survive.
    choices = best_choices(search, next_token_processors(search, settings, slots), prediction, beams + 1)
    choices = force_end(search, settings, slots, zero_free_scores(settings, slots, choices))

    # Take twice as many candidates as beams, since up to half of them may end here.
    best = jax.lax.top_k((slots.live.score[..., None] + choices.scores).reshape(count, -1), 2 * beams)[1]
    parents = best // choices.tokens.shape[-1]
    tokens, log_probs, scores = gather_beams([each.reshape(count, -1) for each in choices], best)
    candidates = append_tokens(search, gather_beams(slots.live, parents), slots.position, tokens, log_probs, scores)

    position = slots.position + 1
    at_cap = position >= settings.max_new_tokens
    stops = tokens == search.special.end
    ends = (stops | at_cap[:, None]) & (jnp.arange(2 * beams) < beams) & (candidates.score > -jnp.inf)
    score, continuing = jax.lax.top_k(jnp.where(stops, -jnp.inf, candidates.score), beams)
    live = gather_beams(candidates, continuing)._replace(score=score)
    slots = update_finished(search, settings, slots._replace(position=position, live=live), candidates, tokens, ends)
    running = ~at_cap & _should_continue(search, settings, slots)
    return slots._replace(running=running), gather_beams(parents, continuing)


def _should_continue(search: SearchConfig, settings: SlotSettings, slots: Slots) -> Bool[Array, " slots"]:
    best = slots.live.score[:, :1]
    too_few = (slots.finished_count < search.beam) & (best[:, 0] > -jnp.inf)
    # Scores only fall, so an upper bound is the best live score at the length that the penalty favours most.
    best_length = jnp.where(settings.alpha > 0, settings.max_new_tokens, slots.position + 1)
    to_beat = gather_beams(slots.finished.rank, settings.n_best[:, None] - 1)
    could_win = (apply_length_penalty(settings, best, best_length[:, None]) > to_beat)[:, 0]
    # transformers' heuristic: a beam that would rank below all the finished ones if it ended now won't catch up.
    promising = apply_length_penalty(settings, best, slots.position[:, None])[:, 0] > slots.finished.rank[:, -1]
    return could_win & (settings.stops_at_bound | too_few | (settings.stops_by_heuristic & promising))


def constrained_step(
    search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots beams"]]:
    """Like `beam_step`, but only a hypothesis that has met all its constraints can end.

    As in Post and Vilar (2018) and Hu et al. (2019), hypotheses compete only within their bank: with those that have
    met as many constraints. So one that has paid for a phrase isn't pushed out by those that haven't yet.
    """
    phrases, count = settings.phrases, len(slots.running)
    assert phrases is not None and slots.live.constraint_state is not None and search.word_edges is not None
    choices = force_end(search, settings, slots, _constrained_choices(search, settings, slots, prediction))
    parents = jnp.broadcast_to(np.arange(search.beam).repeat(choices.tokens.shape[-1]), (count, choices.tokens[0].size))
    tokens, log_probs, scores = (each.reshape(count, -1) for each in choices)

    edges = jnp.asarray(np.frombuffer(search.word_edges, np.uint8))
    state, violates = advance_constraints(phrases, edges, gather_beams(slots.live.constraint_state, parents), tokens)
    totals = jnp.where(violates, -jnp.inf, gather_beams(slots.live.score, parents) + scores)
    position = slots.position + 1
    at_cap, stops = position >= settings.max_new_tokens, tokens == search.special.end

    def candidates(indices: Array, score: Array) -> tuple[LiveBeams, Array, Array]:
        parent, token, log_prob, new_state = gather_beams((parents, tokens, log_probs, state), indices)
        live = append_tokens(search, gather_beams(slots.live, parent), slots.position, token, log_prob, log_prob)
        return live._replace(score=gather_beams(score, indices), constraint_state=new_state), token, parent

    ending = jnp.where((stops | at_cap[:, None]) & meets_all(phrases, state), totals, -jnp.inf)
    ended, last_tokens, _ = candidates(jax.lax.top_k(ending, search.beam)[1], ending)
    continuing = jnp.where(stops, -jnp.inf, totals)
    live, _, parents = candidates(_allocate_beams(continuing, constraints_met(phrases, state), search.beam), continuing)
    slots = update_finished(
        search, settings, slots._replace(position=position, live=live), ended, last_tokens, ended.score > -jnp.inf
    )

    # A hypothesis that would rank below the best finished one, even if it could end now, is unlikely to catch up.
    best_rank = apply_length_penalty(settings, live.score.max(axis=1, keepdims=True), position[:, None])
    promising = best_rank > slots.finished.rank[:, :1]
    return slots._replace(running=~at_cap & promising[:, 0]), parents


def _constrained_choices(search: SearchConfig, settings: SlotSettings, slots: Slots, prediction: Prediction) -> Choices:
    """Return each beam's likeliest tokens, and the likeliest of those that advance a constraint."""
    phrases, state = settings.phrases, slots.live.constraint_state
    assert phrases is not None and state is not None
    processors = next_token_processors(search, settings, slots)
    top, advancing = best_and_advancing(search, processors, prediction, TOP_CHOICES, advancing_tokens(phrases, state))
    is_duplicate = (advancing.tokens[..., None] == top.tokens[:, :, None]).any(axis=-1)
    advancing = advancing._replace(scores=jnp.where(is_duplicate, -jnp.inf, advancing.scores))
    # A phrase that is under way comes first.
    best = jax.lax.top_k(advancing.scores + _LARGE * (state.matched > 0), ADVANCING_CHOICES)[1]
    advancing = jax.tree.map(lambda each: jnp.take_along_axis(each, best, axis=-1), advancing)
    choices = zero_free_scores(settings, slots, jax.tree.map(lambda *both: jnp.concatenate(both, -1), top, advancing))
    would_end = top.tokens[..., :1] == search.special.end
    overruns = would_end & ~meets_all(phrases, state)[..., None]
    return choices._replace(scores=choices.scores - OVERRUN_PENALTY * overruns)


def _allocate_beams(
    scores: Float[Array, "slots candidates"], banks: Float[Array, "slots candidates"], beams: int
) -> Int[Array, "slots beams"]:
    """Choose each bank's best candidate, then each bank's second best, and so on.

    There may be more banks than beams. A candidate goes first if it would be the best of all under some reward.
    """
    ahead = (banks[:, None] == banks[..., None]) & (scores[:, None] > scores[..., None])
    values = scores[:, None] + CONSTRAINT_REWARDS[:, None] * banks[:, None]
    shortfall = (values.max(axis=-1, keepdims=True) - values).min(axis=1)
    priority = -(_LARGE * ahead.sum(axis=-1) + jnp.minimum(shortfall, _LARGE - 1))
    return jax.lax.top_k(jnp.where(jnp.isneginf(scores), -jnp.inf, priority), beams)[1]

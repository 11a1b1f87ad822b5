"""Greedy decoding and sampling: one hypothesis for each sentence."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer.decoding.search.rules import Choices, best_choices, next_rules, with_forced_end
from transformer.decoding.search.sampling import drawn_choice
from transformer.decoding.search.settings import Search, Settings
from transformer.decoding.search.state import Finished, Slots, extended, ranked
from transformer.kernels.prediction import NO_TOKEN, Prediction


def greedy_step(
    search: Search, settings: Settings, slots: Slots, prediction: Prediction
) -> tuple[Slots, Int[Array, "slots 1"]]:
    """Write one token in each slot. Like `beam_step`, it also returns the parents, which here never change."""
    rules, end = next_rules(search, settings, slots), search.special.end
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

"""The decoding loop. It knows a model only as two functions, so a table can stand in for one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer.decoding.beam import beam_step
from transformer.decoding.greedy import greedy_step
from transformer.decoding.state import Search, Slots, last_tokens, where_slots


class Stepper(NamedTuple):
    # (cache, tokens, positions, running) → (logits with the vocabulary first, cache, which slots were served)
    step: Callable[[Any, Array, Array, Array], tuple[Array, Any, Array]]
    # (cache, each beam's parent, running) → cache
    follow: Callable[[Any, Array, Array], Any]


def run_scans(
    search: Search, model: Stepper, slots: Slots, cache: Any, steps: int, scans: Array | int
) -> tuple[Slots, Any, Array]:
    """Run up to `scans` scans of `steps` steps, and stop early when no slot can go on.

    Also says whether the last step served any slot. If not, those still running are waiting for pages.
    """
    choose = beam_step if search.beam > 1 else greedy_step

    def step(carry: tuple[Slots, Any], _: None) -> tuple[tuple[Slots, Any], Array]:
        slots, cache = carry
        logits, cache, served = model.step(cache, last_tokens(search, slots), slots.position, slots.running)
        stepped, parents = choose(search, slots, logits)
        slots = where_slots(served, stepped, slots)
        parents = jnp.where(served[:, None], parents, jnp.arange(search.beam))
        return (slots, model.follow(cache, parents, slots.running)), served.any()

    def unfinished(state: tuple) -> Array:
        done, slots, _, moving = state
        return (done < scans) & slots.running.any() & moving

    def scan(state: tuple) -> tuple:
        done, slots, cache, _ = state
        (slots, cache), moved = jax.lax.scan(step, (slots, cache), length=steps)
        return done + 1, slots, cache, moved[-1]

    return jax.lax.while_loop(unfinished, scan, (0, slots, cache, jnp.array(True)))[1:]

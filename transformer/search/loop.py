"""The decoding loop. It knows a model only as two functions, so tests can use a table of logits instead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.kernels.logits import Prediction
from transformer.search.beam import beam_step, constrained_step
from transformer.search.greedy import greedy_step
from transformer.search.state import SearchConfig, Slots, SlotSettings, last_tokens, where_slots


class DecoderFunctions(NamedTuple):
    # (cache, each beam's last token, each slot's position, which beams are live) → (prediction, cache)
    step: Callable[[Any, Array, Array, Array], tuple[Prediction, Any]]
    # (cache, each beam's parent) → cache
    reorder_cache: Callable[[Any, Array], Any]
    # (which slots are active) → whether to go on. A device with a shard of the weights must, while any other does.
    must_step: Callable[[Array], Array] = jnp.any


def run_scans(
    search: SearchConfig,
    settings: SlotSettings,
    model: DecoderFunctions,
    slots: Slots,
    cache: Any,
    room: Int[Array, " slots"],
    steps: int,
    scans: Array | int,
) -> tuple[Slots, Any]:
    """Run up to `scans` scans of `steps` steps. A slot pauses at `room` tokens, where its cache pages end."""
    search_step = constrained_step if search.is_constrained else beam_step if search.beam > 1 else greedy_step

    def is_active(slots: Slots) -> Bool[Array, " slots"]:
        return slots.running & (slots.position < room)

    def step(carry: tuple[Slots, Any], _: None) -> tuple[tuple[Slots, Any], None]:
        slots, cache = carry
        active = is_active(slots)
        # At the first step, and where the logits processors leave few tokens, some beams are empty.
        live = active[:, None] & ~jnp.isneginf(slots.live.score)
        prediction, cache = model.step(cache, last_tokens(search, slots), slots.position, live)
        stepped, parents = search_step(search, settings, slots, prediction)
        parents = jnp.where(active[:, None], parents, jnp.arange(search.beam))
        return (where_slots(active, stepped, slots), model.reorder_cache(cache, parents)), None

    def unfinished(state: tuple[Array, Slots, Any]) -> Array:
        done, slots, _ = state
        return (done < scans) & model.must_step(is_active(slots))

    def scan(state: tuple[Array, Slots, Any]) -> tuple[Array, Slots, Any]:
        done, slots, cache = state
        return done + 1, *jax.lax.scan(step, (slots, cache), length=steps)[0]

    return jax.lax.while_loop(unfinished, scan, (jnp.int32(0), slots, cache))[1:]

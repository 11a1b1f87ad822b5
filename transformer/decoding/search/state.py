"""The state of the slots that a search works on."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.decoding.search.constraints import Progress, no_progress
from transformer.decoding.search.settings import Search, Settings
from transformer.kernels.prediction import NO_TOKEN

Tree = TypeVar("Tree")


class Live(NamedTuple):
    """The hypotheses that are still being written."""

    tokens: Int[Array, "slots beams length"]
    log_prob: Float[Array, "slots beams"]  # By the model.
    score: Float[Array, "slots beams"]  # The same, after the rules.
    has_text: Bool[Array, "slots beams"]
    distinct: Int[Array, "slots beams length"] | None  # For the repetition penalty: each written token, once.
    progress: Progress | None  # With its constraints.


class Finished(NamedTuple):
    """The best hypotheses that have ended, best first. An unused place has a rank of -inf."""

    tokens: Int[Array, "slots kept length"]
    length: Int[Array, "slots kept"]
    log_prob: Float[Array, "slots kept"]
    rank: Float[Array, "slots kept"]


class Slots(NamedTuple):
    """Each slot works on one sentence, at its own position."""

    running: Bool[Array, " slots"]
    position: Int[Array, " slots"]  # The number of tokens written.
    live: Live
    finished: Finished
    finished_count: Int[Array, " slots"]


def new_slots(search: Search, count: int, length: int) -> Slots:
    """Slots at the start of a search, as numpy arrays."""
    beams, kept = (count, search.beam), (count, search.kept)

    def filled(shape: tuple[int, ...], value: Any = 0, dtype: type = np.int32) -> Any:
        return np.full(shape, value, dtype)

    # The beams begin alike, so only one may count.
    scores = filled(beams, [0] + [-np.inf] * (search.beam - 1), np.float32)
    distinct = filled((*beams, length), NO_TOKEN) if search.penalises_repeats else None
    progress = no_progress(*beams) if search.is_constrained else None
    live = Live(filled((*beams, length)), scores, scores, filled(beams, False, bool), distinct, progress)
    nothing = filled(kept, -np.inf, np.float32)
    finished = Finished(filled((*kept, length)), filled(kept), nothing, nothing)
    return Slots(filled((count,), True, bool), filled((count,)), live, finished, filled((count,)))


def where_slots(chosen: Bool[Array, " slots"], new: Slots, old: Slots) -> Slots:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def last_tokens(search: Search, slots: Slots) -> Int[Array, "slots beams"]:
    position = slots.position[:, None]
    written = jnp.take_along_axis(slots.live.tokens, jnp.maximum(position - 1, 0)[..., None], axis=2)[..., 0]
    return jnp.where(position == 0, search.special.start, written)


def extended(search: Search, live: Live, position: Array, tokens: Array, log_probs: Array, scores: Array) -> Live:
    """Each hypothesis with one more token."""
    here = jnp.arange(live.tokens.shape[-1]) == position[:, None, None]
    token = tokens[..., None]
    # With NO_TOKEN, since an empty constant crashes the compiler of jax 0.11.2.
    blank = (token == np.array((NO_TOKEN, *search.special.blank), np.int32)).any(axis=-1)
    distinct = live.distinct
    if distinct is not None:
        distinct = jnp.where(here & (distinct != token).all(axis=-1, keepdims=True), token, distinct)
    written = jnp.where(here, token, live.tokens)
    return Live(
        written, live.log_prob + log_probs, live.score + scores, live.has_text | ~blank, distinct, live.progress
    )


def with_ended(
    search: Search, settings: Settings, slots: Slots, candidates: Live, last_tokens: Array, ends: Array
) -> Slots:
    """With the best of the finished hypotheses and of the candidates that end at the slot's position."""
    length = jnp.broadcast_to(slots.position[:, None], ends.shape)
    rank = jnp.where(ends, ranked(settings, candidates.score, length), -jnp.inf)
    ended = Finished(candidates.tokens, length - (last_tokens == NO_TOKEN), candidates.log_prob, rank)
    pooled = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), slots.finished, ended)
    finished = taken(pooled, jax.lax.top_k(pooled.rank, search.kept)[1])
    return slots._replace(finished=finished, finished_count=slots.finished_count + ends.sum(axis=1))


def taken(tree: Tree, hypotheses: Int[Array, "slots chosen"]) -> Tree:
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(hypotheses))[:, None], hypotheses], tree)


def ranked(settings: Settings, score: Float[Array, "slots count"], length: Int[Array, "slots count"]) -> Array:
    """What finished hypotheses are compared by. The paper's length penalty is that of Wu et al. 2016."""
    penalty = jnp.where(settings.papers_penalty[:, None], (5 + length) / 6, length)
    return score / penalty ** settings.alpha[:, None]

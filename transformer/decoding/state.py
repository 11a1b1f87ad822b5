"""What a search is asked to do, and the state of the slots that it works on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32


@dataclass(frozen=True)
class Search:
    """Fixed at compile time. DecodeOptions explains the fields that it shares."""

    start_id: int
    end_id: int
    beam: int = 1
    n_best: int = 1
    alpha: float = 0.6
    length_penalty: str = "paper"
    stopping: str = "bound"
    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_length: int = 0
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    forced_ids: tuple[int, ...] = ()
    banned_ids: tuple[int, ...] = ()
    blank_ids: tuple[int, ...] = ()  # If there are any, every output must hold some other token.

    def normalised(self, score: Array, length: Array) -> Array:
        """What finished hypotheses are ranked by. The paper's penalty is that of Wu et al. 2016."""
        return score / ((5 + length) / 6 if self.length_penalty == "paper" else length) ** self.alpha


class Live(NamedTuple):
    tokens: Int[Array, "slots beams length"]
    log_prob: Float[Array, "slots beams"]  # By the model.
    score: Float[Array, "slots beams"]  # The same, after the logit rules.
    has_text: Bool[Array, "slots beams"]


class Finished(NamedTuple):
    """The best hypotheses that have ended, best first. An unused place has a rank of -inf."""

    tokens: Int[Array, "slots n_best length"]
    length: Int[Array, "slots n_best"]
    log_prob: Float[Array, "slots n_best"]
    rank: Float[Array, "slots n_best"]


class Slots(NamedTuple):
    """Each slot works on one sentence, at its own position."""

    running: Bool[Array, " slots"]
    position: Int[Array, " slots"]  # The number of tokens written.
    cap: Int[Array, " slots"]
    key: UInt32[Array, "slots 2"]
    live: Live
    finished: Finished
    finished_count: Int[Array, " slots"]


def new_slots(search: Search, cap: Any, key: Any, length: int) -> Slots:
    """Slots at the start of a search. One whose cap is 0 stays idle."""
    count = len(cap)
    beams, best = (count, search.beam), (count, search.n_best)

    def filled(shape: tuple[int, ...], value: Any = 0, dtype: type = np.int32) -> Any:
        return np.full(shape, value, dtype)

    # The beams begin alike, so only one may count.
    scores = filled(beams, [0] + [-np.inf] * (search.beam - 1), np.float32)
    live = Live(filled((*beams, length)), scores, scores, filled(beams, False, bool))
    nothing = filled(best, -np.inf, np.float32)
    finished = Finished(filled((*best, length)), filled(best), nothing, nothing)
    return Slots(cap > 0, filled((count,)), cap, key, live, finished, filled((count,)))


def where_slots(chosen: Bool[Array, " slots"], new: Slots, old: Slots) -> Slots:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def last_tokens(search: Search, slots: Slots) -> Int[Array, "slots beams"]:
    position = slots.position[:, None]
    written = jnp.take_along_axis(slots.live.tokens, jnp.maximum(position - 1, 0)[..., None], axis=2)[..., 0]
    return jnp.where(position == 0, search.start_id, written)


def extended(search: Search, live: Live, position: Array, tokens: Array, log_probs: Array, scores: Array) -> Live:
    """Each hypothesis with one more token."""
    here = jnp.arange(live.tokens.shape[-1]) == position[:, None, None]
    # With -1, since an empty constant crashes the compiler of jax 0.11.2.
    blank = (tokens[..., None] == np.array((-1, *search.blank_ids), np.int32)).any(axis=-1)
    written = jnp.where(here, tokens[..., None], live.tokens)
    return Live(written, live.log_prob + log_probs, live.score + scores, live.has_text | ~blank)

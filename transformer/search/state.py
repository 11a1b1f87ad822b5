"""A search's settings, and the state of the slots that it works on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.kernels.logits import NO_TOKEN
from transformer.search.constraints import Constraint, ConstraintState, Phrases, initial_constraint_state, slot_phrases
from transformer.search.options import SearchOptions

TINY = float(np.finfo(np.float32).tiny)  # Anything less would become 0.

Tree = TypeVar("Tree")


# A search's options, in their two parts: the few that are compiled in, and the rest, which are data.


class SpecialTokens(NamedTuple):
    """The tokens that every search with a model treats apart, and how. Usage explains the last two fields."""

    start: int
    end: int
    banned: tuple[int, ...] = ()
    blank: tuple[int, ...] = ()  # If there are any, every output must hold some other token.
    renormalises: bool = False
    forces_end: bool = False


@dataclass(frozen=True)
class SearchConfig:
    """A kind of search: all that changes the compiled program. Sentences of one kind can share a pool."""

    special: SpecialTokens
    beam: int
    kept: int  # Finished hypotheses.
    samples: bool
    has_top_k: bool
    has_top_p: bool
    penalises_repeats: bool
    bans_repeats: bool
    renormalises: bool
    word_edges: bytes | None  # For a search with constraints: whether each token begins, and ends, with a letter.

    @property
    def is_constrained(self) -> bool:
        return self.word_edges is not None

    @classmethod
    def of(cls, options: SearchOptions, special: SpecialTokens, word_edges: bytes | None = None) -> "SearchConfig":
        return cls(
            special,
            options.beam,
            kept=1 if options.n_best == 1 and options.stopping != "heuristic" else options.beam,
            samples=options.sample,
            has_top_k=options.sample and options.top_k > 0,
            has_top_p=options.sample and options.top_p < 1,
            penalises_repeats=options.repetition_penalty != 1,
            bans_repeats=options.no_repeat_ngram > 0,
            renormalises=special.renormalises and options.beam > 1,  # It changes no choice within one hypothesis.
            word_edges=word_edges,
        )


class Sentence(NamedTuple):
    """What a slot is given to do."""

    ids: list[int]
    cap: int  # The most tokens to write.
    forced: tuple[int, ...] = ()  # With which the output begins.
    seed: tuple[int, int] = (0, 0)  # For sampling.
    free: int = 0  # So many of the forced tokens are the model's own, such as a language's. They cost a beam nothing.
    constraints: tuple[Constraint, ...] = ()


class SlotSettings(NamedTuple):
    """Each slot's own. SearchOptions and Sentence explain the fields that they share."""

    cap: Int[Array, " slots"]
    forced: Int[Array, "slots length"]
    seed: UInt32[Array, "slots 2"]
    free: Int[Array, " slots"]
    min_length: Int[Array, " slots"]
    n_best: Int[Array, " slots"]
    alpha: Float[Array, " slots"]
    papers_penalty: Bool[Array, " slots"]
    stops_at_bound: Bool[Array, " slots"]
    stops_by_heuristic: Bool[Array, " slots"]
    temperature: Float[Array, " slots"]
    top_k: Int[Array, " slots"]
    top_p: Float[Array, " slots"]
    no_repeat_ngram: Int[Array, " slots"]
    repetition_penalty: Float[Array, " slots"]
    phrases: Phrases | None


def slot_settings(
    sentences: Sequence[Sentence], options: Sequence[SearchOptions], length: int, constrained: bool = False
) -> SlotSettings:
    """Numpy arrays for a slot for each sentence, with its options, and for outputs of up to `length` tokens."""
    forced: Any = np.full((len(sentences), length), NO_TOKEN, np.int32)
    for row, sentence in enumerate(sentences):
        if sentence.forced:
            forced[row, : len(sentence.forced)] = sentence.forced[:length]

    def array(values: Iterable[Any], dtype: type) -> Any:
        return np.array(list(values), dtype)

    return SlotSettings(
        cap=array((each.cap for each in sentences), np.int32),
        forced=forced,
        seed=array((each.seed for each in sentences), np.uint32),
        free=array((each.free for each in sentences), np.int32),
        min_length=array((each.min_length for each in options), np.int32),
        n_best=array((each.n_best for each in options), np.int32),
        alpha=array((each.alpha for each in options), np.float32),
        papers_penalty=array((each.length_penalty == "paper" for each in options), bool),
        stops_at_bound=array((each.stopping == "bound" for each in options), bool),
        stops_by_heuristic=array((each.stopping == "heuristic" for each in options), bool),
        temperature=array((max(each.temperature, TINY) for each in options), np.float32),
        top_k=array((each.top_k for each in options), np.int32),
        top_p=array((max(each.top_p, TINY) for each in options), np.float32),
        no_repeat_ngram=array((each.no_repeat_ngram for each in options), np.int32),
        repetition_penalty=array((each.repetition_penalty for each in options), np.float32),
        phrases=slot_phrases([each.constraints for each in sentences]) if constrained else None,
    )


# The state of the slots that a search works on.


class Live(NamedTuple):
    """The hypotheses that are still being written."""

    tokens: Int[Array, "slots beams length"]
    log_prob: Float[Array, "slots beams"]  # By the model.
    score: Float[Array, "slots beams"]  # The same, after the rules.
    has_text: Bool[Array, "slots beams"]
    distinct: Int[Array, "slots beams length"] | None  # For the repetition penalty: each written token, once.
    progress: ConstraintState | None  # With its constraints.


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


def new_slots(search: SearchConfig, count: int, length: int) -> Slots:
    """Slots at the start of a search, as numpy arrays."""
    beams, kept = (count, search.beam), (count, search.kept)

    def filled(shape: tuple[int, ...], value: Any = 0, dtype: type = np.int32) -> Any:
        return np.full(shape, value, dtype)

    # The beams begin alike, so only one may count.
    scores = filled(beams, [0] + [-np.inf] * (search.beam - 1), np.float32)
    distinct = filled((*beams, length), NO_TOKEN) if search.penalises_repeats else None
    progress = initial_constraint_state(*beams) if search.is_constrained else None
    live = Live(filled((*beams, length)), scores, scores, filled(beams, False, bool), distinct, progress)
    nothing = filled(kept, -np.inf, np.float32)
    finished = Finished(filled((*kept, length)), filled(kept), nothing, nothing)
    return Slots(filled((count,), True, bool), filled((count,)), live, finished, filled((count,)))


def where_slots(chosen: Bool[Array, " slots"], new: Slots, old: Slots) -> Slots:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def last_tokens(search: SearchConfig, slots: Slots) -> Int[Array, "slots beams"]:
    position = slots.position[:, None]
    written = jnp.take_along_axis(slots.live.tokens, jnp.maximum(position - 1, 0)[..., None], axis=2)[..., 0]
    return jnp.where(position == 0, search.special.start, written)


def extended(search: SearchConfig, live: Live, position: Array, tokens: Array, log_probs: Array, scores: Array) -> Live:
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
    search: SearchConfig, settings: SlotSettings, slots: Slots, candidates: Live, last_tokens: Array, ends: Array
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


def ranked(settings: SlotSettings, score: Float[Array, "slots count"], length: Int[Array, "slots count"]) -> Array:
    """What finished hypotheses are compared by. The paper's length penalty is that of Wu et al. 2016."""
    penalty = jnp.where(settings.papers_penalty[:, None], (5 + length) / 6, length)
    return score / penalty ** settings.alpha[:, None]

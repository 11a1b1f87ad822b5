"""A search's settings, and the state of its slots. A slot is one sentence's place in the decoding batch.

The settings have two parts. SearchConfig holds the few that are compiled into the program. SlotSettings holds the
rest as arrays, so sentences with different options can share a batch.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.data.batching import power_of_two
from transformer.kernels.logits import NO_TOKEN
from transformer.search.constraints import Constraint, ConstraintState, Phrases, initial_constraint_state, slot_phrases
from transformer.search.options import SearchOptions

TINY = float(np.finfo(np.float32).tiny)  # Anything smaller would be flushed to 0.
MIN_FORCED = 16  # Prefixes of up to this many tokens need no program of their own.

Tree = TypeVar("Tree")


class SpecialTokens(NamedTuple):
    """The tokens that a model's searches treat specially. GenerationConfig explains the last two fields."""

    start: int
    end: int
    banned: tuple[int, ...] = ()
    blank: tuple[int, ...] = ()  # Tokens that write no text. If any are listed, every output must hold another token.
    renormalises: bool = False
    forces_end: bool = False


@dataclass(frozen=True)
class SearchConfig:
    """The settings that change the compiled program. Sentences with the same config can share a batch."""

    special: SpecialTokens
    beam: int
    max_finished: int  # How many finished hypotheses each slot keeps.
    do_sample: bool
    has_top_k: bool
    has_top_p: bool
    has_repetition_penalty: bool
    has_no_repeat_ngram: bool
    renormalises: bool
    word_edges: bytes | None  # For a search with constraints: whether each token begins, and ends, with a letter.
    max_forced: int = MIN_FORCED  # The room for each output's prefix.
    keeps_token_log_probs: bool = False

    @property
    def is_constrained(self) -> bool:
        return self.word_edges is not None

    @classmethod
    def of(
        cls, options: SearchOptions, special: SpecialTokens, word_edges: bytes | None = None, forced: int = 0
    ) -> "SearchConfig":
        """`forced` is the length of the longest prefix."""
        return cls(
            special,
            options.beam,
            max_finished=1 if options.n_best == 1 and options.stopping != "heuristic" else options.beam,
            do_sample=options.sample,
            has_top_k=options.sample and options.top_k > 0,
            has_top_p=options.sample and options.top_p < 1,
            has_repetition_penalty=options.repetition_penalty != 1,
            has_no_repeat_ngram=options.no_repeat_ngram > 0,
            renormalises=special.renormalises and options.beam > 1,  # It can't change a greedy choice.
            word_edges=word_edges,
            max_forced=power_of_two(max(forced, MIN_FORCED)),
            keeps_token_log_probs=options.needs_token_log_probs,
        )


class Sentence(NamedTuple):
    """One sentence for a slot to decode."""

    ids: list[int]
    max_new_tokens: int  # The most tokens to generate.
    forced: tuple[int, ...] = ()  # The output's prefix.
    seed: tuple[int, int] = (0, 0)  # For sampling.
    free: int = 0  # How many of the forced tokens the model itself needs, such as a language tag. They add no score.
    constraints: tuple[Constraint, ...] = ()


class SlotSettings(NamedTuple):
    """The settings that may differ between slots. SearchOptions and Sentence explain the fields."""

    max_new_tokens: Int[Array, " slots"]
    forced: Int[Array, "slots max_forced"]
    seed: UInt32[Array, "slots 2"]
    free: Int[Array, " slots"]
    min_length: Int[Array, " slots"]
    n_best: Int[Array, " slots"]
    alpha: Float[Array, " slots"]
    paper_length_penalty: Bool[Array, " slots"]
    stops_at_bound: Bool[Array, " slots"]
    stops_by_heuristic: Bool[Array, " slots"]
    temperature: Float[Array, " slots"]
    top_k: Int[Array, " slots"]
    top_p: Float[Array, " slots"]
    no_repeat_ngram: Int[Array, " slots"]
    repetition_penalty: Float[Array, " slots"]
    phrases: Phrases | None


def slot_settings(
    sentences: Sequence[Sentence], options: SearchOptions, max_forced: int, constrained: bool = False
) -> SlotSettings:
    """Build numpy arrays with one slot for each sentence."""

    def column(name: str) -> list[Any]:
        return list(map(operator.attrgetter(name), sentences))

    def of_distinct(values: Sequence[tuple], convert: Callable[[tuple], tuple], dtype: type) -> Any:
        """Most sentences share these values, and converting a tuple is slow."""
        rows = {value: row for row, value in enumerate(dict.fromkeys(values))}
        table: Any = np.array(list(map(convert, rows)), dtype)
        return table[list(map(rows.__getitem__, values))] if len(rows) > 1 else table.repeat(len(values), axis=0)

    def filled(value: Any, dtype: type) -> Any:
        return np.full(len(sentences), value, dtype)

    return SlotSettings(
        max_new_tokens=filled(column("max_new_tokens"), np.int32),
        forced=of_distinct(column("forced"), lambda ids: (*ids, *[NO_TOKEN] * (max_forced - len(ids))), np.int32),
        seed=of_distinct(column("seed"), tuple, np.uint32),
        free=filled(column("free"), np.int32),
        min_length=filled(options.min_length, np.int32),
        n_best=filled(options.n_best, np.int32),
        alpha=filled(options.alpha, np.float32),
        paper_length_penalty=filled(options.length_penalty == "paper", bool),
        stops_at_bound=filled(options.stopping == "bound", bool),
        stops_by_heuristic=filled(options.stopping == "heuristic", bool),
        temperature=filled(max(options.temperature, TINY), np.float32),
        top_k=filled(options.top_k, np.int32),
        top_p=filled(max(options.top_p, TINY), np.float32),
        no_repeat_ngram=filled(options.no_repeat_ngram, np.int32),
        repetition_penalty=filled(options.repetition_penalty, np.float32),
        phrases=slot_phrases(column("constraints")) if constrained else None,
    )


class LiveBeams(NamedTuple):
    """The hypotheses that haven't ended yet."""

    tokens: Int[Array, "slots beams length"]
    log_prob: Float[Array, "slots beams"]  # According to the model.
    score: Float[Array, "slots beams"]  # The same, after the logits processors.
    has_text: Bool[Array, "slots beams"]
    distinct: Int[Array, "slots beams length"] | None  # For the repetition penalty: each written token, once.
    constraint_state: ConstraintState | None  # Only in a constrained search.
    token_log_probs: Float[Array, "slots beams length"] | None  # Only if the search keeps them.

    def finished(self, length: Array, rank: Array) -> "Finished":
        return Finished(self.tokens, length, self.log_prob, rank, self.token_log_probs)


class Finished(NamedTuple):
    """The best hypotheses that have ended, best first. An unused entry has a rank of -inf."""

    tokens: Int[Array, "slots finished length"]
    length: Int[Array, "slots finished"]
    log_prob: Float[Array, "slots finished"]
    rank: Float[Array, "slots finished"]  # The score after the length penalty.
    token_log_probs: Float[Array, "slots finished length"] | None


class Slots(NamedTuple):
    """Each slot works on one sentence, at its own position."""

    running: Bool[Array, " slots"]
    position: Int[Array, " slots"]  # The number of tokens written.
    live: LiveBeams
    finished: Finished
    finished_count: Int[Array, " slots"]


def new_slots(search: SearchConfig, count: int, length: int) -> Slots:
    """Build the state of `count` slots at the start of a search, as numpy arrays."""
    beams, max_finished = (count, search.beam), (count, search.max_finished)

    def filled(shape: tuple[int, ...], value: Any = 0, dtype: type = np.int32) -> Any:
        return np.full(shape, value, dtype)

    # All beams start out the same, so all but the first are disabled to avoid duplicates.
    scores = filled(beams, [0] + [-np.inf] * (search.beam - 1), np.float32)
    distinct = filled((*beams, length), NO_TOKEN) if search.has_repetition_penalty else None
    constraint_state = initial_constraint_state(*beams) if search.is_constrained else None
    live_log_probs, finished_log_probs = (
        filled((*shape, length), 0, np.float32) if search.keeps_token_log_probs else None
        for shape in (beams, max_finished)
    )
    has_text = filled(beams, False, bool)
    live = LiveBeams(filled((*beams, length)), scores, scores, has_text, distinct, constraint_state, live_log_probs)
    unused = filled(max_finished, -np.inf, np.float32)
    finished = Finished(filled((*max_finished, length)), filled(max_finished), unused, unused, finished_log_probs)
    return Slots(filled((count,), True, bool), filled((count,)), live, finished, filled((count,)))


def where_slots(mask: Bool[Array, " slots"], new: Slots, old: Slots) -> Slots:
    return jax.tree.map(lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def last_tokens(search: SearchConfig, slots: Slots) -> Int[Array, "slots beams"]:
    position = slots.position[:, None]
    written = jnp.take_along_axis(slots.live.tokens, jnp.maximum(position - 1, 0)[..., None], axis=2)[..., 0]
    return jnp.where(position == 0, search.special.start, written)


def append_tokens(
    search: SearchConfig, live: LiveBeams, position: Array, tokens: Array, log_probs: Array, scores: Array
) -> LiveBeams:
    """Add one token to each hypothesis."""
    here = jnp.arange(live.tokens.shape[-1]) == position[:, None, None]
    token = tokens[..., None]
    # NO_TOKEN is included because an empty constant crashes the compiler of jax 0.11.2.
    blank = (token == np.array((NO_TOKEN, *search.special.blank), np.int32)).any(axis=-1)
    distinct = live.distinct
    if distinct is not None:
        distinct = jnp.where(here & (distinct != token).all(axis=-1, keepdims=True), token, distinct)
    if live.token_log_probs is not None:
        live = live._replace(token_log_probs=jnp.where(here, log_probs[..., None], live.token_log_probs))
    return live._replace(
        tokens=jnp.where(here, token, live.tokens),
        log_prob=live.log_prob + log_probs,
        score=live.score + scores,
        has_text=live.has_text | ~blank,
        distinct=distinct,
    )


def update_finished(
    search: SearchConfig, settings: SlotSettings, slots: Slots, candidates: LiveBeams, new_tokens: Array, ends: Array
) -> Slots:
    """Keep the best among the finished hypotheses and the candidates that end at this position."""
    length = jnp.broadcast_to(slots.position[:, None], ends.shape)
    rank = jnp.where(ends, apply_length_penalty(settings, candidates.score, length), -jnp.inf)
    ended = candidates.finished(length - (new_tokens == NO_TOKEN), rank)
    combined = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), slots.finished, ended)
    finished = gather_beams(combined, jax.lax.top_k(combined.rank, search.max_finished)[1])
    return slots._replace(finished=finished, finished_count=slots.finished_count + ends.sum(axis=1))


def gather_beams(tree: Tree, indices: Int[Array, "slots count"]) -> Tree:
    """Select hypotheses from each slot, in every array of the tree."""
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(indices))[:, None], indices], tree)


def apply_length_penalty(
    settings: SlotSettings, score: Float[Array, "slots count"], length: Int[Array, "slots count"]
) -> Array:
    """Turn scores into the ranks that finished hypotheses are compared by. The paper follows Wu et al. (2016)."""
    penalty = jnp.where(settings.paper_length_penalty[:, None], (5 + length) / 6, length)
    return score / penalty ** settings.alpha[:, None]

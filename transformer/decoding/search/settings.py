"""A search's options, in their two parts: the few that are compiled in, and the rest, which are data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.decoding.options import DecodeOptions
from transformer.decoding.search.constraints import Constraint, Phrases, slot_phrases
from transformer.kernels.prediction import NO_TOKEN

TINY = float(np.finfo(np.float32).tiny)  # Anything less would become 0.


class SpecialTokens(NamedTuple):
    """The tokens that every search with a model treats apart, and how. Usage explains the last two fields."""

    start: int
    end: int
    banned: tuple[int, ...] = ()
    blank: tuple[int, ...] = ()  # If there are any, every output must hold some other token.
    renormalises: bool = False
    forces_end: bool = False


@dataclass(frozen=True)
class Search:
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
    def of(cls, options: DecodeOptions, special: SpecialTokens, word_edges: bytes | None = None) -> "Search":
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


class Settings(NamedTuple):
    """Each slot's own. DecodeOptions and Sentence explain the fields that they share."""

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
    sentences: Sequence[Sentence], options: Sequence[DecodeOptions], length: int, constrained: bool = False
) -> Settings:
    """Numpy arrays for a slot for each sentence, with its options, and for outputs of up to `length` tokens."""
    forced: Any = np.full((len(sentences), length), NO_TOKEN, np.int32)
    for row, sentence in enumerate(sentences):
        if sentence.forced:
            forced[row, : len(sentence.forced)] = sentence.forced[:length]

    def array(values: Iterable[Any], dtype: type) -> Any:
        return np.array(list(values), dtype)

    return Settings(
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

"""Phrases that an output must hold, as data, and how far each hypothesis has come with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import NO_TOKEN

# For one sentence. A set of constraints is a number with a bit for each.
MAX_CONSTRAINTS, MAX_SPELLINGS, LONGEST_SPELLING = 16, 32, 24
# What a table of word edges says of each token.
BEGINS_WITH_LETTER, ENDS_WITH_LETTER = 1, 2


class Spelling(NamedTuple):
    """One way to write a phrase in tokens, such as with a space before it."""

    tokens: tuple[int, ...]
    may_follow_letter: bool


class Constraint(NamedTuple):
    """A phrase that must be written. Other constraints are named by their numbers in the sentence."""

    spellings: tuple[Spelling, ...]  # The later ones are left out if a sentence has too many.
    ends_word: bool  # No letter may follow it.
    exact: bool = False  # It may be written only once, and only where the rest allow.
    after: frozenset[int] = frozenset()
    inside: frozenset[int] = frozenset()  # The constraints that must be open. If it is exact, no others may be.
    toggles: frozenset[int] = frozenset()  # Those that it opens or closes.


class Phrases(NamedTuple):
    """The spellings of each slot's constraints. One that isn't in use has a length of 0."""

    tokens: Int[Array, "slots phrases length"]
    length: Int[Array, "slots phrases"]
    constraint: Int[Array, "slots phrases"]
    may_follow_letter: Bool[Array, "slots phrases"]
    ends_word: Bool[Array, "slots phrases"]
    exact: Bool[Array, "slots phrases"]
    after: Int[Array, "slots phrases"]
    inside: Int[Array, "slots phrases"]
    toggles: Int[Array, "slots phrases"]


class ConstraintState(NamedTuple):
    """Of each hypothesis."""

    matched: Int[Array, "slots beams phrases"]  # How many of each phrase's first tokens it ends with.
    met: Int[Array, "slots beams"]
    opened: Int[Array, "slots beams"]
    unconfirmed: Int[Array, "slots beams"]  # Those that were just met, and are only if no letter follows.
    after_letter: Bool[Array, "slots beams"]


def slot_phrases(by_slot: Sequence[Sequence[Constraint]]) -> Phrases:
    """As numpy arrays."""
    shape = len(by_slot), MAX_SPELLINGS
    kinds = np.int32, np.int32, bool, bool, bool, np.int32, np.int32, np.int32
    tokens = np.full((*shape, LONGEST_SPELLING), NO_TOKEN, np.int32)
    arrays: list[Any] = [np.zeros(shape, kind) for kind in kinds]
    for slot, constraints in enumerate(by_slot):
        spelt = [(number, each, spelling) for number, each in enumerate(constraints) for spelling in each.spellings]
        spelt.sort(key=lambda entry: entry[1].spellings.index(entry[2]))
        for phrase, (number, each, (ids, may_follow_letter)) in enumerate(spelt[:MAX_SPELLINGS]):
            tokens[slot, phrase, : len(ids)] = ids
            sets = (sum(1 << member for member in members) for members in (each.after, each.inside, each.toggles))
            entries = len(ids), 1 << number, may_follow_letter, each.ends_word, each.exact, *sets
            for array, entry in zip(arrays, entries, strict=True):
                array[slot, phrase] = entry
    return Phrases._make([tokens, *arrays])


def initial_constraint_state(slots: int, beams: int) -> ConstraintState:
    none = np.zeros((slots, beams), np.int32)
    matched = np.zeros((slots, beams, MAX_SPELLINGS), np.int32)
    return ConstraintState._make([matched, none, none, none, none != 0])


def wanted_tokens(phrases: Phrases, progress: ConstraintState) -> Int[Array, "slots beams phrases"]:
    """The tokens that would bring a constraint nearer."""
    may_go_on = (progress.matched > 0) | _may_begin(phrases, progress)
    return jnp.where(_due(phrases, progress) & may_go_on, _next_tokens(phrases, progress), NO_TOKEN)


def advance_constraints(
    phrases: Phrases, edges: Int[Array, " vocab"], progress: ConstraintState, tokens: Int[Array, "slots beams"]
) -> tuple[ConstraintState, Bool[Array, "slots beams"]]:
    """After one more token, and whether that token breaks a constraint."""
    edge = jnp.where(tokens == NO_TOKEN, 0, edges[tokens])
    undone = jnp.where(edge & BEGINS_WITH_LETTER, progress.unconfirmed, 0)
    progress = progress._replace(met=progress.met & ~undone)

    token = tokens[..., None]
    goes_on = (progress.matched > 0) & (token == _next_tokens(phrases, progress))
    begins = _may_begin(phrases, progress) & (token == phrases.tokens[:, None, :, 0]) & (token != NO_TOKEN)
    matched = jnp.where(goes_on, progress.matched + 1, begins)
    complete = (matched > 0) & (matched == phrases.length[:, None])
    due, exact = _due(phrases, progress), phrases.exact[:, None]
    breaks = (complete & exact & ~due).any(axis=-1) | (undone & _union(phrases.constraint, exact) != 0)

    meets = complete & due
    return ConstraintState(
        jnp.where(complete, 0, matched),
        progress.met | _union(phrases.constraint, meets),
        progress.opened ^ _union(phrases.toggles, meets),
        _union(phrases.constraint, meets & phrases.ends_word[:, None]),
        edge & ENDS_WITH_LETTER != 0,
    ), breaks


def constraints_met(phrases: Phrases, progress: ConstraintState) -> Float[Array, "slots beams"]:
    """How many, counting a share for a phrase that is under way."""
    shares = jnp.where(_due(phrases, progress), progress.matched / jnp.maximum(phrases.length, 1)[:, None], 0)
    return jax.lax.population_count(progress.met) + shares.max(axis=-1)


def meets_all(phrases: Phrases, progress: ConstraintState) -> Bool[Array, "slots beams"]:
    return (phrases.constraint[:, None] & ~progress.met[..., None] == 0).all(axis=-1)


def _due(phrases: Phrases, progress: ConstraintState) -> Bool[Array, "slots beams phrases"]:
    met, opened = progress.met[..., None], progress.opened[..., None]
    in_place = (phrases.after[:, None] & ~met == 0) & (phrases.inside[:, None] == opened)
    is_inside = phrases.inside[:, None] & ~opened == 0
    return (phrases.constraint[:, None] & ~met != 0) & jnp.where(phrases.exact[:, None], in_place, is_inside)


def _may_begin(phrases: Phrases, progress: ConstraintState) -> Bool[Array, "slots beams phrases"]:
    return phrases.may_follow_letter[:, None] | ~progress.after_letter[..., None]


def _next_tokens(phrases: Phrases, progress: ConstraintState) -> Int[Array, "slots beams phrases"]:
    by_beam = jnp.take_along_axis(phrases.tokens, progress.matched.swapaxes(1, 2), axis=2, mode="clip")
    return by_beam.swapaxes(1, 2)


def _union(sets: Int[Array, "slots phrases"], chosen: Bool[Array, "slots beams phrases"]) -> Int[Array, "slots beams"]:
    return jax.lax.reduce(jnp.where(chosen, sets[:, None], 0), np.int32(0), jax.lax.bitwise_or, (2,))

"""The phrases that an output must contain, as arrays, and each hypothesis's progress towards them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import NO_TOKEN

# The limits for one sentence. A set of constraints is stored as a bitmask.
MAX_CONSTRAINTS, MAX_SPELLINGS, MAX_SPELLING_TOKENS = 16, 32, 24
# The flags that a table of word edges holds for each token.
BEGINS_WITH_LETTER, ENDS_WITH_LETTER = 1, 2


class Spelling(NamedTuple):
    """One way to write a phrase in tokens, such as with a space before it."""

    tokens: tuple[int, ...]
    may_follow_letter: bool


class Constraint(NamedTuple):
    """A phrase that must be written. It refers to other constraints by their indices in the sentence.

    A constraint can open and close, as a pair of tags does, and others can be required to lie inside it.
    """

    spellings: tuple[Spelling, ...]  # The later ones are left out if a sentence has too many.
    ends_word: bool  # No letter may follow it.
    exact: bool = False  # It may be written only once, and only where `after` and `inside` allow.
    after: frozenset[int] = frozenset()  # If it is exact, the constraints that must be met first.
    inside: frozenset[int] = frozenset()  # The constraints that must be open. If it is exact, no others may be.
    toggles: frozenset[int] = frozenset()  # The constraints that it opens or closes.


class Phrases(NamedTuple):
    """Each slot's constraints as arrays, with one entry for each spelling. An unused entry has a length of 0."""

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
    """Each hypothesis's progress. `met`, `opened` and `unconfirmed` are bitmasks of constraints."""

    matched: Int[Array, "slots beams phrases"]  # The length of each phrase's prefix that the hypothesis ends with.
    met: Int[Array, "slots beams"]
    opened: Int[Array, "slots beams"]
    unconfirmed: Int[Array, "slots beams"]  # Just met, but undone if the next token begins with a letter.
    after_letter: Bool[Array, "slots beams"]


def slot_phrases(by_slot: Sequence[Sequence[Constraint]]) -> Phrases:
    """Convert each slot's constraints to numpy arrays."""
    shape = len(by_slot), MAX_SPELLINGS
    dtypes = np.int32, np.int32, bool, bool, bool, np.int32, np.int32, np.int32
    tokens = np.full((*shape, MAX_SPELLING_TOKENS), NO_TOKEN, np.int32)
    arrays: list[Any] = [np.zeros(shape, dtype) for dtype in dtypes]
    for slot, constraints in enumerate(by_slot):
        spellings = [(number, each, spelling) for number, each in enumerate(constraints) for spelling in each.spellings]
        spellings.sort(key=lambda entry: entry[1].spellings.index(entry[2]))
        for phrase, (number, each, (ids, may_follow_letter)) in enumerate(spellings[:MAX_SPELLINGS]):
            tokens[slot, phrase, : len(ids)] = ids
            sets = (sum(1 << member for member in members) for members in (each.after, each.inside, each.toggles))
            entries = len(ids), 1 << number, may_follow_letter, each.ends_word, each.exact, *sets
            for array, entry in zip(arrays, entries, strict=True):
                array[slot, phrase] = entry
    return Phrases._make([tokens, *arrays])


def initial_constraint_state(slots: int, beams: int) -> ConstraintState:
    zeros = np.zeros((slots, beams), np.int32)
    matched = np.zeros((slots, beams, MAX_SPELLINGS), np.int32)
    return ConstraintState._make([matched, zeros, zeros, zeros, zeros != 0])


def advancing_tokens(phrases: Phrases, state: ConstraintState) -> Int[Array, "slots beams phrases"]:
    """Return the tokens that would begin or continue a phrase that is still needed."""
    may_advance = (state.matched > 0) | _may_begin(phrases, state)
    return jnp.where(_may_meet(phrases, state) & may_advance, _next_tokens(phrases, state), NO_TOKEN)


def advance_constraints(
    phrases: Phrases, edges: Int[Array, " vocab"], state: ConstraintState, tokens: Int[Array, "slots beams"]
) -> tuple[ConstraintState, Bool[Array, "slots beams"]]:
    """Return the state after one more token, and whether that token violates a constraint."""
    edge = jnp.where(tokens == NO_TOKEN, 0, edges[tokens])
    undone = jnp.where(edge & BEGINS_WITH_LETTER, state.unconfirmed, 0)
    state = state._replace(met=state.met & ~undone)

    token = tokens[..., None]
    continues = (state.matched > 0) & (token == _next_tokens(phrases, state))
    begins = _may_begin(phrases, state) & (token == phrases.tokens[:, None, :, 0]) & (token != NO_TOKEN)
    matched = jnp.where(continues, state.matched + 1, begins)
    complete = (matched > 0) & (matched == phrases.length[:, None])
    may_meet, exact = _may_meet(phrases, state), phrases.exact[:, None]
    violates = (complete & exact & ~may_meet).any(axis=-1) | (undone & _union(phrases.constraint, exact) != 0)

    meets = complete & may_meet
    return ConstraintState(
        jnp.where(complete, 0, matched),
        state.met | _union(phrases.constraint, meets),
        state.opened ^ _union(phrases.toggles, meets),
        _union(phrases.constraint, meets & phrases.ends_word[:, None]),
        edge & ENDS_WITH_LETTER != 0,
    ), violates


def constraints_met(phrases: Phrases, state: ConstraintState) -> Float[Array, "slots beams"]:
    """Count the constraints that are met. A partly written phrase counts as a fraction."""
    shares = jnp.where(_may_meet(phrases, state), state.matched / jnp.maximum(phrases.length, 1)[:, None], 0)
    return jax.lax.population_count(state.met) + shares.max(axis=-1)


def meets_all(phrases: Phrases, state: ConstraintState) -> Bool[Array, "slots beams"]:
    return (phrases.constraint[:, None] & ~state.met[..., None] == 0).all(axis=-1)


def _may_meet(phrases: Phrases, state: ConstraintState) -> Bool[Array, "slots beams phrases"]:
    """Whether each phrase's constraint is still unmet, and allowed at this point of the output."""
    met, opened = state.met[..., None], state.opened[..., None]
    in_place = (phrases.after[:, None] & ~met == 0) & (phrases.inside[:, None] == opened)
    is_inside = phrases.inside[:, None] & ~opened == 0
    return (phrases.constraint[:, None] & ~met != 0) & jnp.where(phrases.exact[:, None], in_place, is_inside)


def _may_begin(phrases: Phrases, state: ConstraintState) -> Bool[Array, "slots beams phrases"]:
    return phrases.may_follow_letter[:, None] | ~state.after_letter[..., None]


def _next_tokens(phrases: Phrases, state: ConstraintState) -> Int[Array, "slots beams phrases"]:
    by_beam = jnp.take_along_axis(phrases.tokens, state.matched.swapaxes(1, 2), axis=2, mode="clip")
    return by_beam.swapaxes(1, 2)


def _union(sets: Int[Array, "slots phrases"], mask: Bool[Array, "slots beams phrases"]) -> Int[Array, "slots beams"]:
    return jax.lax.reduce(jnp.where(mask, sets[:, None], 0), np.int32(0), jax.lax.bitwise_or, (2,))

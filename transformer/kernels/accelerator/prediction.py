"""The output layer for a search on GPUs and TPUs, where reading the logits takes longer than computing them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.kernels.accelerator.logsumexp import logsumexp
from transformer.kernels.prediction import NO_TOKEN, Candidates, Columns, TokenLists
from transformer.rounding import round_up

BLOCK = 256  # Tokens that are summed up together.
WORD = 32  # Tokens in a word of a set, at a bit each.
Blocks = Float[Array, "rows blocks block"]


class LogitsReadOnce(NamedTuple):
    """A Prediction that never changes the logits, and whose reductions all have one shape. XLA makes them one pass."""

    rows: Float[Array, "rows vocab"]

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        rows, vocab = self.rows.shape
        logits = jnp.pad(self.rows, ((0, 0), (0, -vocab % BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, BLOCK)
        listed = _as_sets(jnp.hstack([banned, named]), round_up(vocab, BLOCK))
        is_listed = (listed[..., None] & _bits(jnp.arange(WORD))) != 0
        unnamed = jnp.where(is_listed.reshape(logits.shape), -jnp.inf, logits)
        if count == named.shape[1] == 1:
            tokens, best, named_logits = _found_in_passing(logits, unnamed, named)
        else:
            tokens, best, named_logits = self._looked_up(unnamed.max(axis=-1), listed, min(count, vocab), named)
        is_allowed = (named != NO_TOKEN) & (named[..., None] != banned[:, None]).all(axis=-1)
        return Candidates(
            jnp.hstack([tokens, named]),
            jnp.hstack([best, jnp.where(is_allowed, named_logits, -jnp.inf)]),
            logsumexp(logsumexp(logits)),
            logsumexp(logsumexp(unnamed)) if sums_unnamed else None,
        )

    def logits(self) -> Columns:
        return self.rows.T

    def _looked_up(
        self, maxima: Float[Array, "rows blocks"], listed: UInt32[Array, "rows words"], count: int, named: TokenLists
    ) -> tuple[Array, Array, Array]:
        """The best `count` tokens lie in the `count` blocks with the best maxima."""
        rows, vocab = self.rows.shape
        blocks = jnp.sort(jax.lax.top_k(maxima, min(count, maxima.shape[1]))[1])  # So that ties go to the lowest id.
        tokens = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(rows, -1)
        # The barrier stops XLA from looking up again for each use.
        found = jax.lax.optimization_barrier(jnp.take_along_axis(self.rows, jnp.hstack([tokens, named]), axis=1))
        logits, named_logits = jnp.split(found, [tokens.shape[1]], axis=1)
        is_unnamed = (tokens < vocab) & ~_holds(listed, tokens)
        best, places = jax.lax.top_k(jnp.where(is_unnamed, logits, -jnp.inf), count)
        return jnp.take_along_axis(tokens, places, axis=1), best, named_logits


def _found_in_passing(logits: Blocks, unnamed: Blocks, named: TokenLists) -> tuple[Array, Array, Array]:
    """Greedy decoding needs only the best token and a forced one, and so no sorting."""
    ids = jnp.arange(logits[0].size).reshape(logits.shape[1:])
    only_named = jnp.where(ids == named[..., None], logits, -jnp.inf)
    # The barrier stops XLA from reducing over the blocks as well, which would take a pass of its own.
    maxima, places, named_logits = jax.lax.optimization_barrier(
        (unnamed.max(axis=-1), unnamed.argmax(axis=-1), only_named.max(axis=-1))
    )
    block = maxima.argmax(axis=1, keepdims=True)
    tokens = block * BLOCK + jnp.take_along_axis(places, block, axis=1)
    return tokens, maxima.max(axis=1, keepdims=True), named_logits.max(axis=1, keepdims=True)


def _as_sets(tokens: TokenLists, size: int) -> UInt32[Array, "rows words"]:
    in_word = tokens[:, None] // WORD == jnp.arange(size // WORD)[:, None]
    return jax.lax.reduce(jnp.where(in_word, _bits(tokens)[:, None], 0), np.uint32(0), jax.lax.bitwise_or, [2])


def _holds(sets: UInt32[Array, "rows words"], tokens: TokenLists) -> Bool[Array, "rows listed"]:
    return (jnp.take_along_axis(sets, tokens // WORD, axis=1) & _bits(tokens)) != 0


def _bits(tokens: Int[Array, "..."]) -> UInt32[Array, "..."]:
    return np.uint32(1) << (tokens % WORD).astype(jnp.uint32)

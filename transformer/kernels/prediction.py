"""The output layer as a search sees it: each row's best candidates, and its normaliser."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.rounding import power_of_two

NO_TOKEN = -1  # Fills the unused places in a list of tokens.
LARGEST_BLOCK = 64
FEW_ROWS = 5

# The vocabulary comes first: that is how the output layer's product leaves it, and reductions over it then
# run on many rows at once.
Columns = Float[Array, "vocab rows"]
TokenLists = Int[Array, "rows listed"]


class Candidates(NamedTuple):
    tokens: Int[Array, "rows count"]
    logits: Float[Array, "rows count"]
    normaliser: Float[Array, " rows"]  # log Σ exp(logit) over the whole vocabulary, banned tokens too.
    # The same over the tokens that are neither banned nor named, if it was asked for. It is summed on its own:
    # a banned token may hold so much of the whole that a difference would be all rounding.
    unnamed_normaliser: Float[Array, " rows"] | None = None


class Prediction(Protocol):
    """The next token of each row."""

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        """The `count` best tokens that are neither banned nor named, best first, and then the `named` ones.

        A place that holds a banned token, or none, has a logit of -inf.
        """

    def logits(self) -> Columns:
        """All of them, for sampling."""


class StoredLogits(NamedTuple):
    """A Prediction that has computed every logit."""

    columns: Columns

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        normaliser = normalisers(self.columns)
        # Each -inf is made from what was last read. That orders the write after it, so XLA needs no copy.
        allowed = with_logits(self.columns, banned, normaliser[:, None] - jnp.inf)
        named_logits = logits_of(allowed, named)
        unnamed = with_logits(allowed, named, named_logits - jnp.inf)
        logits, tokens = top_tokens(unnamed, count)
        return Candidates(
            jnp.hstack([tokens, named]),
            jnp.hstack([logits, named_logits]),
            normaliser,
            normalisers(unnamed) if sums_unnamed else None,
        )

    def logits(self) -> Columns:
        return self.columns


def logits_of(columns: Columns, tokens: TokenLists) -> Float[Array, "rows listed"]:
    return jnp.where(tokens == NO_TOKEN, -jnp.inf, columns[tokens, _row_numbers(columns)])


def with_logits(columns: Columns, tokens: TokenLists, logits: Array | float) -> Columns:
    past_the_end = len(columns)
    places = jnp.where(tokens == NO_TOKEN, past_the_end, tokens), _row_numbers(columns)
    return columns.at[places].set(logits, mode="drop")


def normalisers(columns: Columns) -> Float[Array, " rows"]:
    # A reduction down a few columns doesn't fill the processor's vectors.
    if columns.shape[1] < FEW_ROWS:
        return jnp.stack([jax.nn.logsumexp(column) for column in columns.T])
    return jax.nn.logsumexp(columns, axis=0)


def top_tokens(columns: Columns, count: int) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """Like `lax.top_k`, but quicker: the best `count` tokens lie in the `count` blocks with the best maxima."""
    vocab, rows = columns.shape
    tokens = jnp.broadcast_to(jnp.arange(vocab), (rows, vocab))
    # The two selections are then about equally long.
    block = min(power_of_two(math.sqrt(vocab / count)), LARGEST_BLOCK)
    if vocab > 2 * count * block:
        whole = vocab - vocab % block
        maxima = columns[:whole].reshape(-1, block, rows).max(axis=1).T
        blocks = jnp.sort(jax.lax.top_k(maxima, count)[1], axis=-1)  # In order, so that ties go to the lowest id.
        in_blocks = (blocks[..., None] * block + jnp.arange(block)).reshape(rows, -1)
        tokens = jnp.concatenate([in_blocks, tokens[:, whole:]], axis=-1)
    logits, places = jax.lax.top_k(columns[tokens, _row_numbers(columns)], min(count, vocab))
    return logits, jnp.take_along_axis(tokens, places, axis=-1)


def _row_numbers(columns: Columns) -> Int[Array, "rows 1"]:
    return jnp.arange(columns.shape[1])[:, None]

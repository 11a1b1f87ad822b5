"""The output layer: a chunked logsumexp for the loss, and each row's best candidates for a search."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.data.batching import power_of_two, round_up
from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import einsum, summed_in_float32

CHUNK_MULTIPLE = 16

NO_TOKEN = -1  # Fills the unused places in a list of tokens.
LARGEST_BLOCK = 64
FEW_ROWS = 5

# The vocabulary comes first: that is how the output layer's product leaves it, and reductions over it then
# run on many rows at once.
Columns = Float[Array, "vocab rows"]
TokenLists = Int[Array, "rows listed"]


# The output layer as the loss sees it: a sum of normalisers, computed without ever holding all the logits.


def _summed_normalisers(
    hardware: Hardware,
    x: Float[Array, "tokens width"],
    kernel: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    weights: Float[Array, " tokens"],
) -> Float[Array, ""]:
    """Σ weight · logsumexp(output_layer(x, kernel, bias)), in the kernel's precision."""
    return _with_gradients(hardware, x, kernel, bias, weights)[0]


def _with_gradients(
    hardware: Hardware, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> tuple[Array, tuple]:
    """Takes the gradients while a chunk's logits are at hand, so that they are neither kept nor recomputed."""

    def add_chunk(sums: tuple, chunk: tuple[Array, Array]) -> tuple[tuple, Array]:
        rows, row_weights = chunk
        highest, exponentials, totals = _exponentials(hardware, rows, kernel, bias)
        # The gradient is the softmax. Its division is moved to the small side of each product.
        shares = row_weights / totals
        terms = (
            (row_weights * (highest + jnp.log(totals))).sum(),
            einsum(hardware, "vr,rw->vw", exponentials, (rows * shares[:, None]).astype(kernel.dtype)),
            None if bias is None else (exponentials * shares).sum(axis=1),
        )
        by_rows = einsum(hardware, "vr,vw->rw", exponentials, kernel) * shares[:, None]
        return jax.tree.map(jnp.add, sums, terms), by_rows

    zeros = jnp.zeros(()), jnp.zeros(kernel.shape), None if bias is None else jnp.zeros(bias.shape)
    chunked = _in_chunks(hardware, x), _in_chunks(hardware, weights)
    (total, by_kernel, by_bias), by_x = jax.lax.scan(add_chunk, zeros, chunked)
    return total, (by_x.reshape(-1, x.shape[1])[: len(x)].astype(x.dtype), by_kernel.astype(kernel.dtype), by_bias)


def frozen_logsumexp(
    hardware: Hardware, x: Array, kernel: Array, bias: Array | None
) -> tuple[Float[Array, " tokens"], Float[Array, "tokens width"]]:
    """Each token's logsumexp(logits), and its gradient by that token's x. It takes none by the weights."""

    def of_chunk(rows: Array) -> tuple[Array, Array]:
        highest, exponentials, totals = _exponentials(hardware, rows, kernel, bias)
        return highest + jnp.log(totals), einsum(hardware, "vr,vw->rw", exponentials, kernel) / totals[:, None]

    log_normalizers, by_x = jax.lax.map(of_chunk, _in_chunks(hardware, x))
    return log_normalizers.ravel()[: len(x)], by_x.reshape(-1, x.shape[1])[: len(x)]


def _in_chunks(hardware: Hardware, array: Float[Array, "tokens ..."]) -> Float[Array, "chunks rows ..."]:
    chunks = math.ceil(len(array) / hardware.sizes.loss_tokens)
    padding = round_up(len(array), chunks * CHUNK_MULTIPLE) - len(array)
    return jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)).reshape(chunks, -1, *array.shape[1:])


def _exponentials(hardware: Hardware, rows: Array, kernel: Array, bias: Array | None) -> tuple[Array, Array, Array]:
    """Each row's highest logit, exp(logits - highest) as columns, and their sums."""
    logits = _logits(hardware, rows, kernel)
    if bias is not None:
        logits = logits + bias[:, None]
    highest = logits.max(axis=0)
    exponentials = jnp.exp(logits - highest)
    return highest, exponentials, exponentials.sum(axis=0)


def _logits(hardware: Hardware, rows: Array, kernel: Array) -> Float[Array, "vocab rows"]:
    if hardware.is_cpu or kernel.dtype == jnp.float32:
        return einsum(hardware, "rw,vw->vr", rows, kernel)
    # Only the bfloat16 ones are in memory: each pass over them widens them as it reads.
    return summed_in_float32("rw,vw->vr", rows.astype(kernel.dtype), kernel, kernel.dtype).astype(jnp.float32)


def _scale_gradients(_: Hardware, gradients: tuple, cotangent: Array) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * cotangent).astype(gradient.dtype), gradients), None


weighted_logsumexp = jax.custom_vjp(_summed_normalisers, nondiff_argnums=(0,))
weighted_logsumexp.defvjp(_with_gradients, _scale_gradients)


# The output layer as a search sees it: each row's best candidates, and its normaliser.


class Candidates(NamedTuple):
    tokens: Int[Array, "rows count"]
    logits: Float[Array, "rows count"]
    log_normalizer: Float[Array, " rows"]  # log Σ exp(logit) over the whole vocabulary, banned tokens too.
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
        log_normalizer = log_normalizers(self.columns)
        # Each -inf is made from what was last read. That orders the write after it, so XLA needs no copy.
        allowed = with_logits(self.columns, banned, log_normalizer[:, None] - jnp.inf)
        named_logits = logits_of(allowed, named)
        unnamed = with_logits(allowed, named, named_logits - jnp.inf)
        logits, tokens = top_tokens(unnamed, count)
        return Candidates(
            jnp.hstack([tokens, named]),
            jnp.hstack([logits, named_logits]),
            log_normalizer,
            log_normalizers(unnamed) if sums_unnamed else None,
        )

    def logits(self) -> Columns:
        return self.columns


def logits_of(columns: Columns, tokens: TokenLists) -> Float[Array, "rows listed"]:
    return jnp.where(tokens == NO_TOKEN, -jnp.inf, columns[tokens, _row_numbers(columns)])


def with_logits(columns: Columns, tokens: TokenLists, logits: Array | float) -> Columns:
    past_the_end = len(columns)
    places = jnp.where(tokens == NO_TOKEN, past_the_end, tokens), _row_numbers(columns)
    return columns.at[places].set(logits, mode="drop")


def log_normalizers(columns: Columns) -> Float[Array, " rows"]:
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

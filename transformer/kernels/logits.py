"""The output layer: a chunked logsumexp for the loss, and each row's best candidates for a search.

The loss never holds all the logits at once. A search reads them only through a Prediction, so a backend need not
store them at all.
"""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.data.batching import power_of_two, round_up
from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import einsum, mixed_precision_einsum

NO_TOKEN = -1  # Pads a list of tokens.
CHUNK_MULTIPLE = 16  # The loss pads each chunk to a multiple of this many tokens.
MAX_BLOCK = 64  # The most tokens in one of `top_tokens`' blocks.
FEW_ROWS = 5

# Logits with the vocabulary first. That is how a CPU's output matmul leaves them, and reductions over the
# vocabulary then run on many rows at once.
Columns = Float[Array, "vocab rows"]
TokenLists = Int[Array, "rows listed"]


def _weighted_logsumexp(
    hardware: Hardware,
    x: Float[Array, "tokens width"],
    kernel: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    weights: Float[Array, " tokens"],
) -> Float[Array, ""]:
    """Σ weight · logsumexp(output_layer(x, kernel, bias)), in the kernel's precision."""
    return _logsumexp_forward(hardware, x, kernel, bias, weights)[0]


def _logsumexp_forward(
    hardware: Hardware, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> tuple[Array, tuple]:
    """Compute the gradients too while a chunk's logits are in memory, so they are neither kept nor recomputed."""

    def add_chunk(sums: tuple, chunk: tuple[Array, Array]) -> tuple[tuple, Array]:
        rows, row_weights = chunk
        maxima, exponentials, totals = _exponentials(hardware, rows, kernel, bias)
        # The gradient is the softmax. Its division is applied to the smaller side of each matmul.
        scales = row_weights / totals
        terms = (
            (row_weights * (maxima + jnp.log(totals))).sum(),
            einsum(hardware, "vr,rw->vw", exponentials, (rows * scales[:, None]).astype(kernel.dtype)),
            None if bias is None else (exponentials * scales).sum(axis=1),
        )
        grad_rows = einsum(hardware, "vr,vw->rw", exponentials, kernel) * scales[:, None]
        return jax.tree.map(jnp.add, sums, terms), grad_rows

    zeros = jnp.zeros(()), jnp.zeros(kernel.shape), None if bias is None else jnp.zeros(bias.shape)
    chunked = _split_into_chunks(hardware, x), _split_into_chunks(hardware, weights)
    (total, grad_kernel, grad_bias), grad_x = jax.lax.scan(add_chunk, zeros, chunked)
    grad_x = grad_x.reshape(-1, x.shape[1])[: len(x)].astype(x.dtype)
    return total, (grad_x, grad_kernel.astype(kernel.dtype), grad_bias)


def frozen_logsumexp(
    hardware: Hardware, x: Array, kernel: Array, bias: Array | None
) -> tuple[Float[Array, " tokens"], Float[Array, "tokens width"]]:
    """Each token's logsumexp(logits), and its gradient with respect to x. The kernel's gradient is skipped."""

    def chunk_logsumexp(rows: Array) -> tuple[Array, Array]:
        maxima, exponentials, totals = _exponentials(hardware, rows, kernel, bias)
        return maxima + jnp.log(totals), einsum(hardware, "vr,vw->rw", exponentials, kernel) / totals[:, None]

    log_normalizers, grad_x = jax.lax.map(chunk_logsumexp, _split_into_chunks(hardware, x))
    return log_normalizers.ravel()[: len(x)], grad_x.reshape(-1, x.shape[1])[: len(x)]


def _split_into_chunks(hardware: Hardware, array: Float[Array, "tokens ..."]) -> Float[Array, "chunks rows ..."]:
    chunks = math.ceil(len(array) / hardware.sizes.loss_tokens)
    padding = round_up(len(array), chunks * CHUNK_MULTIPLE) - len(array)
    return jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)).reshape(chunks, -1, *array.shape[1:])


def _exponentials(hardware: Hardware, rows: Array, kernel: Array, bias: Array | None) -> tuple[Array, Array, Array]:
    """Each row's highest logit, exp(logits - highest) as columns, and their sums."""
    logits = _logits(hardware, rows, kernel)
    if bias is not None:
        logits = logits + bias[:, None]
    maxima = logits.max(axis=0)
    exponentials = jnp.exp(logits - maxima)
    return maxima, exponentials, exponentials.sum(axis=0)


def _logits(hardware: Hardware, rows: Array, kernel: Array) -> Float[Array, "vocab rows"]:
    if hardware.is_cpu or kernel.dtype == jnp.float32:
        return einsum(hardware, "rw,vw->vr", rows, kernel)
    # Only the bfloat16 logits are written to memory. Each pass over them casts them to float32 as it reads.
    return mixed_precision_einsum("rw,vw->vr", rows.astype(kernel.dtype), kernel, kernel.dtype).astype(jnp.float32)


def _logsumexp_backward(_: Hardware, gradients: tuple, cotangent: Array) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * cotangent).astype(gradient.dtype), gradients), None


weighted_logsumexp = jax.custom_vjp(_weighted_logsumexp, nondiff_argnums=(0,))
weighted_logsumexp.defvjp(_logsumexp_forward, _logsumexp_backward)


class Candidates(NamedTuple):
    tokens: Int[Array, "rows count"]
    logits: Float[Array, "rows count"]
    log_normalizer: Float[Array, " rows"]  # log Σ exp(logit) over the whole vocabulary, banned tokens too.
    # With `sum_rest`, the same over the tokens that are neither banned nor requested. It is summed separately:
    # a banned token may hold so much of the probability that subtracting it would leave only rounding error.
    rest_log_normalizer: Float[Array, " rows"] | None = None


class Prediction(Protocol):
    """The distribution of each row's next token."""

    def candidates(self, count: int, banned: TokenLists, requested: TokenLists, sum_rest: bool = False) -> Candidates:
        """Return the `count` best of the rest, best first, followed by the `requested` tokens.

        The requested tokens are those whose logits the caller needs whatever their rank. The rest are those that are
        neither banned nor requested. A banned token, or NO_TOKEN, has a logit of -inf.
        """

    def logits(self) -> Columns:
        """Return all the logits, as sampling needs them."""


class StoredLogits(NamedTuple):
    """A Prediction that has computed every logit."""

    columns: Columns

    def candidates(self, count: int, banned: TokenLists, requested: TokenLists, sum_rest: bool = False) -> Candidates:
        log_normalizer = column_logsumexp(self.columns)
        # Each -inf depends on the previous read. That orders the write after the read, so XLA needs no copy.
        allowed = with_logits(self.columns, banned, log_normalizer[:, None] - jnp.inf)
        requested_logits = logits_of(allowed, requested)
        rest = with_logits(allowed, requested, requested_logits - jnp.inf)
        logits, tokens = top_tokens(rest, count)
        return Candidates(
            jnp.hstack([tokens, requested]),
            jnp.hstack([logits, requested_logits]),
            log_normalizer,
            column_logsumexp(rest) if sum_rest else None,
        )

    def logits(self) -> Columns:
        return self.columns


def is_allowed(requested: TokenLists, banned: TokenLists) -> Bool[Array, "rows listed"]:
    return (requested != NO_TOKEN) & (requested[..., None] != banned[:, None]).all(axis=-1)


def logits_of(columns: Columns, tokens: TokenLists) -> Float[Array, "rows listed"]:
    return jnp.where(tokens == NO_TOKEN, -jnp.inf, columns[tokens, _row_indices(columns)])


def with_logits(columns: Columns, tokens: TokenLists, logits: Array | float) -> Columns:
    out_of_range = len(columns)
    indices = jnp.where(tokens == NO_TOKEN, out_of_range, tokens), _row_indices(columns)
    return columns.at[indices].set(logits, mode="drop")


def column_logsumexp(columns: Columns) -> Float[Array, " rows"]:
    # A reduction down a few columns doesn't fill the CPU's vector registers.
    if columns.shape[1] < FEW_ROWS:
        return jnp.stack([jax.nn.logsumexp(column) for column in columns.T])
    return jax.nn.logsumexp(columns, axis=0)


def top_tokens(columns: Columns, count: int) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """Like `lax.top_k`, but faster: the best `count` tokens lie in the `count` blocks with the highest maxima."""
    vocab, rows = columns.shape
    tokens = jnp.broadcast_to(jnp.arange(vocab), (rows, vocab))
    # With this block size, the two top-k calls get inputs of about the same length.
    block = min(power_of_two(math.sqrt(vocab / count)), MAX_BLOCK)
    if vocab > 2 * count * block:
        in_whole_blocks = vocab - vocab % block
        maxima = columns[:in_whole_blocks].reshape(-1, block, rows).max(axis=1).T
        blocks = jnp.sort(jax.lax.top_k(maxima, count)[1], axis=-1)  # In order, so that ties go to the lowest id.
        in_blocks = (blocks[..., None] * block + jnp.arange(block)).reshape(rows, -1)
        tokens = jnp.concatenate([in_blocks, tokens[:, in_whole_blocks:]], axis=-1)
    logits, indices = jax.lax.top_k(columns[tokens, _row_indices(columns)], min(count, vocab))
    return logits, jnp.take_along_axis(tokens, indices, axis=-1)


def _row_indices(columns: Columns) -> Int[Array, "rows 1"]:
    return jnp.arange(columns.shape[1])[:, None]

"""The output layer as the loss sees it: a sum of normalisers, computed without ever holding all the logits."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.hardware import Hardware
from transformer.kernels.products import einsum, summed_in_float32
from transformer.rounding import round_up

CHUNK_MULTIPLE = 16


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


def frozen_normalisers(
    hardware: Hardware, x: Array, kernel: Array, bias: Array | None
) -> tuple[Float[Array, " tokens"], Float[Array, "tokens width"]]:
    """Each token's logsumexp(logits), and its gradient by that token's x. It takes none by the weights."""

    def of_chunk(rows: Array) -> tuple[Array, Array]:
        highest, exponentials, totals = _exponentials(hardware, rows, kernel, bias)
        return highest + jnp.log(totals), einsum(hardware, "vr,vw->rw", exponentials, kernel) / totals[:, None]

    normalisers, by_x = jax.lax.map(of_chunk, _in_chunks(hardware, x))
    return normalisers.ravel()[: len(x)], by_x.reshape(-1, x.shape[1])[: len(x)]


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


summed_normalisers = jax.custom_vjp(_summed_normalisers, nondiff_argnums=(0,))
summed_normalisers.defvjp(_with_gradients, _scale_gradients)

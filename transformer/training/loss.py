"""Cross-entropy with label smoothing (paper §5.4), computed without ever holding all the logits."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.data.packing import Batch, round_up
from transformer.devices import on_cpu
from transformer.model.dropout import RowKeys
from transformer.model.linear import product
from transformer.model.network import Params, Transformer

CHUNK_TOKENS_CPU, CHUNK_TOKENS_ACCELERATOR = 512, 8192
CHUNK_MULTIPLE = 16


class Totals(NamedTuple):
    """Summed, not averaged: devices and micro-batches hold different numbers of tokens."""

    loss: Float[Array, ""]  # With smoothing.
    cross_entropy: Float[Array, ""]
    tokens: Float[Array, ""]


def summed_loss(model: Transformer, params: Params, batch: Batch, keys: RowKeys, smoothing: float) -> Totals:
    """-log p(token) is logsumexp(logits) - logits[token]. Only the first term needs every logit."""
    bound = model.bind({"params": params})
    x = bound.decode(batch.source, batch.target, keys).reshape(-1, model.config.width)
    kernel, bias = bound.embedding.output_weights()
    labels, real = batch.labels.ravel(), (batch.target.segments.ravel() > 0).astype(jnp.float32)

    normalisers = _summed_logsumexp(x, kernel, bias, real)
    exact = kernel.astype(jnp.float32)
    # Rounded as in the product above, so that the two terms' errors cancel.
    x = x.astype(kernel.dtype).astype(jnp.float32) * real[:, None]
    label_logits, mean_logits = (x * exact[labels]).sum(), (x.sum(axis=0) * exact.mean(axis=0)).sum()
    if bias is not None:
        label_logits += (bias[labels] * real).sum()
        mean_logits += bias.mean() * real.sum()
    loss = normalisers - (1 - smoothing) * label_logits - smoothing * mean_logits
    return Totals(loss, normalisers - label_logits, real.sum())


@jax.custom_vjp
def _summed_logsumexp(x: Array, kernel: Array, bias: Array | None, weights: Array) -> Array:
    return _with_gradients(x, kernel, bias, weights)[0]


def _with_gradients(x: Array, kernel: Array, bias: Array | None, weights: Array) -> tuple[Array, tuple]:
    """Takes the gradients while a chunk's logits are at hand, so that they are neither kept nor recomputed."""
    chunks = math.ceil(len(x) / (CHUNK_TOKENS_CPU if on_cpu() else CHUNK_TOKENS_ACCELERATOR))
    padding = round_up(len(x), chunks * CHUNK_MULTIPLE) - len(x)

    def add_chunk(sums: tuple, chunk: tuple[Array, Array]) -> tuple[tuple, Array]:
        rows, row_weights = chunk
        logits = product("rw,vw->vr", rows, kernel)
        if bias is not None:
            logits = logits + bias[:, None]
        highest = logits.max(axis=0)
        exponentials = jnp.exp(logits - highest)
        totals = exponentials.sum(axis=0)
        # The gradient is the softmax. Its division is moved to the small side of each product.
        shares = row_weights / totals
        terms = (
            (row_weights * (highest + jnp.log(totals))).sum(),
            product("vr,rw->vw", exponentials, (rows * shares[:, None]).astype(kernel.dtype)),
            None if bias is None else (exponentials * shares).sum(axis=1),
        )
        return jax.tree.map(jnp.add, sums, terms), product("vr,vw->rw", exponentials, kernel) * shares[:, None]

    zeros = jnp.zeros(()), jnp.zeros(kernel.shape), None if bias is None else jnp.zeros(bias.shape)
    chunked = (
        jnp.pad(x, ((0, padding), (0, 0))).reshape(chunks, -1, x.shape[1]),
        jnp.pad(weights, (0, padding)).reshape(chunks, -1),
    )
    (total, by_kernel, by_bias), by_x = jax.lax.scan(add_chunk, zeros, chunked)
    return total, (by_x.reshape(-1, x.shape[1])[: len(x)], by_kernel.astype(kernel.dtype), by_bias)


def _scale_gradients(gradients: tuple, cotangent: Array) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * cotangent).astype(gradient.dtype), gradients), None


_summed_logsumexp.defvjp(_with_gradients, _scale_gradients)

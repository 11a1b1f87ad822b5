"""Cross-entropy with label smoothing (paper §5.4)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.data.batching import Batch, Packed
from transformer.kernels.backend import XlaBackend
from transformer.model.dropout import DropoutSeeds
from transformer.model.network import Transformer
from transformer.training.lora import indices_among, output_deltas


class Totals(NamedTuple):
    """Summed, not averaged: devices and micro-batches hold different numbers of tokens."""

    loss: Float[Array, ""]  # With smoothing.
    cross_entropy: Float[Array, ""]
    tokens: Float[Array, ""]


# From the decoder's output, the labels and which of them are real, to three sums over the real tokens: of the
# logsumexp of the logits, of the label's logit, and of the mean logit.
OutputSums = Callable[[Transformer, XlaBackend, Array, Array, Array], tuple[Array, Array, Array]]


def output_sums(
    model: Transformer, backend: XlaBackend, x: Array, labels: Array, real: Array
) -> tuple[Array, Array, Array]:
    kernel, bias = backend.rounded(model.embedding.kernel), model.embedding.bias
    log_normalizers = backend.weighted_logsumexp(x, kernel, bias, real)
    # Rounded as in the product above, so that the two terms' errors cancel.
    exact = _rounded_like(kernel, model.embedding.kernel)
    return log_normalizers, *_logit_sums(
        _rounded_like(kernel, x), exact[labels], exact.mean(axis=0), bias, labels, real
    )


def frozen_output_sums(
    added_rows: tuple[int, ...], model: Transformer, backend: XlaBackend, x: Array, labels: Array, real: Array
) -> tuple[Array, Array, Array]:
    """Takes no gradient of the output layer, but for its added rows. Those are a small layer of their own."""
    kernel, bias, vocab_size = model.embedding.kernel, model.embedding.bias, model.config.vocab_size
    rows, fixed_x, fixed_bias = np.array(added_rows, int), *jax.lax.stop_gradient((x, bias))
    if added_rows:
        fixed_bias = (jnp.zeros(vocab_size, jnp.float32) if fixed_bias is None else fixed_bias).at[rows].set(-jnp.inf)
    log_normalizers, slopes = backend.frozen_logsumexp(fixed_x, kernel, fixed_bias, real)
    log_normalizers += ((x - fixed_x) * slopes).sum(axis=1)  # Zero, with the slopes for its gradient.

    label_rows, mean_row = backend.rounded(kernel[labels]), kernel.mean(axis=0, dtype=jnp.float32)
    rounded = _rounded_like(label_rows, x), _rounded_like(label_rows, kernel[labels])
    label_logits, mean_logits = _logit_sums(*rounded, mean_row, bias, labels, real)
    if added_rows:
        gained = backend.matmul(x, output_deltas(model)).astype(jnp.float32)
        logits = backend.output_layer(x, kernel[rows], None if bias is None else bias[rows]) + gained
        log_normalizers = jnp.logaddexp(log_normalizers, jax.nn.logsumexp(logits, axis=1))
        is_label = indices_among(added_rows, vocab_size, labels)[:, None] == np.arange(len(rows))
        label_logits += (gained * is_label * real[:, None]).sum()
        mean_logits += (gained * real[:, None]).sum() / vocab_size
    return (log_normalizers * real).sum(), label_logits, mean_logits


def summed_loss(
    model: Transformer,
    backend: XlaBackend,
    batch: Batch,
    seeds: DropoutSeeds,
    smoothing: float,
    sums: OutputSums = output_sums,
) -> Totals:
    """-log p(token) is logsumexp(logits) - logits[token]. Only the first term needs every logit.

    `model` is bound to its weights.
    """
    source, target = _with_lone_padding(batch.source, -1), _with_lone_padding(batch.target, -2)
    x = model.decode(model.encode(source, seeds), source, target, seeds).reshape(-1, model.config.width)
    labels, real = batch.labels.ravel(), batch.mask.ravel().astype(jnp.float32)
    log_normalizers, label_logits, mean_logits = sums(model, backend, x, labels, real)
    loss = log_normalizers - (1 - smoothing) * label_logits - smoothing * mean_logits
    return Totals(loss, log_normalizers - label_logits, real.sum())


def _logit_sums(
    x: Array, label_rows: Array, mean_row: Array, bias: Array | None, labels: Array, real: Array
) -> tuple[Array, Array]:
    x = x * real[:, None]
    label_logits, mean_logits = (x * label_rows).sum(), (x.sum(axis=0) * mean_row).sum()
    if bias is not None:
        label_logits += (bias[labels] * real).sum()
        mean_logits += bias.mean() * real.sum()
    return label_logits, mean_logits


def _rounded_like(like: Array, x: Array) -> Array:
    """In float32. A GPU's compiler would remove a conversion there and back."""
    x, kind = x.astype(jnp.float32), jnp.finfo(like.dtype)
    return x if like.dtype == x.dtype else jax.lax.reduce_precision(x, kind.nexp, kind.nmant)


def _with_lone_padding(rows: Packed, first: int) -> Packed:
    """Gives each place of padding a segment of its own, counting down in twos from `first`.

    Together, a row's padding would cost native attention as much as a sentence of that length.
    """
    lone = first - 2 * jnp.arange(rows.segments.shape[1])
    return rows._replace(segments=jnp.where(rows.segments == 0, lone, rows.segments))

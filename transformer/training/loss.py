"""Cross-entropy with label smoothing (paper §5.4), or the user's own loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from transformer.data.batching import Batch, Packed
from transformer.errors import TransformerError
from transformer.kernels.backend import XlaBackend
from transformer.model.dropout import DropoutSeeds
from transformer.model.network import Transformer
from transformer.training.lora import indices_among, output_deltas
from transformer.training.spec import TokenLoss


class Totals(NamedTuple):
    """Sums over tokens. They aren't means, because devices and micro-batches hold different numbers of tokens."""

    loss: Float[Array, ""]  # With label smoothing.
    cross_entropy: Float[Array, ""]
    tokens: Float[Array, ""]


# Takes the decoder's output, the labels and their mask. Returns three sums over the unmasked tokens: of the
# logsumexp of the logits, of the label's logit, and of the mean logit.
OutputSums = Callable[[Transformer, XlaBackend, Array, Array, Array], tuple[Array, Array, Array]]


def output_sums(
    model: Transformer, backend: XlaBackend, x: Array, labels: Array, mask: Array
) -> tuple[Array, Array, Array]:
    kernel, bias = backend.cast_kernel(model.embedding.kernel), model.embedding.bias
    log_normalizers = backend.weighted_logsumexp(x, kernel, bias, mask)
    # The operands are rounded as in the matmul above, so that the two terms' errors cancel.
    rounded_kernel = _round_like(kernel, model.embedding.kernel)
    return log_normalizers, *_logit_sums(
        _round_like(kernel, x), rounded_kernel[labels], rounded_kernel.mean(axis=0), bias, labels, mask
    )


def frozen_output_sums(
    added_rows: tuple[int, ...], model: Transformer, backend: XlaBackend, x: Array, labels: Array, mask: Array
) -> tuple[Array, Array, Array]:
    """Like `output_sums`, but skips the output layer's gradient. Its added rows train as a small separate layer."""
    kernel, bias, vocab_size = model.embedding.kernel, model.embedding.bias, model.config.vocab_size
    rows, detached_x, detached_bias = np.array(added_rows, int), *jax.lax.stop_gradient((x, bias))
    if added_rows:
        detached_bias = jnp.zeros(vocab_size, jnp.float32) if detached_bias is None else detached_bias
        detached_bias = detached_bias.at[rows].set(-jnp.inf)  # The added rows are counted separately below.
    log_normalizers, grad_x = backend.frozen_logsumexp(detached_x, kernel, detached_bias, mask)
    log_normalizers += ((x - detached_x) * grad_x).sum(axis=1)  # This adds 0, but its gradient is grad_x.

    label_rows, mean_row = backend.cast_kernel(kernel[labels]), kernel.mean(axis=0, dtype=jnp.float32)
    rounded = _round_like(label_rows, x), _round_like(label_rows, kernel[labels])
    label_logits, mean_logits = _logit_sums(*rounded, mean_row, bias, labels, mask)
    if added_rows:
        delta_logits = backend.matmul(x, output_deltas(model)).astype(jnp.float32)
        logits = backend.output_layer(x, kernel[rows], None if bias is None else bias[rows]) + delta_logits
        log_normalizers = jnp.logaddexp(log_normalizers, jax.nn.logsumexp(logits, axis=1))
        is_label = indices_among(added_rows, vocab_size, labels)[:, None] == np.arange(len(rows))
        label_logits += (delta_logits * is_label * mask[:, None]).sum()
        mean_logits += (delta_logits * mask[:, None]).sum() / vocab_size
    return (log_normalizers * mask).sum(), label_logits, mean_logits


def summed_loss(
    model: Transformer,
    backend: XlaBackend,
    batch: Batch,
    seeds: DropoutSeeds,
    smoothing: float,
    sums: OutputSums = output_sums,
) -> Totals:
    """Sum the loss over a batch. `model` must be bound to its parameters.

    -log p(token) is logsumexp(logits) - logits[token], and only the first term needs every logit.
    """
    x = _decoder_output(model, batch, seeds).reshape(-1, model.config.width)
    labels, mask = batch.labels.ravel(), batch.mask.ravel().astype(jnp.float32)
    log_normalizers, label_logits, mean_logits = sums(model, backend, x, labels, mask)
    loss = log_normalizers - (1 - smoothing) * label_logits - smoothing * mean_logits
    return Totals(loss, log_normalizers - label_logits, mask.sum())


def custom_loss(
    model: Transformer, batch: Batch, seeds: DropoutSeeds, loss: TokenLoss, rows_with_deltas: tuple[int, ...]
) -> Totals:
    """Sum the user's loss over a batch. Unlike `summed_loss`, it holds all the logits at once."""
    x = _decoder_output(model, batch, seeds)
    logits = model.embedding.logits(x).astype(jnp.float32)
    if rows_with_deltas:
        logits = logits.at[..., np.array(rows_with_deltas)].add(model.operations.matmul(x, output_deltas(model)))
    if (shape := jnp.shape(losses := loss(logits, batch))) != batch.labels.shape:
        raise TransformerError(
            f"loss must give one number for each token, in the labels' shape {batch.labels.shape}, and not {shape}."
        )
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(jax.lax.stop_gradient(logits), batch.labels)
    terms = losses, cross_entropy, 1
    return Totals(*(jnp.where(batch.mask, each, 0).sum(dtype=jnp.float32) for each in terms))


def _decoder_output(model: Transformer, batch: Batch, seeds: DropoutSeeds) -> Array:
    source, target = _isolate_padding(batch.source, -1), _isolate_padding(batch.target, -2)
    return model.decode(model.encode(source, seeds), source, target, seeds)


def _logit_sums(
    x: Array, label_rows: Array, mean_row: Array, bias: Array | None, labels: Array, mask: Array
) -> tuple[Array, Array]:
    x = x * mask[:, None]
    label_logits, mean_logits = (x * label_rows).sum(), (x.sum(axis=0) * mean_row).sum()
    if bias is not None:
        label_logits += (bias[labels] * mask).sum()
        mean_logits += bias.mean() * mask.sum()
    return label_logits, mean_logits


def _round_like(like: Array, x: Array) -> Array:
    """Round to `like`'s precision but stay in float32. A GPU's compiler would remove a cast there and back."""
    x, info = x.astype(jnp.float32), jnp.finfo(like.dtype)
    return x if like.dtype == x.dtype else jax.lax.reduce_precision(x, info.nexp, info.nmant)


def _isolate_padding(rows: Packed, first: int) -> Packed:
    """Give each padding token its own segment id, counting down in twos from `first`.

    As one segment, a row's padding would cost native attention as much as a sentence of that length.
    """
    padding_segments = first - 2 * jnp.arange(rows.segments.shape[1])
    return rows._replace(segments=jnp.where(rows.segments == 0, padding_segments, rows.segments))

"""Cross-entropy with label smoothing (paper §5.4)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.data.packing import Batch, Packed
from transformer.kernels.forms import Kernels
from transformer.model.dropout import DropoutSeeds
from transformer.model.network import Transformer


class Totals(NamedTuple):
    """Summed, not averaged: devices and micro-batches hold different numbers of tokens."""

    loss: Float[Array, ""]  # With smoothing.
    cross_entropy: Float[Array, ""]
    tokens: Float[Array, ""]


def summed_loss(model: Transformer, kernels: Kernels, batch: Batch, seeds: DropoutSeeds, smoothing: float) -> Totals:
    """-log p(token) is logsumexp(logits) - logits[token]. Only the first term needs every logit.

    `model` is bound to its weights.
    """
    source, target = _with_lone_padding(batch.source, -1), _with_lone_padding(batch.target, -2)
    x = model.decode(model.encode(source, seeds), source, target, seeds).reshape(-1, model.config.width)
    kernel, bias = kernels.rounded(model.embedding.kernel), model.embedding.bias
    labels, real = batch.labels.ravel(), batch.mask.ravel().astype(jnp.float32)

    normalisers = kernels.summed_normalisers(x, kernel, bias, real)
    # Rounded as in the product above, so that the two terms' errors cancel.
    exact, x = _rounded_like(kernel, model.embedding.kernel), _rounded_like(kernel, x) * real[:, None]
    label_logits, mean_logits = (x * exact[labels]).sum(), (x.sum(axis=0) * exact.mean(axis=0)).sum()
    if bias is not None:
        label_logits += (bias[labels] * real).sum()
        mean_logits += bias.mean() * real.sum()
    loss = normalisers - (1 - smoothing) * label_logits - smoothing * mean_logits
    return Totals(loss, normalisers - label_logits, real.sum())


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

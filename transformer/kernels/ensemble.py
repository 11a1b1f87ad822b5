"""An ensemble's prediction: the mean of its members' probabilities."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.accelerator.decoding import SinglePassLogits
from transformer.kernels.cpu.decoding import StreamingTopK
from transformer.kernels.logits import (
    Candidates,
    Columns,
    Prediction,
    StoredLogits,
    TokenLists,
    is_allowed,
    top_tokens,
    with_logits,
)

RESCORED = 7  # This many more candidates are found in int8 than are asked for, before all get their exact scores.


def averaged(predictions: Sequence[Any]) -> Prediction:
    if len(predictions) == 1:
        return predictions[0]
    if isinstance(predictions[0], SinglePassLogits):
        return SinglePassLogits(log_mean([jax.nn.log_softmax(each.rows) for each in predictions]))
    if all(isinstance(each, StreamingTopK) for each in predictions):
        return NativeAverage(tuple(predictions))
    return StoredLogits(log_mean([jax.nn.log_softmax(each.logits(), axis=0) for each in predictions]))


def log_mean(log_probs: Sequence[Array]) -> Array:
    return functools.reduce(jnp.logaddexp, log_probs) - math.log(len(log_probs))


class NativeAverage(NamedTuple):
    """It chooses among all tokens, and then rescores the best in float32, as one native model does."""

    members: tuple[StreamingTopK, ...]

    def candidates(self, count: int, banned: TokenLists, requested: TokenLists, sum_rest: bool = False) -> Candidates:
        rough = [_exponentials(member.logit_rows()) for member in self.members]
        # The mean stays a probability, since logarithms of the whole vocabulary would take longer than the model.
        mean = sum(exponentials / (len(rough) * total) for exponentials, total, _ in rough)
        rest = with_logits(jnp.transpose(mean), jnp.hstack([banned, requested]), -jnp.inf)
        probabilities, chosen = top_tokens(rest, count + RESCORED)
        best, listed = chosen.shape[1], jnp.hstack([chosen, requested])
        is_candidate = jnp.hstack([~jnp.isneginf(probabilities), is_allowed(requested, banned)])

        def exact(member: StreamingTopK, exponentials: Array, total: Array, highest: Array) -> Array:
            logits = member.exact_logits(listed) - highest
            change = jnp.exp(logits[:, :best]) - jnp.take_along_axis(exponentials, chosen, axis=1)
            return logits - jnp.log(total + jnp.where(is_candidate[:, :best], change, 0).sum(axis=1, keepdims=True))

        scores = log_mean([exact(member, *each) for member, each in zip(self.members, rough, strict=True)])
        scores = jnp.where(is_candidate, scores, -jnp.inf)
        top, order = jax.lax.top_k(scores[:, :best], min(count, best))
        tokens = jnp.hstack([jnp.take_along_axis(chosen, order, axis=1), requested])
        rest_log_normalizer = jnp.log(jnp.maximum(rest, 0).sum(axis=0)) if sum_rest else None
        return Candidates(tokens, jnp.hstack([top, scores[:, best:]]), jnp.zeros(len(tokens)), rest_log_normalizer)

    def logits(self) -> Columns:
        return log_mean([jax.nn.log_softmax(member.logit_rows()) for member in self.members]).T


def _exponentials(logits: Float[Array, "rows vocab"]) -> tuple[Array, Array, Array]:
    """exp(logits - highest), each row's sum of them, and its highest logit."""
    highest = logits.max(axis=1, keepdims=True)
    exponentials = jnp.exp(logits - highest)
    return exponentials, exponentials.sum(axis=1, keepdims=True), highest

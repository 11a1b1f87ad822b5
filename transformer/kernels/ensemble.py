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
from transformer.kernels.logits import Candidates, Columns, Prediction, StoredLogits, TokenLists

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
        logits = [member.logit_rows() for member in self.members]
        normalizers = [jax.nn.logsumexp(each, axis=1, keepdims=True) for each in logits]
        mean = log_mean([each - normalizer for each, normalizer in zip(logits, normalizers, strict=True)])
        found = SinglePassLogits(mean).candidates(count + RESCORED, banned, requested, sum_rest)
        best, is_allowed = found.tokens.shape[1] - requested.shape[1], ~jnp.isneginf(found.logits)

        def exact(member: StreamingTopK, rough: Array, normalizer: Array) -> Float[Array, "rows listed"]:
            scores = member.exact_logits(found.tokens) - normalizer
            change = jnp.exp(scores) - jnp.exp(jnp.take_along_axis(rough, found.tokens, axis=1) - normalizer)
            return scores - jnp.log1p(jnp.where(is_allowed, change, 0).sum(axis=1, keepdims=True))

        scores = jnp.where(is_allowed, log_mean(list(map(exact, self.members, logits, normalizers))), -jnp.inf)
        top, order = jax.lax.top_k(scores[:, :best], min(count, best))
        tokens = jnp.hstack([jnp.take_along_axis(found.tokens, order, axis=1), requested])
        return Candidates(tokens, jnp.hstack([top, scores[:, best:]]), jnp.zeros(len(mean)), found.rest_log_normalizer)

    def logits(self) -> Columns:
        return log_mean([jax.nn.log_softmax(member.logit_rows()) for member in self.members]).T

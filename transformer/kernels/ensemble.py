"""An ensemble's prediction: the mean of its members' probabilities."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer.kernels.accelerator.decoding import SinglePassLogits
from transformer.kernels.cpu.decoding import StreamingTopK, mixture_top_k
from transformer.kernels.logits import NO_TOKEN, Candidates, Columns, Prediction, StoredLogits, TokenLists, is_allowed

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
        first, biases = self.members[0], [member.bias for member in self.members]
        rough = [member.centered_logits() for member in self.members]
        best, excluded = min(count + RESCORED, first.packed.shape[0]), jnp.hstack([banned, requested])
        chosen, log_normalizers, rest = mixture_top_k(first.library, rough, biases, first.live, excluded, best)
        is_candidate = jnp.hstack([chosen != NO_TOKEN, is_allowed(requested, banned)])
        listed = jnp.maximum(jnp.hstack([chosen, requested]), 0)

        def exact(member: StreamingTopK, logits: Array, log_normalizer: Array) -> Array:
            """The member's log-probabilities. Its normalizer is corrected for the tokens that are rescored."""
            log_probs = member.exact_logits(listed) - member.mean_logit() - log_normalizer[:, None]
            before = jnp.take_along_axis(logits, listed, axis=1) - log_normalizer[:, None]
            before += 0 if member.bias is None else member.bias[listed]
            change = jnp.where(is_candidate, jnp.exp(log_probs) - jnp.exp(before), 0)
            return log_probs - jnp.log1p(change[:, :best].sum(axis=1, keepdims=True))

        scores = log_mean([exact(*each) for each in zip(self.members, rough, log_normalizers, strict=True)])
        scores = jnp.where(is_candidate, scores, -jnp.inf)
        top, order = jax.lax.top_k(scores[:, :best], min(count, best))
        tokens = jnp.hstack([jnp.take_along_axis(listed, order, axis=1), requested])
        rest_log_normalizer = jnp.log(rest / len(rough)) if sum_rest else None
        return Candidates(tokens, jnp.hstack([top, scores[:, best:]]), jnp.zeros(len(tokens)), rest_log_normalizer)

    def logits(self) -> Columns:
        return log_mean([jax.nn.log_softmax(member.logit_rows()) for member in self.members]).T

"""An ensemble's prediction: the mean of its members' probabilities.

Its logits are the log of that mean, plus the mean of the members' log normalizers. The probabilities don't depend on
that offset, but the repetition penalty does, and must be as strong as it is for a member.
"""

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
        return SinglePassLogits(mixed_logits([each.rows for each in predictions], axis=-1))
    if all(isinstance(each, StreamingTopK) for each in predictions):
        return NativeAverage(tuple(predictions))
    return StoredLogits(mixed_logits([each.logits() for each in predictions], axis=0))


def mixed_logits(logits: Sequence[Array], axis: int) -> Array:
    normalizers = [jax.nn.logsumexp(each, axis=axis, keepdims=True) for each in logits]
    return log_mean(list(map(jnp.subtract, logits, normalizers))) + sum(normalizers) / len(logits)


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

        def exact(member: StreamingTopK, logits: Array, rough_normalizer: Array) -> tuple[Array, Array]:
            """The member's log-probabilities, and its log normalizer, which is corrected for the rescored tokens."""
            log_normalizer = member.mean_logit() + rough_normalizer[:, None]
            log_probs = member.exact_logits(listed) - log_normalizer
            before = jnp.take_along_axis(logits, listed, axis=1) - rough_normalizer[:, None]
            before += 0 if member.bias is None else member.bias[listed]
            change = jnp.where(is_candidate, jnp.exp(log_probs) - jnp.exp(before), 0)
            correction = jnp.log1p(change[:, :best].sum(axis=1, keepdims=True))
            return log_probs - correction, (log_normalizer + correction)[:, 0]

        log_probs, normalizers = zip(*map(exact, self.members, rough, log_normalizers), strict=True)
        offset = jnp.stack(normalizers).mean(axis=0)
        scores = jnp.where(is_candidate, log_mean(log_probs) + offset[:, None], -jnp.inf)
        top, order = jax.lax.top_k(scores[:, :best], min(count, best))
        tokens = jnp.hstack([jnp.take_along_axis(listed, order, axis=1), requested])
        rest_log_normalizer = jnp.log(rest / len(rough)) + offset if sum_rest else None
        return Candidates(tokens, jnp.hstack([top, scores[:, best:]]), offset, rest_log_normalizer)

    def logits(self) -> Columns:
        return mixed_logits([member.logit_rows() for member in self.members], axis=-1).T

"""The log-probability that a model gives to each of some pairs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.packing import Batch
from transformer.data.store import TokenStore
from transformer.devices import Devices, parallel
from transformer.inference.placed import Network, PlacedModel
from transformer.inference.rows import by_target_token
from transformer.inference.weights import Weights


def score_pairs(model: PlacedModel, pairs: TokenStore) -> np.ndarray:
    """Σ log p(target token | source, earlier target tokens), for each pair."""
    scores = np.zeros(len(pairs))
    for index, log_probs in by_target_token(model, pairs, scoring_program(model.network, model.devices)):
        scores[index] = log_probs.sum(dtype=np.float64)
    return scores


@functools.lru_cache(maxsize=8)
def scoring_program(network: Network, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    def token_log_probs(weights: Weights, batch: Batch) -> jax.Array:
        logits = network.bind(weights)(batch.source, batch.target)
        return jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

    return parallel(token_log_probs, devices, in_axes=(None, 0))

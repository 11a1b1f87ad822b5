"""The encoder's output for each of some sentences."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from transformer.data.packing import Batch
from transformer.data.store import Sentences, TokenStore
from transformer.devices import Devices, parallel
from transformer.inference.placed import Network, PlacedModel
from transformer.inference.rows import by_target_token
from transformer.inference.weights import Weights


def encode_sources(model: PlacedModel, sources: Sentences) -> list[np.ndarray]:
    """A (tokens, width) array for each."""
    # Paired with itself, a source lies in the same places on both sides.
    found = by_target_token(model, TokenStore.of(sources, sources), _program(model.network, model.devices))
    states = {index: vectors.copy() for index, vectors in found}
    return [states[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=8)
def _program(network: Network, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    return parallel(lambda weights, batch: network.bind(weights).encode(batch.source), devices, in_axes=(None, 0))

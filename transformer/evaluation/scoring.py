"""The log-probability that a model gives to each of some pairs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batches import rows_of
from transformer.data.packing import Batch, RowShape, power_of_two
from transformer.data.store import TokenStore
from transformer.data.streams import chunked
from transformer.decoding.engine import Engine
from transformer.devices import Devices, on_cpu, parallel
from transformer.model.network import Params, Transformer

CPU_TOKENS, ACCELERATOR_TOKENS = 512, 8192  # For one device in one call.


def score_pairs(engine: Engine, pairs: TokenStore) -> np.ndarray:
    """Σ log p(target token | source, earlier target tokens), for each pair."""
    scores = np.zeros(len(pairs))
    if not len(pairs):
        return scores
    devices = engine.devices
    length = power_of_two(max(pairs.source.lengths.max(), pairs.target.lengths.max(), 64))
    shape = RowShape(length, length)
    count = max((CPU_TOKENS if on_cpu() else ACCELERATOR_TOKENS) // length, 1) * len(devices)
    for rows in chunked(rows_of(pairs, np.arange(len(pairs)), shape), count):
        batch = pairs.batch(rows + [[]] * (count - len(rows)), shape, engine.model.config.start_id)
        by_device = jax.tree.map(lambda leaf: leaf.reshape(len(devices), -1, length), batch)
        log_probs = np.asarray(_program(engine.model, devices)(engine.params, by_device))
        for row, segments, values in zip(rows, batch.target.segments, log_probs.reshape(count, -1), strict=False):
            scores[row] = np.bincount(segments, values)[1:]
    return scores


@functools.lru_cache(maxsize=8)
def _program(model: Transformer, devices: Devices) -> Callable[[Params, Batch], Any]:
    def token_log_probs(params: Params, batch: Batch) -> Any:
        logits: Any = model.apply({"params": params}, batch.source, batch.target)
        return jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

    return parallel(token_log_probs, devices, in_axes=(None, 0))

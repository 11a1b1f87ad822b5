"""For each token of a target: its log-probability, and how much it draws on each token of the source."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.data.packing import Batch
from transformer.data.store import Sentences, TokenStore
from transformer.devices import Devices, parallel
from transformer.inference.placed import Network, PlacedModel
from transformer.inference.rows import by_target_token
from transformer.inference.weights import Weights
from transformer.kernels.prediction import NO_TOKEN
from transformer.model.attention import Heads, dot_product_attention
from transformer.model.masks import Mask, same_sentence
from transformer.rounding import power_of_two

ROW_LENGTH = 128  # It holds nearly any sentence, so that one compiled program serves most files.
TINY = 1e-20


class Alignment(NamedTuple):
    log_probs: Float[np.ndarray, " target"]
    links: Float[np.ndarray, "target source"]  # Each row sums to 1.


def align(model: PlacedModel, sources: Sentences, targets: Sentences) -> list[Alignment]:
    """One pass over all the positions at once, in the precision that decodes."""
    lengths = [power_of_two(max(*map(len, pair), ROW_LENGTH)) for pair in zip(sources, targets, strict=True)]
    program, found = _program(model.network, model.devices), {}
    for length in sorted(set(lengths)):  # A long pair doesn't widen the rows of the others.
        chosen = [index for index, own in enumerate(lengths) if own == length]
        pairs = TokenStore.of([sources[index] for index in chosen], [targets[index] for index in chosen])
        for place, result in by_target_token(model, pairs, program, length):
            own = result[:, : 1 + pairs.source.lengths[place]].copy()
            found[chosen[place]] = Alignment(own[:, 0], own[:, 1:])
    return [found[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=8)
def _program(network: Network, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    def log_probs_and_links(weights: Weights, batch: Batch) -> jax.Array:
        source, target, config = batch.source, batch.target, network.config
        live, asked = (source.segments > 0) | batch.mask, []

        def attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> Any:
            asked.append((queries, keys, values))  # The faster forms never hold their weights.
            return network.kernels.attention(live)(queries, keys, values, mask, scaled)

        prediction: Any = network.bind(weights, live, attention, predicts=True, rounds=True)(source, target)
        labels = batch.labels.reshape(-1, 1)
        found = prediction.candidates(1, jnp.full_like(labels, NO_TOKEN), labels)
        log_probs = (found.logits[:, -1] - found.normaliser).reshape(batch.labels.shape)

        mask = Mask(same_sentence(target.segments, source.segments))
        # Each decoder layer attends to the target, and then to the source.
        layers = [
            dot_product_attention(queries.astype(jnp.float32), keys, values, mask, config.scale_attention)[1]
            for queries, keys, values in asked[config.encoder_layers + 1 :: 2]
        ]
        links = mixed_heads(layers, same_sentence(target.segments, target.segments)[:, 0])
        # Each token's links are moved to the left, so that they begin with its own source.
        own = mask.visible[:, 0].argmax(axis=-1, keepdims=True) + jnp.arange(links.shape[-1])
        return jnp.concatenate([log_probs[..., None], jnp.take_along_axis(links, own, -1, mode="clip")], -1)

    return network.kept(parallel(log_probs_and_links, devices, in_axes=(None, 0)), devices, "align")


def mixed_heads(
    layers: Sequence[Float[Array, "rows heads target source"]], together: Bool[Array, "rows target target"]
) -> Float[Array, "rows target source"]:
    """A mean of the heads' weights, in which those that align count most. No model says which they are.

    Such a head looks at one token, and at another for each word. So a head counts by the mutual information between
    the target's and the source's positions, in that sentence alone. Low layers count less, since their sharp heads
    follow the token that was last written, and not the one to come.
    """
    sentence_mean = together / together.sum(axis=-1, keepdims=True)
    links, total = jnp.zeros(()), jnp.zeros(())
    for depth, weights in enumerate(layers, 1):
        overall = jnp.einsum("rtu,rhus->rhts", sentence_mean, weights)
        divergence = (weights * jnp.log((weights + TINY) / (overall + TINY))).sum(axis=-1)
        shares = (depth * jnp.einsum("rtu,rhu->rht", sentence_mean, divergence)) ** 2 + TINY
        links += (shares[..., None] * weights).sum(axis=1)
        total += shares.sum(axis=1)
    return links / total[..., None]

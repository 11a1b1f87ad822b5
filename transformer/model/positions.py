"""How the model knows the order of tokens: the paper's sinusoids (§3.5), or T5's relative bias."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.model.config import ModelConfig


def sinusoids(config: ModelConfig, length: int) -> Float[np.ndarray, "length width"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i / width)), and PE(pos, 2i + 1) is the cosine of the same angle."""
    angles = np.arange(length)[:, None] / 10_000 ** (np.arange(0, config.width, 2) / config.width)
    if config.positions == "sinusoidal_halves":
        return np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)
    encoding = np.empty((length, config.width), np.float32)
    encoding[:, 0::2], encoding[:, 1::2] = np.sin(angles), np.cos(angles)
    return encoding


class RelativeBias(nn.Module):
    """Not in the paper. In T5, each head adds a learnt number to its scores, by the distance from query to key."""

    config: ModelConfig
    causal: bool

    @nn.compact
    def __call__(self, distances: Int[Array, "queries keys"]) -> Float[Array, "heads queries keys"] | None:
        config = self.config
        if config.positions != "relative":
            return None
        table = self.param("table", nn.initializers.normal(1.0), (config.relative_buckets, config.heads))
        reach = config.relative_max_distance
        by_offset = jnp.asarray(table)[self._buckets(np.arange(-reach, reach + 1))]
        return by_offset[jnp.clip(distances, -reach, reach) + reach].transpose(2, 0, 1)

    def _buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Near distances have a bucket each, and far ones share buckets that widen logarithmically."""
        count = self.config.relative_buckets // (1 if self.causal else 2)
        apart = np.maximum(-offsets, 0) if self.causal else np.abs(offsets)
        near = count // 2
        # In float32, as the published weights were trained: some distances lie exactly on a boundary.
        ratios = np.log(np.maximum(apart, near) / near).astype(np.float32)
        spread = ratios / np.float32(math.log(self.config.relative_max_distance / near)) * (count - near)
        buckets = np.where(apart < near, apart, np.minimum(near + spread.astype(int), count - 1))
        return buckets if self.causal else buckets + count * (offsets > 0)

"""Embeddings (paper §3.4), the output layer that shares them, and positions (§3.5)."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.model.config import ModelConfig
from transformer.model.linear import project, project_to_columns, weight


class Embedding(nn.Module):
    """One table serves the source, the target and, when tied, the output layer."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        normal, shape = nn.initializers.normal(config.width**-0.5), (config.vocab_size, config.width)
        self._table = weight(self, "table", normal, shape)
        # A tied model also has a `kernel` once its table has been copied to a lower precision.
        separate = not config.tie_output or self.has_variable("params", "kernel")
        self._kernel = weight(self, "kernel", normal, shape) if separate else self._table
        self._bias = weight(self, "bias", nn.initializers.zeros, shape[:1]) if config.output_bias else None

    def __call__(
        self, tokens: Int[Array, "batch length"], positions: Int[Array, "batch length"], longest: int
    ) -> Float[Array, "batch length width"]:
        config = self.config
        x = jnp.asarray(self._table)[tokens] * (math.sqrt(config.width) if config.scale_embeddings else 1)
        self.sow("intermediates", "embedding", x)
        if config.positions.startswith("sinusoidal"):
            encoding = jnp.asarray(sinusoids(config, longest))[positions]
            self.sow("intermediates", "position_encoding", encoding)
            x = x + encoding
        self.sow("intermediates", "sum", x)
        return x

    def output_weights(self) -> tuple[Float[Array, "vocab width"], Float[Array, " vocab"] | None]:
        return self._kernel, self._bias

    def logits(self, x: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        logits = project(x, self._kernel)
        return logits if self._bias is None else logits + self._bias

    def logit_columns(self, x: Float[Array, "slots beams width"]) -> Float[Array, "vocab slots*beams"]:
        logits = project_to_columns(x.reshape(-1, x.shape[-1]), self._kernel)
        return logits if self._bias is None else logits + self._bias[:, None]


def sinusoids(config: ModelConfig, length: int) -> Float[np.ndarray, "length width"]:
    """PE(p, 2i) = sin(p / 10000^(2i / width)), and PE(p, 2i + 1) is the cosine."""
    angles = np.arange(length)[:, None] / 10_000 ** (np.arange(0, config.width, 2) / config.width)
    axis = 1 if config.positions == "sinusoidal_halves" else 2
    return np.stack([np.sin(angles), np.cos(angles)], axis).reshape(length, -1).astype(np.float32)


class RelativeBias(nn.Module):
    """T5's positions: each head adds a learnt number to its scores, by the distance from query to key."""

    config: ModelConfig
    causal: bool

    @nn.compact
    def __call__(self, key_minus_query: Int[Array, "..."]) -> Float[Array, "... heads"] | None:
        config = self.config
        if config.positions != "relative":
            return None
        table = weight(self, "table", nn.initializers.normal(1.0), (config.relative_buckets, config.heads))
        reach = config.relative_max_distance
        by_offset = jnp.asarray(table)[self._buckets(np.arange(-reach, reach + 1))]
        return by_offset[jnp.clip(key_minus_query, -reach, reach) + reach]

    def _buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Near distances have a bucket each, and far ones share buckets that widen logarithmically."""
        count = self.config.relative_buckets // (1 if self.causal else 2)
        distances = np.maximum(-offsets, 0) if self.causal else np.abs(offsets)
        near = count // 2
        # In float32, as the published weights were trained: some distances lie exactly on a boundary.
        ratios = np.log(np.maximum(distances, near) / near).astype(np.float32)
        spread = ratios / np.float32(math.log(self.config.relative_max_distance / near)) * (count - near)
        buckets = np.where(distances < near, distances, np.minimum(near + spread.astype(int), count - 1))
        return buckets if self.causal else buckets + count * (offsets > 0)

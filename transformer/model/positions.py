"""How the model knows the order of tokens: the paper's sinusoids (§3.5), a learnt table, T5's bias, or rotations."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.model.config import ModelConfig


def sinusoids(config: ModelConfig, length: int) -> Float[np.ndarray, "length width"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i / width)), and PE(pos, 2i + 1) is the cosine of the same angle."""
    positions = config.position_offset + np.arange(length)
    exponents = np.arange(0, config.width, 2) / config.width
    if config.positions == "sinusoidal_fairseq":
        exponents = np.linspace(0, 1, config.width // 2)  # The paper's exponents stop one step short of 1.
    angles = positions[:, None] / 10_000**exponents
    if config.positions != "sinusoidal":
        return np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)
    encoding = np.empty((length, config.width), np.float32)
    encoding[:, 0::2], encoding[:, 1::2] = np.sin(angles), np.cos(angles)
    return encoding


class Rotation(NamedTuple):
    """Not in the paper. Rotary positions (RoPE) rotate each pair of a head's numbers by pos / 10000^(2i / depth).

    The dot product of a query and a key then depends only on their distance. Number i is paired with i + depth / 2.
    """

    cosines: Float[Array, "batch length 1 depth/2"]
    sines: Float[Array, "batch length 1 depth/2"]

    def rotate(self, heads: Float[Array, "batch length heads depth"]) -> Float[Array, "batch length heads depth"]:
        x, y = jnp.split(heads, 2, axis=-1)
        rotated = x * self.cosines - y * self.sines, x * self.sines + y * self.cosines
        return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)


class StackPositions(nn.Module):
    """Tells one stack the order of its tokens, by an `encoding`, a `bias` or a `rotation`. The other two are None."""

    config: ModelConfig
    causal: bool

    def setup(self) -> None:
        config = self.config
        if config.positions == "learnt":
            rows = config.position_offset + config.max_positions
            self.table = self.param("table", nn.initializers.normal(config.width**-0.5), (rows, config.width))
        elif config.positions == "relative":
            self.table = self.param("table", nn.initializers.normal(1.0), (config.relative_buckets, config.heads))

    def encoding(
        self, positions: Int[Array, "batch length"], longest: int
    ) -> Float[Array, "batch length width"] | None:
        """PE(position), which is added to each token's embedding. Every position is below `longest`."""
        config = self.config
        if config.positions.startswith("sinusoidal"):
            return jnp.asarray(sinusoids(config, longest))[positions]
        if config.positions == "learnt":
            # NaN past the table's end, where plain indexing would repeat the last row unnoticed.
            return jnp.asarray(self.table).at[config.position_offset + positions].get(mode="fill")
        return None

    def rotation(self, positions: Int[Array, "batch length"], longest: int) -> Rotation | None:
        if self.config.positions != "rotary":
            return None
        depth = self.config.head_width
        angles = np.arange(longest)[:, None, None] / 10_000 ** (np.arange(0, depth, 2) / depth)
        return Rotation(*(jnp.asarray(wave(angles), jnp.float32)[positions] for wave in (np.cos, np.sin)))

    def bias(self, distances: Int[Array, "queries keys"]) -> Float[Array, "heads queries keys"] | None:
        """Not in the paper. In T5, each head adds a learnt number to its scores, by the distance from query to key."""
        if self.config.positions != "relative":
            return None
        reach = self.config.relative_max_distance
        by_offset = jnp.asarray(self.table)[self._buckets(np.arange(-reach, reach + 1))]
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

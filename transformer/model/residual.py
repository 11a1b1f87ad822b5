"""Layer normalisation, and the residual connection around each sub-layer (paper §3.1)."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, DropoutSeeds

Vectors = Float[Array, "batch length width"]


class Norm(nn.Module):
    """LayerNorm: scale · (x - mean) / √(variance + ε) + shift. T5's RMS norm neither centres nor shifts."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        self.sow("intermediates", "before", x)
        centres, shape = self.config.norm == "layer", x.shape[-1:]
        if centres:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.config.norm_epsilon)
        x = x * self.param("scale", nn.initializers.ones, shape)
        if centres:
            x = x + self.param("shift", nn.initializers.zeros, shape)
        self.sow("intermediates", "after", x)
        return x


class Residual(nn.Module):
    """LayerNorm(x + Sublayer(x)) as in the paper, or with pre-norm x + Sublayer(LayerNorm(x)).

    It is used as `join(x, Sublayer(branch(x)))`.
    """

    config: ModelConfig

    def setup(self) -> None:
        self.norm = Norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def branch(self, x: Vectors) -> Vectors:
        return self.norm(x) if self.config.norm_position == "pre" else x

    def join(self, x: Vectors, update: Vectors, seeds: DropoutSeeds) -> Vectors:
        total = x + self.dropout(update, seeds)
        self.sow("intermediates", "input", x)
        self.sow("intermediates", "update", update)
        self.sow("intermediates", "sum", total)
        return self.norm(total) if self.config.norm_position == "post" else total

"""Layer normalisation, and the residual connection around each sub-layer (paper §3.1)."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, DropoutSeeds

if TYPE_CHECKING:
    from transformer.model.operations import Operations

Vectors = Float[Array, "batch length width"]
Normalize = Callable[[Array, Array, Array | None, float], Array]


def normalize(x: Float[Array, "... width"], scale: Array, shift: Array | None, epsilon: float) -> Array:
    """LayerNorm: scale · (x - mean) / √(variance + ε) + shift. T5's RMS norm has no shift, and doesn't centre."""
    if shift is not None:
        x = x - x.mean(axis=-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * scale
    return x if shift is None else x + shift


class Norm(nn.Module):
    """`normalise`, with its learnt scale and shift."""

    config: ModelConfig
    normalize: Normalize

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        shift = self.param("shift", nn.initializers.zeros, x.shape[-1:]) if self.config.norm == "layer" else None
        normalised = self.normalize(x, scale, shift, self.config.norm_epsilon)
        self.sow("intermediates", "before", x)
        self.sow("intermediates", "after", normalised)
        return normalised


class Residual(nn.Module):
    """LayerNorm(x + Sublayer(x)) as in the paper, or with pre-norm x + Sublayer(LayerNorm(x)).

    It is used as `join(x, Sublayer(branch(x)))`.
    """

    config: ModelConfig
    operations: "Operations"

    def setup(self) -> None:
        self.norm = Norm(self.config, self.operations.normalize)
        self.dropout = Dropout(self.config.dropout)

    def branch(self, x: Vectors) -> Vectors:
        return self.norm(x) if self.config.norm_position == "pre" else x

    def join(self, x: Vectors, update: Vectors, seeds: DropoutSeeds) -> Vectors:
        total = x + self.dropout(update, seeds)
        self.sow("intermediates", "input", x)
        self.sow("intermediates", "update", update)
        self.sow("intermediates", "sum", total)
        return self.norm(total) if self.config.norm_position == "post" else total

"""Embeddings, and the output layer that shares their matrix (paper §3.4)."""

import math
from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.model.config import ModelConfig
from transformer.model.linear import matmul
from transformer.model.residual import Vectors

if TYPE_CHECKING:
    from transformer.model.operations import Operations


def output_layer(
    x: Float[Array, "... width"], kernel: Float[Array, "vocab width"], bias: Float[Array, " vocab"] | None
) -> Float[Array, "... vocab"]:
    """The logits, whose softmax is the next token's probabilities."""
    logits = matmul(x, kernel)
    return logits if bias is None else logits + bias


class Embedding(nn.Module):
    """One table serves the source, the target and, when tied, the output layer."""

    config: ModelConfig
    operations: "Operations"

    def setup(self) -> None:
        config = self.config
        normal, shape = nn.initializers.normal(config.width**-0.5), (config.vocab_size, config.width)
        self.table = self.param("table", normal, shape)
        self.kernel = self.table if config.tie_output else self.param("kernel", normal, shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape[:1]) if config.output_bias else None

    def __call__(self, tokens: Int[Array, "batch length"], position_encoding: Vectors | None) -> Vectors:
        """table[token] · √width + PE(position)."""
        config = self.config
        x = jnp.asarray(self.table)[tokens]
        if config.scale_embeddings:
            x = x * math.sqrt(config.width)
        self.sow("intermediates", "embedding", x)
        if position_encoding is not None:
            self.sow("intermediates", "position_encoding", position_encoding)
            x = x + position_encoding
        self.sow("intermediates", "sum", x)
        return x

    def logits(self, x: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        return self.operations.output_layer(x, self.kernel, self.bias)

"""Scaled dot-product attention (paper §3.2.1) and multi-head attention (§3.2.2)."""

from typing import Any, Protocol, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer.model.config import ModelConfig
from transformer.model.linear import Linear, product

Heads = Float[Array, "batch length heads depth"]
# Finite, so that a padding position, which sees nothing, gets even weights instead of NaN.
MASKED = -1e30


class Memory(Protocol):
    """The keys and values that queries look at: whole rows in training, cached pages in decoding."""

    @property
    def keys(self) -> Array: ...

    @property
    def values(self) -> Array: ...

    def holding(self, keys: Heads, values: Heads) -> Self: ...

    def weights(self, queries: Heads) -> Array:
        """softmax(QKᵀ), over the keys that each query may see."""

    def mix(self, weights: Array) -> Heads:
        """The weighted sums of the values."""


class RowMemory(struct.PyTreeNode):
    mask: Bool[Array, "batch 1 queries keys"]
    bias: Float[Array, "heads queries keys"] | None
    dtype: Any = struct.field(pytree_node=False)  # Of the products' operands.
    keys: Any = None
    values: Any = None

    def holding(self, keys: Heads, values: Heads) -> Self:
        return self.replace(keys=keys.astype(self.dtype), values=values.astype(self.dtype))

    def weights(self, queries: Heads) -> Float[Array, "batch heads queries keys"]:
        scores = product("bqhd,bkhd->bhqk", queries, self.keys)
        if self.bias is not None:
            scores = scores + self.bias
        return jax.nn.softmax(jnp.where(self.mask, scores, MASKED))

    def mix(self, weights: Float[Array, "batch heads queries keys"]) -> Heads:
        return product("bhqk,bkhd->bqhd", weights, self.values)


def same_sentence(
    query_segments: Int[Array, "batch queries"], key_segments: Int[Array, "batch keys"]
) -> Bool[Array, "batch 1 queries keys"]:
    return (query_segments[:, :, None] == key_segments[:, None, :])[:, None]


class MultiHeadAttention(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        inner = config.heads * config.head_width
        self.query = Linear(inner, config.attention_bias)
        self.key = Linear(inner, config.attention_bias)
        self.value = Linear(inner, config.attention_bias)
        self.output = Linear(config.width, config.attention_bias)
        # The first three as one matrix. Only weights that were prepared for decoding have it.
        self.fused = Linear(3 * inner, config.attention_bias)

    def attend_to_self(self, x: Float[Array, "batch length width"], memory: Memory) -> tuple[Array, Memory]:
        """Adds x's keys and values to the memory, then attends to it."""
        if self.has_variable("params", "fused"):
            queries, keys, values = jnp.split(self._heads(self.fused(x)), 3, axis=-2)
        else:
            queries, (keys, values) = self._heads(self.query(x)), self.keys_and_values(x)
        memory = memory.holding(keys, values)
        return self._attend(queries, memory), memory

    def attend_to(self, x: Float[Array, "batch length width"], memory: Memory) -> Array:
        return self._attend(self._heads(self.query(x)), memory)

    def keys_and_values(self, x: Float[Array, "batch length width"]) -> tuple[Heads, Heads]:
        return self._heads(self.key(x)), self._heads(self.value(x))

    def _attend(self, queries: Heads, memory: Memory) -> Float[Array, "batch length width"]:
        if self.config.scale_attention:
            queries = queries * self.config.head_width**-0.5
        weights = memory.weights(queries)
        self.sow("intermediates", "weights", weights)
        return self.output(memory.mix(weights).reshape(*queries.shape[:2], -1))

    @nn.nowrap
    def _heads(self, x: Array) -> Heads:
        return x.reshape(*x.shape[:2], -1, self.config.head_width)

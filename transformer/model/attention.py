"""Scaled dot-product attention (paper §3.2.1) and multi-head attention (§3.2.2)."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.model.config import ModelConfig
from transformer.model.linear import Linear
from transformer.model.masks import Mask
from transformer.model.positions import Rotation
from transformer.model.residual import Norm, Vectors

if TYPE_CHECKING:
    from transformer.model.operations import Operations

Heads = Float[Array, "batch length heads depth"]
KeysAndValues = tuple[Heads, Heads]
Weights = Float[Array, "batch heads queries keys"]
# A fused implementation never materialises the attention weights, and returns None for them.
Attention = Callable[[Heads, Heads, Heads, Mask, bool], tuple[Heads, Weights | None]]
# The paper's -∞. Finite, so that a position that sees nothing gets uniform weights instead of NaN.
MASKED = -1e30


def dot_product_attention(
    queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool = True
) -> tuple[Heads, Weights]:
    """softmax(QKᵀ / √d) V (paper, equation 1) for each head, and the weights that the softmax gave."""
    keys, values = repeat_kv(queries, keys, values)
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys)
    if scaled:
        scores = scores / math.sqrt(queries.shape[-1])
    if mask.bias is not None:
        scores = scores + mask.bias
    weights = jax.nn.softmax(jnp.where(mask.visible, scores, MASKED), axis=-1)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values), weights


def repeat_kv(queries: Heads, keys: Heads, values: Heads) -> KeysAndValues:
    """Not in the paper. In grouped-query attention, each group of consecutive heads shares its keys and values."""
    group = queries.shape[2] // keys.shape[2]
    return (keys, values) if group == 1 else (jnp.repeat(keys, group, axis=2), jnp.repeat(values, group, axis=2))


class MultiHeadAttention(nn.Module):
    """Concat(head₁, …, headₕ) Wᴼ, where headᵢ = Attention(QWᵢ^Q, KWᵢ^K, VWᵢ^V).

    The heads' matrices stand side by side: `query` is all the Wᵢ^Q, and likewise `key` and `value`.
    """

    config: ModelConfig
    operations: "Operations"

    def setup(self) -> None:
        config, matmul = self.config, self.operations.matmul
        self.query = Linear(config.heads * config.head_width, config.attention_bias, matmul)
        self.key = Linear(config.key_value_heads * config.head_width, config.attention_bias, matmul)
        self.value = Linear(config.key_value_heads * config.head_width, config.attention_bias, matmul)
        self.output = Linear(config.width, config.attention_bias, matmul)
        self.query_norm = Norm(replace(config, norm="rms"), self.operations.normalize)
        self.key_norm = Norm(replace(config, norm="rms"), self.operations.normalize)

    def keys_and_values(self, attended: Vectors, rotation: Rotation | None = None) -> KeysAndValues:
        """Project the keys and values. This is a separate step so that decoding can cache them."""
        keys = self._normalize_and_rotate(self._split_heads(self.key(attended)), self.key_norm, rotation)
        return keys, self._split_heads(self.value(attended))

    def __call__(self, x: Vectors, keys: Heads, values: Heads, mask: Mask) -> Vectors:
        queries = self._normalize_and_rotate(self._split_heads(self.query(x)), self.query_norm, mask.rotation)
        heads, weights = self.operations.attention(queries, keys, values, mask, self.config.scale_attention)
        self.sow("intermediates", "weights", weights)
        concatenated = heads.reshape(*x.shape[:2], -1)
        return self.output(concatenated)

    @nn.nowrap
    def _split_heads(self, x: Float[Array, "batch length heads*depth"]) -> Heads:
        return x.reshape(*x.shape[:2], -1, self.config.head_width)

    @nn.nowrap
    def _normalize_and_rotate(self, heads: Heads, norm: Norm, rotation: Rotation | None) -> Heads:
        """The paper does neither. QK-norm bounds the scores, which steadies training at high learning rates."""
        if self.config.qk_norm:
            heads = norm(heads)
        return heads if rotation is None else rotation.rotate(heads)

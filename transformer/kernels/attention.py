"""Attention over whole rows, in the precision that suits the hardware."""

from typing import Any

import jax
import jax.numpy as jnp

from transformer.kernels.hardware import Hardware
from transformer.kernels.products import einsum
from transformer.model.attention import MASKED, Heads, Weights
from transformer.model.masks import Mask


def attention(
    hardware: Hardware, dtype: Any, queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool
) -> tuple[Heads, Weights]:
    """`dot_product_attention`, with products of `dtype`. The queries are scaled, being fewer than the scores."""
    if scaled:
        queries = queries * queries.shape[-1] ** -0.5
    scores = einsum(hardware, "bqhd,bkhd->bhqk", queries, keys.astype(dtype))
    if mask.bias is not None:
        scores = scores + mask.bias
    weights = jax.nn.softmax(jnp.where(mask.visible, scores, MASKED))
    return einsum(hardware, "bhqk,bkhd->bqhd", weights, values.astype(dtype)), weights

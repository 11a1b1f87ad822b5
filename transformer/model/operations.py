"""The operations in which the model spends its time."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array

from transformer.model.attention import Attention, dot_product_attention
from transformer.model.embedding import output_layer
from transformer.model.linear import Matmul, matmul
from transformer.model.residual import Normalize, normalize


@dataclass(frozen=True)
class Operations:
    """The defaults are the plain definitions. kernels/ has faster implementations of them."""

    matmul: Matmul = matmul
    attention: Attention = dot_product_attention
    output_layer: Callable[[Array, Array, Array | None], Array] = output_layer
    normalize: Normalize = normalize
    normalize_embeddings: Normalize = normalize
    # These two follow the feed-forward network's up projection.
    add_bias: Callable[[Array, Array], Array] = operator.add
    relu: Callable[[Array], Array] = jax.nn.relu

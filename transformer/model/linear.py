"""A learnt linear map: each W, with its b, in the paper's equations."""

import operator
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

Kernel = Float[Array, "outputs inputs"]  # The paper's W, transposed.
Matmul = Callable[[Array, Kernel], Array]


def matmul(x: Float[Array, "... inputs"], kernel: Kernel) -> Float[Array, "... outputs"]:
    """xW."""
    return jnp.einsum("...i,oi->...o", x, kernel)


class Linear(nn.Module):
    """xW + b."""

    outputs: int
    use_bias: bool
    matmul: Matmul
    add_bias: Callable[[Array, Array], Array] = operator.add

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = self.matmul(x, self.param("kernel", nn.initializers.xavier_uniform(), (self.outputs, x.shape[-1])))
        return self.add_bias(y, self.param("bias", nn.initializers.zeros, (self.outputs,))) if self.use_bias else y

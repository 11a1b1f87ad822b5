"""The position-wise feed-forward network (paper §3.3)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from transformer.model.config import Activation, ModelConfig
from transformer.model.linear import Linear
from transformer.model.operations import Operations

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,  # max(0, x)
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "swish": jax.nn.silu,
}


class FeedForward(nn.Module):
    """Up projection, activation, down projection: max(0, xW₁ + b₁) W₂ + b₂ (paper, equation 2)."""

    config: ModelConfig
    operations: Operations

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        config = self.config
        linear = functools.partial(Linear, use_bias=config.feed_forward_bias, matmul=self.operations.matmul)
        widened = linear(config.feed_forward, add_bias=self.operations.add_bias, name="widen")(x)
        activated = (ACTIVATIONS | {"relu": self.operations.relu})[config.activation](widened)
        if config.gated:
            gates = linear(config.feed_forward, name="gate")(x)
            self.sow("intermediates", "ungated", activated)
            self.sow("intermediates", "gates", gates)
            activated = activated * gates
        self.sow("intermediates", "widened", widened)
        self.sow("intermediates", "activated", activated)
        return linear(config.width, name="narrow")(activated)

"""The position-wise feed-forward network (paper §3.3)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from transformer.model.config import Activation, ModelConfig
from transformer.model.linear import Linear

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "swish": jax.nn.silu,
}


class FeedForward(nn.Module):
    """Widen, activate, narrow: max(0, xW₁ + b₁)W₂ + b₂."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        config = self.config
        widened = Linear(config.feed_forward, config.feed_forward_bias, name="widen")(x)
        activated = ACTIVATIONS[config.activation](widened)
        if config.gated:
            activated = activated * Linear(config.feed_forward, config.feed_forward_bias, name="gate")(x)
        self.sow("intermediates", "widened", widened)
        self.sow("intermediates", "activated", activated)
        return Linear(config.width, config.feed_forward_bias, name="narrow")(activated)

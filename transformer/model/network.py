"""The whole model (paper, figure 1)."""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.data.batching import Packed
from transformer.model.config import ModelConfig
from transformer.model.decoder import Decoder
from transformer.model.dropout import DropoutSeeds
from transformer.model.embedding import Embedding
from transformer.model.encoder import Encoder
from transformer.model.masks import Mask, distances, not_later, same_sentence
from transformer.model.operations import Operations
from transformer.model.positions import StackPositions
from transformer.model.residual import Vectors

Params = dict[str, Any]


class Transformer(nn.Module):
    """The encoder-decoder.

    `source` and `target` are each three (batch, length) arrays: the `tokens`, their `positions` in their
    sentences, and the `segments` that masks.py describes. The target is already shifted right: each of its
    sentences begins with the start token. Dropout is on only when `dropout_seeds` are given.
    """

    config: ModelConfig
    operations: Operations = Operations()
    remat: bool = False  # Gradient checkpointing: recompute each layer's activations in the backward pass.

    def setup(self) -> None:
        self.embedding = Embedding(self.config, self.operations)
        self.encoder = Encoder(self.config, self.operations, self.remat)
        self.decoder = Decoder(self.config, self.operations, self.remat)
        self.encoder_positions = StackPositions(self.config, causal=False)
        self.decoder_positions = StackPositions(self.config, causal=True)

    def __call__(
        self, source: Packed, target: Packed, dropout_seeds: DropoutSeeds = None
    ) -> Float[Array, "batch target vocab"]:
        """The logits of the token that follows each target position."""
        encoded = self.encode(source, dropout_seeds)
        return self.embedding.logits(self.decode(encoded, source, target, dropout_seeds))

    def encode(self, source: Packed, dropout_seeds: DropoutSeeds = None) -> Vectors:
        """The left half of the figure: a vector for each source token."""
        length, positions = source.tokens.shape[1], self.encoder_positions
        x = self.embedding(source.tokens, positions.encoding(source.positions, length))
        visible = same_sentence(source.segments, source.segments)
        mask = Mask(visible, positions.bias(distances(length)), positions.rotation(source.positions, length))
        return self.encoder(x, mask, dropout_seeds)

    def decode(self, encoded: Vectors, source: Packed, target: Packed, dropout_seeds: DropoutSeeds = None) -> Vectors:
        """The right half of the figure, up to the output layer: a vector for each target token."""
        x, target_mask, source_mask = self.decoder_inputs(source, target)
        return self.decoder(x, self.decoder.read_source(encoded), target_mask, source_mask, dropout_seeds)

    def decoder_inputs(self, source: Packed, target: Packed) -> tuple[Vectors, Mask, Mask]:
        """The target's embeddings, and what each of them may see of the target and of the source."""
        length, positions = target.tokens.shape[1], self.decoder_positions
        x = self.embedding(target.tokens, positions.encoding(target.positions, length))
        so_far = same_sentence(target.segments, target.segments) & not_later(length)
        target_mask = Mask(so_far, positions.bias(distances(length)), positions.rotation(target.positions, length))
        return x, target_mask, Mask(same_sentence(target.segments, source.segments))


def initialize(config: ModelConfig, seed: int) -> Params:
    return Transformer(config).lazy_init(jax.random.key(seed), _ONE_TOKEN, _ONE_TOKEN)["params"]


def initial_params(config: ModelConfig, seed: int) -> Params:
    """Random parameters, as numpy arrays."""
    return jax.tree.map(np.asarray, initialize(config, seed))


def param_shapes(config: ModelConfig) -> Params:
    # A stack's layers are alike, and tracing each would add a second to every start-up.
    shallow = Transformer(replace(config, encoder_layers=1, decoder_layers=1))
    shapes = jax.eval_shape(lambda rows: shallow.init(jax.random.key(0), rows, rows), _ONE_TOKEN)["params"]
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        shapes[stack] |= {f"layer_{index}": shapes[stack]["layer_0"] for index in range(layers)}
    return shapes


def count_params(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


_ONE_TOKEN = Packed(*[jax.ShapeDtypeStruct((1, 1), jnp.int32)] * 3)

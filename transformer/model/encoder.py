"""The encoder (paper §3.1)."""

import flax.linen as nn

from transformer.model.attention import MultiHeadAttention
from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, DropoutSeeds
from transformer.model.feed_forward import FeedForward
from transformer.model.masks import Mask
from transformer.model.operations import Operations
from transformer.model.residual import Norm, Residual, Vectors


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward network, each inside a residual connection."""

    config: ModelConfig
    operations: Operations

    def setup(self) -> None:
        self.self_attention = MultiHeadAttention(self.config, self.operations)
        self.self_attention_residual = Residual(self.config, self.operations)
        self.feed_forward = FeedForward(self.config, self.operations)
        self.feed_forward_residual = Residual(self.config, self.operations)

    def __call__(self, x: Vectors, mask: Mask, seeds: DropoutSeeds) -> Vectors:
        branch = self.self_attention_residual.branch(x)
        keys, values = self.self_attention.keys_and_values(branch, mask.rotation)
        x = self.self_attention_residual.join(x, self.self_attention(branch, keys, values, mask), seeds)

        branch = self.feed_forward_residual.branch(x)
        return self.feed_forward_residual.join(x, self.feed_forward(branch), seeds)


class Encoder(nn.Module):
    """A stack of N layers."""

    config: ModelConfig
    operations: Operations
    remat: bool = False

    def setup(self) -> None:
        layer = nn.remat(EncoderLayer) if self.remat else EncoderLayer
        self.layer = [layer(self.config, self.operations) for _ in range(self.config.encoder_layers)]
        self.embedding_norm = Norm(self.config, self.operations.normalize_embeddings)
        self.dropout = Dropout(self.config.dropout)
        self.norm = Norm(self.config, self.operations.normalize)

    def __call__(self, x: Vectors, mask: Mask, seeds: DropoutSeeds) -> Vectors:
        if self.config.embedding_norm:
            x = self.embedding_norm(x)
        x = self.dropout(x, seeds)  # The paper also applies dropout to the embeddings (§5.4).
        for layer in self.layer:
            x = layer(x, mask, seeds)
        return self.norm(x) if self.config.norm_position == "pre" else x

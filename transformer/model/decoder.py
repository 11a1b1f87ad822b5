"""The decoder (paper §3.1)."""

from collections.abc import Sequence

import flax.linen as nn

from transformer.model.attention import Heads, Memory, MultiHeadAttention
from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, RowKeys
from transformer.model.feed_forward import FeedForward
from transformer.model.residual import Norm, Residual, Vectors


class DecoderLayer(nn.Module):
    """Masked self-attention, attention over the source, then a feed-forward network."""

    config: ModelConfig

    def setup(self) -> None:
        self.self_attention = MultiHeadAttention(self.config)
        self.self_attention_residual = Residual(self.config)
        self.cross_attention = MultiHeadAttention(self.config)
        self.cross_attention_residual = Residual(self.config)
        self.feed_forward = FeedForward(self.config)
        self.feed_forward_residual = Residual(self.config)

    def __call__(self, x: Vectors, written: Memory, source: Memory, keys: RowKeys) -> tuple[Vectors, Memory]:
        update, written = self.self_attention.attend_to_self(self.self_attention_residual.branch(x), written)
        x = self.self_attention_residual.join(x, update, keys)

        update = self.cross_attention.attend_to(self.cross_attention_residual.branch(x), source)
        x = self.cross_attention_residual.join(x, update, keys)

        update = self.feed_forward(self.feed_forward_residual.branch(x))
        return self.feed_forward_residual.join(x, update, keys), written


class Decoder(nn.Module):
    config: ModelConfig
    remat: bool = False

    def setup(self) -> None:
        layer = nn.remat(DecoderLayer) if self.remat else DecoderLayer
        self.layer = [layer(self.config) for _ in range(self.config.decoder_layers)]
        self.dropout = Dropout(self.config.dropout)
        self.norm = Norm(self.config)

    def read_source(self, encoded: Vectors) -> list[tuple[Heads, Heads]]:
        """Each layer's keys and values for the source, which are the same at every step."""
        return [layer.cross_attention.keys_and_values(encoded) for layer in self.layer]

    def __call__(
        self, x: Vectors, written: Sequence[Memory], source: Sequence[Memory], keys: RowKeys
    ) -> tuple[Vectors, list[Memory]]:
        """`written` and `source` hold a memory for each layer. The first comes back with x added to it."""
        x = self.dropout(x, keys)
        extended = []
        for layer, layer_written, layer_source in zip(self.layer, written, source, strict=True):
            x, memory = layer(x, layer_written, layer_source, keys)
            extended.append(memory)
        if self.config.norm_position == "pre":
            x = self.norm(x)
        return (x * self.config.width**-0.5 if self.config.scale_output else x), extended

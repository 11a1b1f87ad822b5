"""The encoder (paper §3.1)."""

import flax.linen as nn

from transformer.model.attention import Memory, MultiHeadAttention
from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, RowKeys
from transformer.model.feed_forward import FeedForward
from transformer.model.residual import Norm, Residual, Vectors


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward network, each inside a residual block."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Vectors, memory: Memory, keys: RowKeys) -> Vectors:
        residual = Residual(self.config, name="self_attention_residual")
        attention = MultiHeadAttention(self.config, name="self_attention")
        update, _ = attention.attend_to_self(residual.branch(x), memory)
        x = residual.join(x, update, keys)

        residual = Residual(self.config, name="feed_forward_residual")
        update = FeedForward(self.config, name="feed_forward")(residual.branch(x))
        return residual.join(x, update, keys)


class Encoder(nn.Module):
    config: ModelConfig
    remat: bool = False

    @nn.compact
    def __call__(self, x: Vectors, memory: Memory, keys: RowKeys) -> Vectors:
        layer = nn.remat(EncoderLayer) if self.remat else EncoderLayer
        x = Dropout(self.config.dropout, name="dropout")(x, keys)
        for index in range(self.config.encoder_layers):
            x = layer(self.config, name=f"layer_{index}")(x, memory, keys)
        return Norm(self.config, name="norm")(x) if self.config.norm_position == "pre" else x

"""The decoder (paper §3.1)."""

from collections.abc import Callable, Sequence

import flax.linen as nn

from transformer.model.attention import Heads, KeysAndValues, MultiHeadAttention
from transformer.model.config import ModelConfig
from transformer.model.dropout import Dropout, DropoutSeeds
from transformer.model.feed_forward import FeedForward
from transformer.model.masks import Mask
from transformer.model.operations import Operations
from transformer.model.residual import Norm, Residual, Vectors

# A layer's KV cache stores a new token's keys and values, and returns them with the earlier ones. See engine/runner.py.
Cache = Callable[[Heads, Heads], KeysAndValues]


class DecoderLayer(nn.Module):
    """Masked self-attention, attention over the encoder's output, then a feed-forward network."""

    config: ModelConfig
    operations: Operations

    def setup(self) -> None:
        self.self_attention = MultiHeadAttention(self.config, self.operations)
        self.self_attention_residual = Residual(self.config, self.operations)
        self.cross_attention = MultiHeadAttention(self.config, self.operations)
        self.cross_attention_residual = Residual(self.config, self.operations)
        self.feed_forward = FeedForward(self.config, self.operations)
        self.feed_forward_residual = Residual(self.config, self.operations)

    def __call__(
        self,
        x: Vectors,
        source_keys_and_values: KeysAndValues,
        target_mask: Mask,
        source_mask: Mask,
        seeds: DropoutSeeds,
        cache: Cache | None,
    ) -> Vectors:
        branch = self.self_attention_residual.branch(x)
        keys, values = self.self_attention.keys_and_values(branch, target_mask.rotation)
        if cache is not None:
            keys, values = cache(keys, values)
        x = self.self_attention_residual.join(x, self.self_attention(branch, keys, values, target_mask), seeds)

        branch = self.cross_attention_residual.branch(x)
        keys, values = source_keys_and_values
        x = self.cross_attention_residual.join(x, self.cross_attention(branch, keys, values, source_mask), seeds)

        branch = self.feed_forward_residual.branch(x)
        return self.feed_forward_residual.join(x, self.feed_forward(branch), seeds)


class Decoder(nn.Module):
    """A stack of N layers."""

    config: ModelConfig
    operations: Operations
    remat: bool = False

    def setup(self) -> None:
        layer = nn.remat(DecoderLayer) if self.remat else DecoderLayer
        self.layer = [layer(self.config, self.operations) for _ in range(self.config.decoder_layers)]
        self.embedding_norm = Norm(self.config, self.operations.normalize_embeddings)
        self.dropout = Dropout(self.config.dropout)
        self.norm = Norm(self.config, self.operations.normalize)

    def read_source(self, encoded: Vectors) -> list[KeysAndValues]:
        """Each layer's keys and values for the encoder's output, which are the same for every target token."""
        return [layer.cross_attention.keys_and_values(encoded) for layer in self.layer]

    def __call__(
        self,
        x: Vectors,
        sources: Sequence[KeysAndValues],
        target_mask: Mask,
        source_mask: Mask,
        seeds: DropoutSeeds = None,
        caches: Sequence[Cache] | None = None,
    ) -> Vectors:
        """`sources` and `caches` have an entry for each layer."""
        if self.config.embedding_norm:
            x = self.embedding_norm(x)
        x = self.dropout(x, seeds)  # The paper also applies dropout to the embeddings (§5.4).
        for index, layer in enumerate(self.layer):
            x = layer(x, sources[index], target_mask, source_mask, seeds, caches[index] if caches else None)
        if self.config.norm_position == "pre":
            x = self.norm(x)
        return x * self.config.width**-0.5 if self.config.scale_output else x

"""The whole model (paper, figure 1): over whole rows for training, or a step at a time for decoding."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.data.packing import Packed
from transformer.model.attention import Heads, RowMemory, same_sentence
from transformer.model.cache import Cache, PagedMemory
from transformer.model.config import ModelConfig
from transformer.model.decoder import Decoder
from transformer.model.dropout import RowKeys
from transformer.model.embedding import Embedding, RelativeBias
from transformer.model.encoder import Encoder
from transformer.model.residual import Vectors

Params = dict[str, Any]


class Transformer(nn.Module):
    config: ModelConfig
    attention_dtype: Any = jnp.float32
    remat: bool = False  # Recompute each layer in the backward pass, to save memory.

    def setup(self) -> None:
        self.embedding = Embedding(self.config)
        self.encoder = Encoder(self.config, self.remat)
        self.decoder = Decoder(self.config, self.remat)
        self.encoder_positions = RelativeBias(self.config, causal=False)
        self.decoder_positions = RelativeBias(self.config, causal=True)

    def __call__(self, source: Packed, target: Packed, keys: RowKeys = None) -> Float[Array, "batch target vocab"]:
        """The logits of the token that follows each target position."""
        return self.embedding.logits(self.decode(source, target, keys))

    def encode(self, source: Packed, keys: RowKeys = None) -> Vectors:
        x = self.embedding(source.tokens, source.positions, longest=source.tokens.shape[1])
        return self.encoder(x, self._own_row(source, self.encoder_positions), keys)

    def read_source(self, source: Packed, keys: RowKeys = None) -> list[tuple[Heads, Heads]]:
        """All that the decoder needs of the source: each layer's keys and values."""
        return self.decoder.read_source(self.encode(source, keys))

    def decode(self, source: Packed, target: Packed, keys: RowKeys = None) -> Vectors:
        """The vectors that the output layer turns into logits."""
        across = RowMemory(same_sentence(target.segments, source.segments), None, self.attention_dtype)
        sources = [across.holding(*layer) for layer in self.read_source(source, keys)]
        return self.decode_from(sources, target, keys)

    def decode_from(self, sources: list[RowMemory], target: Packed, keys: RowKeys = None) -> Vectors:
        written = [self._own_row(target, self.decoder_positions)] * len(sources)
        x = self.embedding(target.tokens, target.positions, longest=target.tokens.shape[1])
        return self.decoder(x, written, sources, keys)[0]

    def step(
        self,
        cache: Cache,
        tokens: Int[Array, "slots beams"],
        positions: Int[Array, " slots"],
        running: Bool[Array, " slots"],
        longest: int,
    ) -> tuple[Float[Array, "vocab slots*beams"], Cache, Bool[Array, " slots"]]:
        """Read one token for each beam. Also says which slots were served: the rest found no free page."""
        table, page = cache.written_table.claim(positions, running)
        bias = self.decoder_positions(table.key_minus_query(positions))
        bias = None if bias is None else bias.swapaxes(1, 2)[:, :, None]
        written = [PagedMemory(table, *layer, positions, bias, page) for layer in cache.written]
        sources = [PagedMemory(cache.source_table, *layer, positions) for layer in cache.source]
        x = self.embedding(tokens, positions[:, None], longest)
        x, extended = self.decoder(x, written, sources, None)
        stored = [(memory.keys, memory.values) for memory in extended]
        cache = cache._replace(written_table=table, written=stored)
        return self.embedding.logit_columns(x), cache, page < len(table.owner)

    @nn.nowrap
    def _own_row(self, rows: Packed, relative_bias: RelativeBias) -> RowMemory:
        # A sentence's tokens lie side by side, so distances in the row are distances in the sentence.
        places = jnp.arange(rows.tokens.shape[1])
        key_minus_query = places - places[:, None]
        mask = same_sentence(rows.segments, rows.segments)
        if relative_bias.causal:
            mask = mask & (key_minus_query <= 0)
        bias = relative_bias(key_minus_query)
        return RowMemory(mask, None if bias is None else bias.transpose(2, 0, 1), self.attention_dtype)


def initial_params(config: ModelConfig, seed: int) -> Params:
    """Random weights, as numpy arrays."""
    variables = Transformer(config).lazy_init(jax.random.key(seed), _ONE_TOKEN, _ONE_TOKEN)
    return jax.device_get(variables["params"])


def param_shapes(config: ModelConfig) -> Params:
    return jax.eval_shape(lambda rows: Transformer(config).init(jax.random.key(0), rows, rows), _ONE_TOKEN)["params"]


def count_params(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


_ONE_TOKEN = Packed(*[jax.ShapeDtypeStruct((1, 1), jnp.int32)] * 3)

"""Small models with random weights."""

import functools
from dataclasses import replace

import jax
import numpy as np

from transformer.data.batching import pack_lists, teacher_forcing_batch
from transformer.model.config import ModelConfig
from transformer.model.network import Transformer, param_shapes

PAPER = ModelConfig(vocab_size=40, width=16, feed_forward=24, heads=2, head_width=8, encoder_layers=2, decoder_layers=2)
SHALLOW = replace(PAPER, encoder_layers=1, decoder_layers=1)
PRE_NORM = replace(PAPER, norm_position="pre", attention_bias=True, output_bias=True)
BART_LIKE = replace(SHALLOW, positions="learnt", position_offset=2, max_positions=45, embedding_norm=True)
T5_LIKE = replace(
    PAPER,
    norm="rms",
    norm_position="pre",
    positions="relative",
    relative_buckets=8,
    relative_max_distance=20,
    gated=True,
    activation="gelu_tanh",
    head_width=4,
    tie_output=False,
    scale_attention=False,
    scale_embeddings=False,
    start_id=0,
    end_id=1,
)
MODERN = replace(PAPER, norm="rms", gated=True, positions="rotary", heads=6, kv_heads=2, qk_norm=True)


@functools.cache
def random_params(config, seed=0):
    """Every weight is random, so that no bias or scale can be ignored unnoticed."""
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        return ((path[-1].key == "scale") + 0.3 * random.standard_normal(leaf.shape)).astype(np.float32)

    return jax.tree.map_with_path(draw, param_shapes(config))


def sentences(config, lengths, seed=0):
    random = np.random.default_rng(seed)
    # Id 0 is among them: it must be masked by its segment, never by its value.
    words = [token for token in range(config.vocab_size) if token != config.end_id]
    return [[*random.choice(words, length - 1).tolist(), config.end_id] for length in lengths]


def batch_of(config, source_rows, target_rows, length=24):
    return teacher_forcing_batch(pack_lists(source_rows, length), pack_lists(target_rows, length), config.start_id)


@functools.partial(jax.jit, static_argnums=0)
def _logits(config, params, batch):
    return Transformer(config).apply({"params": params}, batch.source, batch.target)


def logits_of(config, batch, params=None):
    return np.asarray(_logits(config, params or random_params(config), batch))

"""Traces of a long sentence through small models with random weights, one of each family."""

import functools
from dataclasses import replace

import jax

import transformer
from tests.support.marian import tokenizer_files
from tests.support.models import PAPER, PRE_NORM, T5_LIKE, random_params
from tests.support.runs import SOURCES
from transformer.decoding.translator import Translator
from transformer.parallel.devices import local_devices
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.tokenizers.families import MarianTokenizer

CONFIGS = {
    "post-norm": replace(PAPER, activation="swish", positions="sinusoidal_halves", output_bias=True),  # Like Marian.
    "pre-norm": replace(PRE_NORM, output_bias=False),
    "bart": replace(PAPER, positions="learnt", position_offset=2, max_positions=60, embedding_norm=True),
    "t5": replace(T5_LIKE, scale_output=True, feed_forward_bias=False),
}
TOKENS = 50


@functools.cache
def tokenizer():
    return MarianTokenizer(tokenizer_files())


def random_model(family, **generation_config):
    """If the model has an output bias, its likeliest token is the banned <pad>, and the next is <unk>."""
    pad = tokenizer().size - 1
    config = replace(CONFIGS[family], vocab_size=tokenizer().size, pad_id=pad, start_id=pad, end_id=tokenizer().end_id)
    params = jax.tree.map(lambda array: array.copy(), random_params(config))
    if config.output_bias:
        params["embedding"]["bias"][[pad, tokenizer().unknown_id]] = 9, 8
    stored = StoredModel(
        "marian", config, tokenizer(), GenerationConfig(banned_ids=(pad,), **generation_config), params
    )
    return Translator(stored, "float32", local_devices(1))


@functools.cache
def long_trace(family):
    """Trace an input of at least TOKENS tokens, one of them <unk>, and an output of exactly TOKENS."""
    text, words = "龘", iter(" ".join(SOURCES).split())
    while len(tokenizer().encode_source([text])[0]) < TOKENS:
        text += " " + next(words)
    model = random_model(family, options={"min_length": TOKENS - 1, "max_length": TOKENS})
    return transformer.trace(model, text, task="generate")

"""Models of each family, large enough for a GPU's own kernels, and the CPU that they are checked on."""

import functools
from dataclasses import replace

import jax
import numpy as np

from tests.support.models import BART_LIKE, PAPER, T5_LIKE
from transformer.model.network import initial_params
from transformer.parallel.devices import local_devices

SIZES = {"vocab_size": 1003, "width": 128, "feed_forward": 256, "head_width": 64, "encoder_layers": 1}
FAMILIES = {
    "paper": replace(PAPER, **SIZES, decoder_layers=1),
    "t5": replace(T5_LIKE, **SIZES, decoder_layers=1, scale_attention=True),
    "bart": replace(BART_LIKE, **SIZES | {"head_width": 32}, attention_bias=True, output_bias=True, activation="gelu"),
}


def all_cards():
    """In a rehearsal on a CPU, two of its devices play the cards."""
    devices = local_devices()
    return devices[:2] if devices[0].platform == "cpu" else devices


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@functools.cache
def params_of(config):
    """Of the usual size, at which rounding isn't magnified, but with no bias at 0 and no scale at 1."""
    random = np.random.default_rng(0)
    with on_cpu():
        params = initial_params(config, 0)
    return jax.tree.map(lambda leaf: leaf + 0.03 * random.standard_normal(leaf.shape, np.float32), params)

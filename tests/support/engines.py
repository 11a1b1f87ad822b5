"""Engines with random weights, and the plain model to check them by."""

import functools

import numpy as np
from scipy.special import log_softmax

from tests.support.hardware import AVX2
from tests.support.models import batch_of, logits_of, random_params
from transformer.decoding.options import DecodeOptions
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.parallel.devices import local_devices
from transformer.search.state import Sentence, SpecialTokens

LENGTHS = [3, 40, 17, 1, 16, 33, 8, 25, 12, 5, 30, 2, 19, 7, 32, 9, 4, 21, 14, 6]


@functools.cache
def device_model(config, devices=2, precision="float32", hardware=AVX2):
    return DeviceModel(config, random_params(config), precision, local_devices(devices), hardware)


def engine_for(config, **settings):
    return Engine(device_model(config, **settings), SpecialTokens(config.start_id, config.end_id))


def start(engine, sources, max_new_tokens=None, **options):
    sentences = [Sentence(ids, max_new_tokens or len(ids) + 5) for ids in sources]
    return engine.generate(sentences, DecodeOptions(**{"beam": 1, "min_length": 0, "batch_size": 4} | options))


def decode(engine, sources, **options):
    return list(start(engine, sources, **options))


def best_ids(results):
    return [list(best.ids) for best, *_ in results]


def uncached_log_probs(config, source, output, length=48):
    """The plain model's log-probabilities at each position, and their sum for the output's tokens."""
    log_probs = log_softmax(logits_of(config, batch_of(config, [[source]], [[output]], length))[0], axis=-1)
    return log_probs[: len(output)], log_probs[np.arange(len(output)), output].sum()

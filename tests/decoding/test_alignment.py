import jax
import numpy as np
import pytest

from tests.support.compiling import programs_made
from tests.support.engines import device_model, uncached_log_probs
from tests.support.hardware import AVX2, GPU
from tests.support.models import SHALLOW, T5_LIKE, batch_of, random_params, sentences
from transformer.decoding.details import align, average_heads
from transformer.model.network import Transformer


def pairs(config):
    return sentences(config, [9, 30, 2, 17, 40]), sentences(config, [12, 25, 1, 40, 8], seed=1)


@pytest.mark.parametrize(
    ("config", "hardware", "precision", "tolerance"),
    [(T5_LIKE, AVX2, "float32", 1e-4), (SHALLOW, GPU, "bfloat16", 0.1)],
)
def test_each_tokens_log_probability_is_the_plain_models(config, hardware, precision, tolerance):
    sources, targets = pairs(config)
    found = align(device_model(config, precision=precision, hardware=hardware), sources, targets)
    for source, target, (log_probs, links) in zip(sources, targets, found, strict=True):
        expected = uncached_log_probs(config, source, target)[0][np.arange(len(target)), target]
        np.testing.assert_allclose(log_probs, expected, atol=tolerance)
        assert links.shape == (len(target), len(source))
        np.testing.assert_allclose(links.sum(axis=1), 1, atol=1e-4)


def test_packed_links_are_those_of_the_plain_models_attention_to_one_source():
    sources, targets = pairs(T5_LIKE)
    batch = batch_of(T5_LIKE, [sources[:1]], [targets[:1]], length=12)
    apply = jax.jit(lambda *arguments: Transformer(T5_LIKE).apply(*arguments, mutable="intermediates"))
    _, state = apply({"params": random_params(T5_LIKE)}, batch.source, batch.target)
    layers = [state["intermediates"]["decoder"][f"layer_{n}"]["cross_attention"]["weights"][0] for n in range(2)]
    expected = jax.jit(average_heads)(layers, np.ones((1, 12, 12), bool))[0, :, :9]
    model = device_model(T5_LIKE, precision="float32", hardware=AVX2)
    np.testing.assert_allclose(align(model, sources, targets)[0].links, expected, atol=1e-3)
    with programs_made() as made:
        align(model, sentences(T5_LIKE, [100] * 30), sentences(T5_LIKE, [3] * 30))
    assert not made


def test_the_head_that_follows_the_source_outweighs_those_that_stay_put_or_look_everywhere():
    follows, stays, even = np.eye(6)[[2, 0, 1, 4, 3]], np.eye(6)[[5] * 5], np.full((5, 6), 1 / 6)
    links = jax.jit(average_heads)([np.stack([stays, follows, even, stays])[None]], np.ones((1, 5, 5), bool))
    np.testing.assert_allclose(links[0], follows, atol=0.01)

import jax
import numpy as np
import pytest

from tests.support.compiling import programs_made
from tests.support.engines import device_model, uncached_log_probs
from tests.support.hardware import AVX2, GPU
from tests.support.models import SHALLOW, T5_LIKE, batch_of, random_params, sentences
from transformer.decoding.alignment import align, average_heads
from transformer.decoding.forward import row_shape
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
    expected = jax.jit(average_heads)(layers, np.broadcast_to(np.arange(12) < 9, (1, 12, 12)))[0, :, :9]
    model = device_model(T5_LIKE, precision="float32", hardware=AVX2)
    np.testing.assert_allclose(align(model, sources, targets)[0].links, expected, atol=1e-3)
    with programs_made() as made:
        align(model, sentences(T5_LIKE, [100] * 30), sentences(T5_LIKE, [3] * 30))
    assert not made


def test_the_head_that_follows_the_source_outweighs_those_that_stay_put_or_look_everywhere():
    follows, stays, even = np.eye(6)[[2, 0, 1, 4, 3]], np.eye(6)[[5] * 5], np.full((5, 6), 1 / 6)
    links = jax.jit(average_heads)([np.stack([stays, follows, even, stays])[None]], np.ones((1, 5, 6), bool))
    np.testing.assert_allclose(links[0], follows, atol=0.01)


def test_heads_are_weighted_by_each_sentences_own_mutual_information():
    targets, sources = np.array([1, 1, 1, 2, 2, 3, 0]), np.array([1, 1, 2, 2, 2, 2, 3, 3])
    visible = targets[:, None] == sources
    layers = jax.nn.softmax(np.where(visible, np.random.default_rng(0).normal(size=(2, 3, 7, 8)), -1e30))
    links = jax.jit(average_heads)(list(layers[:, None]), visible[None])[0]
    for sentence in (1, 2, 3):
        weights = np.asarray(layers, np.float64)[:, :, targets == sentence][..., sources == sentence]
        information = (weights * np.log(weights / weights.mean(axis=2, keepdims=True))).sum(axis=3).mean(axis=2)
        shares = (information * [[1], [2]]) ** 2 + 1e-20
        expected = np.einsum("lh,lhts->ts", shares / shares.sum(), weights)
        np.testing.assert_allclose(links[targets == sentence][:, sources == sentence], expected, atol=1e-5)


def test_a_short_side_is_not_padded_to_a_long_one_and_the_shapes_are_few():
    lengths = [1, 30, 128, 129, 256, 300, 512, 513, 1024, 1025, 2048]
    shapes = {(source, target): row_shape(source, target, 128) for source in lengths for target in lengths}
    assert all(shape.source >= source and shape.target >= target for (source, target), shape in shapes.items())
    assert (shapes[30, 2048], shapes[1024, 129], shapes[30, 129]) == ((128, 2048), (1024, 256), (256, 256))
    assert len(set(shapes.values())) == 13


def test_a_long_output_among_short_ones_gets_the_plain_models_log_probabilities():
    sources, targets = sentences(T5_LIKE, [9, 20, 5]), sentences(T5_LIKE, [12, 600, 3], seed=1)
    found = align(device_model(T5_LIKE, precision="float32", hardware=AVX2), sources, targets)
    assert [each.links.shape for each in found] == [(12, 9), (600, 20), (3, 5)]
    batch = batch_of(T5_LIKE, [sources[1:2]], [targets[1:2]], length=600)
    logits = jax.jit(Transformer(T5_LIKE).apply)({"params": random_params(T5_LIKE)}, batch.source, batch.target)
    expected = np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(600), targets[1]]
    np.testing.assert_allclose(found[1].log_probs, expected, atol=1e-4)

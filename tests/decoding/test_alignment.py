import jax
import numpy as np
import pytest

from tests.support.compiling import programs_made
from tests.support.engines import decode, device_model, engine_for, uncached_log_probs
from tests.support.hardware import AVX2, GPU
from tests.support.models import SHALLOW, T5_LIKE, batch_of, random_params, sentences
from transformer.decoding.alignment import align, average_heads
from transformer.decoding.forward import row_shape
from transformer.model.network import Transformer


def pairs(config):
    return sentences(config, [9, 30, 2, 17, 40]), sentences(config, [12, 25, 1, 40, 8], seed=1)


@pytest.mark.parametrize(("config", "hardware", "precision"), [(T5_LIKE, AVX2, "float32"), (SHALLOW, GPU, "bfloat16")])
def test_each_tokens_links_add_up_to_one(config, hardware, precision):
    sources, targets = pairs(config)
    found = align(device_model(config, precision=precision, hardware=hardware), sources, targets)
    for source, target, links in zip(sources, targets, found, strict=True):
        assert links.shape == (len(target), len(source))
        np.testing.assert_allclose(links.sum(axis=1), 1, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 3, "n_best": 2, "repetition_penalty": 1.3},
        pytest.param({"sample": True, "temperature": 0.5}, marks=pytest.mark.slow),
        pytest.param({"min_length": 300, "max_new_tokens": 300}, marks=pytest.mark.slow),  # The runner has to grow.
    ],
    ids=str,
)
def test_the_search_keeps_the_plain_models_log_probability_of_each_token(options):
    sources = pairs(SHALLOW)[0]
    for source, found in zip(sources, decode(engine_for(SHALLOW), sources, details=True, **options), strict=True):
        for each in found:
            log_probs = uncached_log_probs(SHALLOW, source, each.ids, options.get("max_new_tokens", 48))[0]
            np.testing.assert_allclose(each.token_log_probs, log_probs[range(len(each.ids)), each.ids], atol=1e-3)


def plain_links(source, target):
    length = max(len(source), len(target))
    batch = batch_of(T5_LIKE, [[source]], [[target]], length=length)
    apply = jax.jit(lambda *arguments: Transformer(T5_LIKE).apply(*arguments, mutable="intermediates"))
    _, state = apply({"params": random_params(T5_LIKE)}, batch.source, batch.target)
    layers = [state["intermediates"]["decoder"][f"layer_{n}"]["cross_attention"]["weights"][0] for n in range(2)]
    visible = np.broadcast_to(np.arange(length) < len(source), (1, length, length))
    return jax.jit(average_heads)(layers, visible)[0, :, : len(source)]


def test_packed_links_are_those_of_the_plain_models_attention_to_one_source():
    sources, targets = pairs(T5_LIKE)
    model = device_model(T5_LIKE, precision="float32", hardware=AVX2)
    np.testing.assert_allclose(align(model, sources, targets)[0], plain_links(sources[0], targets[0]), atol=1e-3)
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


def test_a_long_output_among_short_ones_gets_the_plain_models_links():
    sources, targets = sentences(T5_LIKE, [9, 20, 5]), sentences(T5_LIKE, [12, 600, 3], seed=1)
    found = align(device_model(T5_LIKE, precision="float32", hardware=AVX2), sources, targets)
    assert [links.shape for links in found] == [(12, 9), (600, 20), (3, 5)]
    np.testing.assert_allclose(found[1], plain_links(sources[1], targets[1]), atol=1e-3)

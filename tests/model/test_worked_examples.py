"""The worked examples of docs/how-it-works.md, on the real layers."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.support.models import PAPER, random_params
from transformer.data.batching import pack_lists
from transformer.model.feed_forward import FeedForward
from transformer.model.network import Transformer
from transformer.model.operations import Operations
from transformer.model.residual import Norm, Residual

CONFIG = replace(PAPER, width=4, feed_forward=3, norm_epsilon=1e-12)
X = np.array([0.6, 0.9, 0.8, 0.5])


def test_residual():
    residual = Residual(replace(CONFIG, norm_position="pre"), Operations())
    total = residual.apply({}, X, np.array([0.1, -0.2, 0.3, 0.4]), None, method=Residual.join)
    np.testing.assert_allclose(total, [0.7, 0.7, 1.1, 0.9])


@pytest.mark.parametrize(
    ("x", "expected"),
    [([10, 20, 35, 40], [-1.363, -0.524, 0.734, 1.153]), ([0.01, 0.02, 0.03, 0.05], [-1.183, -0.507, 0.169, 1.521])],
)
def test_layer_norm(x, expected):
    params = {"scale": np.ones(4), "shift": np.zeros(4)}
    np.testing.assert_allclose(
        Norm(CONFIG, Operations().normalize).apply({"params": params}, np.float32(x)), expected, atol=5e-4
    )


def feed_forward(kernel, bias):
    params = {"widen": {"kernel": kernel, "bias": bias}, "narrow": {"kernel": np.ones((4, 3)), "bias": np.zeros(4)}}
    return FeedForward(CONFIG, Operations()).apply({"params": params}, X, mutable="intermediates")[1]["intermediates"]


def test_feed_forward():
    assert float(feed_forward(np.float32([[2, 1, 0, 1]] * 3), np.full(3, 0.1))["widened"][0][0]) == pytest.approx(2.7)
    np.testing.assert_allclose(
        feed_forward(np.zeros((3, 4)), np.array([-1.5, 0.2, 4.6]))["activated"][0], [0, 0.2, 4.6]
    )


@pytest.mark.parametrize(("positions", "same"), [("none", True), ("sinusoidal", False)])
def test_only_positions_tell_word_orders_apart(positions, same):
    ids = {"我": 5, "爱": 6, "你": 7}
    rows = pack_lists([[[ids[word] for word in sentence.split()]] for sentence in ("我 爱 你", "你 爱 我")], 3)
    model = Transformer(replace(PAPER, positions=positions))
    first, second = jax.jit(lambda params: model.apply({"params": params}, rows, method="encode"))(random_params(PAPER))
    assert np.allclose(first, second[::-1], atol=1e-5) == same

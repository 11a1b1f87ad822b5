"""Training from Python, with the caller's own optimizer and with pairs in memory."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import transformer
from tests.support.runs import SMALL, metrics
from transformer import TrainConfig, TransformerError
from transformer.data.demo import demo_pairs
from transformer.model.network import initial_params
from transformer.training.spec import OPTIMIZER_SETTINGS, RunSpec

PAIRS = demo_pairs("train")[:100]
SETTINGS = {name: value for name, value in SMALL.items() if name not in OPTIMIZER_SETTINGS}
SETTINGS |= {"steps": 3, "activation": "gelu", "positions": "relative"}
# Its state has two parts of the same type, a count and a random key. A checkpoint must restore them all.
LION = optax.chain(
    optax.add_noise(1e-9, 0.5, key=0), optax.trace(0.5), optax.trace(0.9), optax.lion(1e-3, weight_decay=0)
)


def params(folder, **keywords):
    return transformer.load(folder, devices=2, **keywords).params


@pytest.mark.slow
def test_the_callers_optimizer_is_used_as_it_is_and_resumes_bit_for_bit(tmp_path):
    whole = transformer.train(SETTINGS | {"out": tmp_path / "whole"}, optimizer=LION, pairs=iter(PAIRS)).folder
    settings = SETTINGS | {"out": tmp_path / "broken"}
    broken = transformer.train(settings | {"time_limit": 1e-9}, optimizer=LION, pairs=PAIRS).folder
    model = transformer.load(broken, devices=2)
    assert (model.config.activation, model.config.positions) == ("gelu", "relative")
    # Lion's first step moves every parameter by exactly its learning rate, so no schedule has scaled it.
    for after, before in zip(*map(jax.tree.leaves, (model.params, initial_params(model.config, 0))), strict=True):
        np.testing.assert_allclose(np.abs(np.asarray(after) - before), 1e-3, rtol=1e-3)

    for cause, keywords in {
        "Resume it from Python": {"pairs": PAIRS},
        "another kind of optimizer": {"pairs": PAIRS, "optimizer": optax.sgd(0.1)},
        "training data has changed": {"pairs": PAIRS[1:], "optimizer": LION},
    }.items():
        with pytest.raises(TransformerError, match=cause):
            transformer.train(settings, **keywords)
    assert transformer.train(settings, optimizer=LION, pairs=PAIRS).finished
    jax.tree.map(np.testing.assert_array_equal, params(broken), params(whole))
    assert metrics(whole)[-1]["learning_rate"] is None


def test_pairs_are_data_and_get_the_preset_for_data():
    spec = RunSpec.resolve({"out": "x"}, pairs=PAIRS)
    assert (spec.preset, spec.valid_sets) == ("tiny", ())
    assert RunSpec.resolve({"out": "x", "valid": "v.tsv"}, pairs=PAIRS).first_valid_corpus.paths == ("v.tsv",)


def test_a_schedule_is_followed_only_when_it_is_asked_for():
    config = dataclasses.replace(TrainConfig(out="x", preset="base"), out="y")
    spec = RunSpec.resolve(vars(config), LION, PAIRS)
    assert (spec.schedule, spec.warmup_steps, spec.width) == ("constant", 0, 512)
    spec = RunSpec.resolve({"out": "x", "schedule": "linear", "warmup_steps": 5}, optax.MultiSteps(LION, 2), PAIRS)
    assert (spec.schedule, spec.warmup_steps) == ("linear", 5)


@pytest.mark.parametrize(
    ("settings", "keywords", "cause"),
    [
        ({"learning_rate": 0.005}, {"optimizer": LION}, "leave out .* learning_rate"),
        ({"weight_decay": 0}, {"optimizer": LION}, "leave out .* weight_decay"),
        ({}, {"optimizer": "adam"}, "optax optimizer"),
        ({}, {"optimizer": optax.lion}, "optax optimizer"),
        ({"train": "a.tsv"}, {"pairs": PAIRS}, "not both"),
        ({"valid": "a.tsv"}, {}, "--valid needs --train"),
        ({"patience": 2}, {"pairs": PAIRS}, "patience needs valid"),
        ({}, {"pairs": "a.tsv"}, "list of"),
        ({}, {"pairs": [("a", "b"), "cd"]}, "Pair 2 is not"),
        ({}, {"pairs": [{"en": "a", "de": "b"}]}, "Pair 1 is not"),
        ({}, {"pairs": [("a", None)]}, "Pair 1's target is NoneType"),
        ({}, {"pairs": []}, "empty"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, settings, keywords, cause):
    with pytest.raises(TransformerError, match=cause):
        transformer.train(settings | {"out": tmp_path}, **keywords)

"""A loss of the user's own, the moving average of the parameters, and the flags for newer architectures."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import transformer
from tests.support.hardware import AVX2
from tests.support.models import MODERN, SHALLOW, random_params, sentences
from tests.support.runs import SMALL, metrics, write_corpus
from transformer import TrainConfig, TransformerError
from transformer.data.batching import RowShape
from transformer.data.store import Side, TokenStore
from transformer.interop.export import export_model
from transformer.kernels.backend import XlaBackend
from transformer.parallel.devices import local_devices
from transformer.storage.checkpoints import read_item
from transformer.training.lora import Trainable, partition_params
from transformer.training.optimizer import OptimizerSettings
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

STORE = TokenStore(Side.of(sentences(SHALLOW, [9, 4, 7])), Side.of(sentences(SHALLOW, [5, 3, 8], 1)))
PLAIN = StepSettings(SHALLOW, XlaBackend(AVX2, "float32"), OptimizerSettings("adam", 0.01), clip_norm=0)
ALL_FIVE = {"norm": "rms", "gated": True, "positions": "rotary", "kv_heads": 1, "qk_norm": True}


def smoothed(logits, batch):
    targets = optax.smooth_labels(jax.nn.one_hot(batch.labels, logits.shape[-1]), 0.1)
    return jnp.where(batch.mask, optax.softmax_cross_entropy(logits, targets), jnp.nan)


def stepper(settings, devices=1):
    params, frozen = partition_params(settings.trainable, settings.model, random_params(settings.model), 0)
    state = TrainState(settings, local_devices(devices), params, frozen)
    batch = state.put_batch(STORE, [[0, 1], [2]], RowShape(16, 12), np.zeros(2, np.uint32), 1)
    return state, lambda: jax.device_get(state.step(batch, 1.0))


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [Trainable(), Trainable(2, added_rows=(37, 38, 39))], ids=["full", "lora"])
def test_our_loss_as_a_users_function_takes_the_same_steps(trainable):
    (ours, step), (theirs, own_step) = (
        stepper(replace(PLAIN, trainable=trainable, custom_loss=loss)) for loss in (None, smoothed)
    )
    for _ in range(2):
        np.testing.assert_allclose(*(jax.tree.leaves(each()) for each in (own_step, step)), rtol=1e-4)
    np.testing.assert_allclose(*(ravel_pytree(each.params())[0] for each in (theirs, ours)), atol=1e-3)


def test_a_loss_that_is_already_a_mean_is_refused():
    with pytest.raises(TransformerError, match="one number for each token"):
        stepper(replace(PLAIN, custom_loss=lambda logits, batch: logits.mean()))[1]()


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [{}, {"shard_optimizer": True}, {"fsdp": True}], ids=str)
def test_the_average_is_the_weighted_mean_of_the_steps(sharding):
    config = replace(MODERN, encoder_layers=1, decoder_layers=1)
    state, step = stepper(replace(PLAIN, model=config, optimizer=PLAIN.optimizer._replace(ema=0.5), **sharding), 3)
    history = [step() and ravel_pytree(state.params())[0] for _ in range(3)]
    expected = np.average(history, axis=0, weights=[0.25, 0.5, 1])
    np.testing.assert_allclose(ravel_pytree(state.merged())[0], expected, atol=1e-6)


@pytest.mark.slow
def test_a_run_with_everything_resumes_decodes_its_average_and_is_traced(tmp_path):
    settings = SMALL | write_corpus(tmp_path) | ALL_FIVE | {"steps": 4, "ema": 0.9, "bleu_lines": 2}
    whole = transformer.train(settings | {"out": tmp_path / "whole"}, loss=smoothed).folder
    broken = transformer.train(settings | {"out": tmp_path / "broken", "time_limit": 1e-9}, loss=smoothed).folder
    for cause, changes, loss in [("same loss=", {}, None), ("--kv-heads was 1", {"kv_heads": 2}, smoothed)]:
        with pytest.raises(TransformerError, match=cause):
            transformer.train(settings | {"out": broken} | changes, loss=loss)
    assert transformer.train(settings | {"out": broken}, loss=smoothed).finished

    model = transformer.load(broken, precision="float32", devices=2, checkpoint=4)
    jax.tree.map(np.testing.assert_array_equal, model.params, read_item(whole, 4, "average"))
    assert np.abs(model.params["embedding"]["table"] - read_item(whole, 4, "params")["embedding"]["table"]).max() > 1e-3
    pairs = [line.split("\t") for line in open(settings["valid"], encoding="utf-8").read().splitlines()]  # noqa: SIM115
    loss = -sum(model.score(*zip(*pairs, strict=True))) / model.batch(*zip(*pairs, strict=True)).mask.sum()
    assert [line["valid_loss"] for line in metrics(whole) if "valid_loss" in line][-1] == pytest.approx(loss, abs=1e-3)

    assert transformer.trace(model, "I see it.").decoder[0]["cross_attention"]["weights"].shape[0] == 2
    with pytest.raises(TransformerError, match="rotary and --kv-heads and --qk-norm can't be exported"):
        export_model(model.stored(), "ctranslate2", tmp_path / "export")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_heads": 3}, "must divide heads"),
        ({"positions": "rotary", "width": 12}, "even width for each head"),
        ({"ema": 1}, "ema"),
    ],
)
def test_an_impossible_setting_is_refused_at_once(settings, cause):
    with pytest.raises(TransformerError, match=cause):
        TrainConfig(out="unused", **settings)

"""Steps that train adapters or some parts, against the plain model on merged weights."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.flatten_util import ravel_pytree

from tests.support.hardware import AVX2, GPU, REAL_INSTRUCTION_SETS
from tests.support.models import SHALLOW, T5_LIKE, random_params, sentences
from transformer import TransformerError
from transformer.data.batching import RowShape
from transformer.data.store import Side, TokenStore
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.library import Library
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.model.network import Transformer
from transformer.parallel.devices import local_devices
from transformer.storage.params import read_all
from transformer.training.lora import (
    FULL_TRAINING,
    Trainable,
    flop_multipliers,
    match_params,
    partition_params,
    partition_shapes,
)
from transformer.training.memory import fit_step
from transformer.training.optimizer import OptimizerSettings
from transformer.training.programs import lowered_step
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

TIED = replace(SHALLOW, output_bias=True, dropout=0.2)
UNTIED = replace(T5_LIKE, encoder_layers=1, decoder_layers=1, head_width=8)
ADDED = (5, 37, 38, 39)
LORA = Trainable(lora_rank=3, added_rows=ADDED)
STORE = TokenStore(Side.of(sentences(TIED, [20, 9, 11, 2])), Side.of(sentences(TIED, [15, 10, 5, 17], 1)))
ROWS, SHAPE, SEEDS = [[0], [1, 2], [3]], RowShape(23, 17), np.arange(3, dtype=np.uint32)
FLOAT32 = XlaBackend(AVX2, "float32")


def flat(tree):
    return flatten_dict(tree, sep="/")


def settings_of(config, trainable, backend=FLOAT32, **more):
    return StepSettings(config, backend, OptimizerSettings("adam", 0.01), clip_norm=0, trainable=trainable, **more)


def perturbed_params(config, trainable):
    """Adapters and added rows begin at zero, which would hide their mistakes."""
    trained, frozen = partition_params(trainable, config, random_params(config), seed=0)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: leaf + 0.02 * random.standard_normal(leaf.shape, np.float32), trained), frozen


def merged(trained, frozen):
    """Merge the parameters by the formulas in the manual."""
    weights = frozen | flat(trained)
    for name in flat(trained):
        if (stem := name.removesuffix("_up")) != name:
            weights[stem] = frozen[stem] + frozen[stem + "_gain"] * weights[name] @ weights[stem + "_down"]
        if (stem := name.removesuffix("_rows")) != name:
            weights[stem] = jnp.asarray(frozen[stem]).at[np.array(ADDED)].add(frozen[stem + "_gain"] * weights[name])
    return unflatten_dict({name: each for name, each in weights.items() if "_" not in name.split("/")[-1]}, sep="/")


@functools.cache
def plain_loss_and_gradient(config, trainable):
    (trained, frozen), batch = perturbed_params(config, trainable), STORE.batch(ROWS, SHAPE, config.start_id)
    assert np.isin(batch.labels, ADDED).any()
    assert np.isin(batch.source.tokens, ADDED).any()

    def loss(trained):
        logits = Transformer(config).apply({"params": merged(trained, frozen)}, batch.source, batch.target, SEEDS)
        smoothed = optax.smooth_labels(jax.nn.one_hot(batch.labels, config.vocab_size), 0.1)
        return (optax.softmax_cross_entropy(logits, smoothed) * batch.mask).sum() / batch.mask.sum()

    return jax.jit(jax.value_and_grad(loss))(trained)


def check_step(settings, devices=1, accumulate=1, tolerance=1e-4):
    trained, frozen = perturbed_params(settings.model, settings.trainable)
    state = TrainState(settings, local_devices(devices), trained, frozen=frozen)
    totals = state.step(state.put_batch(STORE, ROWS, SHAPE, SEEDS, accumulate), 1.0).totals
    loss, gradient = plain_loss_and_gradient(settings.model, settings.trainable)
    assert float(totals.loss / totals.tokens) == pytest.approx(float(loss), rel=tolerance)
    # After one step, Adam's first moment is a tenth of the gradient.
    moments = {name[3:].replace("-", "/"): each for name, each in state.optimizer_state().items() if name[:3] == "mu-"}
    assert moments.keys() == flat(gradient).keys()
    for name, expected in flat(gradient).items():
        assert np.linalg.norm(10 * moments[name] - expected) <= tolerance * (np.linalg.norm(expected) + 0.01), name
    return state


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["shard_optimizer", "fsdp"])
def test_adapters_and_added_rows_on_two_devices_in_micro_batches_with_remat_and_sharding(sharding):
    state = check_step(settings_of(TIED, LORA, remat=True, **{sharding: True}), devices=2, accumulate=2)
    found, expected = read_all(state.merged()), merged(state.params(), perturbed_params(TIED, LORA)[1])
    assert jax.tree.structure(found) == jax.tree.structure(random_params(TIED))
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], atol=1e-6)


@pytest.mark.slow
def test_a_frozen_encoder_and_an_untied_output_layer_with_added_rows():
    check_step(settings_of(UNTIED, Trainable(freeze=("encoder", "embedding"), added_rows=ADDED)))


@pytest.mark.slow
@pytest.mark.parametrize(("config", "part"), [(TIED, "embedding/table"), (UNTIED, "embedding/table")])
def test_half_of_the_embedding_frozen(config, part):
    check_step(settings_of(config, Trainable(freeze=(part,), added_rows=ADDED)))


@pytest.mark.slow
@pytest.mark.skipif(not REAL_INSTRUCTION_SETS, reason="The processor has none of the instruction sets.")
def test_with_native_kernels():
    check_step(settings_of(TIED, LORA, NativeTrainingBackend(AVX2, "float32", Library(REAL_INSTRUCTION_SETS[0]), True)))


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["replicated", "fsdp"])
def test_an_accelerator_holds_frozen_matrices_in_bfloat16(fsdp):
    trainable = replace(LORA, freeze=("encoder",))
    settings = settings_of(UNTIED, trainable, AcceleratorTrainingBackend(GPU, "bfloat16"), fsdp=fsdp)
    frozen = check_step(settings, devices=1 + fsdp, tolerance=0.2).on_devices()[1]
    assert {name.split("/")[-1] for name, each in frozen.items() if each.dtype == jnp.bfloat16} == {"kernel"}


def test_no_matmul_or_sum_has_the_shape_of_a_frozen_matrix():
    def weight_sized(trainable):
        text = lowered_step(settings_of(TIED, trainable), local_devices(1), 3, SHAPE, 1).as_text()
        assert "bf16" not in text
        return re.findall(r"(?m)stablehlo\.(?:dot_general|add) .*tensor<(?:16x16|16x24|24x16|40x16)xf32>$", text)

    assert weight_sized(FULL_TRAINING)
    assert not weight_sized(LORA)


@pytest.mark.slow
def test_cpu_devices_count_one_copy_of_the_frozen_parameters():
    config = replace(SHALLOW, width=256, feed_forward=8192)
    frozen_bytes = sum(4 * like.size for like in partition_shapes(Trainable(1), config)[1].values())
    fit = fit_step(settings_of(config, Trainable(1)), local_devices(4), 4, RowShape(4, 4), frozen_bytes * 3 // 4)
    assert fit.fits
    assert fit.bytes > frozen_bytes / 4


def test_a_run_begins_at_the_initial_model_with_gains_that_follow_the_weights():
    params = random_params(TIED)
    trained, frozen = partition_params(LORA, TIED, params, seed=0)
    np.testing.assert_array_equal(ravel_pytree(merged(trained, frozen))[0], ravel_pytree(params)[0])
    larger = partition_params(LORA, TIED, jax.tree.map(lambda leaf: 10 * leaf, params), seed=0)[1]
    for name in ("embedding/table_gain", "decoder/layer_0/feed_forward/widen/kernel_gain"):
        assert larger[name] == pytest.approx(10 * frozen[name])


def test_frozen_parts_cost_fewer_flops():
    assert flop_multipliers(FULL_TRAINING, TIED) == (3, 3, 3)
    assert flop_multipliers(Trainable(freeze=("encoder", "embedding")), TIED) == (1, 3, 2)


NAMES = [
    "embedding/table",
    "encoder_positions/table",
    "encoder/embedding_norm/scale",
    "encoder/layer_1/self_attention/key/kernel",
    "encoder/layer_10/self_attention/key/bias",
    "decoder/layer_1/cross_attention/key/kernel",
    "decoder/layer_1/cross_attention_residual/norm/scale",
]


@pytest.mark.parametrize(
    ("patterns", "indices"),
    [
        ("embedding", [0]),
        ("encoder", [1, 2, 3, 4]),
        ("encoder/layer_1/", [3]),
        ("layer_1", [3, 5, 6]),
        ("cross_attention", [5]),
        ("cross_attention*", [5, 6]),
        ("encoder/*/key", [3, 4]),
        ("encoder/layer_[0-9]", [3]),
        ("bias encoder_positions", [1, 4]),
    ],
)
def test_what_freeze_patterns_match(patterns, indices):
    assert match_params(patterns.split(), NAMES) == {NAMES[index] for index in indices}


@pytest.mark.parametrize(
    ("trainable", "cause"),
    [
        (
            Trainable(freeze=("encoder", "coder")),
            "'coder' matches no part.* decoder, embedding, encoder, layer_0, cross_",
        ),
        (Trainable(freeze=("",)), "matches no part"),
        (Trainable(freeze=("*",)), "leaves nothing to train"),
        (replace(LORA, freeze=("encoder", "decoder")), "no matrix for --lora-rank"),
    ],
)
def test_what_is_refused(trainable, cause):
    with pytest.raises(TransformerError, match=cause):
        partition_shapes(trainable, TIED)

"""FSDP and ZeRO-1 give the replicated run's results, from state that no device or host holds whole."""

import contextlib
import shutil
import zlib
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import transformer
from tests.support.hardware import AVX2
from tests.support.models import PAPER, random_params, sentences
from tests.support.runs import SMALL, metrics, write_corpus
from transformer.data.batching import RowShape
from transformer.data.store import TokenStore
from transformer.decoding.scoring import score_pairs
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.errors import TransformerError
from transformer.kernels.backend import XlaBackend
from transformer.loading import open_model, read_model
from transformer.model.network import initial_params
from transformer.parallel.devices import local_devices
from transformer.parallel.sharding import Layout
from transformer.search.options import SearchOptions
from transformer.search.state import Sentence, SpecialTokens
from transformer.storage import arrays, checkpoints
from transformer.storage.arrays import Padded
from transformer.storage.params import LazyArray, read_all
from transformer.training.borrowed import borrowed_model
from transformer.training.lora import Trainable, partition_params
from transformer.training.optimizer import OptimizerSettings
from transformer.training.state import TrainState, random_shards
from transformer.training.step import StepSettings

CONFIG = replace(PAPER, encoder_layers=1, decoder_layers=1)
PLAIN = StepSettings(CONFIG, XlaBackend(AVX2, "float32"), OptimizerSettings("adamw", 0.01))
SOURCES = sentences(CONFIG, [9, 3, 12, 5, 7])
STORE = TokenStore.of(SOURCES, sentences(CONFIG, [4, 8, 11, 2, 6], 1))
STEPS = 6
# Lamb takes the norm of each whole matrix, Adafactor's state has other shapes, and the noise needs a random key.
WHOLE_MATRICES = optax.chain(
    optax.add_noise(1e-6, 0.5, key=0), optax.scale_by_factored_rms(min_dim_size_to_factor=8), optax.lamb(0.01, eps=0.1)
)


def flat(tree):
    return ravel_pytree(tree)[0]


def after_two_steps(settings, devices):
    state = TrainState(settings, local_devices(devices), random_params(CONFIG))
    batch = state.put_batch(STORE, [[0], [1, 2], [3], [4]], RowShape(16, 20), np.arange(4, dtype=np.uint32), 1)
    for _ in range(2):
        state.step(batch, 1.0)
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [OptimizerSettings("muon", 0.001, 0.02, 0.1), OptimizerSettings("", 0, custom=WHOLE_MATRICES)],
    ids=["muon", "custom"],
)
def test_optimizers_that_need_whole_matrices_work_on_uneven_shards(optimizer):
    settings = replace(PLAIN, optimizer=optimizer, frozen_rows=(0,))
    sharded, whole = after_two_steps(replace(settings, fsdp=True), 3), after_two_steps(settings, 1)
    assert np.abs(flat(whole.params()) - flat(random_params(CONFIG))).max() > 0.005
    np.testing.assert_allclose(flat(sharded.params()), flat(whole.params()), atol=2e-5)


def test_a_device_holds_only_its_share_of_each_matrix():
    devices, settings = local_devices(3), replace(PLAIN, fsdp=True)
    state = TrainState(settings, devices, random_shards(settings, devices, seed=5))
    np.testing.assert_allclose(flat(state.params()), flat(initial_params(CONFIG, seed=5)), atol=1e-6)
    for item in state.checkpoint_items().values():
        for array, like in zip(*map(jax.tree.leaves, item), strict=True):
            share = (-(-like.shape[0] // 3), like.shape[1]) if like.ndim == 2 else like.shape
            assert {shard.data.shape for shard in array.addressable_shards} == {share}


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_the_checksum_of_shards_is_zlibs_of_the_whole_arrays(devices):
    random = np.random.default_rng(0)
    tree = [random.standard_normal(shape).astype(np.float32) for shape in [(10, 7), (5,), (2, 3, 4), (), (24, 1)]]
    layout = Layout(local_devices(devices), is_sharded=True)
    item = Padded(layout.from_pmap(layout.place(tree, tree), tree), tree)
    assert arrays.summarize(item) == (zlib.crc32(b"".join(array.tobytes() for array in tree)), True)
    tree[0][9, 6] = np.inf
    assert not arrays.summarize(Padded(layout.from_pmap(layout.place(tree, tree), tree), tree)).is_finite


@pytest.mark.parametrize("share", [1, 0], ids=["in the background", "too large to copy"])
def test_a_save_is_not_changed_by_the_next_step(tmp_path, monkeypatch, share):
    monkeypatch.setattr(checkpoints, "MAX_COPY_SHARE", share)
    layout, ones = Layout(local_devices(2), is_sharded=True), {"weight": np.ones((1001, 500), np.float32)}
    weights = layout.from_pmap(layout.place(ones, ones), ones)
    overwrite = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree), donate_argnums=0)
    with contextlib.closing(checkpoints.CheckpointWriter(tmp_path, keep_latest=2)) as writer:
        for step in (1, 2):
            writer.save(step, {"params": Padded(weights, ones)}, {})
            weights = overwrite(weights)
    for step in (1, 2):
        np.testing.assert_array_equal(checkpoints.read_item(tmp_path, step, "params")["weight"], step * ones["weight"])


def test_a_run_to_fine_tune_is_read_a_group_at_a_time(run_folder, monkeypatch):
    sizes, real = [], arrays.read_numpy
    monkeypatch.setattr(arrays, "GROUP_BYTES", 50_000)
    expected = read_model(run_folder).params
    monkeypatch.setattr(arrays, "read_numpy", lambda *both: sizes.append(flat(part := real(*both)).size) or part)
    lazy = open_model(run_folder, lazily=True).params
    assert all(isinstance(leaf, LazyArray) for leaf in jax.tree.leaves(lazy))
    np.testing.assert_array_equal(flat(read_all(lazy)), flat(expected))
    assert sum(sizes) == 2 * flat(expected).size > 2 * max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["replicated", "fsdp"])
def test_decoding_on_the_training_arrays_equals_decoding_the_merged_model(fsdp):
    trainable, devices = Trainable(lora_rank=2, added_rows=(20, 21)), local_devices(3)
    trained, frozen = partition_params(trainable, CONFIG, random_params(CONFIG), seed=0)
    random = np.random.default_rng(1)
    trained = jax.tree.map(lambda leaf: leaf + 0.02 * random.standard_normal(leaf.shape, np.float32), trained)
    state = TrainState(replace(PLAIN, trainable=trainable, fsdp=fsdp), devices, trained, frozen)
    borrowed, merged = borrowed_model(state, "float32"), DeviceModel(CONFIG, state.merged(), "float32", devices)
    assert {id(leaf) for leaf in borrowed.weights.values()} == set(map(id, jax.tree.leaves(state.on_devices())))
    np.testing.assert_allclose(score_pairs(borrowed, STORE), score_pairs(merged, STORE), rtol=1e-4)

    def decode(model, count):
        # The outputs end at different steps, and with one sentence, two devices have none.
        waiting = [Sentence(source, 3 + 7 * index) for index, source in enumerate(SOURCES[:count])]
        engine = Engine(model, SpecialTokens(CONFIG.start_id, CONFIG.end_id, banned=(CONFIG.end_id,)))
        return [list(best.ids) for (best,) in engine.generate(waiting, SearchOptions(beam=1))]

    expected = decode(merged, 5)
    assert (decode(borrowed, 5), decode(borrowed, 1)) == (expected, expected[:1])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("corpus"))
    return SMALL | corpus | {"steps": STEPS, "valid_every": 3, "log_every": 1, "bleu_lines": 9, "devices": 3}


@pytest.fixture(scope="module")
def sharded_run(settings, tmp_path_factory):
    return transformer.train(settings | {"fsdp": True, "out": tmp_path_factory.mktemp("fsdp")}).folder


def last_params(folder):
    return flat(checkpoints.read_item(folder, STEPS, "params"))


def logged_losses(folder):
    return [value for line in metrics(folder) for name, value in line.items() if name.endswith("loss")]


def without_last_checkpoint(run, folder):
    shutil.rmtree(shutil.copytree(run, folder) / f"checkpoints/{STEPS}")
    return folder


@pytest.mark.slow
def test_a_sharded_run_has_the_replicated_runs_losses_and_resumes_on_any_devices(settings, sharded_run, tmp_path):
    replicated = transformer.train(settings | {"out": tmp_path / "replicated", "devices": 2}).folder
    assert len(logged_losses(replicated)) == STEPS + 3
    np.testing.assert_allclose(logged_losses(sharded_run), logged_losses(replicated), rtol=1e-4)

    def resumed(run, name, **changes):
        folder = without_last_checkpoint(run, tmp_path / name)
        return last_params(transformer.train(settings | {"out": folder, **changes}).folder)

    expected = last_params(sharded_run)
    np.testing.assert_array_equal(resumed(sharded_run, "same", fsdp=True), expected)
    np.testing.assert_allclose(resumed(sharded_run, "two", fsdp=True, devices=2), expected, atol=2e-4)
    np.testing.assert_allclose(resumed(sharded_run, "whole", devices=2), expected, atol=2e-4)
    np.testing.assert_allclose(resumed(replicated, "sharded", fsdp=True), expected, atol=2e-4)


@pytest.mark.slow
def test_another_optimizer_is_refused_and_no_checkpoint_is_set_aside(settings, sharded_run):
    shapes = {"count": jax.ShapeDtypeStruct((), np.int32)}
    targets = {"optimizer": Padded(Layout(local_devices(2), is_sharded=True).global_shapes(shapes), shapes)}
    with pytest.raises(TransformerError, match="another kind of optimizer"):
        checkpoints.restore_latest(sharded_run, targets)
    assert checkpoints.saved_steps(sharded_run) == [3, STEPS]

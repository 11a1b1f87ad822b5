"""Whole runs with --lora-rank or --freeze."""

import errno
import shutil

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import transformer
from tests.support.runs import flags, metrics, start, write_corpus, write_lines
from tests.support.slurm import free_port
from transformer import TransformerError
from transformer.data.demo import demo_pairs
from transformer.loading import read_model
from transformer.storage import checkpoints

STEPS = 12


@pytest.fixture(scope="module")
def settings(run_folder, tmp_path_factory):
    """The model is taught to end each target with a word that it has never written there."""
    folder = tmp_path_factory.mktemp("data")
    pairs = [f"{source}\t{target}{target[0]}" for source, target in demo_pairs("train")[:200]]
    data = {"train": write_lines(folder / "train.tsv", pairs), "init_from": run_folder}
    return data | {"steps": STEPS, "save_every": 6, "batch_tokens": 400, "precision": "float32", "devices": 2}


@pytest.fixture(scope="module")
def lora(settings):
    return settings | {"lora_rank": 2, "freeze": "cross_attention", "log_every": 1}


@pytest.fixture(scope="module")
def unbroken(lora, tmp_path_factory):
    return transformer.train(lora | {"out": tmp_path_factory.mktemp("lora")}).folder


@pytest.fixture
def moved(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "moved", ignore=shutil.ignore_patterns(".*"))


def read_params(folder, checkpoint="latest"):
    return flatten_dict(read_model(folder, checkpoint).params, sep="/")


def changed(folder, initial):
    before, after = read_params(initial, "best"), read_params(folder)
    assert before.keys() == after.keys()
    return {name for name in before if before[name].tobytes() != after[name].tobytes()}


def test_adapters_learn_and_change_only_their_matrices_by_their_rank(unbroken, run_folder):
    lines = metrics(unbroken)
    assert lines[-1]["loss"] < 0.95 * lines[0]["loss"]
    before, after = read_params(run_folder, "best"), read_params(unbroken)
    adapted = {name for name in before if name.endswith("kernel") and "cross_attention" not in name}
    assert changed(unbroken, run_folder) == adapted
    assert {np.linalg.matrix_rank(after[name] - before[name], tol=1e-5) for name in adapted} == {2}
    stored = [checkpoints.read_item(unbroken, STEPS, item) for item in ("params", "optimizer")]
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in stored]
    assert sizes == [count := 2 * sum(sum(before[name].shape) for name in adapted), 2 * count + 1]


def test_a_moved_run_resumes_bit_for_bit_without_the_initial_model(lora, unbroken, run_folder, tmp_path):
    initial = shutil.copytree(run_folder, tmp_path / "initial")
    again = lora | {"init_from": initial}
    assert transformer.train(again | {"out": tmp_path / "first", "time_limit": 1e-9}).step == 1
    shutil.rmtree(initial)
    folder = (tmp_path / "first").rename(tmp_path / "second")
    transformer.train(again | {"out": folder})
    assert checkpoints.read_record(folder, STEPS) == checkpoints.read_record(unbroken, STEPS)
    assert not changed(folder, unbroken)


def test_the_average_is_of_merged_params_and_is_an_ordinary_model(unbroken, tmp_path, cli):
    assert cli("average", "--model", unbroken, "--output", tmp_path / "mean", "--last", 2)[0] == 0
    first, second = read_params(unbroken, 6), read_params(unbroken)
    for name, mean in read_params(tmp_path / "mean").items():
        np.testing.assert_allclose(mean, (first[name] + second[name]) / 2, atol=1e-6)


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def swap_for_another(path):
    with np.load(path) as stored:
        frozen = dict(stored)
    np.savez(path, **frozen | {"embedding/table": frozen["embedding/table"] + 1})


@pytest.mark.parametrize(
    ("harm", "state"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (flip_a_bit, "damaged"),
        (swap_for_another, "damaged, or from another run"),
    ],
)
def test_bad_frozen_params_are_reported_and_no_checkpoint_is_blamed(lora, moved, harm, state):
    harm(moved / "base.npz")
    for use in (lambda: transformer.load(moved), lambda: transformer.train(lora | {"out": moved, "steps": 13})):
        with pytest.raises(TransformerError, match=rf"base\.npz: the run's frozen parameters are {state}"):
            use()
    assert checkpoints.saved_steps(moved) == [6, STEPS]


def test_a_full_disk_leaves_no_partial_file_of_frozen_params(lora, tmp_path, monkeypatch):
    def fail(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(TransformerError, match=r"base\.npz: No space left"):
        transformer.train(lora | {"out": tmp_path})
    assert not list(tmp_path.glob("base*"))


def test_the_users_own_file_is_not_replaced_by_the_frozen_params(lora, tmp_path):
    (tmp_path / "base.npz").write_text("mine")
    with pytest.raises(TransformerError, match=r"has a base\.npz that no training run wrote"):
        transformer.train(lora | {"out": tmp_path})
    assert (tmp_path / "base.npz").read_text() == "mine"


def test_neither_setting_may_change(lora, moved):
    for name, value in [("lora_rank", 4), ("lora_rank", None), ("freeze", ()), ("freeze", "encoder")]:
        with pytest.raises(TransformerError, match=f"--{name.replace('_', '-')} was"):
            transformer.train(lora | {"out": moved, name: value})


def test_mistakes_are_refused_before_the_corpus_is_tokenised(settings, tmp_path, cli):
    for arguments, cause in [
        (["--lora-rank", 4], "--lora-rank needs --init-from"),
        ([*flags(settings), "--freeze", "encoder", "layer_7", "--prepare-only"], "'layer_7' matches no part"),
        ([*flags(settings), "--freeze", "encoder", "decoder", "embedding"], "leaves nothing to train"),
    ]:
        status, _, stderr = cli("train", "--out", tmp_path, *arguments)
        assert (status, cause in stderr, (tmp_path / "data").exists()) == (2, True, False)


def test_a_dry_run_counts_the_trainable_params_and_writes_nothing(lora, unbroken, tmp_path, cli):
    status, printed, _ = cli("train", *flags(lora | {"out": tmp_path / "run"}), "--dry-run")
    count = sum(leaf.size for leaf in jax.tree.leaves(checkpoints.read_item(unbroken, STEPS, "params")))
    assert (status, f"{count:,} are trainable" in printed, list(tmp_path.iterdir())) == (0, True, [])


@pytest.mark.slow
def test_frozen_parts_of_a_lora_run_stay_bit_for_bit_and_validation_sees_the_whole_model(settings, unbroken, tmp_path):
    more = {"init_from": unbroken, "freeze": ("encoder", "embedding"), "optimizer": "muon", "weight_decay": 0.5}
    folder = transformer.train(
        settings | more | {"out": tmp_path / "run", "valid": write_corpus(tmp_path)["valid"]}
    ).folder
    assert changed(folder, unbroken) == {name for name in read_params(unbroken) if name.startswith("decoder/")}
    assert all("decoder" in name or "count" in name for name in checkpoints.read_item(folder, STEPS, "optimizer"))
    model = transformer.load(folder, precision="float32", devices=2, checkpoint="latest")
    sources, targets = zip(*demo_pairs("valid")[:37], strict=True)
    expected = -sum(model.score(sources, targets)) / sum(map(len, model.tokenizer.encode_target(targets)))
    assert metrics(folder)[-1]["valid_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "custom"), [({"optimizer": "muon"}, None), ({}, optax.lion(1e-3))], ids=["muon", "lion"]
)
def test_other_optimizers_train_adapters(lora, tmp_path, more, custom):
    lines = metrics(transformer.train(lora | more | {"out": tmp_path}, optimizer=custom).folder)
    assert lines[-1]["loss"] < 0.95 * lines[0]["loss"]


@pytest.mark.slow
def test_two_hosts_resume_a_run_of_one(lora, unbroken, moved):
    shutil.rmtree(moved / f"checkpoints/{STEPS}")
    shared = flags(lora | {"out": moved, "coordinator": f"127.0.0.1:{free_port()}", "hosts": 2})
    for child in [start("train.py", *shared, "--host-id", host, devices=2) for host in range(2)]:
        stderr = child.communicate(timeout=180)
        assert child.returncode == 0, stderr
    expected = read_params(unbroken)
    for name, param in read_params(moved).items():
        np.testing.assert_allclose(param, expected[name], atol=1e-3)

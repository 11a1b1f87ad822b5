"""--extend-vocabulary in a run."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import transformer
from tests.support import fairseq, marian, t5
from tests.support.hardware import AVX2
from tests.support.runs import flags, metrics, start, write_lines
from tests.support.slurm import free_port
from transformer import TrainConfig, TransformerError
from transformer.data import prepare
from transformer.interop import huggingface_export
from transformer.loading import read_model
from transformer.storage import checkpoints
from transformer.storage.models import write_model
from transformer.training.setup import draft_run, open_run
from transformer.training.spec import RunSpec

PAIRS = [("Yes.", "Да."), ("No.", "Нет."), ("Hello.", "鲸，鱼。"), ("Who?", "Кто это?")]
NEW = set("ДаНетКоэ鲸，鱼。")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    data = {"train": write_lines(folder / "a.tsv", map("\t".join, PAIRS)), "init_from": t5.write_folder(folder)}
    return data | {"extend_vocabulary": True, "steps": 40, "dropout": 0, "precision": "float32", "devices": 1}


def open_in(settings, out):
    out.mkdir(exist_ok=True)
    return open_run(RunSpec.resolve(settings | {"out": out}), AVX2)


@pytest.mark.parametrize("family", ["t5", "marian", "m2m100"])
def test_old_rows_stay_and_new_ones_start_among_them(settings, tmp_path, family):
    if family == "marian":
        huggingface_export.write(marian.small_model(), tmp_path)
        settings = settings | {"init_from": tmp_path}
    elif family == "m2m100":
        fairseq.write_folder(family, tmp_path)
        settings = settings | {"init_from": tmp_path, "source_language": "en", "target_language": "ru"}
    old, run = read_model(settings["init_from"]), open_in(settings, tmp_path / "run")
    new, first = run.model, old.tokenizer.size
    assert new.generation_config.added_rows == tuple(range(first, new.tokenizer.size)) != ()
    assert new.config.vocab_size == max(new.tokenizer.size, old.config.vocab_size)
    assert new.tokenizer.unknown_id not in run.data.store.target.tokens
    before = flatten_dict(old.params)
    for path, weight in flatten_dict(new.params).items():
        if path[0] != "embedding":
            np.testing.assert_array_equal(weight, before[path])
            continue
        old_rows, added = weight[:first], weight[first : new.tokenizer.size]
        np.testing.assert_array_equal(old_rows, before[path][:first])
        assert len(weight) == new.config.vocab_size
        assert 0 <= np.abs(added - old_rows.mean(0)).mean() < 0.6 * np.abs(old_rows - old_rows.mean(0)).mean()
        assert weight.ndim == 1 or len(np.unique(added, axis=0)) == len(added)


@pytest.mark.slow
def test_new_rows_learn_fast_and_the_run_resumes_bit_for_bit(settings, tmp_path):
    initial = open_in(settings, tmp_path / "whole").model
    whole = transformer.train(settings | {"out": tmp_path / "whole"}).folder
    again = settings | {"out": tmp_path / "broken"}
    transformer.train(again | {"time_limit": 1e-9})
    with pytest.raises(TransformerError, match="--extend-vocabulary was True"):
        transformer.train(again | {"extend_vocabulary": False})
    trained, resumed = (checkpoints.read_item(each, 40, "params") for each in (whole, transformer.train(again).folder))
    jax.tree.map(np.testing.assert_array_equal, trained, resumed)

    rows = initial.generation_config.added_rows
    assert set(map(initial.tokenizer.piece, rows)) == NEW
    for name in ("table", "kernel"):
        moved = np.abs(trained["embedding"][name] - initial.params["embedding"][name])
        # The learning rates of the 40 steps add up to 0.02.
        assert moved[: rows[0]].max() < 0.03 < 0.1 < moved[rows[0] :].max()
    later = open_in(settings | {"init_from": whole}, tmp_path / "later").model
    assert (later.generation_config.added_rows, later.tokenizer.files) == ((), initial.tokenizer.files)


def test_a_prepared_extension_is_reused_until_its_inputs_change(settings, tmp_path, monkeypatch):
    with draft_run(RunSpec.resolve(settings | {"out": tmp_path}), AVX2) as draft:
        expected = draft.model
    transformer.train(settings | {"out": tmp_path, "prepare_only": True})
    with monkeypatch.context() as patch:
        patch.delattr(prepare.Selection, "pairs_of")
        found = open_in(settings, tmp_path).model
    assert (found.tokenizer.files, found.generation_config, found.config) == (
        expected.tokenizer.files,
        expected.generation_config,
        expected.config,
    )
    jax.tree.map(np.testing.assert_array_equal, found.params, expected.params)
    assert len(open_in(settings | {"prefix": "№ "}, tmp_path).model.generation_config.added_rows) == len(NEW) + 1
    assert open_in(settings | {"extend_vocabulary": False}, tmp_path).model.tokenizer.size == len(t5.PIECES)


def test_the_messages_with_and_without_the_flag(settings, run_folder, tmp_path, capfd):
    open_in(settings | {"extend_vocabulary": False}, tmp_path)
    assert "100% of the targets have <unk>" in capfd.readouterr().err
    open_in(settings, tmp_path)
    stderr = capfd.readouterr().err
    assert (f"Added {len(NEW)} tokens" in stderr, "Warning" in stderr) == (True, False)
    assert open_in(settings | {"init_from": run_folder}, tmp_path).model.generation_config.added_rows == ()
    assert "already has every character" in capfd.readouterr().err
    with pytest.raises(TransformerError, match="--extend-vocabulary needs --init-from"):
        TrainConfig(out="x", extend_vocabulary=True)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize("target", ["huggingface", "ctranslate2"])
def test_an_extended_model_is_exported(settings, tmp_path, cli, family, target):
    if family == "marian":
        huggingface_export.write(marian.small_model(), tmp_path)
        settings = settings | {"init_from": tmp_path}
    model = open_in(settings, tmp_path / "run").model
    write_model(tmp_path / "model", model, "extended")
    status, _, stderr = cli("export", "--model", tmp_path / "model", "--to", target, "--output", tmp_path / "exported")
    assert status == 0, stderr
    if target == "huggingface":
        back = read_model(tmp_path / "exported").tokenizer
        assert back.encode_target(["Кто это?"]) == model.tokenizer.encode_target(["Кто это?"])
    else:
        tokens = json.loads((tmp_path / "exported/shared_vocabulary.json").read_text())
        first_added = model.generation_config.added_rows[0]
        assert tokens[first_added] == model.tokenizer.piece(first_added)


@pytest.mark.slow
def test_two_hosts_extend_alike_and_adapters_learn_the_new_rows(settings, tmp_path):
    launch = {name: value for name, value in settings.items() if name != "extend_vocabulary"}
    launch |= {"out": tmp_path, "lora_rank": 2, "valid": f"own={settings['train']}", "valid_every": 40}
    launch |= {"coordinator": f"127.0.0.1:{free_port()}", "hosts": 2}
    children = [
        start("train.py", *flags(launch), "--extend-vocabulary", "--host-id", host, devices=1) for host in (0, 1)
    ]
    stderr = [child.communicate(timeout=300)[1] for child in children]
    assert [child.returncode for child in children] == [0, 0], stderr
    assert [(text.count("Added"), text.count("Step 0:")) for text in stderr] == [(1, 1), (0, 0)]
    first, last = (line for line in metrics(tmp_path) if "valid_loss/own" in line)
    assert (first["step"], last["step"]) == (0, 40)
    assert last["valid_loss"] < 0.8 * first["valid_loss"]
    before, after = open_in(settings, tmp_path / "start").model, read_model(tmp_path)
    moved = np.abs(after.params["embedding"]["kernel"] - before.params["embedding"]["kernel"]).max(1)
    assert tuple(np.flatnonzero(moved)) == before.generation_config.added_rows

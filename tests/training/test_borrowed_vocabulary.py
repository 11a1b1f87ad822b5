"""--tokenizer."""

import dataclasses
import shutil

import pytest

from tests.support import fairseq, marian, t5
from tests.support.models import random_params
from tests.support.runs import SMALL, add_fake_checkpoint, open_test_run, write_corpus
from transformer import TrainConfig, TransformerError
from transformer.decoding.tasks import Prompt, stored_prompt
from transformer.interop import huggingface_export
from transformer.interop.export import export_model
from transformer.loading import read_model
from transformer.training.initial_model import read_tokenizer_model


@pytest.fixture
def student(tmp_path):
    return SMALL | write_corpus(tmp_path, 40) | {"out": tmp_path / "student"}


def imported(family, folder):
    if family != "marian":
        return fairseq.write_folder(family, folder)
    folder.mkdir()
    huggingface_export.write(marian.small_model(), folder)
    return folder


def test_a_student_takes_its_teachers_vocabulary_and_resumes_without_the_teacher(student, tmp_path):
    teacher, moved, other = (tmp_path / name for name in ("teacher", "moved", "other"))
    taught = open_test_run(student | {"out": teacher, "train": student["valid"], "prefix": "go: "}).model
    learnt = open_test_run(student | {"out": other}).model
    assert open_test_run(student).model.tokenizer.files == learnt.tokenizer.files != taught.tokenizer.files
    model = open_test_run(student | {"tokenizer": teacher}).model
    assert (model.tokenizer.files, stored_prompt(model)) == (taught.tokenizer.files, Prompt())
    add_fake_checkpoint(student["out"])
    shutil.move(teacher, moved)
    for name in (teacher, moved, None):
        assert "Reusing" in open_test_run(student | {"tokenizer": name}).data.report
    with pytest.raises(TransformerError, match=r"--tokenizer was .*teacher' and is now .*other'"):
        open_test_run(student | {"tokenizer": other})
    with pytest.raises(TransformerError, match="--tokenizer can't go with --vocab-size"):
        open_test_run(student | {"vocab_size": 1000})


@pytest.mark.parametrize(
    "clash",
    [
        {"vocab_size": 8000},
        {"init_from": "t"},
        {"extend_vocabulary": True},
        {"max_han_piece": 2},
        {"tokenizer_sample": 9},
    ],
)
def test_settings_for_another_vocabulary_are_refused(clash):
    with pytest.raises(TransformerError, match=f"--tokenizer can't go with --{next(iter(clash)).replace('_', '-')}"):
        TrainConfig(out="x", train="a.tsv", tokenizer="teacher", **clash)


def test_a_presets_vocab_size_is_no_conflict():
    assert dataclasses.replace(TrainConfig(out="x", preset="small"), tokenizer="teacher").tokenizer == "teacher"


def test_a_folder_that_is_no_model_is_refused(student, tmp_path):
    with pytest.raises(TransformerError, match=r"^--tokenizer: "):
        open_test_run(student | {"tokenizer": tmp_path})


@pytest.mark.parametrize("family", ["marian", "mt5", "bart", "nllb"])
def test_an_imported_vocabulary_brings_its_control_tokens(student, tmp_path, family):
    teacher = read_model(folder := imported(family, tmp_path / family))
    languages = {"source_language": "en", "target_language": "de"} if family == "nllb" else {}
    run = open_test_run(student | {"tokenizer": folder} | languages)
    ours, theirs = run.model.config, teacher.config
    assert (ours.width, ours.start_id, ours.end_id) == (SMALL["width"], theirs.start_id, theirs.end_id)
    assert run.model.tokenizer.files == teacher.tokenizer.files
    assert theirs.pad_id in run.model.banned_ids
    assert not set(run.model.banned_ids) & set(run.data.store.target.tokens.tolist()) - {teacher.tokenizer.unknown_id}


@pytest.mark.slow
def test_with_an_imported_vocabulary_it_exports_to_ctranslate2_alone(student, tmp_path, capfd):
    pytest.importorskip("ctranslate2")
    model = open_test_run(student | {"tokenizer": imported("marian", tmp_path / "marian")}).model
    model = dataclasses.replace(model, params=random_params(model.config))
    export_model(model, "ctranslate2", tmp_path / "exported")
    assert "gives the same scores" in capfd.readouterr().err
    assert '"add_source_eos": false' in (tmp_path / "exported/config.json").read_text()
    with pytest.raises(TransformerError, match="Only a model that came from Hugging Face"):
        export_model(model, "huggingface", tmp_path / "refused")


def test_the_model_needs_no_weights(tmp_path):
    (t5.write_folder(tmp_path) / "model.safetensors").unlink()
    assert read_tokenizer_model(str(tmp_path)).tokenizer.kind == "t5"

"""What earlier releases stored must open in every later one. Never regenerate these fixtures: add new ones."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import transformer
from tests.support.runs import ROOT, SMALL, add_fake_checkpoint, metrics
from tests.support.tasks import GERMAN, PARAGRAPHS, QUESTIONS, read_pairs_of
from transformer import TransformerError
from transformer.data.tasks import has_two_languages
from transformer.formats.base import Table
from transformer.storage.folder import FORMAT_VERSION, read_folder

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [FIXTURES / f"version_{version}" for version in range(1, FORMAT_VERSION + 1)]


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_decodes_as_it_did_and_is_not_written_to(fixture):
    before, expected = contents(fixture), json.loads((fixture / "expected.json").read_text("utf-8"))
    model = transformer.load(fixture / "run", precision="float32", devices=2)
    for found, (text, score) in zip(model.translate_detailed(list(expected), beam=1), expected.values(), strict=True):
        assert (found.text, found.score) == (text, pytest.approx(score, abs=1e-3))
    assert contents(fixture) == before


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["run", "adamw"], ids=["muon", "adamw with dropout"])
@pytest.mark.slow
def test_a_stored_run_resumes_with_the_losses_that_its_release_had(fixture, name, tmp_path):
    expected = json.loads((fixture / "later_losses.json").read_text())[name]
    run = shutil.copytree(fixture / name, tmp_path / "run")
    settings = {"config": fixture / f"{name}.toml", "train": fixture / "pairs.tsv", "out": run, "log_every": 1}
    with pytest.raises(TransformerError, match="--activation"):
        transformer.train(settings | {"activation": "gelu"})
    transformer.train(settings | {"steps": max(map(int, expected))})
    found = {str(line["step"]): line["loss"] for line in metrics(run)[-len(expected) :]}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("missing", [None, "data", "data/source.tokens"])
def test_a_stored_run_keeps_its_tokens_and_its_presets_values(fixture, missing, tmp_path, capfd):
    """These runs use the preset tiny, whose values changed, on text that later releases normalise."""
    run, stored = shutil.copytree(fixture / "with_data", tmp_path / "run"), fixture / "with_data"
    if missing == "data":
        shutil.rmtree(run / missing)
    elif missing:
        (run / missing).write_bytes(bytes((run / missing).stat().st_size))
    transformer.train({"train": FIXTURES / "curly.tsv", "out": run, "prepare_only": True})
    assert ("Reusing" in capfd.readouterr().err) == (missing is None)
    assert (run / "data/source.tokens").read_bytes() == (stored / "data/source.tokens").read_bytes()
    before, after = (json.loads((each / "config.json").read_text())["training"] for each in (stored, run))
    assert after["plan"] == before["plan"]
    for name in ("dropout", "label_smoothing", "learning_rate", "weight_decay", "max_han_piece"):
        assert after["settings"][name] == before["settings"][name]
    assert after["settings"]["target_dropout"] == before["settings"].get("target_dropout", 0)


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_without_its_data_a_run_whose_files_now_read_differently_is_refused(fixture, tmp_path, monkeypatch):
    run = shutil.copytree(fixture / "with_data", tmp_path / "run", ignore=shutil.ignore_patterns("data"))
    monkeypatch.setattr(
        "transformer.data.corpus.read_pairs", lambda *_, **__: Table(None, iter([("Tea.", "茶。")] * 99))
    )
    with pytest.raises(TransformerError, match="--init-from"):
        transformer.train({"train": FIXTURES / "curly.tsv", "out": run, "prepare_only": True})


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_ignores_spacing(fixture):
    model = transformer.load(fixture / "run", precision="float32", devices=2)
    clean, *variants = model.translate_detailed(["I drink tea.", "\tI drink tea. ", "I\u00a0drink\u00a0tea."], beam=1)
    assert [(each.text.strip(), each.score) for each in variants] == [(clean.text, clean.score)] * 2


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(TransformerError, match="Upgrade"):
        transformer.load(tmp_path)


def test_a_resumed_run_is_stored_in_todays_format_and_refuses_freeze(tmp_path):
    run = shutil.copytree(VERSIONS[0] / "run", tmp_path / "run")
    settings = {"config": VERSIONS[0] / "run.toml", "train": VERSIONS[0] / "pairs.tsv", "out": run}
    with pytest.raises(TransformerError, match=r"--freeze was \[\] and is now \['encoder'\]"):
        transformer.train(settings | {"freeze": "encoder"})
    transformer.train(settings | {"prepare_only": True})
    assert json.loads((run / "config.json").read_text())["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["run", "adamw", "with_data"])
def test_a_stored_run_has_a_task(fixture, name):
    options = read_folder(fixture / name).generation_config.options
    assert (options["task"], "split_sentences" in options) == ("translate", False)


def without_task(folder, pairs, **settings):
    """Prepare a run, and remove from it what earlier releases didn't store."""
    transformer.train(SMALL | settings | {"out": folder, "prepare_only": True, "task": "translate"}, pairs=pairs)
    config = json.loads((folder / "config.json").read_text())
    for name in ("task", "split_sentences"):
        config["usage"]["options"].pop(name, None)
    del config["training"]["corpus_tasks"], config["training"]["source_limit"], config["training"]["settings"]["task"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("pairs", "settings", "with_data", "without_data"),
    [
        (GERMAN, {}, {"task": "translate"}, "generate"),
        (GERMAN, {"valid_split": 3}, {"task": "translate"}, "translate"),
        (GERMAN, {"source_language": "en", "target_language": "de"}, {"task": "translate"}, "translate"),
        (PARAGRAPHS, {"prefix": "Translate: "}, {"task": "translate", "split_sentences": False}, "translate"),
        (QUESTIONS, {}, {"task": "generate"}, "generate"),
        (read_pairs_of(ROOT / "tests/small/long.jsonl"), {"max_length": 999}, {"task": "summarize"}, "generate"),
    ],
)
def test_an_earlier_run_gets_its_task_from_what_it_stored(tmp_path, pairs, settings, with_data, without_data):
    options = read_folder(without_task(tmp_path, pairs, **settings)).generation_config.options
    assert {name: options[name] for name in ("task", "split_sentences") if name in options} == with_data
    shutil.rmtree(tmp_path / "data")
    assert read_folder(tmp_path).generation_config.options["task"] == without_data


def test_a_vocabulary_shows_two_languages_of_one_script():
    english = "with their which there should through about people would children working before where these young"
    english += " looking something night house water walking while other three school thought"
    german = "nicht einem einer werden durch zwischen Kinder während sich auch nach haben wurde gegen schon zwei"
    german += " Straße Menschen können müssen vielleicht natürlich Mädchen spielt sitzt steht trägt wieder"
    one, two = ([f" {word}" for word in words.split()] for words in (english, f"{english} {german}"))
    assert (has_two_languages(one), has_two_languages(two)) == (False, True)


def test_a_task_that_was_only_guessed_is_corrected_on_resuming(tmp_path):
    add_fake_checkpoint(without_task(tmp_path, GERMAN))
    tokens = (tmp_path / "data/source.tokens").read_bytes()
    transformer.train({"out": tmp_path, "prepare_only": True, "task": "generate"}, pairs=GERMAN)
    generation_config = read_folder(tmp_path).generation_config
    assert (generation_config.options["task"], generation_config.source_habits.sources) == ("generate", len(GERMAN))
    assert (tmp_path / "data/source.tokens").read_bytes() == tokens

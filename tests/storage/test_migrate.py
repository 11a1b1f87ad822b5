"""What earlier releases stored must open in every later one. Never regenerate these fixtures: add new ones."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import transformer
from tests.support.runs import metrics
from transformer import TransformerError
from transformer.formats.base import Table
from transformer.storage.folder import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [FIXTURES / f"version_{version}" for version in range(1, FORMAT_VERSION + 1)]


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_decodes_as_it_did_and_is_not_written_to(fixture):
    before, expected = contents(fixture), json.loads((fixture / "expected.json").read_text("utf-8"))
    model = transformer.load(fixture / "run", precision="float32", devices=2)
    for found, (text, score) in zip(model.translate_detailed(expected, beam=1), expected.values(), strict=True):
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
    monkeypatch.setattr("transformer.data.corpus.read_pairs", lambda *_: Table(None, iter([("Tea.", "茶。")] * 99)))
    with pytest.raises(TransformerError, match="--init-from"):
        transformer.train({"train": FIXTURES / "curly.tsv", "out": run, "prepare_only": True})


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_ignores_spacing(fixture):
    model = transformer.load(fixture / "run", precision="float32", devices=2)
    clean, *variants = model.translate_detailed(["I drink tea.", "\tI drink tea. ", "I\u00a0drink\u00a0tea."], beam=1)
    assert variants == [clean] * 2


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

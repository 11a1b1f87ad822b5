"""What earlier releases stored must open in every later one. Never regenerate these fixtures: add new ones."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import transformer
from tests.support.runs import metrics
from transformer import TransformerError
from transformer.storage.folder import FORMAT_VERSION, read_folder, write_folder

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
def test_a_stored_run_trains_on_with_the_losses_that_its_release_had(fixture, name, tmp_path):
    expected = json.loads((fixture / "later_losses.json").read_text())[name]
    run = shutil.copytree(fixture / name, tmp_path / "run")
    settings = {"config": fixture / f"{name}.toml", "train": fixture / "pairs.tsv", "out": run, "log_every": 1}
    with pytest.raises(TransformerError, match="--activation"):
        transformer.train(settings | {"activation": "gelu"})
    transformer.train(settings | {"steps": max(map(int, expected))})
    found = {str(line["step"]): line["loss"] for line in metrics(run)[-len(expected) :]}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fixture", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_takes_no_notice_of_spacing(fixture):
    model = transformer.load(fixture / "run", precision="float32", devices=2)
    clean, *variants = model.translate_detailed(["I drink tea.", "\tI drink tea. ", "I\u00a0drink\u00a0tea."], beam=1)
    assert variants == [clean] * 2


@pytest.mark.parametrize(
    ("family", "generation_config", "version"),
    [
        ("marian", {"options": {"prefix": "a"}}, 1),
        ("nllb", {}, 2),
        ("t5", {"options": {"target_language": "de"}}, 2),
        ("t5", {"added_rows": (7,)}, 2),
        ("marian", {"forced_first": (7,)}, 2),
    ],
)
def test_only_what_version_1_would_misread_has_a_later_version(family, generation_config, version, tmp_path):
    model = read_folder(VERSIONS[0] / "run")[0]
    write_folder(
        tmp_path, replace(model, family=family, generation_config=replace(model.generation_config, **generation_config))
    )
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == version


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(TransformerError, match="Upgrade"):
        transformer.load(tmp_path)


def test_a_run_of_version_1_keeps_its_version_and_takes_no_frozen_part(tmp_path):
    run = shutil.copytree(VERSIONS[0] / "run", tmp_path / "run")
    settings = {"config": VERSIONS[0] / "run.toml", "train": VERSIONS[0] / "pairs.tsv", "out": run}
    with pytest.raises(TransformerError, match=r"--freeze was \[\] and is now \['encoder'\]"):
        transformer.train(settings | {"freeze": "encoder"})
    transformer.train(settings | {"prepare_only": True})
    assert json.loads((run / "config.json").read_text())["format_version"] == 1

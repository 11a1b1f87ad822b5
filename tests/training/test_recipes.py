"""The commands of docs/distillation.md, as they are written there, at toy size."""

import re
import shlex
import subprocess

import pytest

from tests.support.runs import ROOT, SMALL, SOURCES, TARGETS, flags, write_lines
from transformer.data.store import open_store
from transformer.storage.folder import read_folder

STUDENT, MULTILINGUAL = (ROOT / "docs/distillation.md").read_text("utf-8").split("\n## ")[1:]
DECODING = {"beam": 1, "max_length": 6, "devices": 1, "precision": "float32"}
TOY = {"train": SMALL | {"steps": 1, "devices": 1, "bleu_lines": 2}, "decode": DECODING, "evaluate": DECODING}


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Gives what the recipe's commands print."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    for place, name in enumerate(("train", "talks", "mono", "valid", "test")):
        part = slice(8 * place, 8 * place + 8)
        write_lines(tmp_path / f"{name}.en", SOURCES[part])
        write_lines(tmp_path / f"{name}.{'fr' if name == 'talks' else 'de'}", TARGETS[part])

    def follow(recipe):
        for name, settings in re.findall(r"```toml\n# (\S+)\n(.*?)```", recipe, re.DOTALL):
            (tmp_path / name).write_text(settings)
        printed = ""
        for line in "".join(re.findall(r"```sh\n(.*?)```", recipe, re.DOTALL)).replace("\\\n", "").splitlines():
            program, script, *arguments = shlex.split(line)
            if program == "cat":
                subprocess.run(line, shell=True, check=True)
                continue
            command = script.removesuffix(".py")
            status, output, stderr = cli(command, *at_toy_size(arguments, TOY[command]))
            assert status == 0, stderr
            printed += output
        return printed

    return follow


def at_toy_size(arguments, toy):
    """The toy's settings replace the recipe's, so that its runs share their compiled programs."""
    replaced = [place for place, word in enumerate(arguments) if word in flags(toy)[::2]]
    kept = [word for place, word in enumerate(arguments) if place not in replaced and place - 1 not in replaced]
    return kept + flags(toy)


def stored_pairs(folder):
    model = read_folder(folder)
    store = open_store(folder / "data", model.tokenizer.size)
    sides = store.source, store.target
    return [[model.tokenizer.decode(side.sentence(place)) for side in sides] for place in range(len(store))]


@pytest.mark.slow
def test_a_student_learns_its_teachers_output(follow, tmp_path):
    assert re.match(r"BLEU \S+  baseline \S+  p = ", follow(STUDENT))
    sources, taught = ((tmp_path / name).read_text("utf-8").split("\n")[:-1] for name in ("sources.en", "taught.de"))
    assert len(sources) == len(taught) == 6 * 8
    learnt = stored_pairs(tmp_path / "runs/student")
    assert [source for source, _ in learnt[:8]] == list(SOURCES[:8])
    assert [target for _, target in learnt] == taught
    assert read_folder(tmp_path / "runs/student").config.norm_position == "post"


@pytest.mark.slow
def test_a_multilingual_model_learns_its_back_translations(follow, tmp_path):
    assert re.match(r"BLEU \S+  baseline \S+  p = ", follow(MULTILINGUAL))
    assert stored_pairs(tmp_path / "runs/real")[-1][0].startswith(">>en<< ")
    source, target = stored_pairs(tmp_path / "runs/mixed")[-1]
    assert (source.startswith(">>de<< <BT> "), target) == (True, TARGETS[23])
    assert (tmp_path / "mixed.fr").read_text("utf-8").count("\n") == 8

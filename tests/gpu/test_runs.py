"""Whole runs on all the cards, and what users do with them."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import transformer
from tests.support import t5
from tests.support.gpu import all_cards
from tests.support.runs import SOURCES, TARGETS, flags, metrics, start, write_corpus, write_lines

pytestmark = pytest.mark.gpu
RELEASED_RUN = Path(__file__).parents[1] / "storage/fixtures/version_1/run"
SHALLOW = {"preset": "demo", "encoder_layers": 1, "decoder_layers": 1, "devices": 1, "log_every": 1}


def losses(folder, name="loss"):
    return [line[name] for line in metrics(folder) if name in line]


def test_the_demo_learns_its_grammar_and_the_cpu_agrees(tmp_path, monkeypatch):
    transformer.train({"out": tmp_path / "run", "devices": len(all_cards()), "valid_every": 1000})
    model = transformer.load(tmp_path / "run", devices=len(all_cards()))
    outputs = model.translate(SOURCES)
    assert np.mean(np.array(outputs) == TARGETS) > 0.98
    assert min(model.score(SOURCES[:50], TARGETS[:50])) > max(model.score(SOURCES[:50], TARGETS[50:100]))

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TRANSFORMER_KERNELS", "off")
    arguments = "--model", tmp_path / "run", "--input", write_lines(tmp_path / "in.txt", SOURCES)
    on_cpu = start("decode.py", *arguments, devices=1).communicate()[0].splitlines()
    assert np.mean(np.array(outputs) == on_cpu) > 0.99


def test_a_released_run_gives_details_follows_a_glossary_and_is_traced(tmp_path, cli):
    model = transformer.load(RELEASED_RUN, devices=1)
    arguments = "--model", RELEASED_RUN, "--devices", 1, "--input", write_lines(tmp_path / "in.txt", SOURCES[:8])
    assert cli("decode", *arguments, "--details", "--output", tmp_path / "out.jsonl")[0] == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 8
    glossary = write_lines(tmp_path / "terms.tsv", [f"{SOURCES[0].split()[0]}\t{TARGETS[1].split()[0]}"])
    assert TARGETS[1].split()[0] in model.translate(SOURCES[:1], glossary=str(glossary))[0]
    assert cli("trace", "--model", RELEASED_RUN, "--text", "the cat", "--output", tmp_path / "trace.html")[0] == 0


def test_saving_memory_on_all_cards_changes_no_loss(tmp_path):
    run = SHALLOW | {"train": write_corpus(tmp_path)["train"], "steps": 6, "optimizer": "adamw"}
    transformer.train(run | {"out": tmp_path / "plain"})
    lean = {"devices": len(all_cards()), "accumulate": 2, "remat": True, "shard_optimizer": True}
    transformer.train(run | lean | {"out": tmp_path / "lean"})
    assert losses(tmp_path / "lean") == pytest.approx(losses(tmp_path / "plain"), rel=0.005)


def test_fsdp_on_all_cards_trains_validates_and_resumes_as_one_card_does(tmp_path):
    run = SHALLOW | write_corpus(tmp_path) | {"schedule": "constant", "warmup_steps": 0, "valid_every": 3}
    transformer.train(run | {"out": tmp_path / "plain", "steps": 6})
    for steps in (3, 6):
        transformer.train(run | {"out": tmp_path / "fsdp", "steps": steps, "devices": len(all_cards()), "fsdp": True})
    for name, count in (("loss", 6), ("valid_loss", 2)):
        plain, sharded = (losses(tmp_path / folder, name) for folder in ("plain", "fsdp"))
        assert len(plain) >= count
        assert sharded == pytest.approx(plain, rel=0.01)


def test_with_deterministic_sums_a_resumed_run_ends_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true")
    run = SHALLOW | {"train": write_corpus(tmp_path)["train"], "schedule": "constant", "warmup_steps": 0}
    for name, steps in (("whole", 8), ("resumed", 4), ("resumed", 8)):
        child = start("train.py", *flags(run | {"out": tmp_path / name, "steps": steps}))
        said = child.communicate()[1]
        assert child.returncode == 0, said
    whole, resumed = (transformer.load(tmp_path / name, devices=1).params for name in ("whole", "resumed"))
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)


@pytest.mark.parametrize("trainable", [{"lora_rank": 4, "extend_vocabulary": True}, {"freeze": "encoder"}])
def test_fine_tuning_lowers_the_loss(tmp_path, trainable):
    pairs = [("the house", "Жёлтый жук"), ("the", "жук")] * 20
    (folder := tmp_path / "t5").mkdir()
    run = {"out": tmp_path / "run", "init_from": t5.write_folder(folder), "devices": len(all_cards()), "log_every": 1}
    transformer.train(run | trainable | {"steps": 30, "learning_rate": 0.01}, pairs=pairs)
    first, *_, last = losses(tmp_path / "run")
    assert last < 0.8 * first

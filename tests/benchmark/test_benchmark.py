import itertools
import json
import sys
import tomllib
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import jax
import numpy as np
import pytest

from tests.support import t5
from tests.support.hardware import GPU, REAL_INSTRUCTION_SETS
from tests.support.models import PAPER
from tests.support.runs import ROOT
from transformer.benchmark import timing
from transformer.benchmark.compiled import GPUS, explain_missing_tools
from transformer.benchmark.settings import Target
from transformer.benchmark.workload import model_workload, preset_workload, synthetic_pairs
from transformer.errors import TransformerError
from transformer.kernels.backend_selection import decoding_backend, training_backend
from transformer.kernels.hardware import Hardware
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.parallel.devices import local_devices


@pytest.mark.slow
def test_it_times_a_users_model(cli, run_folder, model, tmp_path, monkeypatch, one_process):
    monkeypatch.setattr("transformer.benchmark.sweep.CPU_SENTENCES", 2)
    monkeypatch.setattr("transformer.benchmark.workload.MAX_SENTENCE_TOKENS", 12)
    results = tmp_path / "results.json"
    status, output, _ = cli(
        "benchmark",
        "--model",
        run_folder,
        "--devices",
        2,
        "--batch-tokens",
        200,
        "--fsdp",
        "--remat",
        "--json",
        results,
    )
    found = json.loads(results.read_text())
    assert (status, found["devices"], found["target"]) == (0, 2, None)
    assert (found["fsdp"], found["remat"]) == (True, True)
    assert found["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(model.params))
    assert found["step_tokens"] == pytest.approx(200, rel=0.15)
    assert found["peak_memory_bytes"] >= found["decoding_peak_memory_bytes"] > found["memory_bytes"] > 0

    timed = [found["training"], found["decoding"]["beam_1"], found["decoding"]["beam_4"]]
    assert all(f"{each['tokens_per_second']['median']:,.0f} target tokens/s" in output for each in timed)
    assert all(each["share_of_peak"] == each["model_flops_per_second"] / each["peak_flops"] for each in timed)
    training, greedy, beam = (each["model_flops_per_second"] / each["tokens_per_second"]["median"] for each in timed)
    assert training == pytest.approx(3 * greedy, rel=0.2)
    assert 2 * greedy < beam < 4 * greedy


@pytest.mark.parametrize("hardware", [GPU, Hardware("cpu", native=next(iter(REAL_INSTRUCTION_SETS), None))])
def test_the_peak_is_measured_with_the_kernels_that_train_and_decode(hardware, monkeypatch):
    for name in ("CPU_MATMUL_SIZE", "ACCELERATOR_MATMUL_SIZE"):
        monkeypatch.setattr(timing, name, 64)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    devices = local_devices(2)
    for backend in (
        training_backend("bfloat16", hardware, PAPER, devices),
        decoding_backend("int8", hardware, PAPER, devices[0]),
    ):
        assert timing.matmul_peak(backend, devices) == 2 * 2 * 64**3


def test_timing_ends_when_it_has_taken_long_enough():
    slow = (timing.Pass(0.4 * timing.TIME_BUDGET_SECONDS, 1, 1) for _ in range(10))
    assert len(timing.within_time_budget(slow)) == 3


def test_base_is_the_papers_model_on_sentences_like_wmts():
    base = preset_workload("base", 25_000)
    assert (base.model, base.optimizer) == (ModelConfig(), "adam")
    assert preset_workload("big", 1).model == replace(base.model, width=1024, feed_forward=4096, heads=16, dropout=0.3)
    assert 26 < np.mean([len(target) for target in synthetic_pairs(base.model, 2000)[1]]) < 30


def test_a_missing_tool_names_the_extra_and_other_failures_stay_as_they_are():
    with pytest.raises(TransformerError, match=r"cuDNN not found.*\[compile\]"), explain_missing_tools():
        raise RuntimeError("cuDNN not found.")
    with pytest.raises(RuntimeError, match="INTERNAL"), explain_missing_tools():
        raise RuntimeError("INTERNAL: ptxas exited with an error")


def test_a_jax_that_cannot_compile_without_a_gpu_is_refused_and_the_extra_avoids_it(cli, monkeypatch):
    monkeypatch.setattr("transformer.benchmark.compiled.accelerator_plugins", lambda: ["xla_cuda13"])
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    status, _, stderr = cli("benchmark", "--target", "h20")
    assert (status, stderr.count("\n")) == (2, 1)
    assert "needs a jax older than 0.12" in stderr
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["compile"][0].endswith("<0.12")


def test_a_models_config_json_is_enough(tmp_path):
    whole = read_model(t5.write_folder(tmp_path))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).unlink()
    workload = model_workload(str(tmp_path), 100)
    assert (workload.model, workload.family) == (whole.config, "t5")

    # transformers 5 saves Flan-T5 as tied, though its weights aren't.
    saved_again = t5.CONFIG | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(saved_again))
    assert not model_workload(str(tmp_path), 100).model.tie_output


def test_each_target_has_a_gpu_description():
    assert tuple(GPUS) == get_args(Target)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--preset tiny --model x", "not both"),
        ("--hlo step.txt", "--hlo needs --target"),
        ("--target h100 --hlo -", "--hlo takes a file"),
        ("--json absent/results.json", "--json can't be"),
        ("--json .", "--json can't be"),
        ("--plot chart.txt", "--plot can't be"),
        ("--plot absent/chart.png", "--plot can't be"),
        ("--plot chart.png", 'pip install ".[plots]"'),
        ("--model x --input a.txt --json ./a.txt", "--json would overwrite --input"),
        ("--input a.txt", "--input needs --model"),
        ("--model x --input a.txt --target h100", "--input can't go with --target"),
        ("--model x --input a.txt --only training", "--input is for decoding"),
        ("--model x --input a.txt --no-remat", "--remat is for training"),
        ("--prefix x", "--prefix needs --input"),
        ("--only training --beam 1 4", "--beam is for decoding"),
        ("--only training --batch-size auto", "--batch-size is for decoding"),
        ("--only decoding --batch-tokens 9", "--batch-tokens is for training"),
        ("--precision int8", "Training can't use --precision int8"),
        ("--only training --precision float32 int8", "Training can't use --precision int8"),
        ("--beam", "--beam takes one value or more"),
        ("--beam 2 2", "each of them once"),
        ("--batch-size 0", "--batch-size can't be"),
        ("--devices 99", "--devices can't be 99"),
        ("--model ./absent", "absent"),
        ("--target h100", 'pip install ".[compile]"'),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformer.benchmark.compiled.accelerator_plugins", list)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, output, stderr = cli("benchmark", *arguments.split())
    assert (status, output, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr

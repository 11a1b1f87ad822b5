"""Compiles our programs with XLA's real GPU compiler, and lowers them for a TPU. Nothing is run on either.

Tests marked `compile` have one layer on each side, and those marked `compile_full` have the real sizes.
"""

import functools
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.support.hardware import TPU
from tests.support.models import PAPER, SHALLOW, T5_LIKE
from tests.support.runs import ROOT
from transformer.benchmark.compiled import (
    COMPILER_OPTIONS,
    GPUS,
    compile_step,
    memory_traffic,
    parse_kernels,
    select_devices,
)
from transformer.benchmark.lowering import loaded_model, lowered_programs
from transformer.benchmark.workload import Workload, plan_training, preset_workload, synthetic_pairs
from transformer.decoding.options import DecodeOptions
from transformer.interop.families.t5 import read_config
from transformer.kernels.accelerator import self_test
from transformer.kernels.accelerator.training import cudnn_attention
from transformer.parallel.devices import local_devices, pmap
from transformer.training.programs import lowered_step

FLAN_T5_SMALL = {
    **{"vocab_size": 32128, "d_model": 512, "d_ff": 1024, "num_heads": 6, "d_kv": 64, "num_layers": 8},
    **{"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}
WORKLOADS = {
    "base": preset_workload("base", 25_000),
    "big": preset_workload("big", 25_000),
    "t5": Workload("t5", read_config(FLAN_T5_SMALL), 25_000, "adamw", family="t5"),
    "shallow": Workload("shallow", SHALLOW, 1000),
    "shallow t5": Workload(
        "shallow t5", replace(T5_LIKE, head_width=8, encoder_layers=1, decoder_layers=1), 1000, "adamw", family="t5"
    ),
}
MAX_BASE_TRAFFIC, MAX_DECODING_TRAFFIC = 60e9, 2e9
DECODING_ROWS = 1024


def small(*values):
    return pytest.param(*values, marks=pytest.mark.compile)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.compile_full)


def calls(hlo, target):
    return len(re.findall(f'custom_call_target="{target}"', hlo))


def all_reduces(hlo):
    return re.findall(r"= (.*?) all-reduce(?:-start)?\(", hlo)


def float32_count(types):
    return sum(math.prod(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", types))


def source_lengths(count):
    return np.array([len(source) for source in synthetic_pairs(PAPER, 4096 * count)[0]])


@pytest.mark.parametrize(
    ("name", "count"),
    [
        small("shallow t5", 8),
        *(full(name, n) for name in ("base", "big", "t5") for n in (1, 8)),
    ],
)
def test_training_compiles_for_an_h100(name, count):
    model, devices = WORKLOADS[name].model, select_devices("h100", count)
    training = plan_training(WORKLOADS[name], devices)
    compiled = compile_step(training.settings, training.plan, training.data, devices, "h100")
    step, hlo = compiled.step, compiled.hlo
    assert (step.precision, step.micro_batches, step.fits) == ("bfloat16", 1, True)
    assert step.step_tokens == pytest.approx(WORKLOADS[name].batch_tokens, rel=0.1 if "shallow" in name else 0.02)

    attentions = model.encoder_layers + 2 * model.decoder_layers
    assert calls(hlo, r"__cudnn\$fmha\w*Softmax") == calls(hlo, r"__cudnn\$fmha\w*SoftmaxBackward") == attentions
    floats = float32_count(" ".join(all_reduces(hlo)))
    # Each gradient crosses between the devices once, in float32.
    assert floats == pytest.approx(step.parameters if count > 1 else 0, rel=0.01)
    if (name, count) == ("base", 1):
        assert compiled.bound.traffic_bytes <= MAX_BASE_TRAFFIC


@pytest.mark.parametrize(
    ("name", "beam", "count"), [small("shallow", 4, 8), *(full("base", beam, n) for beam in (1, 4) for n in (1, 8))]
)
def test_decoding_compiles_for_an_h100(name, beam, count):
    devices = select_devices("h100", count)
    model = loaded_model(WORKLOADS[name].model, "auto", devices)
    *lowered, shape = lowered_programs(model, DecodeOptions(beam=beam), source_lengths(count))[:3]
    encoder, run_round = (each.compile(COMPILER_OPTIONS) for each in lowered)
    assert (shape.devices, shape.slots * beam) == (count, DECODING_ROWS)
    for program in (encoder, run_round):
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes > 0  # The cache is written in place.
        assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < GPUS["l4"].memory / 2
        assert all_reduces(program.as_text()) == []  # No device waits for another.
    # A round is counted as one scan, so each step also gets its share of what the round does once.
    assert 0 < memory_traffic(parse_kernels(run_round.as_text())) / shape.scan_steps <= MAX_DECODING_TRAFFIC


@pytest.mark.compile_full
@pytest.mark.parametrize("target", ["h100", "a100-40"])
def test_cudnns_self_test_compiles(target):
    on_card = jax.sharding.SingleDeviceSharding(select_devices(target, 1)[0])
    heads, bias, visible = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=on_card)
        for shape, dtype in (((2, 384, 1, 64), "bfloat16"), ((1, 384, 384), "float32"), ((2, 1, 384, 384), bool))
    )
    program = jax.jit(functools.partial(self_test._with_gradients, cudnn_attention, "bfloat16", 16, (6, 2)))
    hlo = program.lower(([heads] * 3, bias), visible).compile(COMPILER_OPTIONS).as_text()
    assert calls(hlo, r"__cudnn\$fmha\w*SoftmaxBackward") == 1


@pytest.mark.compile
def test_the_lowering_below_is_for_a_tpu(for_tpu):
    program = pmap(lambda x: jax.lax.platform_dependent(x, tpu=jax.lax.sin, cpu=jax.lax.cos), local_devices(1), 0)
    text = program.lower(np.zeros(1, np.float32)).as_text()
    assert ("stablehlo.sine" in text, "stablehlo.cosine" in text) == (True, False)


@pytest.mark.parametrize(
    ("name", "count"), [small("shallow", 8), *(full(name, n) for name in ("base", "big", "t5") for n in (1, 8))]
)
def test_training_lowers_for_a_tpu(for_tpu, name, count):
    devices = local_devices(count)
    training = plan_training(WORKLOADS[name], devices)
    text = lowered_step(training.settings, devices, training.plan.rows, training.plan.row_shape, 1).as_text()
    assert "stablehlo.custom_call" not in text  # There is no cuDNN call and no native CPU kernel.
    assert count == 1 or "stablehlo.all_reduce" in text
    matmuls = re.findall(r"stablehlo\.dot_general.* : \((.*)\) ->", text)
    assert matmuls
    assert [operands for operands in matmuls if "f32" in operands] == []


@pytest.mark.parametrize(
    ("name", "beam", "count"), [small("shallow", 1, 8), *(full("base", beam, n) for beam in (1, 4) for n in (1, 8))]
)
def test_decoding_lowers_for_a_tpu(for_tpu, name, beam, count):
    model = loaded_model(WORKLOADS[name].model, "auto", local_devices(count), TPU)
    *lowered, shape = lowered_programs(model, DecodeOptions(beam=beam), source_lengths(count))[:3]
    assert (shape.devices, shape.slots * beam) == (count, DECODING_ROWS)
    for text in (each.as_text() for each in lowered):
        assert "xbf16>" in text
        assert "update_window_dims" not in text  # A TPU would run such a scatter as a serial loop.


def run_python(*arguments, folder):
    """Run Python as a user would, with no environment variables for JAX."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    child = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert child.returncode == 0, child.stderr
    return child.stdout, child.stderr.splitlines()


@pytest.mark.compile
def test_benchmark_counts_the_step_that_it_saves_and_the_plugin_is_silent(tmp_path):
    model = ROOT / "tests/storage/fixtures/version_1/run"
    arguments = "--model", model, "--target", "l4", "--json", tmp_path / "step.json", "--hlo", tmp_path / "step.hlo"
    arguments += "--beam", 1, "--batch-size", 64
    output, stderr = run_python("-m", "transformer", "benchmark", *arguments, folder=ROOT)
    found, kernels = (
        json.loads((tmp_path / "step.json").read_text()),
        parse_kernels((tmp_path / "step.hlo").read_text()),
    )
    assert [line.split()[0] for line in stderr] == ["Compiling", "Compiling"]
    assert (found["devices"], found["step_tokens"]) == (1, pytest.approx(25_000, rel=0.02))
    assert (found["kernels"], found["traffic_bytes"]) == (
        sum(kernel.runs for kernel in kernels),
        memory_traffic(kernels),
    )
    assert found["least_step_seconds"] == found["traffic_bytes"] / GPUS["l4"].bytes_per_second
    assert "This is a bound" in output

    _, decoding = found["settings"]
    assert (decoding["batch_size_used"], decoding["out_of_memory"]) == (64, False)
    assert decoding["memory_bytes"] > 2 * found["parameters"]
    assert decoding["bound"]["traffic_bytes"] > found["parameters"]  # A step reads the decoder's weights.
    assert decoding["most_tokens_per_second"] == 64 / decoding["bound"]["least_step_seconds"]
    assert f"{decoding['most_tokens_per_second']:,.0f}" in output


@pytest.mark.compile_full
@pytest.mark.parametrize(
    ("sizes", "parameters", "target", "limit"),
    [
        pytest.param({"d_model": 2048, "d_ff": 5120, "num_heads": 32}, 2.85e9, "a100-40", 16e9, id="xl"),
        pytest.param({"d_model": 4096, "d_ff": 10240, "num_heads": 64}, 11.1e9, "h100", math.inf, id="xxl"),
    ],
)
def test_flan_t5s_largest_sizes_fit_on_eight_cards(tmp_path, sizes, parameters, target, limit):
    (tmp_path / "config.json").write_text(json.dumps(FLAN_T5_SMALL | sizes | {"model_type": "t5", "num_layers": 24}))
    arguments = "--model", tmp_path, "--target", target, "--devices", 8, "--fsdp", "--remat", "--hlo", tmp_path / "hlo"
    arguments += "--only", "training"
    found = json.loads(run_python("-m", "transformer", "benchmark", *arguments, "--json", "-", folder=ROOT)[0])
    assert (found["parameters"], found["step_tokens"]) == pytest.approx((parameters, 25_000), rel=0.02)
    assert (found["fits"], found["fsdp"], found["remat"]) == (True, True, True)
    assert found["memory_bytes"] <= limit
    scattered = " ".join(re.findall(r"= (.*?) reduce-scatter-start\(", (tmp_path / "hlo").read_text()))
    # Each gradient is summed once, in float32. The operation's type lists both the whole matrix and its shard.
    assert float32_count(scattered) == pytest.approx(parameters + parameters / 8, rel=0.01)


@pytest.mark.compile_full
@pytest.mark.parametrize("target", GPUS)
def test_a_dry_run_compiles_for_each_card(tmp_path, target):
    arguments = "--out", "run", "--dry-run", "--target", target, "--devices", 2, "--json"
    report = json.loads(run_python(ROOT / "train.py", *arguments, folder=tmp_path)[0])
    assert (report["device"], report["devices"], report["fits"]) == (GPUS[target].name, 2, True)
    assert report["least_run_seconds"] == report["steps"] * report["least_step_seconds"] > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.compile_full
def test_the_ways_to_save_memory_compile_in_float32(tmp_path):
    saving = "--accumulate", 2, "--remat", "--shard-optimizer", "--optimizer", "adam", "--precision", "float32"
    arguments = "--out", "run", "--dry-run", "--target", "h100", "--devices", 8, "--json", *saving
    report = json.loads(run_python(ROOT / "train.py", *arguments, folder=tmp_path)[0])
    assert (report["precision"], report["micro_batches"], report["fits"]) == ("float32", 2, True)

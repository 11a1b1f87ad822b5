"""Small runs, in this process or in a child."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from transformer.data.demo import demo_pairs
from transformer.kernels.hardware import Hardware
from transformer.training.setup import open_run
from transformer.training.spec import RunSpec

ROOT = Path(__file__).parents[2]
SMALL = {
    "preset": "demo",
    "width": 32,
    "feed_forward": 64,
    "heads": 2,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "dropout": 0.05,
    "batch_tokens": 400,
    "optimizer": "adamw",
    "learning_rate": 0.01,
    "muon_rate": 0.02,
    "precision": "float32",
    "devices": 2,
}
SOURCES = [source for source, _ in demo_pairs("test")]
TARGETS = [target for _, target in demo_pairs("test")]


def write_lines(path, lines):
    path.write_bytes("".join(line + "\n" for line in lines).encode())
    return path


def write_corpus(folder, pairs=300):
    return {
        "train": write_lines(folder / "train.tsv", map("\t".join, demo_pairs("train")[:pairs])),
        "valid": write_lines(folder / "valid.tsv", map("\t".join, demo_pairs("valid")[:37])),
    }


def flags(settings):
    return [text for name, value in settings.items() for text in ("--" + name.replace("_", "-"), str(value))]


def start(script, *arguments, devices=8, **options):
    """Start a child, by default with as many CPU devices as this process, since XLA's rounding depends on them."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen([sys.executable, ROOT / script, *map(str, arguments)], env=environment, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def metrics(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def open_test_run(settings):
    """The run that `train` would start or resume. No step is taken."""
    settings["out"].mkdir(exist_ok=True)
    return open_run(RunSpec.resolve(settings), Hardware("cpu"))


def add_fake_checkpoint(folder):
    """Make a prepared run look as if it has begun, so that opening it again resumes it."""
    shutil.copytree(ROOT / "tests/storage/fixtures/version_1/run/checkpoints/60", folder / "checkpoints/1")

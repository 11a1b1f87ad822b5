"""Checks, in a fresh process, what the package changes in the process that imports it."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

PROGRAM = """
import ctypes, gc, logging, os, sys

os.cpu_count, os.sched_getaffinity = lambda: 2, lambda _: {0, 1}
opened, real = [], ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda library, name: opened.append(name) or real(library, name)

def host():
    tuning = {"mallopt", "malloc_trim", "madvise"} & set(opened)
    tuning |= {os.environ.get("TOKENIZERS_PARALLELISM"), gc.get_threshold()}
    return logging.getLogger("absl").level, sys.unraisablehook, tuning

before = host()
import jax, transformer

run = "tests/storage/fixtures/version_1/run"
assert transformer.load(run, devices=1, precision="float32").translate(["I drink tea."], beam=1) == ["我喝茶。"]
transformer.load(run, devices=2, precision="float32").save(sys.argv[1])
transformer.train
assert host() == before, host()
assert jax.config.jax_compilation_cache_max_size > 0

transformer.tune_process()
level, hook, *_ = tuned = host()
assert level > logging.CRITICAL and hook is not before[1]
transformer.tune_process()
assert host() == tuned

async def async_serialize_from_host(): ...
async def users_own(): ...
async_serialize_from_host(), users_own()
"""


@pytest.mark.slow
def test_only_tune_process_changes_the_host_and_one_device_leaves_room_for_two(tmp_path):
    cleared = ("JAX_NUM_CPU_DEVICES", "TOKENIZERS_PARALLELISM", "JAX_COMPILATION_CACHE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(cleared)}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "saved"]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")
    assert child.returncode == 0, child.stderr
    assert re.findall(r"coroutine '(.*)' was never awaited", child.stderr) == ["users_own"]

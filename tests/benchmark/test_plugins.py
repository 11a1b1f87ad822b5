"""Tests how an installed JAX plugin affects the commands, using an empty module with the plugin's name."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

PROGRAM = """
import os, sys
from transformer import runtime

runtime.NVIDIA_DRIVER_FILES = sys.argv[1:]
runtime.tune_process()
print(os.environ.get("JAX_PLATFORMS"), runtime._heap_is_tuned and "tuned")
"""


@pytest.mark.parametrize(
    ("plugin", "has_gpu", "platforms", "expected"),
    [
        ("xla_cuda13", False, None, "cpu tuned"),
        ("xla_cuda13", True, None, "None False"),
        ("xla_cuda13", False, "cuda", "cuda False"),
        ("xla_rocm7", False, None, "None False"),
    ],
)
def test_only_a_cuda_plugin_with_no_gpu_keeps_jax_to_the_cpu(tmp_path, plugin, has_gpu, platforms, expected):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / f"{plugin}.py").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "MALLOC_"))}
    environment |= {"PYTHONPATH": str(tmp_path)} | ({"JAX_PLATFORMS": platforms} if platforms else {})
    command = [sys.executable, "-c", PROGRAM, tmp_path if has_gpu else tmp_path / "absent"]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, encoding="utf-8").strip() == expected

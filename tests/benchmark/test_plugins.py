"""What an installed plugin does to the commands, seen with an empty package of its name."""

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
print(os.environ.get("JAX_PLATFORMS"), runtime._heap_is_ours and "tuned")
"""


@pytest.mark.parametrize(
    ("plugin", "has_card", "chosen", "expected"),
    [
        ("xla_cuda13", False, None, "cpu tuned"),
        ("xla_cuda13", True, None, "None False"),
        ("xla_cuda13", False, "cuda", "cuda False"),
        ("xla_rocm7", False, None, "None False"),
    ],
)
def test_only_a_cuda_plugin_with_no_card_keeps_jax_to_the_cpu(tmp_path, plugin, has_card, chosen, expected):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / f"{plugin}.py").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "MALLOC_"))}
    environment |= {"PYTHONPATH": str(tmp_path)} | ({"JAX_PLATFORMS": chosen} if chosen else {})
    command = [sys.executable, "-c", PROGRAM, tmp_path if has_card else tmp_path / "absent"]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, encoding="utf-8").strip() == expected

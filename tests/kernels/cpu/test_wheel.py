"""The package as users install it."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT
from transformer.kernels.cpu.library import Library
from transformer.kernels.hardware import KERNELS_VARIABLE

RUN = ROOT / "tests/storage/fixtures/version_1/run"
pytestmark = pytest.mark.wheel


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_a_wheel_translates_without_a_compiler_and_builds_with_one(best_instructions, tmp_path):
    installed, cache = tmp_path / "installed", tmp_path / "cache"
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    python("-m", "pip", "install", "--no-deps", "--target", installed, wheel)
    environment = {name: value for name, value in os.environ.items() if name not in ("CXX", KERNELS_VARIABLE)}
    environment |= {"PYTHONPATH": str(installed), "XDG_CACHE_HOME": str(cache)}
    origin = python("-c", "import transformer; print(transformer.__file__)", cwd=tmp_path, env=environment)
    assert origin.stdout.startswith(str(installed))

    source = RUN.with_name("pairs.tsv").read_text("utf-8").split("\t")[0]
    command = installed / "bin/transformer", "decode", "--model", RUN, "--precision", "float32", "--beam", "1"
    plain = python(*command, input=source, cwd=tmp_path, env=environment | {"PATH": ""})
    assert "no C++ compiler" in plain.stderr and plain.stdout.strip()
    native = python(*command, input=source, cwd=tmp_path, env=environment)
    assert Library(best_instructions).description in native.stderr
    assert len(list(cache.rglob(f"{best_instructions}_*.checked"))) == 1
    assert native.stdout == plain.stdout

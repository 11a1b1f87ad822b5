import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import transformer
from transformer.parallel import compilation_cache
from transformer.parallel.devices import local_devices, pmap

REAL_CODE_DIGEST = compilation_cache._code_digest.__wrapped__


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a program as a new process would, checks its result, and returns whether it was traced."""
    monkeypatch.setattr(compilation_cache, "_executables_folder", lambda: tmp_path)
    # The real digest would be None if a source file were edited while the tests run.
    monkeypatch.setattr(compilation_cache, "_code_digest", lambda: "this release")

    def start(description="twice", length=3):
        traced, devices = [], local_devices(2)
        program = pmap(lambda weight, x: traced.append(x) or jax.numpy.sin(weight) * x, devices, in_axes=(None, 0))
        result = compilation_cache.cached_executable(program, devices, description)(
            np.float32(2), np.ones((2, length), np.float32)
        )
        np.testing.assert_allclose(result, np.full((2, length), np.sin(2)), rtol=1e-6)
        return bool(traced)

    return start


def test_a_program_is_traced_again_only_when_something_has_changed(start, monkeypatch):
    assert [start(), start(), start(length=4), start("thrice"), start()] == [True, False, True, True, False]
    monkeypatch.setattr(compilation_cache, "_code_digest", lambda: "a later release")
    assert [start(), start()] == [True, False]


def test_the_key_covers_the_source_files_of_every_package(tmp_path, monkeypatch):
    installed = Path(transformer.__file__).parent
    copy = shutil.copytree(installed, tmp_path / "transformer", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(compilation_cache, "__file__", copy / Path(compilation_cache.__file__).relative_to(installed))
    monkeypatch.setattr(compilation_cache, "_IMPORT_TIME", math.inf)
    sources = list(copy.rglob("*.py"))
    assert {copy, copy / "model", copy / "kernels/cpu"} <= {path.parent for path in sources}
    key = REAL_CODE_DIGEST()
    assert key == REAL_CODE_DIGEST()
    for path in sources:
        path.write_bytes(path.read_bytes() + b"# An edit.\n")
        previous, key = key, REAL_CODE_DIGEST()
        assert key not in (previous, None), path


def test_nothing_is_stored_if_the_package_changed_after_its_import(start, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_IMPORT_TIME", 0)
    monkeypatch.setattr(compilation_cache, "_code_digest", REAL_CODE_DIGEST)
    assert [start(length=77), start(length=77)] == [True, True]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:-1], lambda whole: whole[:99] + b"?" + whole[100:], lambda _: b""]
)
def test_a_damaged_executable_is_compiled_again(start, tmp_path, damage):
    start()
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [True, False]


def test_the_folder_is_bounded(start, tmp_path, monkeypatch):
    start()
    monkeypatch.setattr(compilation_cache, "MAX_EXECUTABLE_CACHE_BYTES", next(tmp_path.iterdir()).stat().st_size * 1.5)
    start("another")
    assert (len(list(tmp_path.iterdir())), start("another")) == (1, False)


def test_an_executable_from_jaxs_cache_is_not_stored(start, tmp_path):
    """It would have lost its code, and fail at the next start."""
    program = pmap(lambda weight, x: jax.numpy.sin(weight) * x, local_devices(2), in_axes=(None, 0))
    compilation_cache._compile_for_low_memory(program.lower(np.float32(2), np.ones((2, 77), np.float32)))
    assert [start(length=77), start(length=77)] == [True, True]
    assert not list(tmp_path.iterdir())

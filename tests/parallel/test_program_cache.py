import os
import shutil
from pathlib import Path

import filelock
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from transformer.parallel.compilation_cache import (
    MAX_SIZE,
    MIN_COMPILE_TIME,
    remove_damaged_entries,
    use_cache_without_lock,
)


def test_truncated_entries_are_removed_and_whole_ones_stay(tmp_path):
    jax.jit(lambda x: x + 1)(1)
    real = next(Path(jax.config.jax_compilation_cache_dir).glob("*-cache"))
    for name in ("whole", "cut", "empty", "untimed"):
        shutil.copy(real, tmp_path / f"{name}-cache")
        (tmp_path / f"{name}-atime").write_bytes(bytes(8))
    (tmp_path / "untimed-atime").unlink()
    (tmp_path / "empty-cache").write_bytes(b"")
    remove_damaged_entries(tmp_path)
    assert {path.name for path in tmp_path.glob("*-cache")} == {"whole-cache", "cut-cache"}
    (tmp_path / "cut-cache").write_bytes(real.read_bytes()[:-9])
    remove_damaged_entries(tmp_path)
    assert {path.name for path in tmp_path.glob("*-*")} == {"whole-cache", "whole-atime"}


@pytest.fixture
def limit_cache(tmp_path):
    before = {name: jax.config.values[name] for name in ("jax_compilation_cache_dir", MAX_SIZE, MIN_COMPILE_TIME)}

    def configure(values):
        for name, value in zip(before, values, strict=True):
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    yield lambda size: configure([str(tmp_path), size, 0.0])
    configure(before.values())


def test_several_hosts_use_the_cache_without_its_lock_and_keep_its_limit(tmp_path, limit_cache, monkeypatch):
    limit_cache(2**30)
    use_cache_without_lock(tidies=True)
    with monkeypatch.context() as patch:
        patch.setattr(filelock.FileLock, "acquire", lambda *_, **__: pytest.fail("The cache was locked."))
        jax.jit(lambda x: x + 1)(1)
    (entry,) = tmp_path.glob("*/*-cache")
    assert not list(tmp_path.glob("*-cache"))  # A process that has a limit would fail on it.

    os.utime(shutil.copy(entry, entry.with_name("old-cache")), (0, 0))
    entry.with_name("cut-cache").write_bytes(entry.read_bytes()[:9])
    limit_cache(entry.stat().st_size + 9)
    use_cache_without_lock(tidies=True)
    assert list(tmp_path.glob("*/*-cache")) == [entry]

import shutil
from pathlib import Path

import jax

from transformer.parallel.compilation_cache import remove_damaged_entries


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

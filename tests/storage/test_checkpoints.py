import asyncio
import contextlib
import errno
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from transformer import TransformerError
from transformer.storage import checkpoints
from transformer.storage.arrays import Padded
from transformer.storage.checkpoints import CheckpointWriter, read_item, restore_latest
from transformer.storage.models import average, read_run


def test_an_optimizer_with_no_state_is_saved(tmp_path):
    with contextlib.closing(CheckpointWriter(tmp_path, keep_latest=1)) as writer:
        writer.save(1, {"params": {"weight": np.ones(2)}, "optimizer": {}}, {})
    assert read_item(tmp_path, 1, "optimizer") == {}
    assert read_item(tmp_path, 1, "params")["weight"].tolist() == [1, 1]


@pytest.fixture
def run(run_folder, tmp_path):
    return shutil.copytree(run_folder, tmp_path / "run")


def fail_next_reads(patch, *errors):
    """Make each of the next array reads raise one of `errors`, or call it first if it is a function."""
    real, pending = checkpoints.ocp.PyTreeCheckpointHandler.restore, list(errors)

    def restore(*arguments, **keywords):
        if pending and not callable(pending[0]):
            raise Exception("While reading an array") from pending.pop(0)
        if pending:
            pending.pop(0)()
        return real(*arguments, **keywords)

    patch.setattr(checkpoints.ocp.PyTreeCheckpointHandler, "restore", restore)


SYSTEM_ERRORS = [
    OSError(errno.EIO, "I/O"),
    MemoryError(),
    ValueError("UNAVAILABLE: Error reading [os_error_code='24']"),
]


@pytest.mark.parametrize("fault", SYSTEM_ERRORS)
def test_system_errors_are_not_reported_as_damage(run_folder, monkeypatch, capfd, fault):
    fail_next_reads(monkeypatch, fault, fault, fault)
    with pytest.raises(TransformerError, match="240 can't be read now"):
        read_run(run_folder, "latest")
    assert read_run(run_folder, "latest").origin.startswith("step 240")
    assert "damaged" not in capfd.readouterr().err


def test_the_new_checkpoint_is_read_if_the_old_one_is_pruned_meanwhile(run, monkeypatch, capfd):
    fail_next_reads(monkeypatch, lambda: (run / "checkpoints/240").rename(run / "checkpoints/320"))
    assert read_run(run, "latest").origin.startswith("step 320")
    assert "damaged" not in capfd.readouterr().err


def test_a_full_disk_leaves_no_half_written_average(run_folder, tmp_path, monkeypatch):
    async def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TransformerError, match="mean: couldn't be written: the disk"):
        patch.setattr(checkpoints.ocp.JsonCheckpointHandler, "_save_fn", fail)
        average(run_folder, tmp_path / "mean", 2)
    assert not list(tmp_path.iterdir())
    assert average(run_folder, tmp_path / "mean", 2) == [160, 240]


def test_a_damaged_step_that_was_asked_for_by_number_is_the_only_one_blamed(run_folder, tmp_path, capfd):
    folder = shutil.copytree(run_folder, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/240/params")
    with pytest.raises(TransformerError, match="checkpoints/240 is damaged in its params"):
        read_run(folder, 240)
    assert "It is skipped" not in capfd.readouterr().err


@pytest.mark.parametrize("victim", ["ocdbt*/d/*", "d/*", "manifest.ocdbt"])
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_a_failed_read_leaves_no_other_read_under_way(tmp_path, monkeypatch, victim, to_array):
    """A read that outlives its event loop prints a traceback, at a moment that the garbage collector chooses."""
    weights = np.random.default_rng(0).random((40, 32, 32), np.float32)
    params = {f"weight_{index}": to_array(weight) for index, weight in enumerate(weights)}
    with contextlib.closing(CheckpointWriter(tmp_path, keep_latest=1)) as writer:
        writer.save(1, {"params": params}, {})
    for path in (tmp_path / "checkpoints/1/params").glob(victim):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    abandoned, close = [], asyncio.SelectorEventLoop.close
    monkeypatch.setattr(checkpoints, "SECONDS_BEFORE_RETRY", 0)
    monkeypatch.setattr(
        asyncio.SelectorEventLoop, "close", lambda loop: abandoned.append(len(asyncio.all_tasks(loop))) or close(loop)
    )
    target = {name: jnp.asarray(weight) for name, weight in params.items()}
    with pytest.raises(TransformerError, match="no intact checkpoint"):
        restore_latest(tmp_path, {"params": Padded(target, target)})
    assert set(abandoned) == {0}

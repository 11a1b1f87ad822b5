"""Whole runs: their data, their folders, and every way in which one may be cut short."""

import errno
import random
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from filelock import FileLock
from jax.flatten_util import ravel_pytree

import transformer
from tests.support.hardware import REAL_FEATURES
from tests.support.runs import SMALL, SOURCES, flags, metrics, start, wait_until, write_corpus, write_lines
from tests.support.slurm import free_port, task_variables
from transformer import TransformerError
from transformer.data.demo import demo_pairs
from transformer.storage import checkpoints
from transformer.training import loop
from transformer.training.state import TrainState

STEPS = 20


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    data = write_corpus(tmp_path_factory.mktemp("data"))
    return SMALL | data | {"steps": STEPS, "valid_every": 5, "log_every": 2, "keep_latest": 2, "keep_best": 1}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return transformer.train(settings | {"out": tmp_path_factory.mktemp("unbroken")}).folder


@pytest.fixture(scope="module")
def stopped_at_7(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, 7, lambda: signal.raise_signal(signal.SIGINT))
        transformer.train(settings | {"out": folder})
    return folder


@pytest.fixture
def stopped(stopped_at_7, tmp_path):
    """A copy, since a run's folder may be moved."""
    return shutil.copytree(stopped_at_7, tmp_path / "run")


def before_step(patch, number, action):
    real, count = TrainState.step, iter(range(1, 10**6))

    def step(*arguments):
        if next(count) == number:
            action()
        return real(*arguments)

    patch.setattr(TrainState, "step", step)


def read_params(folder, step=STEPS):
    return ravel_pytree(checkpoints.read_item(folder, step, "params"))[0]


def losses(folder):
    return [
        (line["step"], line.get("loss"), line.get("valid_loss"), line.get("valid_bleu")) for line in metrics(folder)
    ]


def test_a_stopped_run_resumes_bit_for_bit(settings, stopped, unbroken):
    assert checkpoints.saved_steps(stopped) == [5, 7]
    assert transformer.train(settings | {"out": stopped}).finished
    assert checkpoints.read_record(stopped, STEPS) == checkpoints.read_record(unbroken, STEPS)
    np.testing.assert_array_equal(read_params(stopped), read_params(unbroken))
    assert losses(stopped) == losses(unbroken)


def test_the_folder_holds_logs_and_curves(unbroken):
    start, first = metrics(unbroken)[:2]
    assert (start["step"], start.keys()) == (0, {"step", "valid_loss", "valid_bleu"})
    assert {"loss", "learning_rate", "gradient_norm", "tokens_per_second", "model_flops_per_second"} < first.keys()
    assert 0 < first["padding_share"] < 0.3
    assert (unbroken / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"valid_bleu" in next((unbroken / "tensorboard").iterdir()).read_bytes()


def test_validation_counts_every_pair_once(unbroken):
    model = transformer.load(unbroken, precision="float32", devices=2, checkpoint="latest")
    pairs = demo_pairs("valid")[:37]
    tokens = sum(map(len, model.tokenizer.encode_target([target for _, target in pairs])))
    expected = -sum(model.score([source], [target])[0] for source, target in pairs) / tokens
    assert metrics(unbroken)[-1]["valid_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_finished_run_is_left_alone_or_extended(settings, unbroken, tmp_path, capfd):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    assert transformer.train(settings | {"out": folder, "steps": None}).step == STEPS
    assert losses(folder) == losses(unbroken)
    assert transformer.train(settings | {"out": folder, "steps": 22}).step == 22
    assert "Extending the run from 20 to 22 steps" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("victim", "cut"), [("params/**/d/*", False), ("record/metadata", False), ("optimizer/ocdbt*/d/*", True)]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_reported_and_kept(settings, stopped, unbroken, capfd, victim, cut):
    for path in (stopped / "checkpoints/7").glob(victim):
        contents = bytearray(path.read_bytes())
        middle = len(contents) // 2
        contents[middle] ^= 1
        path.write_bytes(contents[:middle] if cut else contents)
    transformer.train(settings | {"out": stopped})
    assert "checkpoints/7 is damaged" in (stderr := capfd.readouterr().err)
    assert "Resuming from step 5" in stderr
    assert (stopped / "checkpoints/damaged-7-1").is_dir()
    np.testing.assert_array_equal(read_params(stopped), read_params(unbroken))
    assert losses(stopped) == losses(unbroken)


@pytest.mark.slow
def test_the_command_reports_a_damaged_checkpoint_without_tracebacks(settings, stopped):
    for path in (stopped / "checkpoints/7").glob("optimizer/ocdbt*/d/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    stderr = start("train.py", *flags(settings | {"out": stopped, "time_limit": 1e-9})).communicate()[1]
    assert "checkpoints/7 is damaged" in stderr
    assert "saved step 6" in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_checkpoints_whole(settings, stopped, unbroken, monkeypatch):
    async def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TransformerError, match="disk is full"):
        patch.setattr(checkpoints.ocp.JsonCheckpointHandler, "_save_fn", fail)
        transformer.train(settings | {"out": stopped})
    assert checkpoints.saved_steps(stopped) == [5, 7]
    transformer.train(settings | {"out": stopped})
    np.testing.assert_array_equal(read_params(stopped), read_params(unbroken))


def test_another_run_in_the_folder_is_refused(settings, stopped, tmp_path):
    again, before = settings | {"out": stopped}, (stopped / "config.json").read_bytes()
    changes = {
        "training data": {"train": write_corpus(tmp_path, 299)["train"]},
        "--width was 32 and is now 64": {"width": 64},
        "--vocab-size": {"vocab_size": 300},
        "not cut it": {"steps": 10},
    }
    for cause, change in changes.items():
        with pytest.raises(TransformerError, match=cause):
            transformer.train(again | change)
    with FileLock(stopped / ".lock"), pytest.raises(TransformerError, match="in use"):
        transformer.train(again)
    with (stopped / "tokenizer/tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(TransformerError, match="tokenizer has changed"):
        transformer.train(again)
    assert (stopped / "config.json").read_bytes() == before


@pytest.fixture(scope="module")
def on_four_devices(settings, tmp_path_factory):
    four = settings | {"valid": (), "devices": 4, "shard_optimizer": True, "keep_latest": 4}
    return transformer.train(four | {"out": tmp_path_factory.mktemp("four")}).folder


@pytest.mark.parametrize("devices", [1, 2, 8])
@pytest.mark.slow
def test_saved_on_four_devices_resumes_on_others(settings, on_four_devices, tmp_path, devices):
    folder = shutil.copytree(on_four_devices, tmp_path / "run")
    shutil.rmtree(folder / f"checkpoints/{STEPS}")
    transformer.train(settings | {"out": folder, "valid": (), "devices": devices})
    np.testing.assert_allclose(read_params(folder), read_params(on_four_devices), atol=1e-4)


def test_steps_that_are_not_finite_are_counted_and_stop_the_run(settings, tmp_path, monkeypatch):
    real = loop.schedule_factor
    monkeypatch.setattr(
        loop, "schedule_factor", lambda schedule, step, *rest: 1e32 if step == 3 else real(schedule, step, *rest)
    )
    with pytest.raises(TransformerError, match="20 steps in a row"):
        transformer.train(settings | {"out": tmp_path, "valid": (), "steps": 100})
    assert metrics(tmp_path)[-1]["skipped_steps"] == 20
    assert all(np.isfinite(read_params(tmp_path, step)).all() for step in checkpoints.saved_steps(tmp_path))


@pytest.mark.slow
def test_early_stopping_and_the_best_checkpoint_survive_restarts(settings, tmp_path, monkeypatch, capfd):
    scores, real = iter([10, 30, 20, 25, 15]), loop.validate
    monkeypatch.setattr(loop, "validate", lambda *arguments: real(*arguments)._replace(bleu=next(scores)))
    patient = settings | {"out": tmp_path, "valid_every": 1, "patience": 3, "time_limit": 1e-9}
    results = [transformer.train(patient) for _ in range(6)]
    assert [(result.step, result.finished) for result in results[3:]] == [(4, False), (5, True), (5, True)]
    assert checkpoints.saved_steps(tmp_path) == [2, 4, 5]
    stderr = capfd.readouterr().err
    assert "Compiling" in stderr
    assert "Decoding will use step 2 (the best" in stderr.splitlines()[-1]
    transformer.load(tmp_path, devices=2)
    assert "step 2 (the best" in capfd.readouterr().err


@pytest.mark.slow
def test_a_step_whose_validation_fails_is_saved_and_validated_later(settings, unbroken, tmp_path, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(TransformerError, match="Out of memory"):
        patch.setattr(loop, "validate", exhaust)
        transformer.train(settings | {"out": tmp_path, "bleu_tokenize": "char"})
    assert checkpoints.saved_steps(tmp_path) == [5]
    transformer.train(settings | {"out": tmp_path, "bleu_tokenize": "zh"})  # No score has fixed the setting yet.
    assert losses(tmp_path) == losses(unbroken)
    with pytest.raises(TransformerError, match="--bleu-tokenize was"):
        transformer.train(settings | {"out": tmp_path, "bleu_tokenize": "char"})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["SIGTERM", "SIGHUP"])
def test_a_signal_ends_a_validation_whose_step_is_already_saved(settings, stopped, unbroken, monkeypatch, number):
    def validate(*_):
        assert checkpoints.saved_steps(stopped)[-1] == 10
        signal.raise_signal(number)
        pytest.fail("The validation went on.")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(loop, "validate", validate)
        transformer.train(settings | {"out": stopped})
    assert "score" not in checkpoints.read_record(stopped, 10)
    if number == signal.SIGTERM:
        transformer.train(settings | {"out": stopped})
        assert losses(stopped) == losses(unbroken)
        assert checkpoints.saved_steps(stopped) == checkpoints.saved_steps(unbroken)


def test_a_hangup_saves_the_step_unless_nohup_ignores_it(settings, stopped, monkeypatch, capfd):
    before_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(SystemExit, match="129"):
        transformer.train(settings | {"out": stopped})
    assert "Stopped by SIGHUP, and saved step 8" in capfd.readouterr().err
    before_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert transformer.train(settings | {"out": stopped, "time_limit": 1e-9}).step == 9
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_validation_that_was_logged_but_not_stored_is_logged_once(settings, stopped, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "update_record", lambda *_: 1 / 0)
        transformer.train(settings | {"out": stopped})
    transformer.train(settings | {"out": stopped, "time_limit": 1e-9})
    assert losses(stopped) == [line for line in losses(unbroken) if line[0] <= 11]


@pytest.mark.parametrize("steps", [8, 100])
@pytest.mark.slow
def test_a_run_that_diverges_advises_a_lower_learning_rate(settings, tmp_path, steps):
    with pytest.raises(TransformerError, match="lower --learning-rate"):
        transformer.train(settings | {"out": tmp_path, "steps": steps, "learning_rate": 1e12, "clip_norm": 0})


def exhaust_devices(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def test_running_out_of_memory_tries_each_saving_and_then_names_the_remedies(settings, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(TrainState, "step", exhaust_devices)
    monkeypatch.setattr(loop.TrainLoop, "_compile", lambda *_: 1)
    limited = settings | {"out": tmp_path, "valid": (), "fsdp": False}
    with pytest.raises(TransformerError, match="--accumulate 2 or --fsdp in place of --no-fsdp, which won't change"):
        transformer.train(limited | {"accumulate": 1})
    assert capfd.readouterr().err.count("The step doesn't fit in memory") == 3
    with pytest.raises(TransformerError, match="Start again with more devices, a smaller model"):
        transformer.train(limited | {"batch_tokens": 1, "devices": 1})


@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_is_taken_again_in_more_micro_batches(
    settings, unbroken, tmp_path, monkeypatch, capfd
):
    real, count = TrainState.step, iter(range(1, 10**6))

    def step(state, batch, *rest):
        step_metrics = real(state, batch, *rest)
        if next(count) != 8:
            return step_metrics
        real(state, batch, 1e6)  # Nothing that a failed step leaves may be used.
        return type("FailsWhenRead", (), {"__array__": exhaust_devices})()

    monkeypatch.setattr(TrainState, "step", step)
    assert transformer.train(settings | {"out": tmp_path}).finished
    assert "Out of memory with 1 micro-batch. Trying again with 2." in capfd.readouterr().err
    np.testing.assert_allclose(read_params(tmp_path), read_params(unbroken), atol=1e-4)
    assert [line[0] for line in losses(tmp_path)] == [line[0] for line in losses(unbroken)]


def test_preparing_needs_none_of_the_launchs_devices(settings, unbroken, tmp_path, cli):
    status, printed, stderr = cli("train", *flags(settings | {"out": tmp_path, "devices": 64}), "--prepare-only")
    assert (status, printed, checkpoints.saved_steps(tmp_path)) == (0, "", [])
    assert "without --prepare-only" in stderr
    for name in ("tokenizer/tokenizer.json", "data/manifest.json"):
        assert (tmp_path / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_disk_that_cannot_rename_folders_is_refused_before_any_work(settings, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("pathlib.Path.rename", refuse)
    with pytest.raises(TransformerError, match="folders can't be renamed there"):
        transformer.train(settings | {"out": tmp_path})
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


@pytest.mark.slow
def test_data_is_described_reused_and_redone(settings, tmp_path, monkeypatch, capfd):
    pairs = [*demo_pairs("train")[:50], ("", "空"), ("word " * 300, "长"), demo_pairs("valid")[0]]
    sides = [write_lines(tmp_path / name, side) for name, side in zip("ab", zip(*pairs, strict=True), strict=True)]
    corpora = [{"train": sides, "weight": 2}, {"train": settings["train"]}]
    monkeypatch.setattr(loop.TrainLoop, "run", lambda *_: 1)

    def report():
        transformer.train(settings | {"out": tmp_path / "run", "train": (), "corpus": corpora})
        return capfd.readouterr().err

    first = report()
    assert "read 53 pairs, kept 51; skipped 1 with an empty side; skipped 1 longer than 256" in first
    assert "1 of the validation sentences" in first
    assert "Reusing" not in first
    assert "Reusing" in report()
    corpora.pop()
    assert "Reusing" not in report()


def test_an_empty_corpus_is_refused(settings, tmp_path):
    with pytest.raises(TransformerError, match=r"empty\.tsv: the corpus is empty"):
        transformer.train(settings | {"out": tmp_path, "train": write_lines(tmp_path / "empty.tsv", ["", "a\t"])})


def last_step(folder):
    return max((line["step"] for line in metrics(folder)), default=0)


def kill_at_seeded_moments(settings, folder, kills):
    """Every other kill comes while a checkpoint is half written."""
    chance = random.Random(0)
    for kill, step in enumerate(sorted(chance.sample(range(2, settings["steps"] - 40), kills))):
        with start("train.py", *flags(settings | {"out": folder})) as child:
            resumed = max(checkpoints.saved_steps(folder), default=0)
            wait_until(lambda: max(checkpoints.saved_steps(folder), default=0) > resumed, child)  # noqa: B023
            wait_until(lambda: last_step(folder) >= step, child)  # noqa: B023
            if kill % 2:
                time.sleep(chance.uniform(0, 0.05))
            else:
                wait_until(lambda: any((folder / "checkpoints").glob("*tmp*")), child)
            child.kill()


@pytest.mark.slow
def test_killed_and_terminated_runs_end_bit_for_bit(settings, tmp_path, processor):
    processor(*REAL_FEATURES)  # The child processes use the real ones.
    long = {name: value for name, value in settings.items() if name != "valid"} | {"steps": 190}
    folder, whole = tmp_path / "killed", transformer.train(long | {"out": tmp_path / "whole"}).folder
    kill_at_seeded_moments(long, folder, kills=10)
    with start("train.py", *flags(long | {"out": folder})) as child:
        resumed = max(checkpoints.saved_steps(folder))
        wait_until(lambda: max(checkpoints.saved_steps(folder)) > resumed, child)
        child.terminate()
        assert "Run the same command to resume" in child.communicate()[1]
        assert child.returncode == 128 + signal.SIGTERM
    transformer.train(long | {"out": folder})
    np.testing.assert_array_equal(read_params(folder, long["steps"]), read_params(whole, long["steps"]))
    assert losses(folder) == losses(whole)


def two_hosts(settings, *more):
    shared = flags(settings | {"coordinator": f"127.0.0.1:{free_port()}", "hosts": 2, "peer_timeout": 10})
    return [start("train.py", *shared, *more, "--host-id", host, devices=2) for host in range(2)]


def two_slurm_tasks(settings, *more):
    """Each with a compilation cache of its own, as on a node's disk."""
    port, children = free_port(), []
    for task in range(2):
        cache = {"JAX_COMPILATION_CACHE_DIR": str(settings["out"] / f"cache{task}")}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (task_variables(task, 1, 2, port) | cache).items():
                patch.setenv(name, value)
            children.append(start("train.py", *flags(settings | {"coordinator": "auto"}), *more, devices=2))
    return children


@pytest.mark.slow
@pytest.mark.parametrize(("launch", "more"), [(two_slurm_tasks, []), (two_hosts, ["--fsdp"])], ids=["slurm", "fsdp"])
def test_two_hosts_stop_together_resume_and_match_one(settings, on_four_devices, unbroken, tmp_path, launch, more):
    first, second = launch(settings | {"out": tmp_path}, *more)
    wait_until(lambda: last_step(tmp_path) >= 2, second)
    second.terminate()
    stderr = [child.communicate(timeout=120)[1] for child in (first, second)]
    assert [first.returncode, second.returncode] == [128 + signal.SIGTERM] * 2, stderr
    assert 0 < max(checkpoints.saved_steps(tmp_path)) < STEPS
    for child in launch(settings | {"out": tmp_path}, *more):
        stderr = child.communicate(timeout=120)
        assert child.returncode == 0, stderr
    np.testing.assert_allclose(read_params(tmp_path), read_params(on_four_devices), atol=1e-4)
    assert [line["step"] for line in metrics(tmp_path) if "loss" in line] == list(range(2, STEPS + 1, 2))
    found, expected = (checkpoints.read_record(run, STEPS)["progress"]["at_best"][0] for run in (tmp_path, unbroken))
    assert found[:2] == pytest.approx(expected[:2], rel=1e-3)  # The hosts shared out the validation's loss and BLEU.


@pytest.mark.slow
def test_two_hosts_pre_train_and_keep_a_sharded_average_as_one_does(tmp_path):
    text = write_lines(tmp_path / "a.txt", SOURCES)
    settings = SMALL | {"objective": "span-corruption", "train": text, "valid_split": 30, "max_length": 48}
    settings |= {"steps": 4, "valid_every": 4, "ema": 0.5}
    for child in two_hosts(settings | {"out": tmp_path / "two"}, "--shard-optimizer"):
        stderr = child.communicate(timeout=120)
        assert child.returncode == 0, stderr
    runs = tmp_path / "two", transformer.train(settings | {"out": tmp_path / "one"}).folder
    np.testing.assert_allclose(*(ravel_pytree(checkpoints.read_item(run, 4, "average"))[0] for run in runs), atol=2e-4)
    np.testing.assert_allclose(*(metrics(run)[-1]["valid_loss"] for run in runs), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_host_ends_the_other(settings, tmp_path, lost):
    children = two_hosts(settings | {"out": tmp_path, "steps": 10**6, "valid_every": 10**6})
    try:
        wait_until(lambda: last_step(tmp_path) >= 2, children[0])
        children[lost].kill()
        stderr = children[1 - lost].communicate(timeout=60)[1]
        assert children[1 - lost].returncode != 0
        assert "Traceback" not in stderr
    finally:
        for child in children:
            child.kill()
            child.communicate()

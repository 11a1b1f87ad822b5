"""What a process can't do is refused: work beyond its memory limit, and JAX after a fork."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import jax
import pytest

import transformer
from tests.support.engines import LENGTHS, best_ids, decode, engine_for
from tests.support.models import SHALLOW, sentences
from tests.support.runs import ROOT, SMALL, SOURCES, write_lines
from transformer import TransformerError
from transformer.engine import runner
from transformer.parallel import memory

# After loading, the limit is lowered until it leaves 8 MB beside the compiler's share. One sentence needs 4.
DECODE_WITH_LITTLE_ROOM = """
import pathlib, re, resource, sys, transformer
transformer.tune_process()
model = transformer.load(sys.argv[1])
used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_DATA, [used + model.device_model.compiler_bytes() + 16 * 2**20] * 2)
print(len(model.translate(sys.argv[2:], beam=64, batch_size=64, min_length=40, max_length=40)))
"""


@pytest.fixture
def state_sizes(monkeypatch):
    """The bytes that each model runner has allocated."""
    sizes, real = [], runner.ModelRunner.__init__

    def recording(self, *arguments):
        real(self, *arguments)
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(self.state)))

    monkeypatch.setattr(runner.ModelRunner, "__init__", recording)
    return sizes


def test_a_batch_is_fitted_to_the_limit_before_it_is_allocated(state_sizes, monkeypatch, capfd):
    sources, engine = sentences(SHALLOW, LENGTHS), engine_for(SHALLOW)
    expected = best_ids(decode(engine, sources))
    decode(engine, [max(sources, key=len)])
    room = 1.5 * state_sizes[-1]
    state_sizes.clear()
    monkeypatch.setattr(memory, "_room", lambda: room + engine.model.compiler_bytes())
    assert best_ids(decode(engine, sources)) == expected
    assert max(state_sizes) < room
    assert capfd.readouterr().err == "Out of device memory. Going on with 1 sentence at a time.\n"
    room = 0
    with pytest.raises(TransformerError, match="One sentence doesn't fit"):
        decode(engine, sources, beam=2)


def test_once_memory_is_short_a_minimum_length_is_reserved_at_once(state_sizes, monkeypatch):
    sources, lengths = sentences(SHALLOW, LENGTHS)[:2], {"min_length": 140, "max_new_tokens": 140}
    expected = best_ids(decode(engine_for(SHALLOW), sources, **lengths))
    assert len(state_sizes) > 1  # With ample memory, the cache starts small and grows.
    state_sizes.clear()
    refusals = iter([False])
    monkeypatch.setattr(runner, "has_room_for", lambda _: next(refusals, True))
    assert best_ids(decode(engine_for(SHALLOW), sources, **lengths)) == expected
    assert len(state_sizes) == 1


def test_a_batch_is_fitted_to_a_containers_memory(state_sizes, monkeypatch):
    sources, engine = sentences(SHALLOW, LENGTHS), engine_for(SHALLOW)
    expected = best_ids(decode(engine, sources))
    total = state_sizes.pop()
    monkeypatch.setattr(runner, "host_memory", lambda: total)
    assert best_ids(decode(engine_for(SHALLOW), sources)) == expected
    assert max(state_sizes) < total


def run_limited(megabytes, *arguments):
    """Run Python on one core, with nothing compiled yet."""
    limits = ["taskset", "-c", str(min(os.sched_getaffinity(0))), "prlimit", f"--data={megabytes * 2**20}"]
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_NUM_CPU_DEVICES": "2"}
    return subprocess.run([*limits, sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_limit_with_no_room_to_compile_is_refused(run_folder, tmp_path):
    child = run_limited(400, "decode.py", "--model", run_folder, "--input", write_lines(tmp_path / "in", SOURCES[:8]))
    assert (child.returncode, child.stdout, "Raise the limit" in child.stderr) == (2, "", True), child.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_under_a_real_limit_the_compiler_never_aborts(run_folder):
    child = run_limited(4096, "-c", DECODE_WITH_LITTLE_ROOM, run_folder, *SOURCES[:128])
    assert (child.returncode, child.stdout, "Going on with" in child.stderr) == (0, "128\n", True), child.stderr


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_is_pointed_to_threads_or_spawn(model, run_folder, tmp_path):
    lines = SOURCES[:1]
    model.translate(lines)
    params, begun = model.params, model.stream(lines)
    calls = [
        lambda: model.translate(lines),
        lambda: next(begun),
        lambda: model.score(lines, lines),
        lambda: model.encode(lines),
        lambda: model.with_params(params),
        lambda: model.save(tmp_path / "saved"),
        lambda: transformer.load(run_folder),
        lambda: transformer.trace(model, lines[0]),
        lambda: transformer.trace(run_folder, lines[0]),
        lambda: transformer.train(SMALL | {"out": tmp_path / "run"}),
    ]

    def report():
        for call in calls:
            try:
                sender.send(repr(call()))
            except TransformerError as error:
                sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=report)
    child.start()
    try:
        messages = [receiver.poll(30) and receiver.recv() for _ in calls]
    finally:
        child.kill()
        child.join()
    assert ["threads" in message and "spawn" in message for message in messages] == [True] * len(calls), messages
    assert not list(tmp_path.iterdir())


def test_sending_a_model_to_a_pool_gets_the_same_advice(model):
    with pytest.raises(TransformerError, match=r"threads.*spawn"):
        pickle.dumps(model.translate)

"""Building, caching and checking the kernels. To save time, a fake compiler copies a prebuilt library."""

import errno
import os
import shlex
import signal
import subprocess
import sys
import uuid

import jax
import pytest

import transformer
from tests.support.hardware import REAL_FEATURES
from tests.support.runs import ROOT, SOURCES
from transformer.kernels import backend_selection
from transformer.kernels.cpu import decoding, library, self_test
from transformer.kernels.hardware import KERNELS_VARIABLE, Hardware

GOING_WITHOUT = "Going on without the native kernels"
USE_THE_KERNELS = """
import sys
import numpy as np
from transformer.kernels.cpu.library import Library
from transformer.kernels.cpu.decoding import matmul, pack

library, ones = Library(sys.argv[1]), np.ones((1, 3), np.float32)
print(matmul(library, ones, np.ones(1, bool), pack(library, "float32", ones)))
"""


class Machine:
    """A machine with the real processor, an empty cache, and a compiler that is a shell script."""

    def __init__(self, folder, instructions, built):
        self.instructions, self.built = instructions, built
        self.compiler, self.log, self.cache = folder / "compiler", folder / "log", folder / "cache"
        self.log.touch()
        self.set_compiler()

    def set_compiler(self, before=""):
        copy = f'for output; do :; done; cp {shlex.quote(str(self.built))} "$output"'
        self.compiler.write_text(f"#!/bin/sh\necho >> {shlex.quote(str(self.log))}\n{before}\n{copy}\n")
        self.compiler.chmod(0o755)

    def builds(self):
        return len(self.log.read_text())

    def files(self, pattern):
        return list(self.cache.rglob(pattern))

    def assert_kernels_work(self, processes=1):
        command = [sys.executable, "-c", USE_THE_KERNELS, self.instructions]
        children = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(processes)]
        assert [(child.communicate()[0], child.returncode) for child in children] == [("[[3.]]\n", 0)] * processes


def forget_libraries():
    library.load_library.cache_clear()
    self_test.working_library.cache_clear()


@pytest.fixture(scope="module")
def built(best_instructions):
    return next(library.cache_folder().glob(f"{library.load_library(best_instructions).name}.*.so"))


@pytest.fixture
def machine(best_instructions, built, tmp_path, monkeypatch, processor):
    machine = Machine(tmp_path, best_instructions, built)
    processor(*REAL_FEATURES)
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.cache))
    monkeypatch.setenv("CXX", shlex.quote(str(machine.compiler)))
    # The flags are part of the kernels' names, and XLA takes each name only once.
    monkeypatch.setenv("CXXFLAGS", f"-DTEST_{uuid.uuid4().hex}")
    forget_libraries()
    yield machine
    forget_libraries()


@pytest.fixture
def notes_of_plain_translation(model, run_folder, capfd):
    """Loads and translates twice, and returns the notes about kernels."""

    def translate():
        for _ in range(2):
            loaded = transformer.load(run_folder, precision="float32", devices=2)
            assert not isinstance(loaded.device_model.model_def.backend, decoding.NativeBackend)
            assert loaded.translate(SOURCES[:3], beam=1) == model.translate(SOURCES[:3], beam=1)
        return [line for line in capfd.readouterr().err.splitlines() if GOING_WITHOUT in line]

    return translate


def test_with_no_compiler_the_plain_path_translates(machine, notes_of_plain_translation, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(machine.cache))
    (note,) = notes_of_plain_translation()
    assert "no C++ compiler" in note and "as fast" in note


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'calls.cc:1: error: too old' >&2; exit 1", "error: too old"),
        ("exit 0", "with no message"),
        ('for output; do :; done; echo text > "$output"; exit 0', ".so"),
    ],
    ids=["an error", "no output", "no library"],
)
def test_after_a_failed_build_the_plain_path_translates(machine, notes_of_plain_translation, script, reason):
    machine.set_compiler(script)
    (note,) = notes_of_plain_translation()
    assert reason in note


def test_flags_that_cannot_be_read_leave_the_plain_path(machine, notes_of_plain_translation, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-D'open")
    (note,) = notes_of_plain_translation()
    assert "quotation" in note


def test_flags_that_change_the_instruction_set_are_refused(machine, monkeypatch):
    """The source would pack wider panels than Python has made room for."""
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("CXXFLAGS", "-mavx512bw -mavx512dq -mavx512vl -fsyntax-only -Wfatal-errors")
    with pytest.raises(library.KernelsUnavailable, match="CXXFLAGS must not"):
        library.load_library("avx2")


@pytest.mark.parametrize(("native", "x64", "reason"), [(None, False, "AVX2"), ("avx2", True, "64-bit")])
def test_where_they_cannot_run_a_note_says_why(monkeypatch, native, x64, reason):
    notes = []
    monkeypatch.setattr(backend_selection, "warn_no_native_kernels", notes.append)
    with jax.enable_x64(x64):
        assert backend_selection._native_library(Hardware("cpu", native=native)) is None
    assert backend_selection._native_library(Hardware("gpu")) is None
    assert len(notes) == 1 and reason in notes[0]


def test_a_build_that_gave_no_library_is_not_kept(machine):
    machine.set_compiler('for output; do :; done; echo text > "$output"; exit 0')
    with pytest.raises(library.KernelsUnavailable):
        library.load_library(machine.instructions)
    machine.set_compiler()
    name = library.load_library(machine.instructions).name
    assert [path.read_bytes() for path in machine.files(f"{name}.*.so")] == [machine.built.read_bytes()]


def test_after_a_failed_check_the_plain_path_translates(machine, notes_of_plain_translation, monkeypatch):
    real = decoding.matmul
    monkeypatch.setattr(decoding, "matmul", lambda *arguments: 1.01 * real(*arguments))
    (note,) = notes_of_plain_translation()
    assert "matmul fails its check" in note
    assert not machine.files("*.checked")


def test_turned_off_nothing_is_built_or_said(machine, notes_of_plain_translation, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "off")
    assert notes_of_plain_translation() == []
    assert machine.builds() == 0


def test_a_second_start_neither_builds_nor_checks(machine, monkeypatch):
    checks = []
    monkeypatch.setattr(self_test, "_check", checks.append)
    for _ in range(2):
        forget_libraries()
        assert self_test.working_library(machine.instructions)
    assert (machine.builds(), len(checks)) == (1, 1)


def test_changed_source_is_built_again(machine, tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    monkeypatch.setattr(library, "SOURCE", source)
    for text in ("// One", "// Two"):
        (source / "matmul.h").write_text(text)
        forget_libraries()
        library.load_library(machine.instructions)
    assert machine.builds() == 2


def test_an_unwritable_cache_only_costs_a_build(machine, capfd):
    machine.cache.touch()  # Permissions wouldn't stop root, but a file in the folder's place does.
    assert self_test.working_library(machine.instructions)
    assert machine.builds() == 1
    assert GOING_WITHOUT not in capfd.readouterr().err


def test_a_full_disk_under_the_cache_only_costs_a_build(machine, monkeypatch, capfd):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    machine.set_compiler(f'case "$*" in *{machine.cache}*) echo "error: No space left on device" >&2; exit 1; esac')
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(self_test, "_check", lambda _: None)
    assert self_test.working_library(machine.instructions)
    assert (machine.builds(), machine.files("*.so*")) == (1, [])
    assert GOING_WITHOUT not in capfd.readouterr().err


def test_with_no_space_anywhere_the_compiler_is_not_blamed(machine):
    machine.set_compiler("echo 'ld: No space left on device' >&2; echo 'error: ld returned 1' >&2; exit 1")
    with pytest.raises(library.KernelsUnavailable, match=r"^there is no space.*TMPDIR"):
        library.load_library(machine.instructions)


@pytest.fixture
def stalled(machine, tmp_path):
    """A compiler whose child holds a FIFO open, so that reading the FIFO ends only when that child is gone."""
    os.mkfifo(fifo := tmp_path / "fifo")
    machine.set_compiler(f'{{ echo "$TMPDIR"; kill -s "$STOP_WITH" $PPID; sleep 60; echo survived; }} > {fifo} & wait')
    with subprocess.Popen(["cat", fifo], stdout=subprocess.PIPE, text=True) as reader:
        yield reader
        reader.kill()


def test_an_interrupt_stops_the_compiler_and_its_children(machine, stalled, monkeypatch):
    monkeypatch.setenv("STOP_WITH", "INT")
    with pytest.raises(KeyboardInterrupt):
        library.load_library(machine.instructions)
    (scratch,) = stalled.stdout.read().splitlines()
    assert not os.path.exists(scratch)


@pytest.mark.slow
def test_the_compiler_does_not_outlive_a_killed_process(machine, stalled, monkeypatch, tmp_path):
    monkeypatch.setenv("STOP_WITH", "KILL")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    child = subprocess.run([sys.executable, "-c", USE_THE_KERNELS, machine.instructions], cwd=ROOT)
    assert (child.returncode, "survived" in stalled.stdout.read()) == (-signal.SIGKILL, False)


@pytest.mark.slow
def test_a_damaged_library_is_built_again(machine):
    machine.assert_kernels_work()
    (cached,) = machine.files("*.so")
    cached.write_bytes(cached.read_bytes()[:5000])
    machine.assert_kernels_work()
    assert machine.builds() == 2
    assert [path.read_bytes() for path in machine.files("*.so")] == [machine.built.read_bytes()]


@pytest.mark.slow
def test_processes_that_start_together_build_once(machine):
    machine.set_compiler("sleep 1")
    machine.assert_kernels_work(processes=3)
    assert machine.builds() == len(machine.files("*.so")) == 1

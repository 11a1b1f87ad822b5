"""Temporary files, their permissions, and the lock of an output."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.runs import ROOT
from transformer.errors import TransformerError
from transformer.files import atomic_writer, draft_path, lock_output, open_output, write_atomically

# A command that stops halfway through its output. The last argument is the code with which it then waits.
COMMAND = """
import ctypes, signal, sys, types
from pathlib import Path
from transformer import files
from transformer.cli import main

def clean(arguments):
    output, waiting = Path(arguments[0]), arguments[1]
    with files.lock_output(output), files.atomic_writer(output), files.new_folder(output.with_name("folder")):
        exec(waiting)

sys.modules["transformer.cli.clean"] = types.SimpleNamespace(clean=clean)
main.STOP_GRACE_SECONDS = float(sys.argv[1])
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
sys.exit(main.main(["clean", *sys.argv[3:]]))
"""
IN_PYTHON = "print(flush=True); sys.stdin.read()"
IN_NATIVE_CODE = "ctypes.CDLL(None).system(b'exec 2>&-; echo; read line')"  # A signal doesn't interrupt this call.


@pytest.fixture
def output(tmp_path):
    (path := tmp_path / "out").write_text("old")
    return path


def start_writing(output, waiting=IN_PYTHON, grace=60, hangup="SIG_DFL"):
    command = [sys.executable, "-c", COMMAND, str(grace), hangup, output, waiting]
    child = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child.stdout.readline()
    assert len(list(output.parent.iterdir())) == 4
    return child


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.iterdir()}


def test_writers_share_no_temporary_file_and_spare_the_users_own(output, tmp_path):
    (mine := tmp_path / "out.partial").write_text("mine")
    with atomic_writer(output) as first:
        first.write(b"first")
        write_atomically(output, b"second, and longer")
    assert (output.read_text(), mine.read_text()) == ("first", "mine")
    assert set(tmp_path.iterdir()) == {output, mine}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_every_file_beside_an_output_is_created_with_no_wider_a_mode(output, tmp_path, monkeypatch, mode):
    output.chmod(mode)
    at_creation, real = [], os.open

    def spy(*arguments):
        descriptor = real(*arguments)
        at_creation.append(os.fstat(descriptor).st_mode & 0o777)
        return descriptor

    monkeypatch.setattr(os, "open", spy)
    with open_output(str(draft_path(output))), atomic_writer(output):
        assert modes(tmp_path) == {mode}
    assert [each & ~mode for each in at_creation] == [0] * 3  # They are the lock, the draft and the new output.
    assert modes(tmp_path) == {mode}


def test_a_new_file_follows_the_umask(output, tmp_path):
    write_atomically(tmp_path / ("长" * 85), b"new")
    assert len(modes(tmp_path)) == 1


@pytest.mark.parametrize("second", ["out", "link", ".out.draft"])
def test_a_second_writer_is_refused_under_any_name_even_after_the_file_is_replaced(output, tmp_path, second):
    (tmp_path / "link").symlink_to(output)
    with lock_output(output):
        write_atomically(output, b"new")
        for _ in range(2):
            with pytest.raises(TransformerError, match="out: another command is"), lock_output(tmp_path / second):
                pass
    with lock_output(tmp_path / second):
        pass
    assert sorted(os.listdir(tmp_path)) == ["link", "out"]


def test_the_output_itself_is_not_locked_so_that_windows_can_read_it(output):
    import fcntl

    with open_output(str(output)), output.open("rb") as second:
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert second.read() == b"old"


@pytest.mark.parametrize(
    ("number", "waiting", "grace"),
    [(signal.SIGTERM, IN_PYTHON, 60), (signal.SIGHUP, IN_PYTHON, 60), (signal.SIGTERM, IN_NATIVE_CODE, 0)],
    ids=["SIGTERM", "SIGHUP", "in native code"],
)
def test_a_stopped_command_leaves_only_the_old_output(output, tmp_path, number, waiting, grace):
    with start_writing(output, waiting, grace) as child:
        child.send_signal(number)
        assert (child.wait(30), child.stderr.read()) == (128 + number, b"")
    assert (os.listdir(tmp_path), output.read_text()) == (["out"], "old")


def test_a_command_under_nohup_goes_on(output):
    with start_writing(output, hangup="SIG_IGN") as child:
        child.send_signal(signal.SIGHUP)
        child.communicate(timeout=30)
    assert (child.returncode, output.read_text()) == (0, "")


def test_the_next_writer_removes_what_a_killed_one_left(output, tmp_path):
    with start_writing(output) as child:
        child.kill()
    (mine := tmp_path / ".out.mine.partial").write_text("mine")
    with lock_output(output):
        pass
    assert {path for path in tmp_path.iterdir() if path.is_file()} == {output, mine}

import os
import sys

import pytest

from transformer import terminal


def test_an_estimate_leaves_out_the_time_before_the_first_result(monkeypatch, capfd):
    clock = iter([600, 640])
    with terminal.progress("Training", total=121) as show, monkeypatch.context() as patch:
        patch.setattr(terminal.time, "monotonic", lambda: next(clock))
        show(1)
        show(41)
    assert capfd.readouterr().err == "Training: 41/121, 0:01:20 left\n"


def test_notes_escape_terminal_control_characters(capfd):
    terminal.note("名\x1b[2J\r\u202e\nnext")
    assert capfd.readouterr().err == "名\\x1b[2J\\r\\u202e\nnext\n"


@pytest.mark.skipif(os.name != "posix", reason="It needs a pseudo-terminal.")
def test_a_bar_on_a_closed_terminal_does_not_hide_why_the_work_ended(monkeypatch):
    controller, device = os.openpty()
    stderr = os.fdopen(device, "w")
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with pytest.raises(KeyboardInterrupt), terminal.progress("Training", total=2) as show:
        show(1)
        os.close(controller)
        raise KeyboardInterrupt
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), device)
    stderr.close()

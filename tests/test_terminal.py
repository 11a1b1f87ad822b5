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

"""An output file is complete and comes from a single decode, or else the command fails."""

import functools
import json
import os

import pytest

from tests.support.runs import SOURCES, write_lines
from transformer.decoding import files
from transformer.engine.engine import Engine
from transformer.files import Output, open_output
from transformer.formats import detect

LINES = SOURCES[:11]


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.txt", LINES)


@pytest.fixture
def decode(cli, run_folder, source, monkeypatch):
    monkeypatch.setattr(files, "WINDOW_LINES", 4)
    monkeypatch.setattr(detect, "BLOCK_ROWS", 4)
    return lambda output, *more, source=source: cli(
        "decode", "--model", run_folder, "--devices", 2, "--input", source, "--output", output, *more
    )


def test_a_second_writer_is_refused(decode, cli, run_folder, tmp_path):
    output = write_lines(tmp_path / "out", ["the first one's"])
    pairs = write_lines(tmp_path / "pairs.tsv", ["a\tb"])
    (tmp_path / "link").symlink_to(output)
    with open_output(str(output)):
        refused = decode(tmp_path / "link"), cli("score", "--model", run_folder, "--input", pairs, "--output", output)
    assert [(status, "another command is writing" in stderr) for status, _, stderr in refused] == [(2, True)] * 2
    assert output.read_text() == "the first one's\n"


@pytest.mark.parametrize(("line", "window"), [(0, "1 to 4"), (6, "5 to 8")])
def test_resuming_refuses_lines_that_it_did_not_write(decode, tmp_path, line, window):
    decode(output := tmp_path / "out")
    lines = output.read_text().splitlines()
    lines[line] = "something else"
    status, _, stderr = decode(write_lines(output, lines), "--resume")
    assert (status, output.read_text().splitlines()) == (2, lines)
    assert f"lines {window} are not as this decode wrote them" in stderr


@pytest.mark.parametrize("meddle", [lambda path: path.write_text("foreign\n"), lambda path: path.unlink()])
def test_an_output_that_another_program_changes_is_an_error(decode, tmp_path, monkeypatch, meddle):
    def add(_, number, translation):
        if number == 10:
            meddle(tmp_path / "out")

    monkeypatch.setattr(files.Summary, "add", add)
    status, _, stderr = decode(tmp_path / "out")
    assert (status, "another program changed or removed it" in stderr) == (2, True)


def test_resuming_keeps_only_the_windows_that_were_recorded(decode, tmp_path, model):
    decode(output := tmp_path / "out")
    output.write_text(output.read_text() + "something else\n" * 9)
    assert decode(output, "--resume", "--encoding", "UTF8")[0] == 0
    assert output.read_text().splitlines() == model.translate(LINES)


def stop_at(monkeypatch, stop):
    """Interrupt the decode just after it has written this line."""

    def add(_, number, translation):
        if number == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(files.Summary, "add", add)


@pytest.mark.parametrize("count", [3, 4, 11])
def test_resuming_leaves_a_finished_output_alone(decode, source, tmp_path, monkeypatch, count):
    write_lines(source, LINES[:count])
    decode(output := tmp_path / "out")
    os.utime(output, ns=(0, 0))
    monkeypatch.setattr(Engine, "generate", None)
    assert [decode(output, "--resume")[0] for _ in range(2)] == [0, 0]
    assert (output.stat().st_mtime_ns, output.read_text().count("\n")) == (0, count)
    assert sorted(os.listdir(tmp_path)) == [".out.resume.json", "in.txt", "out"]


@pytest.mark.parametrize("first", [(), ("--resume",)])
def test_resuming_leaves_a_finished_document_alone(decode, tmp_path, monkeypatch, first):
    document = write_lines(tmp_path / "in.json", [json.dumps({"a": LINES[0], "b": LINES[1]}, indent=1)])
    decode = functools.partial(decode, output := tmp_path / "out.json", "--keep-format", source=document)
    assert decode(*first)[0] == 0
    os.utime(output, ns=(0, 0))
    monkeypatch.setattr(Engine, "generate", None)
    assert (decode("--resume")[0], output.stat().st_mtime_ns) == (0, 0)
    assert "changed: beam" in decode("--resume", "--beam", 2)[2]


@pytest.mark.parametrize("correction", ["", "a correction that is longer than the line " * 3], ids=["short", "long"])
def test_resuming_keeps_a_correction_in_the_last_window(decode, tmp_path, correction):
    decode(output := tmp_path / "out")
    lines = output.read_text().splitlines()
    lines[9] = correction
    status, _, stderr = decode(write_lines(output, lines), "--resume")
    assert (status, output.read_text().splitlines()) == (2, lines)
    assert "line 10 is not as this decode wrote it" in stderr


def test_an_unfinished_window_stays_while_it_is_decoded_again(decode, tmp_path, monkeypatch):
    decode(whole := tmp_path / "whole")
    output = tmp_path / "out"
    for stop in (7, 5):
        stop_at(monkeypatch, stop)
        assert decode(output, "--resume")[0] == 130
        assert output.read_text().splitlines() == whole.read_text().splitlines()[:7]
    stop_at(monkeypatch, None)
    write_lines(output, [*output.read_text().splitlines()[:5], "rounded otherwise", "and so on"])
    assert (decode(output, "--resume")[0], output.read_text()) == (0, whole.read_text())


def test_a_stop_just_after_a_windows_last_line_loses_none_of_it(decode, tmp_path, monkeypatch):
    def write(output, line):
        real(output, line)
        if (tmp_path / "out").read_text().count("\n") == 4:
            raise KeyboardInterrupt

    real = Output.write
    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", write)
        assert decode(tmp_path / "out")[0] == 130
    assert "Resuming after line 4" in decode(tmp_path / "out", "--resume")[2]


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_drafts_and_records_are_as_private_as_their_output(decode, source, tmp_path, monkeypatch, suffix):
    write_lines(tmp_path / "in.json", [json.dumps(dict(enumerate(LINES)), indent=1)])
    (output := tmp_path / f"out.{suffix}").touch(0o600)
    stop_at(monkeypatch, 7)
    flags = ["--keep-format"] * (suffix == "json")
    assert decode(output, *flags, source=source.with_suffix(f".{suffix}"))[0] == 130
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob(".*")] == [0o600] * (1 + (suffix == "json"))


@pytest.mark.parametrize("changed", [LINES[:4], LINES[:6], LINES[:9] + LINES[:2], LINES * 2])
def test_an_input_that_changes_is_an_error_and_none_of_it_is_decoded(decode, source, tmp_path, monkeypatch, changed):
    real = files.make_record
    with monkeypatch.context() as patch:
        patch.setattr(files, "make_record", lambda *arguments: write_lines(source, changed) and real(*arguments))
        status, _, stderr = decode(tmp_path / "out")
    assert (status, "changed while it was being read" in stderr) == (2, True)
    write_lines(source, LINES)
    assert decode(tmp_path / "out", "--resume")[0] == decode(tmp_path / "whole")[0] == 0
    assert (tmp_path / "out").read_text() == (tmp_path / "whole").read_text()


@pytest.mark.parametrize("name", ["link", "n" * 249, "长" * 83], ids=["link", "long", "long in bytes"])
def test_any_name_can_be_resumed(decode, tmp_path, name):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere/out")
    output = tmp_path / name
    assert decode(output)[0] == 0
    whole = output.read_bytes()
    output.write_bytes(whole[:-5])
    assert "Resuming after line 8" in decode(output, "--resume")[2]
    assert output.read_bytes() == whole


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_names_the_file(decode):
    status, _, stderr = decode("/dev/full")
    assert (status, stderr.splitlines()[2:]) == (2, ["error: /dev/full: No space left on device."])


def test_what_a_reader_leaves_out_is_shown(cli, run_folder, tmp_path):
    table = write_lines(tmp_path / "in.tsv", ["Yes.\t是。", "1.\tNo.\t1.\t不。"])
    assert "1 row wider than the first" in cli("decode", "--model", run_folder, "--devices", 2, "--input", table)[2]

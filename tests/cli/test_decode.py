import json
import shutil
import signal
import subprocess

import pytest

import transformer
from tests.support.runs import SOURCES, start, wait_until, write_lines
from transformer.decoding import files
from transformer.kernels import backend_selection


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.txt", [*SOURCES[:9], "", " ".join(SOURCES[:8])])


@pytest.fixture
def decode(cli, run_folder):
    return lambda *more, model=run_folder: cli("decode", "--model", model, "--devices", 2, *more)


def start_decoding(run_folder, *more, **options):
    return start("decode.py", "--model", run_folder, "--precision", "float32", *more, **options)


@pytest.mark.parametrize(
    ("features", "chosen"), [((), "float32"), (("avx512_bf16",), "bfloat16"), (("avx512_vnni",), "int8")]
)
def test_auto_is_the_precision_that_suits_the_processor(
    decode, run_folder, source, processor, monkeypatch, features, chosen
):
    processor(*features)
    monkeypatch.setattr(backend_selection, "MIN_INT8_WIDTH", 1)
    _, found, stderr = decode("--input", write_lines(source, SOURCES[:1]), "--format", "jsonl", "--beam", 1)
    assert f"tokens/s in {chosen}, with XLA's kernels." in stderr
    (expected,) = transformer.load(run_folder, precision=chosen, devices=2).translate_detailed(SOURCES[:1], beam=1)
    assert (json.loads(found)["text"], json.loads(found)["score"]) == (expected.text, expected.score)


def test_none_leaves_an_optional_setting_to_the_model(decode, source):
    assert decode("--input", source, "--max_length=None", "--prefix", "None")[:2] == decode("--input", source)[:2]


def test_text_and_json_lines_equal_the_api(decode, source, model):
    expected = model.translate_detailed(source.read_text().splitlines())
    status, text, stderr = decode("--input", source)
    assert (status, text) == (0, "".join(each.text + "\n" for each in expected))
    assert "11 lines" in stderr
    assert "split on 1 (line 11)" in stderr
    found = [json.loads(line) for line in decode("--input", source, "--format", "jsonl")[1].splitlines()]
    keys = ("text", "score", "input_tokens", "output_tokens", "flags")
    assert found == [{key: getattr(each, key) for key in keys} for each in expected]


def test_n_best_is_ranked(decode, source):
    first = json.loads(decode("--input", source, "--format", "jsonl", "--n-best", 3)[1].splitlines()[0])
    ranks = [each["ranking_score"] for each in first["n_best"]]
    assert len(ranks) == 3
    assert ranks == sorted(ranks, reverse=True)
    assert first["n_best"][0]["text"] == first["text"]


def test_shards_join_to_the_whole_even_when_sampling(decode, source):
    whole, *parts = (
        decode("--input", source, "--temperature", 2, "--shard", i)[1] for i in ("1/1", "1/3", "2/3", "3/3")
    )
    assert "".join(parts) == whole
    assert whole.count("\n") == 11


def test_a_column_of_a_table(decode, tmp_path, model):
    table = write_lines(tmp_path / "in.csv", ["id,EN", *(f"{n},{line}" for n, line in enumerate(SOURCES[:3]))])
    assert decode("--input", table, "--columns", "en")[1].splitlines() == model.translate(SOURCES[:3])


def test_no_lines_give_no_lines(decode, tmp_path):
    assert decode("--input", write_lines(tmp_path / "empty", []))[:2] == (0, "")


def test_resuming_from_any_cut_equals_the_unbroken_output(decode, source, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WINDOW_LINES", 4)
    output = tmp_path / "out.jsonl"
    command = "--input", source, "--output", output, "--format", "jsonl", "--resume"
    decode(*command)
    whole = output.read_bytes()
    window = len(b"".join(whole.splitlines(keepends=True)[:4]))
    for cut in (0, 20, window - 1, window, window + 15, len(whole)):
        output.write_bytes(whole[:cut])
        status, _, stderr = decode(*command)
        assert (status, output.read_bytes()) == (0, whole)
        assert ("Resuming" in stderr) == (cut >= window)


def test_resuming_refuses_changes_and_keeps_the_output(decode, source, tmp_path, run_folder):
    output = tmp_path / "out.txt"
    command = "--input", source, "--output", output, "--resume"
    decode(*command, "--checkpoint", 240)
    before = output.read_bytes()
    moved = shutil.copytree(run_folder, tmp_path / "moved")
    assert decode(*command, "--checkpoint", 240, model=moved)[0] == 0
    assert "changed: beam" in decode(*command, "--checkpoint", 240, "--beam", 1)[2]
    assert "changed: model" in decode(*command, "--checkpoint", 80)[2]
    write_lines(source, SOURCES[:11])
    assert "changed: input" in decode(*command, "--checkpoint", 240)[2]
    assert output.read_bytes() == before


def test_the_output_cannot_overwrite_the_input(decode, source, tmp_path):
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source)
    status, _, stderr = decode("--input", source, "--output", tmp_path / "link")
    assert (status, source.read_bytes()) == (2, before)
    assert "also the input" in stderr


@pytest.mark.slow
def test_a_pipe_is_answered_line_by_line_and_ctrl_c_is_quiet(run_folder, model):
    with start_decoding(run_folder, stdin=subprocess.PIPE) as child:
        for line in SOURCES[:2]:
            print(line, file=child.stdin, flush=True)
            assert child.stdout.readline() == model.translate([line])[0] + "\n"
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 128 + signal.SIGINT
        assert len(child.stderr.read().splitlines()) == 2  # They name the checkpoint and the task.


@pytest.mark.slow
def test_a_closed_pipe_is_a_quiet_end(run_folder, tmp_path):
    with start_decoding(run_folder, "--input", write_lines(tmp_path / "in", SOURCES * 40)) as child:
        child.stdout.readline()
        child.stdout.close()
        assert child.wait(60) == 0
        assert len(child.stderr.read().splitlines()) == 2


@pytest.mark.slow
def test_a_closed_stderr_is_ignored(run_folder, source, tmp_path, model):
    with start_decoding(run_folder, "--input", source, "--output", tmp_path / "out") as child:
        child.stderr.close()
        assert child.wait(60) == 0
    assert (tmp_path / "out").read_text().splitlines() == model.translate(source.read_text().splitlines())


@pytest.mark.slow
def test_a_killed_decode_resumes(decode, run_folder, tmp_path):
    source, output = write_lines(tmp_path / "in", SOURCES * 30), tmp_path / "out"
    with start_decoding(run_folder, "--input", source, "--output", output) as child:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 5000, child)
        child.kill()
    assert "Resuming after" in decode("--input", source, "--output", output, "--resume")[2]
    assert output.read_text() == decode("--input", source)[1]

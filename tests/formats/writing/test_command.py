"""Decoding to a file's own format with a model: resuming, shards, and what it refuses."""

import csv
import json

import pyarrow as arrow
import pytest
from pyarrow import parquet

from tests.support.runs import SOURCES, write_lines
from transformer.decoding import files
from transformer.formats import parquet as parquet_format
from transformer.formats.detect import read_pairs

CELLS = [f"{SOURCES[0]}\n{SOURCES[1]}", "", *SOURCES[2:8], "42"]
SAMPLING = "--temperature", 2


@pytest.fixture
def decode(cli, run_folder, model, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "WINDOW_LINES", 4)
    monkeypatch.setattr(parquet_format, "ROW_GROUP_SIZE", 4)
    monkeypatch.setattr("transformer.cli.flags.ModelFlags.load", lambda *_: model)
    monkeypatch.setattr(model.device_model, "free_stored_params", lambda: None)  # Other tests share the model.
    monkeypatch.chdir(tmp_path)
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "en"), *enumerate(CELLS)])
    parquet.write_table(arrow.table({"id": range(len(CELLS)), "en": CELLS}), "in.parquet")
    (tmp_path / "in.json").write_text(json.dumps({f"key {n}": cell for n, cell in enumerate(CELLS)}, indent=1))

    def decode(kind, *more, output="out"):
        files = "--input", f"in.{kind}", "--output", output if "." in output else f"{output}.{kind}"
        return cli("decode", "--model", run_folder, *files, *more)

    return decode


@pytest.fixture
def interrupted(decode, monkeypatch):
    def interrupted(*arguments, **more):
        def add(_, line, translation):
            if "no_words" in translation.flags:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(files.Summary, "add", add)
            assert decode(*arguments, **more)[0] == 130

    return interrupted


def test_a_table_holds_the_models_translations_and_the_summary_names_the_inputs_lines(decode, model):
    status, _, stderr = decode("csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["translation"] for row in rows] == model.translate(CELLS)
    assert [row["flags"] for row in rows] == [""] * 8 + ["no_words"]
    assert (status, "9 lines" in stderr, "no_words on 1 (line 11)" in stderr) == (0, True, True)


@pytest.mark.parametrize("kind", ["csv", "parquet", "json"])
def test_a_resumed_decode_equals_an_uninterrupted_one(decode, interrupted, tmp_path, kind):
    decode(kind, *SAMPLING, output="whole")
    interrupted(kind, *SAMPLING)
    assert "changed: seed" in decode(kind, *SAMPLING, "--seed", 1, "--resume")[2]
    status, _, stderr = decode(kind, *SAMPLING, "--resume")
    assert (status, "Resuming after entry 8" in stderr) == (0, True)
    assert (tmp_path / f"out.{kind}").read_bytes() == (tmp_path / f"whole.{kind}").read_bytes()
    assert not list(tmp_path.glob("*draft*"))


def test_a_table_resumes_from_any_truncation_but_not_in_another_format_or_after_an_edit(
    decode, cli, run_folder, tmp_path
):
    decode("csv")
    whole = (output := tmp_path / "out.csv").read_bytes()
    for cut in (whole.index(b"\n", 40) + 1, whole.index(b"\r\n3,") + 1, whole.index(b"\r\n3,") + 2):
        output.write_bytes(whole[:cut])
        assert (decode("csv", "--resume")[0], output.read_bytes()) == (0, whole)
    plain = "--model", run_folder, "--input", "in.csv", "--output", output, "--resume"
    assert "changed: format" in cli("decode", *plain, "--no-keep-format")[2]
    output.write_bytes(whole.replace(b"id", b"ID"))
    assert "not as this decode wrote them" in decode("csv", "--resume")[2]


def test_a_whole_file_is_replaced_only_at_the_end_and_leaves_nothing_beside_it(decode, interrupted, tmp_path):
    (output := tmp_path / "out.json").write_text("mine")
    output.chmod(0o600)
    interrupted("json")
    assert output.read_text() == "mine"
    assert decode("json")[0] == 0
    assert (len(json.loads(output.read_bytes())), output.stat().st_mode & 0o777) == (len(CELLS), 0o600)
    assert not list(tmp_path.glob(".*"))


def test_resuming_leaves_a_finished_file_alone(decode, tmp_path):
    decode("json", "--resume")
    status, _, stderr = decode("json", "--resume")
    assert (status, "already complete" in stderr) == (0, True)
    (tmp_path / "out.json").write_text("corrected")
    assert (decode("json", "--resume")[0], (tmp_path / "out.json").read_text()) == (2, "corrected")


def test_shards_join_to_the_whole_even_when_sampling(decode, tmp_path):
    for kind in ("csv", "parquet"):
        for name, shard in (("whole", "1/1"), ("a", "1/2"), ("b", "2/2")):
            assert decode(kind, *SAMPLING, "--shard", shard, output=name)[0] == 0
    whole, a, b = ((tmp_path / f"{name}.csv").read_bytes() for name in ("whole", "a", "b"))
    assert a + b == whole
    whole, a, b = (parquet.read_table(f"{name}.parquet").to_pylist() for name in ("whole", "a", "b"))
    assert (a + b, len(a)) == (whole, 4)


def test_a_change_in_another_column_is_an_error(decode, tmp_path, monkeypatch):
    changed = arrow.table({"id": [0] * len(CELLS), "en": CELLS})
    real = files.make_record
    monkeypatch.setattr(
        files, "make_record", lambda *arguments: parquet.write_table(changed, "in.parquet") or real(*arguments)
    )
    status, _, stderr = decode("parquet")
    assert (status, "changed while" in stderr, (tmp_path / "out.parquet").exists()) == (2, True, False)


def test_subtitles_keep_the_tags_among_their_words(decode, cli, tmp_path):
    first, *middle, last = SOURCES[0].split()
    text = f"{first} <i>{' '.join(middle)}</i> <00:01.500>{last}"
    write_lines(tmp_path / "in.vtt", ["WEBVTT", "", "00:01.000 --> 00:02.000", text])
    command = "decode", "--model", "any", "--keep-format", "--input", "in.vtt"
    found = cli(*command)[1]
    assert [found.count(tag) for tag in ("<i>", "</i>", "<00:01.500>")] == [1, 1, 1]
    assert "lost_span" in cli(*command, "--no-protect")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--input in.csv --format jsonl", "--format jsonl can't go with --keep-format"),
        ("--input in.csv --n-best 2", "--n-best can't go with --keep-format"),
        ("--input in.csv --output out.srt", "CSV can't be written as .srt. End the name in one of .csv"),
        ("--input in.json --output out.jsonl", "JSON strings can't be written as .jsonl"),
        ("--input in.json --shard 1/2", "--shard can't split JSON strings"),
        ("--input in.parquet", "needs a file for --output"),
        ("--input in.xlf", "from the input's suffix"),
        ("--input -", "from the input's suffix"),
    ],
)
def test_what_is_refused_before_the_model_is_loaded(decode, cli, arguments, cause):
    status, text, stderr = cli("decode", "--model", "none", "--keep-format", *arguments.split())
    assert (status, text) == (2, "")
    assert cause in stderr


def test_a_format_that_is_not_appendable_also_goes_to_standard_output(decode, cli, model):
    found = json.loads(cli("decode", "--model", "any", "--keep-format", "--input", "in.json")[1])
    assert [found["key 2"]] == model.translate(CELLS[2:3])


@pytest.fixture
def run(decode, cli):
    def run(arguments, model="any"):
        status, text, stderr = cli("decode", "--model", model, *arguments.split())
        assert status == 0, stderr
        return text

    return run


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
@pytest.mark.parametrize(
    "output", ["o.CSV", "o.csv.gz", "o.jsonl.xz", "o.jsonl.zip", "o.json.bz2", "o.parquet", "o.xlsx", "o.tsv"]
)
def test_the_outputs_suffix_chooses_its_format_and_the_other_fields_stay(run, model, source, output):
    run(f"--input {source} --output {output}")
    rows = list(read_pairs([output], ["translation"], source_template="{id}").rows)
    expected = [text.replace("\n", " ") if output == "o.tsv" else text for text in model.translate(CELLS)]
    assert rows == [(str(number), text) for number, text in enumerate(expected)]


@pytest.mark.parametrize("arguments", ["--output o.txt", "--output o.csv --no-keep-format", "--output o"])
def test_other_outputs_are_one_line_for_each_record(run, model, tmp_path, arguments):
    run(f"--input in.csv {arguments}")
    lines = (tmp_path / arguments.split()[1]).read_text("utf-8").splitlines()
    assert lines == [text.replace("\n", " ") for text in model.translate(CELLS)]


def test_plain_lines_become_json_lines_with_scores_or_a_table(run, model, tmp_path):
    write_lines(tmp_path / "in.txt", SOURCES[:1])
    run("--input in.txt --output o.jsonl")
    run("--input in.txt --output o.csv")
    (expected,), record = model.translate(SOURCES[:1]), json.loads((tmp_path / "o.jsonl").read_bytes())
    assert (record["text"], record["score"] < 0) == (expected, True)
    assert (tmp_path / "o.csv").read_text("utf-8") == f"source,translation,flags\n{SOURCES[0]},{expected},\n"


def test_a_prompt_of_two_lines_gets_one_answer(run, model, tmp_path):
    write_lines(tmp_path / "in.jsonl", [json.dumps({"id": 3, "instruction": SOURCES[0], "input": SOURCES[1]})])
    run("--input in.jsonl --output o.jsonl --task generate")
    record = json.loads((tmp_path / "o.jsonl").read_bytes())
    (expected,) = model.translate([f"{SOURCES[0]}\n\n{SOURCES[1]}"], task="generate")
    assert (record["id"], record["translation"], "\n" in expected) == (3, expected, False)


def test_a_template_or_a_language_chooses_the_source(run, model, tmp_path):
    first, rest = SOURCES[0][:7], SOURCES[0][7:]
    write_lines(tmp_path / "in.jsonl", [json.dumps({"b": rest, "a": first, "en": SOURCES[0]})])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text(json.dumps({"usage": {"source_template": "{a}{b}"}}))
    outputs = (
        run("--input in.jsonl --source-template {a}{b}"),
        run("--input in.jsonl", model="mine"),
        run("--input in.jsonl --source-language en"),
    )
    assert set(outputs) == {model.translate(SOURCES[:1])[0] + "\n"}


@pytest.mark.parametrize("more", ["--output o.txt", "--format jsonl", "--no-keep-format"])
def test_several_columns_are_refused_where_there_is_room_for_one(decode, cli, more):
    status, _, stderr = cli("decode", "--model", "none", "--input", "in.csv", "--columns", "id", "en", *more.split())
    assert (status, "Several --columns need a table" in stderr) == (2, True)


def test_a_draft_has_its_outputs_mode(interrupted, tmp_path):
    (tmp_path / "out.json").touch(0o600)
    interrupted("json")
    assert (tmp_path / ".out.json.draft").stat().st_size
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".*")} == {0o600}


def test_a_compressed_output_is_resumed(decode, interrupted, run, tmp_path):
    run("--input in.csv --output whole.csv.gz")
    interrupted("csv", output="out.csv.gz")
    assert not (tmp_path / "out.csv.gz").exists()
    assert "Resuming after entry 8" in decode("csv", "--resume", output="out.csv.gz")[2]
    assert (tmp_path / "out.csv.gz").read_bytes() == (tmp_path / "whole.csv.gz").read_bytes()

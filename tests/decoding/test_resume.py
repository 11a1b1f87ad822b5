"""Decodes that release 0.2 left half done. Their outputs and records are among the stored fixtures."""

import json
import shutil

import pytest

from tests.support.runs import ROOT, write_lines
from transformer.decoding import files

FIXTURE = ROOT / "tests/storage/fixtures/version_2"


@pytest.fixture
def resume(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WINDOW_LINES", 4)
    shutil.copytree(FIXTURE / "decodes", tmp_path, dirs_exist_ok=True)

    def resume(precision, *more, model="run"):
        output = write_lines(tmp_path / f"{precision}.txt", whole(precision).splitlines()[:5])
        files = "--model", FIXTURE / model, "--input", FIXTURE / "pairs.tsv", "--output", output
        as_then = "--devices", 2, "--no-split-sentences", "--no-protect"
        status, _, stderr = cli("decode", *files, *as_then, "--resume", *(more or ("--beam", 1)))
        return status, output.read_text("utf-8"), stderr

    return resume


def whole(precision):
    return (FIXTURE / f"decodes/{precision}.txt").read_text("utf-8")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.slow
def test_a_decode_resumes_in_its_own_precision_whatever_auto_means_now(resume, precision):
    status, text, stderr = resume(precision)
    assert (status, text) == (0, whole(precision))
    assert "Resuming after line 4" in stderr


def test_changes_are_still_refused(resume):
    assert "changed: beam" in resume("float32", "--beam", 2)[2]
    assert "changed: precision" in resume("int8", "--beam", 1, "--precision", "float32")[2]
    assert "changed: model" in resume("float32", model="adamw")[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record["model"].__setitem__(0, 1), "changed: model"),
        (lambda record: record.update(version=99), "another release"),
        (lambda record: record.pop("version"), "another release"),
        (lambda record: record.pop("model"), "says how it was made"),
    ],
)
def test_a_record_that_does_not_match_keeps_the_output(resume, tmp_path, change, cause):
    path = tmp_path / ".float32.txt.resume.json"
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    status, text, stderr = resume("float32")
    assert (status, text.count("\n")) == (2, 5)
    assert cause in stderr

import json

import pytest

from tests.support.runs import SMALL, flags, write_corpus


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_it_writes_nothing_and_gives_the_plan_that_training_then_follows(cli, tmp_path):
    out = tmp_path / "run"
    command = ["train", *flags(SMALL | write_corpus(tmp_path) | {"out": out, "steps": 2, "accumulate": 2})]
    status, output, _ = cli(*command, "--dry-run", "--json")
    report = json.loads(output)
    assert (status, out.exists()) == (0, False)
    assert (report["pairs_kept"], report["steps"], report["steps_done"], report["micro_batches"]) == (300, 2, 0, 2)
    assert report["step_tokens"] == pytest.approx(SMALL["batch_tokens"], rel=0.15)
    assert report["fits"]
    assert report["memory_bytes"] > 3 * 4 * report["parameters"]  # It holds the parameters and Adam's two moments.
    assert "least_step_seconds" not in report

    status, _, stderr = cli(*command)
    plan = json.loads((out / "config.json").read_text())["training"]["plan"]
    assert (status, plan["rows"], plan["row_shape"]) == (0, report["rows"], report["row_lengths"])
    assert report["epochs"] == 2 / plan["steps_in_epoch"]
    assert f"{report['parameters']:,} parameters" in stderr

    before = contents(out)
    status, output, _ = cli(*command, "--dry-run")
    assert (status, contents(out)) == (0, before)
    assert "2, of which 2 are done" in output
    assert "It fits." in output


def test_it_says_when_a_step_does_not_fit(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("transformer.benchmark.compiled.memory_limit", lambda _: 1000)
    settings = SMALL | write_corpus(tmp_path) | {"out": tmp_path / "run", "steps": 2, "accumulate": 2}
    status, output, _ = cli("train", *flags(settings), "--dry-run")
    assert status == 0
    assert "It does not fit." in output
    assert "a higher --accumulate" in output


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--target h100", "--target needs --dry-run"),
        ("--json", "--json needs --dry-run"),
        ("--dry-run --target v100", "one of a100-40, a100-80, a800, h100, h20, h800, l20, l4, rtx-4090"),
        ("--dry-run --target h100 --devices 5000", "--devices can't be 5000"),
        ("--dry-run --target h100", 'pip install ".[compile]"'),
        ("--dry-run --prepare-only", "not both"),
        ("--dry-run --coordinator auto", "--coordinator"),
        ("--dry-run --train absent.tsv", "absent.tsv: no such file"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(cli, tmp_path, monkeypatch, more, cause):
    monkeypatch.setattr("transformer.benchmark.compiled.accelerator_plugins", lambda: ["libtpu"])
    status, output, stderr = cli("train", "--out", tmp_path / "run", *more.split())
    assert (status, output, stderr.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert cause in stderr

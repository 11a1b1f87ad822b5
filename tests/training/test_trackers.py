"""Callbacks, and the trackers. The real wandb runs offline, and the real MLflow writes to a local file."""

import json
import sys
import threading

import pytest

import transformer
from tests.support.runs import SMALL, add_fake_checkpoint, metrics, open_test_run, write_corpus
from transformer import TransformerError
from transformer.training import trackers
from transformer.training.spec import RunSpec


@pytest.fixture
def settings(tmp_path):
    return SMALL | {"train": write_corpus(tmp_path)["train"], "out": tmp_path / "run", "log_every": 1}


@pytest.fixture
def fake_tracker(monkeypatch):
    """Installs a tracker whose start, or whose every other method, calls the given function."""

    def install(on_start=lambda settings: None, on_call=lambda: None):
        class Tracker:
            run_id = "id"

            def __init__(self, name, settings, run_id):
                on_start(settings)

            def log(self, *_):
                on_call()

            close = log

        monkeypatch.setitem(trackers.TRACKERS, "mlflow", Tracker)
        monkeypatch.setattr(trackers, "import_extra", lambda *_: None)

    return install


def fail(*_):
    raise ConnectionError("https://me:secret@127.0.0.1/api?key=secret refused")


def test_callbacks_get_every_line_though_a_tracker_fails(settings, fake_tracker, capfd):
    fake_tracker(on_call=fail)
    lines = []
    assert transformer.train(settings | {"steps": 2, "report_to": "mlflow"}, callbacks=[lines.append]).finished
    assert lines == metrics(settings["out"]) and len(lines) == 2
    stderr = capfd.readouterr().err
    assert stderr.count("Warning: mlflow failed") == 1 and "secret" not in stderr


def test_callbacks_must_be_a_list_of_functions(settings):
    with pytest.raises(TransformerError, match="a list of functions"):
        transformer.train(settings, callbacks=print)


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_is_named_before_any_work(settings, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(TransformerError, match=rf"\.\[{name}\]"):
        transformer.train(settings | {"report_to": [name]})
    assert not (settings["out"] / "data").exists()


def test_a_tracker_that_cannot_start_stops_a_new_run_but_not_a_resumed_one(settings, fake_tracker, capfd):
    fake_tracker(on_start=fail)
    spec = open_test_run(settings | {"report_to": ["mlflow"]}).spec
    with pytest.raises(TransformerError, match=r"couldn't start: https://127\.0\.0\.1/api$"):
        trackers.open_trackers(spec).__enter__()
    add_fake_checkpoint(settings["out"])
    with trackers.open_trackers(spec) as callbacks:
        assert callbacks == [] and "resumes without it" in capfd.readouterr().err


def test_a_tracker_that_hangs_holds_nothing_up_and_is_told_no_key(tmp_path, fake_tracker, monkeypatch, capfd):
    told, answers = [], threading.Event()
    fake_tracker(told.append, answers.wait)
    monkeypatch.setattr(trackers, "SECONDS_TO_CLOSE", 0)
    spec = RunSpec.resolve({"out": tmp_path, "train": "http://127.0.0.1/a.tsv?key=secret", "report_to": "mlflow"})
    with trackers.open_trackers(spec) as (callback,):
        callback({"step": 1, "loss": 1.0})
    answers.set()
    assert "doesn't answer" in capfd.readouterr().err
    assert told[0]["train"] == ["http://127.0.0.1/a.tsv"]


def wandb_records(path):
    """A .wandb file is a LevelDB log: a header, and then blocks of 32 KiB that hold pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    contents, offset, record = path.read_bytes(), 7, b""
    while offset + 7 <= len(contents):
        size, kind = int.from_bytes(contents[offset + 4 : offset + 6], "little"), contents[offset + 6]
        record, offset = record + contents[offset + 7 : offset + 7 + size], offset + 7 + size
        offset += -offset % 2**15 if -offset % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


@pytest.mark.peers
def test_a_resumed_run_continues_in_wandb_and_mlflow(settings, tmp_path, monkeypatch, request):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")  # The default is a database in the working folder.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--train", "http://127.0.0.1/a.tsv?key=hunter2"])
    import mlflow
    import wandb

    request.addfinalizer(wandb.teardown)
    out, named = settings["out"], {"valid": [f"news={tmp_path / 'valid.tsv'}"], "valid_every": 2}
    transformer.train(settings | named | {"steps": 2, "report_to": ["wandb", "mlflow"]})
    transformer.train({"out": out, "steps": 3, "learning_rate": 0.001, "devices": 2, "precision": "float32"})
    ids, lines = json.loads((out / "trackers.json").read_text()), metrics(out)

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("transformer").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params["width"]) == (ids["mlflow"], "FINISHED", "32")
    for name in ("loss", "learning_rate", "valid_bleu/news"):
        history = [(each.step, each.value) for each in client.get_metric_history(ids["mlflow"], name.replace("/", "."))]
        assert history == [(line["step"], line[name]) for line in lines if name in line] and len(history) == 3

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{ids['wandb']}.wandb"}
    rows = [record.history.item for path in files for record in wandb_records(path) if record.HasField("history")]
    logged = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]
    assert [{name: row[name] for name in line} for row, line in zip(logged, lines, strict=True)] == lines
    assert not any(b"hunter2" in path.read_bytes() for path in (*files, *tmp_path.glob("wandb/*/files/*.json")))

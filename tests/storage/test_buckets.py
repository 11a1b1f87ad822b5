"""Runs in an emulated bucket, compared with the same runs on the local disk."""

import json
import time

import pytest

import transformer
from tests.support.runs import ROOT, SMALL, SOURCES, flags, metrics, write_corpus
from transformer import TransformerError, buckets
from transformer.files import write_atomically
from transformer.kernels.hardware import Hardware
from transformer.loading import read_model
from transformer.storage import checkpoints
from transformer.storage.folder import read_folder, read_training_record
from transformer.storage.params import checksum
from transformer.training.record import lock_folder
from transformer.training.setup import draft_run
from transformer.training.spec import RunSpec

RUN = "gs://bucket/run"
FIXTURES = ROOT / "tests/storage/fixtures"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """A URL that is mistaken for a local path would create the folder `gs:`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buckets, "LEASE_SECONDS", 0.6)
    yield
    assert not (tmp_path / "gs:").exists()


def without_speeds(lines):
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


@pytest.mark.slow
def test_a_run_in_a_bucket_equals_a_local_one_after_damage(bucket, run_folder, tmp_path, capfd):
    settings = {"init_from": bucket.put_folder(run_folder, "first/"), "checkpoint": 80, "lora_rank": 2, "devices": 2}
    settings |= {"train": write_corpus(tmp_path)["train"], "valid_split": 10, "precision": "float32"}
    settings |= {"steps": 3, "valid_every": 3, "save_every": 1, "keep_latest": 2, "log_every": 1}
    transformer.train(settings | {"out": tmp_path / "local", "init_from": run_folder})
    assert str(transformer.train(settings | {"out": RUN}).folder) == RUN
    for name in bucket.names("run/checkpoints/3/params/d/"):
        bucket.write(f"run/checkpoints/3/params/d/{name}", b"damaged")
    bucket.write("run/data/source.tokens", b"damaged!")
    capfd.readouterr()
    transformer.train({"out": RUN, "devices": 2, "precision": "float32"})
    assert "Resuming from step 2." in capfd.readouterr().err

    assert checksum(read_model(RUN, 3).params) == checksum(read_model(tmp_path / "local", 3).params)
    logged = map(json.loads, bucket.read("run/metrics.jsonl").splitlines())
    assert without_speeds(logged) == without_speeds(metrics(tmp_path / "local"))
    assert bucket.read("run/data/source.tokens") == (tmp_path / "local/data/source.tokens").read_bytes()
    assert {name.split("/")[0] for name in bucket.names("run/checkpoints/")} == {"2", "3", "damaged-3-1"}
    local = {path.name for path in (tmp_path / "local").iterdir()}
    assert {name.split("/")[0] for name in bucket.names("run/")} == local - {".lock"}


def test_commands_read_a_run_from_a_bucket(bucket, run_folder, model, cli, tmp_path):
    bucket.put_folder(run_folder, "run/")
    loaded = transformer.load(RUN + "/", precision="float32", devices=2)
    assert loaded.translate(SOURCES[:3], beam=1) == model.translate(SOURCES[:3], beam=1)
    assert cli("average", "--model", RUN, "--last", 1, "--output", tmp_path / "mean")[0] == 0
    assert checksum(read_model(tmp_path / "mean").params) == checksum(read_model(run_folder, "latest").params)
    status, _, stderr = cli("average", "--model", RUN, "--output", "gs://bucket/mean")
    assert status == 2 and "Only training writes to a bucket" in stderr


def test_decoding_applies_the_template_of_a_run_in_a_bucket(bucket, run_folder, model, cli, tmp_path):
    bucket.put_folder(run_folder, "run/")
    config = json.loads(bucket.read("run/config.json"))
    config["usage"]["source_template"] = "{start} {end}"
    bucket.write("run/config.json", json.dumps(config).encode())
    start, end = SOURCES[0].split(" ", 1)
    (tmp_path / "in.jsonl").write_text(json.dumps({"end": end, "start": start}) + "\n")
    settings = {"model": RUN, "input": "in.jsonl", "beam": 1, "precision": "float32", "devices": 2, "format": "text"}
    assert cli("decode", *flags(settings))[:2] == (0, model.translate(SOURCES[:1], beam=1)[0] + "\n")


def test_a_checkpoint_whose_save_did_not_end_is_not_listed(bucket, run_folder):
    bucket.put_folder(run_folder, "run/")
    bucket.delete_file("bucket", "run/checkpoints/240/commit_success.txt")
    assert checkpoints.saved_steps(buckets.run_path(RUN)) == [80, 160]


@pytest.mark.parametrize("refused", ["240/params/manifest.ocdbt", "240/params/_METADATA", "240/record/metadata"])
def test_a_refused_request_is_not_taken_for_damage(bucket, run_folder, refused):
    bucket.put_folder(run_folder, "run/")
    bucket.intercept = lambda _, name: name.endswith(refused) and 401
    with pytest.raises(TransformerError, match=r"can't be read now|bucket can't be used"):
        read_model(RUN, "latest")


def test_an_old_run_is_migrated_as_on_the_local_disk(bucket):
    local = FIXTURES / "version_1/with_data"
    with buckets.connected(folder := buckets.run_path(bucket.put_folder(local, "run/"))):
        assert read_folder(folder).generation_config == read_folder(local).generation_config
        assert read_training_record(folder) == read_training_record(local)
        assert checkpoints.saved_steps(folder) == checkpoints.saved_steps(local)


def test_prepared_data_is_uploaded_once_and_a_dry_run_writes_nothing(bucket, tmp_path, capfd):
    settings = SMALL | {"train": write_corpus(tmp_path)["train"], "out": RUN}
    transformer.train(settings | {"prepare_only": True})
    first = bucket.generation("run/data/source.tokens")
    transformer.train(settings | {"prepare_only": True, "steps": 7})
    assert "Reusing the prepared data in gs://bucket/run/data." in capfd.readouterr().err
    assert bucket.generation("run/data/source.tokens") == first != "0"
    bucket.intercept = lambda method, _: method != "GET" and 403
    with draft_run(RunSpec.resolve(settings | {"max_length": 12}), Hardware("cpu")) as run:
        assert 0 < len(run.data.store) < 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--out", "gs://absent/run"], "there is no bucket named absent"),
        (["train", "--out", "gs://bucket"], "gs://BUCKET/RUN"),
        (["train", "--out", "gs://bucket/run?key=secret"], "gs://bucket/run: name a run"),
        (["train", "--out", "gs:/bucket/run"], "gs://BUCKET/RUN"),
        (["train", "--out", "s3://bucket/run"], "or gs://BUCKET/RUN"),
        (["train", "--out", "gs://bucket/mine"], "has a metrics.jsonl that no training run wrote"),
        (["train", "--out", "gs://bucket/locked"], "has a .lock that no training run wrote"),
        (["decode", "--model", "gs://bucket/mine"], "gs://bucket/mine: holds no run"),
    ],
)
def test_mistakes_are_named_and_change_nothing(bucket, cli, arguments, message):
    bucket.write("mine/metrics.jsonl", b"mine")
    bucket.write("locked/.lock", b"mine")
    status, _, stderr = cli(*arguments)
    assert status == 2 and message in stderr
    assert bucket.names("") == {"mine/metrics.jsonl", "locked/.lock"} and list(bucket.buckets) == ["bucket"]


@pytest.mark.parametrize("methods", [("GET", "POST"), ("POST",)])
def test_a_lack_of_permission_is_explained(bucket, cli, methods):
    bucket.intercept = lambda method, _: method in methods and 403
    status, _, stderr = cli("train", "--out", RUN)
    assert status == 2 and "Google Cloud credentials" in stderr


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(bucket):
    folder = buckets.run_path(RUN)
    bucket.write("run/.lock", buckets.LOCK_PREFIX + b"killed")
    with lock_folder(folder), pytest.raises(TransformerError, match="in use by another"), lock_folder(folder):
        pass
    assert not bucket.names("run/")


def test_only_one_of_two_simultaneous_starts_gets_the_lock(bucket):
    def start_another(method, name):
        if method == "POST":
            bucket.write(name, buckets.LOCK_PREFIX + b"other")

    bucket.intercept = start_another
    with pytest.raises(TransformerError, match="in use by another"), lock_folder(buckets.run_path(RUN)):
        pass
    assert bucket.read("run/.lock").endswith(b"other")


def test_a_run_that_lost_its_lock_writes_no_more(bucket):
    folder = buckets.run_path(RUN)
    with lock_folder(folder):
        with bucket.lock:
            bucket.write("run/.lock", buckets.LOCK_PREFIX + b"other")
        time.sleep(buckets.LEASE_SECONDS / 2)
        with pytest.raises(TransformerError, match="has taken it over"):
            write_atomically(folder / "config.json", b"{}")
    assert bucket.names("run/") == {".lock"}

"""Decoding folders: each output equals that of its file alone, however the work is divided or interrupted."""

import gzip
import json
import os
import random
import shutil
import signal
import time
import zipfile

import fsspec
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.runs import ROOT, SOURCES, start, wait_until, write_lines
from transformer import TransformerError
from transformer.decoding import folders, pipeline
from transformer.decoding.folder_input import SourceFile, shares_of
from transformer.decoding.folder_output import OutputFolder
from transformer.parallel import slurm

FLAGS = "--precision", "float32", "--devices", 2, "--beam", 1, "--batch-size", 4
LONG = (SOURCES * 3)[:150]


@pytest.fixture
def decode(cli, run_folder, model, monkeypatch):
    monkeypatch.setattr("transformer.loading.load", lambda *_, **__: model.with_params(model.params))
    monkeypatch.setattr(folders, "WINDOW_LINES", 32)
    return lambda source, output, *more: cli(
        "decode", "--model", run_folder, *FLAGS, "--input", source, "--output", output, *more
    )


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "in").joinpath("深", "er").mkdir(parents=True)
    write_lines(folder / "long.txt", LONG)
    write_lines(folder / "empty.txt", [])
    (folder / "深/er/a.txt.gz").write_bytes(gzip.compress("\n".join([*SOURCES[:3], "", SOURCES[4]]).encode()))
    rows = [f'{n},"{line}"' for n, line in enumerate(SOURCES[:40])]
    write_lines(folder / "深/b.csv", ["id,text", *rows, "", "40,"])
    write_lines(folder / "c.jsonl", [json.dumps({"id": n, "text": line}) for n, line in enumerate(SOURCES[:5])])
    parquet.write_table(pyarrow.table({"id": range(7), "text": SOURCES[:7]}), folder / "d.parquet")
    for name in ("cues.srt", "wrapped.po", "sheet.xlsx"):
        shutil.copy(ROOT / "tests/small" / name, folder)
    (folder / ".hidden").write_bytes(b"\xff")
    return folder


def outputs(folder):
    """The files that a user sees. A workbook holds the time at which it was written, so only its sheets count."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "_SUCCESS"]
    found = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: contents(path) for name, path in found.items() if not name.startswith(".") and "/." not in name}


def contents(path):
    if path.suffix != ".xlsx":
        return path.read_bytes()
    with zipfile.ZipFile(path) as book:
        return [book.read(name) for name in book.namelist() if name.startswith("xl/")]


@pytest.mark.parametrize("more", [(), ("--temperature", 2)])
def test_each_output_is_that_of_its_file_alone(decode, corpus, tmp_path, more):
    alone = tmp_path / "alone"
    for name in outputs(corpus):
        (alone / name).parent.mkdir(parents=True, exist_ok=True)
        assert decode(corpus / name, alone / name, *more)[0] == 0, name
    assert decode(corpus, tmp_path / "out", *more)[0] == 0
    assert outputs(tmp_path / "out") == outputs(alone)
    for index in (2, 3, 1):
        assert not (tmp_path / "shards/_SUCCESS").exists()
        assert decode(corpus, tmp_path / "shards", "--shard", f"{index}/3", *more)[0] == 0
    assert outputs(tmp_path / "shards") == outputs(alone)
    assert (tmp_path / "shards/_SUCCESS").read_text() == (tmp_path / "out/_SUCCESS").read_text()
    assert not (tmp_path / "shards/.transformer/parts").exists()


def test_success_has_the_totals_and_a_pattern_keeps_its_folders(decode, corpus, tmp_path, model):
    write_lines(corpus / "深/er/wordless.txt", ["1234"])
    assert decode(corpus / "**/*.txt", tmp_path / "out", "--format", "jsonl")[0] == 0
    assert set(outputs(tmp_path / "out")) == {"long.txt.jsonl", "empty.txt.jsonl", "深/er/wordless.txt.jsonl"}
    expected = model.translate_detailed(LONG, beam=1, batch_size=4)
    assert json.loads((tmp_path / "out/_SUCCESS").read_text()) == {
        "files": 3,
        "lines": 151,
        "input_tokens": sum(each.input_tokens for each in expected),
        "output_tokens": sum(each.output_tokens for each in expected),
        "flags": {"no_words": 1},
        "flags_by_file": {"深/er/wordless.txt.jsonl": {"no_words": 1}},
    }


def test_a_bad_file_fails_alone_and_only_what_is_new_is_done_again(decode, corpus, tmp_path):
    out = corpus / "translated"
    (corpus / "bad.txt").write_bytes("\n".join(LONG).encode() + b"\n\xff\n")
    status, _, stderr = decode(corpus, out)
    assert (status, "bad.txt, line 151: not valid" in stderr, "1 of 10 files failed" in stderr) == (2, True, True)
    assert (len(outputs(out)), (out / "_SUCCESS").exists()) == (9, False)
    write_lines(corpus / "bad.txt", SOURCES[:2])
    write_lines(corpus / "empty.txt", SOURCES[:3])
    (out / "c.jsonl").unlink()
    status, _, stderr = decode(corpus, out)
    assert (status, "Skipping 7 finished files." in stderr, "Decoded 10 lines" in stderr) == (0, True, True)
    assert (out / "_SUCCESS").exists()
    (corpus / "worse.txt").write_bytes(b"\xff")
    assert (decode(corpus, out)[0], (out / "_SUCCESS").exists()) == (2, False)


def test_a_file_that_the_model_fails_on_fails_alone(decode, corpus, tmp_path, monkeypatch):
    write_lines(corpus / "fatal.txt", ["Fatal words."])
    real = pipeline.Pipeline.assemble

    def assemble(self, line, found):
        if "Fatal" in line.text:
            raise TransformerError("No output has a finite score.")
        return real(self, line, found)

    monkeypatch.setattr(pipeline.Pipeline, "assemble", assemble)
    status, _, stderr = decode(corpus / "*.txt", tmp_path / "out")
    assert (status, "fatal.txt: No output" in stderr) == (2, True)
    assert set(outputs(tmp_path / "out")) == {"long.txt", "empty.txt"}


def test_an_interrupted_file_has_no_output_and_resumes_in_other_shards(decode, corpus, tmp_path, monkeypatch, model):
    source, out, real = corpus / "long.txt", f"{tmp_path}/out/", OutputFolder.save_part

    def save_and_stop(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OutputFolder, "save_part", save_and_stop)
        assert decode(source, out)[0] == 130
    assert outputs(tmp_path / "out") == {}
    assert "other settings: max length" in decode(source, out, "--max-length", 9)[2]
    stderr = "".join(decode(source, out, "--shard", shard)[2] for shard in ("1/2", "2/2"))
    assert "long.txt: resuming, with 32 lines done." in stderr
    assert sum(int(line.split()[1]) for line in stderr.splitlines() if line.startswith("Decoded")) == 150 - 32
    assert (tmp_path / "out/long.txt").read_text().splitlines() == model.translate(LONG, beam=1, batch_size=4)


def test_nothing_of_the_users_is_overwritten(decode, corpus, tmp_path):
    assert "is an input" in decode(corpus, corpus)[2]
    assert "is a file" in decode(corpus, corpus / "long.txt")[2]
    assert "need a folder" in decode(corpus, "-")[2]
    (out := tmp_path / "out").mkdir()
    write_lines(out / "c.jsonl", ["mine"])
    assert "already has c.jsonl" in decode(corpus, out)[2]
    (out / "c.jsonl").unlink()
    assert decode(corpus / "*.jsonl", out)[0] == 0
    write_lines(out / "c.jsonl", ["corrected"])
    assert "c.jsonl was changed" in decode(corpus / "*.jsonl", out)[2]
    assert (out / "c.jsonl").read_text() == "corrected\n"


@pytest.mark.parametrize("root", ["memory://corpora", "gs://bucket"])
def test_both_folders_may_be_urls(decode, corpus, tmp_path, request, root):
    if root.startswith("gs"):
        request.getfixturevalue("bucket")
    filesystem, _ = fsspec.url_to_fs(root)
    for name in ("c.jsonl", "long.txt", "深/er/a.txt.gz"):
        filesystem.pipe_file(f"{root}/in/{name}", (corpus / name).read_bytes())
    assert decode(f"{root}/in", tmp_path / "out")[0] == 0
    assert [decode(f"{root}/in", f"{root}/out", "--shard", shard)[0] for shard in ("2/2", "1/2")] == [0, 0]
    assert {name: filesystem.cat_file(f"{root}/out/{name}") for name in outputs(tmp_path / "out")} == outputs(
        tmp_path / "out"
    )
    assert json.loads(filesystem.cat_file(f"{root}/out/_SUCCESS"))["files"] == 3
    assert "Skipping 3 finished" in decode(f"{root}/in", f"{root}/out")[2]


def test_a_shard_of_one_file_gets_its_name_only_when_whole(decode, corpus, tmp_path, monkeypatch):
    def interrupt(self, row):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("transformer.files.Output.write", interrupt)
        assert decode(corpus / "long.txt", tmp_path / "out.1.txt", "--shard", "1/2", "--resume")[0] == 130
    assert not (tmp_path / "out.1.txt").exists()
    for _ in range(2):
        assert decode(corpus / "long.txt", tmp_path / "out.1.txt", "--shard", "1/2", "--resume")[0] == 0
    assert len((tmp_path / "out.1.txt").read_text().splitlines()) == 75


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=8), st.integers(1, 9))
def test_every_block_has_one_owner_and_the_shares_are_even(sizes, count):
    sources = [SourceFile("", str(index), size, "") for index, size in enumerate(sizes)]
    shards = [shares_of(sources, index, count) for index in range(1, count + 1)]
    for source in sources:
        owners = [share for shard in shards for share in shard if share.file == source]
        assert {sum(share.has_block(block) for share in owners) for block in range(200)} == {1}
    loads = [sum(share.file.size * sum(map(share.has_block, range(200))) / 200 for share in each) for each in shards]
    assert max(loads) - min(loads) <= 0.04 * max(sizes) + len(sizes)


@pytest.mark.parametrize(
    ("variables", "shard"),
    [
        ("ARRAY_TASK_ID=3 ARRAY_TASK_MIN=1 ARRAY_TASK_MAX=8 ARRAY_TASK_COUNT=8 PROCID=0", (3, 8)),
        ("ARRAY_TASK_ID=4 ARRAY_TASK_MIN=0 ARRAY_TASK_MAX=4 ARRAY_TASK_COUNT=3 ARRAY_TASK_STEP=2", (3, 3)),
        ("PROCID=1 NTASKS=4", (2, 4)),
        ("ARRAY_TASK_ID=1 ARRAY_TASK_COUNT=2 PROCID=2 NTASKS=8 STEP_NUM_TASKS=4", (7, 8)),
        ("ARRAY_TASK_ID=3 ARRAY_TASK_MIN=3 ARRAY_TASK_MAX=7 ARRAY_TASK_COUNT=2", "evenly spaced"),
        ("JOB_NAME=x", "needs a Slurm"),
    ],
)
def test_a_slurm_task_knows_its_shard(variables, shard):
    environment = dict(f"SLURM_{each}".split("=") for each in variables.split())
    if isinstance(shard, str):
        with pytest.raises(TransformerError, match=shard):
            slurm.task_shard(environment)
    else:
        assert slurm.task_shard(environment) == shard


def test_tasks_on_one_node_take_their_own_gpus():
    environment = {"SLURM_STEP_NODELIST": "a", "SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "2"}
    assert slurm.own_gpus(environment | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}) == {"CUDA_VISIBLE_DEVICES": "6,7"}
    assert slurm.own_gpus({"CUDA_VISIBLE_DEVICES": "4,5"}) == {}


@pytest.fixture
def large(tmp_path, model):
    """A folder whose lines have ids, and the text of its outputs."""
    (folder := tmp_path / "in").mkdir()
    translations = dict(zip(SOURCES, model.translate(SOURCES, beam=1, batch_size=4), strict=True))
    expected, choose = {}, random.Random(0).choice
    for name, size in {"large": 6000, **dict.fromkeys("abcdefghijkl", 150)}.items():
        records = [{"id": n, "text": choose(SOURCES)} for n in range(size)]
        write_lines(folder / f"{name}.jsonl", map(json.dumps, records))
        expected[f"{name}.jsonl"] = [(each["id"], translations[each["text"]]) for each in records]
    return folder, expected


def whole_outputs(out, expected):
    found = {name: list(map(json.loads, text.splitlines())) for name, text in visible(out).items()}
    assert all([(each["id"], each["translation"]) for each in found[name]] == expected[name] for name in found)
    return set(found)


def visible(out):
    return {path.name: path.read_text() for path in out.glob("*.jsonl")}


@pytest.mark.slow
def test_slurm_tasks_that_are_killed_leave_only_whole_files(large, run_folder, tmp_path, monkeypatch):
    (source, expected), out = large, tmp_path / "out"

    def begin(task):
        monkeypatch.setenv("SLURM_PROCID", str(task))
        monkeypatch.setenv("SLURM_NTASKS", "3")
        return start("decode.py", "--model", run_folder, *FLAGS, "--input", source, "--output", out, "--shard", "auto")

    tasks = list(map(begin, range(3)))
    wait_until(lambda: any(out.glob(".transformer/parts/*/*-*")), tasks[2])
    for task in (1, 2):
        tasks[task].kill()
        tasks[task].communicate()
    whole_outputs(out, expected)
    for task in (tasks[0], begin(1), begin(2)):
        assert task.wait(180) == 0, task.communicate()
    assert (whole_outputs(out, expected), (out / "_SUCCESS").exists()) == (set(expected), True)


@pytest.mark.peers
def test_ray_retries_a_worker_that_is_killed(large, run_folder, tmp_path):
    import psutil

    (source, expected), out = large, tmp_path / "out"
    with start("decode.py", "--model", run_folder, *FLAGS, "--input", source, "--output", out, "--ray", "local") as job:
        wait_until(lambda: any(out.glob(".transformer/parts/*/*-*")), job)
        children = psutil.Process(job.pid).children(recursive=True)
        addresses = {each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"}
        (worker,) = [child for child in children if "_decode_shard" in " ".join(child.cmdline())]
        os.kill(worker.pid, signal.SIGKILL)
        time.sleep(0.1)
        whole_outputs(out, expected)
        assert job.wait(300) == 0, job.communicate()
    assert (whole_outputs(out, expected), (out / "_SUCCESS").exists()) == (set(expected), True)
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

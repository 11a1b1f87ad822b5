"""Worker processes: their order, their failures, and that they don't change the prepared data."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import psutil
import pytest

from tests.support.runs import ROOT, SMALL, write_lines
from tests.support.tokenizer_files import KINDS, SENTENCES, files
from transformer import TransformerError, train
from transformer.data.corpus import Corpus
from transformer.data.demo import demo_pairs
from transformer.parallel import workers
from transformer.tokenizers.families import import_tokenizer


@pytest.mark.parametrize("name", KINDS)
def test_a_tokenizer_encodes_alike_after_it_is_sent_to_a_worker(name):
    tokenizer = import_tokenizer(KINDS[name], files(name), name, None).for_languages("en", "de")
    sent, texts = pickle.loads(pickle.dumps(tokenizer)), [*SENTENCES[:20], "a </s> <unk> deu_Latn 茶\n"]
    assert sent.encode_source(texts) == tokenizer.encode_source(texts)
    assert sent.encode_target(texts) == tokenizer.encode_target(texts)


def test_little_work_starts_no_process(monkeypatch):
    monkeypatch.delattr(workers.subprocess, "Popen")
    assert list(workers.with_results(abs, [-1, -2], 8)) == [(-1, 1), (-2, 2)]


@pytest.mark.slow
def test_results_keep_their_order_and_little_is_read_ahead():
    before, items = psutil.Process().children(), itertools.count()
    results = workers.stream_from_workers(range, items, 2)
    assert list(itertools.islice(results, 45)) == [each for item in range(10) for each in range(item)]
    assert next(items) <= 10 + 2 * workers.ITEMS_AHEAD
    results.close()
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_worker_that_fails_or_dies_is_reported():
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        list(workers.map_in_workers(int, "12345678x", 2))
    with pytest.raises(TransformerError, match="ended with status 3"):
        list(workers.map_in_workers(os._exit, [3] * 9, 2))


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_end_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import time\nfrom transformer.parallel.workers import map_in_workers\n"
        "print('once', flush=True)\n"
        "for _ in map_in_workers(time.sleep, [0] + [60] * 9, 2):\n    print('result', flush=True)\n"
    )
    environment, pipe = os.environ | {"PYTHONPATH": str(ROOT)}, subprocess.PIPE
    with subprocess.Popen([sys.executable, script], stdout=pipe, stderr=pipe, env=environment) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"once\n", b"result\n"]
        parent.kill()
        # The workers share the parent's stderr, which is closed only when all of them have ended.
        assert parent.communicate(timeout=20) == (b"", b"")


@pytest.mark.slow
def test_the_number_of_cores_changes_nothing_that_is_prepared_or_reported(tmp_path, monkeypatch, capfd):
    for module in ("data.corpus", "data.prepare", "tokenizers.bpe"):
        monkeypatch.setattr(f"transformer.{module}.CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr("transformer.formats.shards.MIN_BYTES_FOR_WORKERS", 0)
    monkeypatch.setattr("transformer.training.tasks.PAIRS_READ", 100)
    pairs = [*demo_pairs("train")[:450], ("", "Alone."), ("It’s long. " * 200, "Long.")]
    (tmp_path / "set").mkdir()
    for shard in range(3):
        records = [json.dumps({"source": source, "target": target}) for source, target in pairs[shard::3]]
        write_lines(tmp_path / f"set/{shard}.jsonl", records)

    def prepared(cores, name):
        monkeypatch.setattr("transformer.training.setup.cpu_count", lambda: cores)
        out = tmp_path / name
        train(SMALL | {"train": tmp_path / "set", "valid_split": 20, "out": out, "prepare_only": True})
        stored = [*out.glob("data/*"), *out.glob("tokenizer/*"), out / "held_out.jsonl"]
        return {path.name: path.read_bytes() for path in stored}, capfd.readouterr().err.replace(str(out), "")

    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **keys: started.append(args) or popen(*args, **keys))
    alone = prepared(1, "one")
    assert not started
    assert prepared(2, "two") == alone
    assert started
    with (tmp_path / "set/2.jsonl").open("a") as file:
        file.write("{\n")
    with pytest.raises(TransformerError, match=r"2\.jsonl, line 151: not valid JSON"):
        list(Corpus(str(tmp_path / "set")).read(2).rows)

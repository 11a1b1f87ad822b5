"""The table of settings: what is timed, what is called best, and what happens when memory runs out."""

import itertools
import json
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import transformer
from tests.support.models import PAPER
from tests.support.runs import ROOT
from transformer.benchmark import decoding, sweep
from transformer.benchmark.results import Latency, Result, Speed, Spread, Sweep
from transformer.benchmark.settings import BenchmarkSettings, Setting
from transformer.benchmark.table import draw, format_table
from transformer.benchmark.timing import peak_memory
from transformer.engine import runner
from transformer.errors import TransformerError

RUN = ROOT / "tests/storage/fixtures/version_3/run"
LINES = ["I drink tea.", "You drink water.", "I read a book."]


def timed(beam, batch_size, sentences, tokens):
    speed = Speed("int8", "XLA", Spread.of([tokens]), 1, 2, 0.5)
    result = Result(Setting("decoding", "int8", batch_size, beam), memory_bytes=batch_size * 10**6, speed=speed)
    return replace(result, sentences_per_second=Spread.of(sentences), latency=Latency.of([0.002] * 100, batch_size))


def test_the_grid_has_every_combination_and_training_has_no_int8():
    grid = BenchmarkSettings(precision=("int8", "float32"), batch_size=(8, "auto"), beam=(2,)).grid()
    assert grid[0] == Setting("training", "float32")
    assert grid[1:] == [Setting("decoding", *each, 2) for each in itertools.product(("int8", "float32"), (8, "auto"))]
    assert BenchmarkSettings(only="training").grid() == [Setting("training", "auto")]


def test_a_p99_is_a_time_that_was_seen_and_is_marked_if_it_is_only_the_slowest():
    assert Latency.of(range(1, 201), 1) == Latency(100.5, 198, 200, False, 1)
    assert Latency.of(range(1, 100), 1) == Latency(50, 99, 99, True, 1)
    enough = timed(1, 8, [1], 1)
    assert "*" not in format_table([enough])
    table = format_table([replace(enough, latency=Latency.of([0.002, 0.009], 8))])
    assert "9.0 ms*" in table
    assert "* With fewer than 100 samples" in table


def test_each_beam_has_its_own_best_by_sentences_and_not_by_tokens():
    results = [
        *(timed(1, 8, [50], tokens=900), timed(1, 16, [60], tokens=700)),
        *(timed(4, 8, [19, 20, 21], tokens=300), timed(4, 16, [17, 18, 19.5], tokens=200)),
        Result(Setting("decoding", "int8", 32, 8), out_of_memory=True),
    ]
    assert format_table(results).splitlines()[-3:] == [
        "Best for beam 1: --precision int8 --batch-size 16, at 700 target tokens/s.",
        "Best for beam 4: --precision int8 --batch-size 8, at 300 target tokens/s. "
        "Its range overlaps that of --precision int8 --batch-size 16.",
        "Best for beam 8: none, since every setting is out of memory.",
    ]
    found = Sweep("$a_$", "cpu", 1, results, sentences=9)
    facts = found.facts()
    assert [each["best"] for each in facts["settings"]] == [False, True, True, False, False]
    assert facts["decoding"]["beam_1"]["tokens_per_second"]["median"] == 700
    assert facts["decoding_peak_memory_bytes"] == 16e6
    assert b"out of memory" in draw(found, "svg")


def test_latency_is_a_whole_requests_time_and_leaves_out_compiling(monkeypatch):
    clock, seen = SimpleNamespace(now=0), set()

    def decode(sources, *_):
        clock.now += len(sources) / 1024 if tuple(sources) in seen else 5 if len(seen) == 1 else 0.01
        seen.add(tuple(sources))
        return [(1, 1)] * len(sources)

    monkeypatch.setattr(decoding, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    engine = SimpleNamespace(
        has_run_out_of_memory=False, model=SimpleNamespace(model_def=SimpleNamespace(config=PAPER))
    )
    found = decoding._time_requests(SimpleNamespace(sources=range(150), decode=decode, engine=engine), 1, 8)
    assert (found.samples, found.request_sentences, len(seen)) == (150, 8, 150)
    assert (found.median_seconds, found.p99_seconds) == pytest.approx((8 / 1024, 8 / 1024))


def test_real_text_is_timed_and_a_batch_that_does_not_fit_stops_no_other(cli, tmp_path, monkeypatch, one_process):
    def check_fits(_, shape, __):
        if shape.slots > 1:
            raise MemoryError

    monkeypatch.setattr(runner, "_check_fits", check_fits)
    (tmp_path / "in.txt").write_text("\n\n".join(LINES))
    common = "benchmark", "--model", RUN, "--input", tmp_path / "in.txt", "--devices", 1, "--beam", 1
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    monkeypatch.setattr("transformer.benchmark.report.draw", lambda _, file_format: file_format.encode())
    status, output, _ = cli(*common, "--precision", "float32", "--batch-size", 2, 1, "--prefix", "You ", *files)
    found = json.loads((tmp_path / "out.json").read_text())
    large, small = found["settings"]
    assert (status, found["sentences"], (tmp_path / "out.png").read_text()) == (0, 3, "png")
    assert (large["out_of_memory"], "speed" in large, small["best"]) == (True, False, True)
    assert "out of memory" in output

    model = transformer.load(RUN, precision="float32", devices=1)
    expected = model.translate_detailed(LINES, beam=1, batch_size=1, prefix="You ")
    tokens = small["speed"]["tokens_per_second"]["median"] / small["sentences_per_second"]["median"]
    assert tokens == pytest.approx(np.mean([each.output_tokens for each in expected]))

    for text, cause in {" \n": "has no text", "42\n...\n": "has no words"}.items():
        (tmp_path / "in.txt").write_text(text)
        status, _, stderr = cli(*common, "--precision", "float32")
        assert (status, cause in stderr) == (2, True)


def own_peak():
    return peak_memory([SimpleNamespace(platform="cpu")])


@pytest.mark.slow
def test_a_settings_process_does_not_inherit_a_peak_of_memory():
    np.ones(2**29, np.uint8)
    assert 0 < sweep.in_own_process(own_peak) < own_peak() - 2**28


@pytest.mark.slow
def test_a_process_that_is_killed_is_out_of_memory_and_one_that_crashes_is_an_error():
    with pytest.raises(MemoryError):
        sweep.in_own_process(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(TransformerError, match="status 3"):
        sweep.in_own_process(os._exit, 3)

"""Decoding speed beside CTranslate2 and transformers: t5-small, text in and text out."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import sacrebleu
import tyro
from decoders import MODEL, PREFIX
from harness import CORES, in_own_process, shown, spread, write_results
from huggingface_hub import constants, hf_hub_download
from tokenizers import Tokenizer

from transformer.data.lines import read_lines

Part = Literal["throughput", "transformers", "single", "threads", "start", "length", "memory"]
PEER_BATCHES = (16, 32, 64)
SINGLE_LINES, THREADED_LINES = 10, 48
# Twice t5-small's weights: those that a source token passes through, and those that each beam's token does.
SOURCE_FLOPS, OUTPUT_FLOPS = 44.0e6, 76.9e6


def compare_throughput(
    engines: dict[str, tuple], lines: list[str], references: list[str], repeats: int, peak: float
) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    source_tokens = sum(map(len, tokenizer.encode_batch([PREFIX + line for line in lines])))
    results: dict[str, Any] = {}
    for search, beam in (("greedy", 1), ("beam 4", 4)):
        results[search] = {}
        for name, (toolkit, settings) in engines.items():
            batches = {"ours": [None], "ctranslate2": PEER_BATCHES, "transformers": [32]}[toolkit]
            runs = 1 if toolkit == "transformers" else repeats
            found = results[search][name] = in_own_process(
                "decoders.throughput", toolkit, settings, lines, beam, batches, runs
            )
            found["bleu"] = sacrebleu.corpus_bleu(found.pop("texts"), [references]).score
            flops_per_token = SOURCE_FLOPS * source_tokens / found["output_tokens"] + OUTPUT_FLOPS * beam
            found["share_of_peak"] = found["tokens_per_second"]["median"] * flops_per_token / peak
            print(
                f"{search:7} {name:20} {shown(found['tokens_per_second']):>20} tokens/s, BLEU {found['bleu']:.2f}, "
                f"{found['share_of_peak']:.0%} of float32 peak, {found['peak_memory_mb'] or 0:,.0f} MB"
            )
    return results


def compare_single(engines: dict[str, tuple], lines: list[str], repeats: int) -> dict[str, Any]:
    candidates = {name: engine for name, engine in engines.items() if engine[0] != "transformers"}
    for name, (toolkit, settings) in engines.items():
        if toolkit == "ctranslate2":
            candidates[f"{name}, {CORES} threads"] = toolkit, settings | {"replicas": 1}
    results = {}
    for name, engine in candidates.items():
        results[name] = in_own_process("decoders.one_at_a_time", *engine, lines[:SINGLE_LINES], repeats)
        print(f"single  {name:32} {shown(results[name]['tokens_per_second'])} tokens/s")
    return results


def compare_threads(lines: list[str], repeats: int) -> dict[str, Any]:
    found = in_own_process("decoders.from_threads", lines[:THREADED_LINES], repeats)
    print(f"threads eight make {shown(found['times_one_thread'], 2)} times the tokens/s of one")
    return found


def decode_command(*arguments: str | Path) -> list[str | Path]:
    return [sys.executable, Path(__file__).parents[1] / "decode.py", "--model", MODEL, "--prefix", PREFIX, *arguments]


def start_times(scratch: Path, repeats: int) -> dict[str, Any]:
    """From starting decode.py to its first line: with an empty compilation cache, and then again."""
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch / "cache"), "HF_HOME": constants.HF_HOME}
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(decode_command(), env=environment, text=True, **pipes) as child:
            print("The house is small.", file=child.stdin, flush=True)
            assert child.stdout and child.stdout.readline().strip()
            seconds.append(time.perf_counter() - started)
    print(f"start   cold {seconds[0]:.1f} s, warm {shown(spread(seconds[1:]), 1)} s")
    warm = spread(seconds[1:])
    return {"cold_seconds": seconds[0], "warm_seconds": warm, "compile_seconds": seconds[0] - warm["median"]}


def memory_by_input(scratch: Path, data: Path) -> dict[str, Any]:
    """The peak memory and BLEU of decode.py at beam 4, on every tenth line and on all of them."""
    results = {}
    for name in ("every10th", "test"):
        child = subprocess.Popen(decode_command("--input", data / f"{name}.en", "--output", scratch / "output"))
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        outputs, references = list(read_lines(str(scratch / "output"))), list(read_lines(str(data / f"{name}.de")))
        bleu, peak = sacrebleu.corpus_bleu(outputs, [references]).score, usage.ru_maxrss / 1024
        results[f"{len(outputs)} lines"] = {"peak_memory_mb": peak, "bleu": bleu}
        print(f"memory  {peak:,.0f} MB for {len(outputs):,} lines, BLEU {bleu:.2f}")
    return results


def main(
    data: Path,
    json: Path | None = None,
    repeats: int = 3,
    parts: tuple[Part, ...] = ("throughput", "transformers", "single", "threads", "start", "length", "memory"),
) -> None:
    """Args:
    data: newstest2014's folder, with test.en and test.de, and their every tenth line as every10th.en and .de.
    json: Where to write the results.
    repeats: Timed passes for each figure.
    parts: What to measure. transformers adds that peer to throughput.
    """
    lines, references = (list(read_lines(str(data / f"every10th.{side}"))) for side in ("en", "de"))
    results: dict[str, Any] = {"peak_flops": in_own_process("our_training.product_peak")["flops"]}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        in_own_process("decoders.convert_for_ctranslate2", scratch / "model")
        engines = {
            "ours float32": ("ours", {"precision": "float32"}),
            "ctranslate2 float32": ("ctranslate2", {"precision": "float32", "folder": scratch / "model"}),
            "ours auto": ("ours", {"precision": "auto"}),
            "ctranslate2 int8": ("ctranslate2", {"precision": "int8", "folder": scratch / "model"}),
        }
        if "transformers" in parts:
            engines["transformers float32"] = "transformers", {"precision": "float32"}
        measures = {
            "throughput": lambda: compare_throughput(
                engines, lines, references, repeats, results["peak_flops"]["float32"]
            ),
            "single": lambda: compare_single(engines, lines, repeats),
            "threads": lambda: compare_threads(lines, repeats),
            "start": lambda: start_times(scratch, repeats),
            "length": lambda: in_own_process("decoders.cost_by_length", lines[0], (16, 32, 64, 128)),
            "memory": lambda: memory_by_input(scratch, data),
        }
        for part in filter(parts.__contains__, measures):
            results[part] = measures[part]()
            write_results(json, results)
    for name in ("cached", "uncached") if "length" in results else ():
        print(f"length  {name:9}", ", ".join(f"{n} tokens {t:.2f} s" for n, t in results["length"][name].items()))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

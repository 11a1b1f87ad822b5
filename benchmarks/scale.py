"""Memory and time at scale: preparing and cleaning millions of pairs, and decoding a long file through kills."""

import filecmp
import functools
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro
from harness import in_turn, ratios, shown, spread, timed, write_results
from training import find_corpus

from transformer.cleaning.filters import CorpusCleaner
from transformer.data.corpus import Corpus
from transformer.data.prepare import PairEncoder, Selection, tokenize_corpora
from transformer.data.store import store_checksums
from transformer.tokenizers.bpe import train_bpe

ROOT = Path(__file__).parents[1]


def start(script: str, *arguments: Any) -> subprocess.Popen:
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def peak_memory_mb(child: subprocess.Popen) -> float:
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, child.args
    return usage.ru_maxrss / 1024


def varied(rows: list[tuple[str, ...]], count: int) -> Iterator[str]:
    """The rows over and over, each time with other numbers at their ends."""
    chance = random.Random(0)
    for row in itertools.islice(itertools.cycle(rows), count):
        number = chance.randrange(1000)
        yield "\t".join(f"{' '.join(text.split())} {number}" for text in row) + "\n"


def prepare(data: Path, pairs: tuple[int, ...] = (500_000, 5_000_000), json: Path | None = None) -> None:
    """Prepare corpora of these sizes, made from Multi30k's folder, and train `tiny` for a few steps."""
    rows, results = list(find_corpus(data).read().rows), {}
    for count in pairs:
        with tempfile.TemporaryDirectory() as scratch:
            corpus, run = Path(scratch, "pairs.tsv"), Path(scratch, "run")
            with corpus.open("w", encoding="utf-8") as file:
                file.writelines(varied(rows, count))
            started = time.time()
            peak = peak_memory_mb(start("train.py", "--train", corpus, "--out", run, "--steps", 20))
            seconds = (run / "data/manifest.json").stat().st_mtime - started
        results[str(count)] = {"preparation_seconds": seconds, "peak_memory_mb": peak}
        print(f"{count:,} pairs: prepared in {seconds:.0f} s, peak memory {peak:,.0f} MB")
    write_results(json, results)


def cores(data: Path, counts: tuple[int, ...] = (1, 2), rounds: int = 1, json: Path | None = None) -> None:
    """Prepare a data set's folder, such as Kyoto's, on each of these numbers of cores. The results must be the same."""
    available, checksums = sorted(os.sched_getaffinity(0)), set()
    assert max(counts) <= len(available), f"Only {len(available)} cores are available."

    def seconds(count: int) -> float:
        with tempfile.TemporaryDirectory() as run:
            pinned = ["taskset", "-c", ",".join(map(str, available[:count])), sys.executable, ROOT / "train.py"]
            command = [*pinned, "--train", data, "--preset", "small", "--out", run, "--prepare-only"]
            elapsed = timed(lambda: subprocess.run(command, check=True, stderr=subprocess.DEVNULL))[0]
            checksums.add(str(store_checksums(Path(run, "data"))))
        return elapsed

    times = in_turn({str(count): functools.partial(seconds, count) for count in counts}, rounds)
    assert len(checksums) == 1, "The tokens depend on the number of cores."
    speedups = {count: ratios(times[str(counts[0])], each) for count, each in times.items()}
    for count, each in times.items():
        print(f"Cores: {count}. Prepared in {shown(spread(each))} s, {shown(speedups[count], 2)} times as fast.")
    write_results(json, {"seconds": times, "speedup": speedups})


def tokenising_seconds(rows: list[tuple[str, ...]], corpus: Path) -> float:
    """Only the pass that reads the corpus and writes its tokens, with a vocabulary that is learnt from `rows`."""
    encode = PairEncoder(train_bpe([text for row in rows for text in row], 8000), str, "", 256)
    selection = Selection((Corpus(str(corpus)),), CorpusCleaner({}, (), None, None))
    return timed(lambda: tokenize_corpora(selection, [encode], (), corpus.parent / "tokens"))[0]


def clean(data: Path, pairs: tuple[int, ...] = (500_000, 5_000_000), json: Path | None = None) -> None:
    """Clean corpora of these sizes, made from Multi30k's folder, and tokenise them for comparison."""
    rows, results = list(find_corpus(data).read().rows), {}
    for count in pairs:
        with tempfile.TemporaryDirectory() as scratch:
            corpus, kept, rejected = (Path(scratch, f"{name}.tsv") for name in ("pairs", "kept", "rejected"))
            with corpus.open("w", encoding="utf-8") as file:
                file.writelines(varied(rows, count))
            command = ["-m", "transformer", "clean", "--input", corpus, "--output", kept, "--rejected", rejected]
            started = time.time()
            peak = peak_memory_mb(subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL))
            seconds = time.time() - started
            tokenising = tokenising_seconds(rows, corpus)
        results[str(count)] = {"cleaning_seconds": seconds, "peak_memory_mb": peak, "tokenising_seconds": tokenising}
        print(
            f"{count:,} pairs: cleaned in {seconds:.1f} s, peak memory {peak:,.0f} MB; "
            f"{seconds / tokenising:.2f} times the {tokenising:.1f} s of tokenising"
        )
    write_results(json, results)


def decode(model: Path, sources: Path, lines: int = 200_000, beam: int = 4, json: Path | None = None) -> None:
    """Decode this many lines, made from `sources`, unbroken and then through three kills."""
    rows = [(line,) for line in sources.read_text("utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def job(count: int, output: str) -> subprocess.Popen:
            source = scratch / f"{count}.txt"
            source.write_text("".join(varied(rows, count)), encoding="utf-8")
            settings = "--model", model, "--precision", "float32", "--beam", beam, "--resume"
            return start("decode.py", *settings, "--input", source, "--output", scratch / output)

        peaks = {str(count): peak_memory_mb(job(count, str(count))) for count in (lines // 10, lines)}
        whole, resumed = scratch / str(lines), scratch / "resumed"
        for share in (0.2, 0.5, 0.8):
            with job(lines, resumed.name) as child:
                while not resumed.exists() or resumed.stat().st_size < share * whole.stat().st_size:
                    assert child.poll() is None
                    time.sleep(0.05)
                child.kill()
        peak_memory_mb(job(lines, resumed.name))
        results = {"peak_memory_mb": peaks, "resumed_equals_unbroken": filecmp.cmp(whole, resumed, shallow=False)}
    print(results)
    write_results(json, results)


if __name__ == "__main__":
    commands = {"prepare": prepare, "cores": cores, "clean": clean, "decode": decode}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)

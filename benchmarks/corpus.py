"""Decoding a folder: its speed beside one large file, its memory, and its output when workers are killed at random.

python benchmarks/corpus.py speed --model runs/tatoeba --sources data/tatoeba_en_zh/test.en

Everything is decoded greedily in float32, so that outputs can be compared.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import platformdirs
import psutil
import tyro
from harness import in_turn, ratios, shown, spread, timed
from scale import ROOT, peak_memory_mb

from transformer.cli.main import main as command_line
from transformer.decoding.ray_workers import QUIET, private_cluster

WORKERS = 3
SUFFIXES = (".txt", ".txt.gz", ".jsonl", ".csv", ".jsonl.gz")
SECONDS_BETWEEN_KILLS = 4, 20


def write_corpus(folder: Path, sources: Path, lines: int, files: int) -> list[str]:
    """The files have several formats, and sizes that fall as 1/n. Returns all the texts."""
    texts = list(itertools.islice(itertools.cycle(sources.read_text("utf-8").splitlines()), lines))
    weights = list(itertools.accumulate(1 / place for place in range(1, files + 1)))
    cuts = [0, *(round(lines * weight / weights[-1]) for weight in weights)]
    for place, (start, stop) in enumerate(itertools.pairwise(cuts)):
        path = folder / str(place % 7) / f"{place}{SUFFIXES[place % len(SUFFIXES)]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        rows, content = list(enumerate(texts[start:stop], start)), io.StringIO()
        if ".csv" in path.suffixes:
            csv.writer(content).writerows([("id", "text"), *rows])
        else:
            is_json = ".jsonl" in path.suffixes
            content.writelines(f"{json.dumps({'id': n, 'text': text}) if is_json else text}\n" for n, text in rows)
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(content.getvalue().encode()))
    return texts


def outputs(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("[0-9]/[0-9]*")}


def arguments(model: Path, source: Path, output: Path) -> list[str]:
    return list(
        map(str, ["--model", model, "--precision", "float32", "--beam", 1, "--input", source, "--output", output])
    )


def start(model: Path, source: Path, output: Path, *more: str, **variables: str) -> subprocess.Popen:
    command = [sys.executable, ROOT / "decode.py", *arguments(model, source, output), *more]
    return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL)


def speed(model: Path, sources: Path, lines: int = 60_000, files: int = 200, rounds: int = 3) -> None:
    """Time the whole command on the folder, and on one file with the same lines."""
    with tempfile.TemporaryDirectory() as name:
        scratch, counter = Path(name), itertools.count()
        texts = write_corpus(scratch / "in", sources, lines, files)
        (scratch / "one.txt").write_text("".join(f"{text}\n" for text in texts), "utf-8")

        def seconds(source: str) -> float:
            return timed(lambda: peak_memory_mb(start(model, scratch / source, scratch / f"out{next(counter)}")))[0]

        seconds("in")  # This fills the compiler's cache.
        times = in_turn({source: partial(seconds, source) for source in ("in", "one.txt")}, rounds)
        share = shown(ratios(times["one.txt"], times["in"]), 2)
        print(f"{files} files: {shown(spread(times['in']), 1)} s, which is {share} of one file's speed")


def alone(model: Path, sources: Path, lines: int = 20_000, files: int = 200) -> None:
    """Compare each of a folder's outputs with a decode of that file alone."""
    with tempfile.TemporaryDirectory() as name:
        write_corpus(source := Path(name, "in"), sources, lines, files)
        peak_memory_mb(start(model, source, Path(name, "out")))
        same = 0
        for path, together in outputs(Path(name, "out")).items():
            with contextlib.redirect_stderr(io.StringIO()):
                assert command_line(["decode", *arguments(model, source / path, Path(name, path.name))]) == 0
            same += Path(name, path.name).read_bytes() == together
        print(f"{same} of {files} outputs are the same as when decoded alone")


def memory(model: Path, sources: Path, lines: int = 30_000, files: int = 20) -> None:
    """The peak memory for a corpus, and for one with ten times the lines and the files."""
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            write_corpus(source := Path(name, "in"), sources, times * lines, times * files)
            peak = peak_memory_mb(start(model, source, Path(name, "out")))
        print(f"{times * lines:,} lines in {times * files} files: {peak:,.0f} MB")


def slurm_job(begin: Any, chance: random.Random) -> Iterator[bool]:
    """Each step kills a task and starts it again, as a requeue does, and yields whether there was one to kill."""
    tasks = [partial(begin, "--shard", "auto", SLURM_PROCID=str(n), SLURM_NTASKS=str(WORKERS)) for n in range(WORKERS)]
    running = [task() for task in tasks]
    while alive := [place for place, each in enumerate(running) if each.poll() is None]:
        time.sleep(chance.uniform(*SECONDS_BETWEEN_KILLS))
        running[place := chance.choice(alive)].kill()
        if was_killed := running[place].wait() < 0:
            running[place] = tasks[place]()
        yield was_killed
    assert not any(each.returncode for each in running)


def ray_job(begin: Any, chance: random.Random) -> Iterator[bool]:
    """The cluster has three nodes, which are all on 127.0.0.1."""
    os.environ.update(QUIET, XDG_CACHE_HOME=platformdirs.user_cache_dir())
    with private_cluster(), contextlib.ExitStack() as stack:
        from ray.cluster_utils import Cluster

        stack.callback((cluster := Cluster()).shutdown)
        for _ in range(WORKERS):
            cluster.add_node(num_cpus=1, include_dashboard=False)
        cluster.wait_for_nodes()
        job = begin("--ray", cluster.address)
        while job.poll() is None:
            time.sleep(chance.uniform(*SECONDS_BETWEEN_KILLS))
            killed = False
            with contextlib.suppress(psutil.Error, IndexError):  # The last worker may end at any moment.
                children = psutil.Process().children(recursive=True)
                chance.choice([each for each in children if "_decode_shard" in "".join(each.cmdline())]).kill()
                killed = True
            yield killed
        assert job.returncode == 0


def kills(model: Path, sources: Path, engine: Literal["slurm", "ray"], lines: int = 200_000, files: int = 50) -> None:
    """Kill one of three workers at random until the job ends. Each file that has its final name must be whole."""
    with tempfile.TemporaryDirectory() as name:
        source, unbroken, output = (Path(name, each) for each in ("in", "unbroken", "out"))
        write_corpus(source, sources, lines, files)
        peak_memory_mb(start(model, source, unbroken))
        expected, count = outputs(unbroken), 0
        job = {"slurm": slurm_job, "ray": ray_job}[engine](partial(start, model, source, output), random.Random(0))
        for killed in job:
            count += killed
            assert outputs(output).items() <= expected.items()
        assert outputs(output) == expected
        assert (output / "_SUCCESS").read_text() == (unbroken / "_SUCCESS").read_text()
        print(f"{engine}: after {count} kills, all {len(expected)} files are the same as an unbroken job's")


if __name__ == "__main__":
    commands = {"speed": speed, "alone": alone, "memory": memory, "kills": kills}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)

"""Decoding speed beside CTranslate2, transformers, OpenVINO and ONNX Runtime, text in and text out."""

import contextlib
import itertools
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import tyro
from command import memory_by_input, start_times
from harness import write_results
from latency import compare_single, compare_threads
from lineup import HELD_TO_AVX2, OPTIMUM, Installed, Lineup
from subject import SHORT_NAMES, T5_SMALL, Subject
from throughput import add_shares_of_peak, compare_throughput, search_name
from workers import in_own_process

Part = Literal["throughput", "transformers", "single", "threads", "start", "length", "memory", "loading"]
SINGLE_LINES, THREADED_LINES = 20, 48
LENGTHS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Flags:
    data: Path
    """newstest2014's folder, with test.en and test.de, or another like it."""
    json: Path | None = None
    """Where to write the results."""
    repeats: int = 3
    """Rounds, in each of which every side takes one timed pass."""
    parts: tuple[Part, ...] = get_args(Part)
    """What to measure. transformers adds that peer to throughput."""
    model: str = "t5-small"
    """t5-small, flan-t5-base, another T5 on the hub, bart-base, bart-large-cnn, or the folder of one of our runs."""
    languages: tuple[str, str] = ("en", "de")
    """The endings of the test files. A T5 is always asked for German."""
    lines: int = 1000
    """At most this many, taken evenly from the test set. For BART, its sentences are first joined into articles."""
    precisions: tuple[Literal["float32", "auto"], ...] = ("float32", "auto")
    """Ours. auto is compared with CTranslate2's int8."""
    beams: tuple[int, ...] = (1, 4)
    """The searches for throughput; 1 is greedy."""
    peer_batches: tuple[int, ...] = ()
    """The peers' batch size for each of --beams. By default, each peer's best on a sample."""
    ctranslate2: bool = True
    """Compare with CTranslate2."""
    converted: Path | None = None
    """A folder in which to keep this model for CTranslate2 from one run to the next. Other peers' go beside it."""
    openvino: Path | None = None
    """The Python of an environment with optimum-intel. It adds OpenVINO in int8 to throughput."""
    onnxruntime: Path | None = None
    """The Python of an environment with optimum-onnx. It adds ONNX Runtime in int8 to throughput."""
    plain: bool = False
    """Also time ours with TRANSFORMER_KERNELS=off."""
    avx2: bool = False
    """Hold every side to AVX2."""
    tuned: bool = False
    """Call tune_process() for ours and for CTranslate2, as the commands do. The Python API's default is not to."""


def refusal(flags: Flags, subject: Subject) -> str | None:
    if min(flags.lines, flags.repeats) < 1:
        return "--lines and --repeats must be at least 1."
    if flags.peer_batches and len(flags.peer_batches) != len(flags.beams):
        return "--peer-batches needs one size for each of --beams."
    if flags.plain and flags.avx2:
        return "--plain can't go with --avx2: the library that does XLA's products chooses its own instructions."
    if subject.is_run and "transformers" in flags.parts:
        return "transformers can't load our runs. Name the other --parts."
    if flags.openvino or flags.onnxruntime:
        if subject.is_run:
            return "optimum can't load our runs. Leave out --openvino and --onnxruntime."
        if "throughput" not in flags.parts or "auto" not in flags.precisions:
            return "--openvino and --onnxruntime need the part throughput and the precision auto."
    if flags.onnxruntime and flags.avx2:
        return "--onnxruntime can't go with --avx2: it chooses its own instructions."
    return None


def measure_throughput(flags: Flags, lineup: Lineup) -> dict[str, Any]:
    lines, results = lineup.subject.sources(flags.lines), {}
    for beam, batch in zip(flags.beams, flags.peer_batches or [None] * len(flags.beams), strict=True):
        with_transformers = "transformers" in flags.parts
        results[search_name(beam)] = compare_throughput(lineup, with_transformers, lines, beam, batch, flags.repeats)
    if lineup.subject.model == T5_SMALL and not flags.avx2:
        peak = in_own_process("our_training.matmul_peak")["flops"]["float32"]
        source_tokens = next(iter(lineup.ours(flags.precisions[0]).values())).call("source_tokens", lines)
        for beam in flags.beams:
            add_shares_of_peak(results[search_name(beam)], source_tokens, beam, peak)
    return results


def measure_lengths(subject: Subject) -> dict[str, Any]:
    results = in_own_process("lengths.cost_by_length", subject, subject.sources()[0], LENGTHS)
    for name in ("cached", "uncached"):
        print(f"length  {name:9}", ", ".join(f"{n} tokens {t:.2f} s" for n, t in results[name].items()))
    return results


def measure_loading(flags: Flags, subject: Subject) -> dict[str, Any]:
    """The peak of resident memory once the model is loaded, and after its first output."""
    results, paths = {}, [{}, {"TRANSFORMER_KERNELS": "off"}] if flags.plain else [{}]
    for precision, environment in itertools.product(flags.precisions, paths):
        found = in_own_process("decoders.loading_peaks", subject, flags.tuned, precision, environment=environment)
        results[f"{precision}{', kernels off' if environment else ''}"] = found
        loaded, used = (
            f"{found[peak]:,.0f} MB ({found[peak] / found['float32_weights_mb']:.2f} times the float32 weights)"
            for peak in ("loaded_mb", "peak_memory_mb")
        )
        print(f"loading {found['setting']}: {found['seconds']:.1f} s, {loaded}; after a first output {used}")
    return results


def main(flags: Flags) -> None:
    subject = Subject(SHORT_NAMES.get(flags.model, flags.model), flags.data, flags.languages)
    if reason := refusal(flags, subject):
        print(reason, file=sys.stderr)
        sys.exit(2)
    if flags.avx2:
        os.environ.update(HELD_TO_AVX2)
    results: dict[str, Any] = {
        "model": subject.model,
        "lines": len(subject.sources(flags.lines)),
        "held_to_avx2": flags.avx2,
        "tuned": flags.tuned,
    }
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        scratch, rounds = Path(name), flags.repeats
        converted = (flags.converted or scratch / "model") if flags.ctranslate2 else None
        optimum = {
            peer: Installed(python, Path(f"{flags.converted or scratch / 'model'}-{peer}"))
            for peer in OPTIMUM
            if (python := getattr(flags, peer))
        }
        lineup = Lineup(subject, flags.precisions, flags.plain, flags.tuned, converted, stack, optimum)
        measures = {
            "throughput": lambda: measure_throughput(flags, lineup),
            "single": lambda: compare_single(lineup, subject.sources(min(flags.lines, SINGLE_LINES)), rounds),
            "threads": lambda: compare_threads(lineup, subject.sources(min(flags.lines, THREADED_LINES)), rounds),
            "start": lambda: start_times(subject, scratch, rounds),
            "length": lambda: measure_lengths(subject),
            "memory": lambda: memory_by_input(subject, scratch, flags.lines),
            "loading": lambda: measure_loading(flags, subject),
        }
        for part in filter(flags.parts.__contains__, measures):
            results[part] = measures[part]()
            write_results(flags.json, results)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

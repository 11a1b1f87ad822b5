"""What the benchmarks share: passes taken in turn, medians, and a description of the machine."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_memory_mb(process: int | str = "self") -> float | None:
    peak = _field(f"/proc/{process}/status", "VmHWM")
    return int(peak.split()[0]) / 1024 if peak else None


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def in_turn(passes: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each one's results. A round has one pass of each, so that a machine whose speed drifts treats all alike."""
    results: dict[str, list[Any]] = {name: [] for name in passes}
    for number in range(rounds):
        for name in reversed(list(passes)) if number % 2 else passes:  # Nobody is always first.
            results[name].append(passes[name]())
    return results


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """The spread of each round's own ratio."""
    return spread([our / their for our, their in zip(ours, theirs, strict=True)])


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "runs": len(values)}


def shown(values: dict[str, float], digits: int = 0) -> str:
    return "{median:,.{d}f} ({min:,.{d}f}–{max:,.{d}f})".format(**values, d=digits)


def machine() -> dict[str, Any]:
    versions = {}
    for package in ("jax", "torch", "transformers", "ctranslate2"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    features = set((_field("/proc/cpuinfo", "flags") or "").split())
    return {
        "processor": _field("/proc/cpuinfo", "model name") or platform.processor(),
        "features": sorted(features & {"avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile"}),
        "cores": CORES,
        "versions": versions,
    }


def write_results(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine()} | results, indent=1) + "\n")


def _field(path: str, name: str) -> str | None:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path(path).read_text(), re.M) if Path(path).exists() else None
    return found[1] if found else None

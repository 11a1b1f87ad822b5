"""What decode.py costs as a command: the time of a start, and its peak memory."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import in_turn, ratios, shown, spread, timed
from huggingface_hub import constants
from subject import Subject

BARE_JAX = [sys.executable, "-c", "import jax; jax.numpy.ones(1)"]


def decode_command(subject: Subject, *arguments: str | Path) -> list[str | Path]:
    script = Path(__file__).parents[1] / "decode.py"
    return [sys.executable, script, "--model", subject.model, "--prefix", subject.prefix, *arguments]


def start_times(subject: Subject, scratch: Path, rounds: int) -> dict[str, Any]:
    """From starting decode.py on one line to its end: with empty caches, and then again, in turn with JAX alone."""
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch / "cache"), "HF_HOME": constants.HF_HOME}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Users' second starts don't compile Python again.

    def seconds(command: list[Any]) -> float:
        options: dict[str, Any] = {"input": "The house is small.\n", "capture_output": True, "text": True}
        return timed(lambda: subprocess.run(command, env=environment, check=True, **options))[0]

    cold = seconds(decode_command(subject))
    found = in_turn({"ours": lambda: seconds(decode_command(subject)), "jax": lambda: seconds(BARE_JAX)}, rounds)
    warm, bare, ratio = spread(found["ours"]), spread(found["jax"]), ratios(found["ours"], found["jax"])
    print(f"start   cold {cold:.1f} s, warm {shown(warm, 2)} s: {shown(ratio, 2)} times JAX's {shown(bare, 2)} s")
    return {
        "cold_seconds": cold,
        "warm_seconds": warm,
        "compile_seconds": cold - warm["median"],
        "bare_jax_seconds": bare,
        "times_bare_jax": ratio,
    }


def memory_by_input(subject: Subject, scratch: Path, most_lines: int) -> dict[str, Any]:
    """The peak memory of decode.py at beam 4: on up to a tenth of the test set, and on ten times as many lines."""
    fewer, results = max(min(most_lines, len(subject.sources()) // 10), 1), {}
    for count in (fewer, 10 * fewer):
        source = scratch / "source"
        source.write_text("".join(line + "\n" for line in subject.sources(count)), encoding="utf-8")
        command = decode_command(subject, "--beam", "4", "--input", source, "--output", scratch / f"output{count}")
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert status == 0, command
        peak = usage.ru_maxrss / 1024
        results[f"{count} lines"] = {"peak_memory_mb": peak}
        print(f"memory  {peak:,.0f} MB for {count:,} lines")
    return results

"""Checks an accelerator, then times what `transformer benchmark` does, beside PyTorch and transformers.

The results are written after each part. A part that fails or hangs is reported, and the next one still runs.
"""

# argparse rather than tyro, so that this runs on a machine that has only the numerical libraries.
import argparse
import contextlib
import os
import signal
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import machine, shown, write_results
from parts import MISSING, OK, SECONDS_TO_DIE, Part, run_part, run_parts

sys.path.insert(0, str(Path(__file__).parents[1]))  # Also where the package isn't installed.

from transformer.errors import TransformerError
from transformer.model.config import ModelConfig

if TYPE_CHECKING:
    from transformer.benchmark.workload import Workload

SMALL = ModelConfig(1000, width=64, feed_forward=128, heads=2, head_width=32, encoder_layers=1, decoder_layers=1)
PEERS = "PyTorch", "transformers"
Results = dict[str, dict[str, Any]]  # By the part's name.


def choose_workloads(flags: argparse.Namespace) -> list["Workload"]:
    from transformer.benchmark.workload import Workload, model_workload, preset_workload

    tokens = flags.tokens or (1024 if flags.small else 25_000)
    if flags.model:
        return [replace(model_workload(flags.model, tokens), optimizer="adam")]  # As PyTorch has.
    if flags.small:
        return [Workload("small", SMALL, tokens)]
    return [preset_workload(preset, tokens) for preset in ("base", "big")]


def choose_parts(flags: argparse.Namespace, workloads: list["Workload"], devices: dict[str, Any]) -> list[Part]:
    """The most important come first. A share is roughly the seconds that a part should take, most of them compiling."""
    from transformer.benchmark.workload import synthetic_pairs, training_pairs

    def part(name: str, function: str, share: int, *arguments: Any, needs: tuple[str, ...] = ()) -> Part:
        return Part(name, f"accelerator_parts.{function}", arguments, share, needs)

    first, on_cpu = workloads[0], devices["platform"] == "cpu"
    steps, sentences = (3, 64) if flags.small else (10, 2048)
    mode = {"autocast": devices["precision"] == "bfloat16", "compiled": not on_cpu}
    if flags.report:
        parts = [part("tests", "run_tests", 130, on_cpu, needs=("pytest", "xdist", "hypothesis", "scipy"))]
    else:
        parts = [part("bfloat16", "check_bfloat16", 50, first)]
    for workload in workloads:
        name, work = f"{workload.name} training", (workload.model, training_pairs(workload), workload.batch_tokens)
        parts.append(part(name, "our_training", 55, workload, steps))
        parts.append(part(f"{name}, PyTorch", "pytorch_training", 90, *work, steps, mode, needs=("torch",)))
    name, work = f"{first.name} decoding", (first.model, synthetic_pairs(first.model, sentences), on_cpu)
    parts.append(part(name, "our_decoding", 55, first, sentences))
    parts.append(part(f"{name}, transformers", "transformers_decoding", 40, *work, needs=("torch", "transformers")))
    if flags.profile or flags.report:
        parts.append(
            part("profile", "profile", 25, first, flags.profile or flags.report / "profile", not flags.profile)
        )
    return [
        each
        for each in parts
        if not (flags.no_peers and each.name.endswith(PEERS)) and any(word in each.name for word in flags.only)
    ]


def summary(name: str, results: Results) -> str:
    found, ours = results[name], results.get(name.rpartition(", ")[0], {})
    said = []
    for key, label in (("tokens_per_second", ""), ("beam_1", "Beam 1: "), ("beam_4", "Beam 4: ")):
        if key in found:
            ratio = f", and ours is {ours[key]['median'] / found[key]['median']:.2f}× that" if key in ours else ""
            said.append(f"{label}{shown(found[key])} tokens/s{ratio}.")
    if "share_of_peak" in found:
        said.append("{share_of_peak:.0%} of the peak in {precision}, with {kernels}.".format(**found))
    if "compiled" in found:
        said.append(
            f"{'Compiled' if found['compiled'] else 'Eager'}, in {'bfloat16' if found['autocast'] else 'float32'}."
        )
    if "platform" in found:
        said.append("{count} × {device}.".format(**found))
    if "tests" in found:
        said.append(
            ", ".join(f"{count} {outcome}" for outcome, count in Counter(found["tests"].values()).items()) + "."
        )
    if "loss_error" in found:
        said.append(
            "The loss is off by {loss_error:.3%}, the gradient norm by {gradient_norm_error:.3%}.".format(**found)
        )
    if "trace" in found:
        said.append(f"The trace is {found['trace']}.")
    return " ".join([*said, found.get("error", "").split("\n")[0][:300]]).strip()


def markdown(results: Results) -> str:
    def table(*rows: tuple[Any, ...]) -> str:
        lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
        return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)

    rows = [
        (name, found["status"], found.get("seconds", ""), summary(name, results)) for name, found in results.items()
    ]
    versions = ", ".join(f"{package} {version}" for package, version in machine()["versions"].items())
    blocks = ["# Accelerator report", versions, table(("part", "status", "seconds", "result"), *rows)]
    if kernels := results.get("profile", {}).get("kernels"):
        shares = [(f"`{name[:100]}`", f"{share:.1%}") for name, share in kernels.items()]
        blocks += ["## The slowest kernels in training", table(("kernel", "share of the time"), *shares)]
    for test, failure in results.get("tests", {}).get("failures", {}).items():
        blocks += [f"## Failed: `{test}`", f"```text\n{failure}\n```"]
    return "\n\n".join(blocks) + "\n"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small model and batch, for a CPU")
    parser.add_argument("--model", help="time this model's architecture instead of base and big")
    parser.add_argument("--tokens", type=int, help="target tokens in a step (default: 25,000)")
    parser.add_argument("--profile", type=Path, help="write a JAX profiler trace of our training steps here")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and transformers")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--report", type=Path, help="also run tests/gpu and profile, and write a report in this folder")
    parser.add_argument("--minutes", type=float, help="end within this time, by stopping the parts that overrun")
    parser.add_argument("--only", nargs="+", default=[""], help="run the parts whose names hold one of these words")
    return parser.parse_args()


def run(flags: argparse.Namespace) -> Results:
    # What is held back is for starting Python, for killing the last part and for writing.
    deadline = flags.minutes and time.monotonic() + 60 * flags.minutes - 2 * SECONDS_TO_DIE
    workloads, results = choose_workloads(flags), Results()

    def add(name: str, found: dict[str, Any]) -> None:
        results[name] = found
        print(f"{name}: {found['status']}. {summary(name, results)}", flush=True)
        write_results(flags.json, {"parts": results})
        if flags.report:
            write_results(flags.report / "report.json", {"parts": results})
            (flags.report / "report.md").write_text(markdown(results), encoding="utf-8")

    if flags.report:
        flags.report.mkdir(parents=True, exist_ok=True)
        os.environ["HF_HUB_OFFLINE"] = "1"
    with (flags.report / "log.txt").open("w") if flags.report else contextlib.nullcontext() as log:
        probe = Part("devices", "accelerator_parts.describe_devices")
        add(probe.name, devices := run_part(probe, flags.minutes and 60 * flags.minutes / 4, log))
        if devices["status"] != OK:
            return results
        if flags.report and not flags.small and devices["platform"] != "gpu":
            raise TransformerError("JAX finds no GPU. Install the cuda extra, or rehearse on a CPU with --small.")
        if not (parts := choose_parts(flags, workloads, devices)):
            raise TransformerError(f"--only {' '.join(flags.only)} matches no part.")
        results |= {part.name: {"status": "not run"} for part in parts}
        for part, found in zip(parts, run_parts(parts, deadline, log), strict=True):
            add(part.name, found)
    return results


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwinding stops the running part, which no signal reaches.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        results = run(parse_flags())
    except (TransformerError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    passed = (
        found["status"] == OK or (found["status"] == MISSING and name.endswith(PEERS))
        for name, found in results.items()
    )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

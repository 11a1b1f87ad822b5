"""Runs `transformer benchmark` and `train --dry-run`, and formats their results."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformer.benchmark.compiled import Bound, CompiledStep, Step, compile_step, select_devices
from transformer.benchmark.settings import STANDARD_OUTPUT, BenchmarkSettings, DryRunSettings
from transformer.benchmark.timing import Speed, peak_memory, time_decoding, time_training
from transformer.benchmark.workload import Workload, model_workload, planned_training, preset_workload
from transformer.errors import TransformerError, os_errors_for
from transformer.kernels.hardware import hardware_of
from transformer.parallel.devices import Devices
from transformer.storage.checkpoints import saved_steps
from transformer.terminal import duration
from transformer.training.setup import draft_run, step_settings
from transformer.training.spec import RunSpec

STEPS = 10
# A CPU gets less work, so that it ends within a minute or two.
CPU_PRESET, CPU_TOKENS, CPU_SENTENCES = "tiny", 2048, 256
PRESET, TOKENS, SENTENCES_ON_A_DEVICE = "base", 25_000, 4096

Results = tuple[dict[str, Any], dict[str, str]]  # For JSON, and in words.


# `transformer benchmark`: times the hardware at hand, or compiles for a target.


def benchmark(settings: BenchmarkSettings) -> str:
    """Writes the files that the settings name, and gives what is to be printed."""
    devices = select_devices(settings.target, settings.devices)
    workload = _workload(settings, on_cpu=devices[0].platform == "cpu")
    facts, rows = _compiled(workload, devices, settings) if settings.target else _timed(workload, devices)
    as_json = json.dumps({"model": workload.name, "target": settings.target} | facts, indent=1)
    if settings.json == STANDARD_OUTPUT:
        return as_json
    if settings.json:
        _write(settings.json, as_json + "\n")
    return table({"Model": workload.name} | rows)


def _workload(settings: BenchmarkSettings, on_cpu: bool) -> Workload:
    tokens = settings.batch_tokens or (CPU_TOKENS if on_cpu else TOKENS)
    if settings.model is not None:
        return model_workload(settings.model, tokens)
    return preset_workload(settings.preset or (CPU_PRESET if on_cpu else PRESET), tokens)


def _compiled(workload: Workload, devices: Devices, settings: BenchmarkSettings) -> Results:
    training = planned_training(workload, devices)
    compiled = compile_step(training.settings, training.plan, training.data, devices, settings.target)
    if settings.hlo:
        _write(settings.hlo, compiled.hlo)
    return compiled.facts(), compiled_rows(compiled)


def _timed(workload: Workload, devices: Devices) -> Results:
    sentences = CPU_SENTENCES if devices[0].platform == "cpu" else SENTENCES_ON_A_DEVICE * len(devices)
    # Decoding goes first, since it needs less memory and a peak can't be reset.
    decoding, decoding_memory = time_decoding(workload, devices, sentences), peak_memory(devices)
    training, memory = time_training(workload, devices, STEPS), peak_memory(devices)
    facts = asdict(training.step) | {
        "training": asdict(training.speed),
        "decoding": {f"beam_{beam}": asdict(speed) for beam, speed in decoding.items()},
        "decoding_peak_memory_bytes": decoding_memory,
        "peak_memory_bytes": memory,
    }
    rows = step_rows(training.step) | {"Training": format_speed(training.speed)}
    rows |= {f"Decoding, beam {beam}": format_speed(speed) for beam, speed in decoding.items()}
    if memory and decoding_memory:
        holder = "the process" if devices[0].platform == "cpu" else "a device"
        rows["Peak memory"] = f"{size(decoding_memory)} in decoding, {size(memory)} in all, for {holder}"
    return facts, rows


def _write(path: str, text: str) -> None:
    with os_errors_for(path):
        Path(path).write_text(text, encoding="utf-8")


# `train --dry-run`: the plan of a run, and what its step needs, before any of it is paid for.


def dry_run(spec: RunSpec, settings: DryRunSettings) -> str:
    """Gives what is to be printed."""
    if spec.prepare_only:
        raise TransformerError("Give either --dry-run or --prepare-only, not both.")
    if spec.coordinator:
        raise TransformerError(
            "A dry run joins no other host, so leave out --coordinator. With --target, --devices counts all the cards."
        )
    devices = select_devices(settings.target, spec.devices)
    with draft_run(spec, hardware_of(devices[0])) as run:
        plan, pairs = run.plan, len(run.data.store)
        compiled = compile_step(step_settings(run, devices), plan, run.data, devices, settings.target, spec.accumulate)
    done, epochs = max(saved_steps(run.folder), default=0), plan.steps / plan.steps_in_epoch

    facts = {"target": settings.target, "pairs_kept": pairs, "steps": plan.steps, "steps_done": done, "epochs": epochs}
    rows = {
        "Pairs kept": f"{pairs:,}",
        "Steps": f"{plan.steps:,}" + (f", of which {done:,} are done" if done else ""),
        "Epochs": f"{epochs:,.1f}",
    } | compiled_rows(compiled)
    if compiled.bound:
        facts["least_run_seconds"] = seconds = (plan.steps - done) * compiled.bound.least_step_seconds
        rows["Least time in all"] = f"{duration(seconds)} for {plan.steps - done:,} steps, by the same bound"
    if not compiled.step.fits:
        more = "a higher --accumulate, or none" if spec.accumulate else "--remat or --shard-optimizer"
        rows["To make it fit"] = f"Try {more}."
    return json.dumps(facts | compiled.facts()) if settings.json else table(rows)


# Results in words.


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in rows.items())


def step_rows(step: Step) -> dict[str, str]:
    verdict = "It fits." if step.fits else "It does not fit."
    trained = "" if step.trained_parameters == step.parameters else f"; {step.trained_parameters:,} weights train"
    return {
        "Parameters": f"{step.parameters:,}{trained}",
        "Devices": f"{step.devices} × {step.device}, in {step.precision}",
        "Tokens in a step": "{:,} target tokens, in {:,} rows of {} source and {} target places".format(
            step.step_tokens, step.rows, *step.row_lengths
        ),
        "Micro-batches": str(step.micro_batches),
        "Memory": f"{size(step.memory_bytes)} on each device by the compiler's count, "
        f"of {size(step.memory_limit_bytes)} usable. {verdict}",
    }


def compiled_rows(compiled: CompiledStep) -> dict[str, str]:
    return step_rows(compiled.step) | (_bound_rows(compiled.bound) if compiled.bound else {})


def _bound_rows(bound: Bound) -> dict[str, str]:
    return {
        "Kernels": f"{bound.kernels:,} in a step, on each device",
        "Traffic": f"{size(bound.traffic_bytes)} in a step, on each device",
        "Least time a step": f"{_time(bound.least_step_seconds)}. This is a bound, not a forecast: the longer "
        f"of {_time(bound.arithmetic_seconds)} of arithmetic and {_time(bound.traffic_seconds)} of "
        "traffic, each at the card's peak.",
    }


def format_speed(measured: Speed) -> str:
    rate = measured.tokens_per_second
    return (
        f"{rate.median:,.0f} target tokens/s ({rate.min:,.0f}–{rate.max:,.0f}), {measured.share_of_peak:.0%} of "
        f"the peak of {measured.peak_flops / 1e12:,.3g} TFLOP/s in {measured.precision}, with {measured.kernels}"
    )


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _time(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms" if seconds >= 0.001 else f"{1e6 * seconds:,.1f} µs"

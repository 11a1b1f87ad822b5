"""Runs `transformer benchmark` and `train --dry-run`, and formats their results."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformer.benchmark.compiled import Bound, CompiledStep, Step, compile_step, select_devices
from transformer.benchmark.settings import STANDARD_OUTPUT, BenchmarkSettings, DryRunSettings
from transformer.benchmark.timing import Speed, peak_memory, time_decoding, time_training
from transformer.benchmark.workload import Workload, model_workload, plan_training, preset_workload
from transformer.errors import TransformerError, os_errors_for
from transformer.kernels.hardware import hardware_of
from transformer.parallel.devices import Devices
from transformer.storage.checkpoints import saved_steps
from transformer.terminal import format_duration
from transformer.training.config import HardwareSettings
from transformer.training.launch import step_settings
from transformer.training.memory import describe_savings
from transformer.training.setup import draft_run
from transformer.training.spec import RunSpec

STEPS = 10
# A CPU gets less work, so that it ends within a minute or two.
CPU_PRESET, CPU_TOKENS, CPU_SENTENCES = "tiny", 2048, 256
PRESET, TOKENS, SENTENCES_PER_DEVICE = "base", 25_000, 4096

Results = tuple[dict[str, Any], dict[str, str]]  # These are the fields of the JSON, and the rows of the printed table.


def benchmark(settings: BenchmarkSettings) -> str:
    """Time this hardware, or compile for a target. Write the files that were asked for, and return the report."""
    devices = select_devices(settings.target, settings.devices)
    workload = _select_workload(settings, on_cpu=devices[0].platform == "cpu")
    facts, rows = (
        _compile_for_target(workload, devices, settings) if settings.target else _time_on_devices(workload, devices)
    )
    as_json = json.dumps({"model": workload.name, "target": settings.target} | facts, indent=1)
    if settings.json == STANDARD_OUTPUT:
        return as_json
    if settings.json:
        _write(settings.json, as_json + "\n")
    return _format_table({"Model": workload.name} | rows)


def dry_run(spec: RunSpec, settings: DryRunSettings) -> str:
    """Plan a run and compile its step without training, and return the report."""
    if spec.prepare_only:
        raise TransformerError("Give either --dry-run or --prepare-only, not both.")
    if spec.coordinator:
        raise TransformerError(
            "A dry run joins no other host, so leave out --coordinator. With --target, --devices counts all the GPUs."
        )
    devices = select_devices(settings.target, spec.devices)
    with draft_run(spec, hardware_of(devices[0])) as run:
        plan, pairs = run.plan, len(run.data.store)
        compiled = compile_step(step_settings(run, devices), plan, run.data, devices, settings.target, spec)
    done, epochs = max(saved_steps(run.folder), default=0), plan.steps / plan.steps_in_epoch

    facts = {"target": settings.target, "pairs_kept": pairs, "steps": plan.steps, "steps_done": done, "epochs": epochs}
    rows = {
        "Pairs kept": f"{pairs:,}",
        "Steps": f"{plan.steps:,}" + (f", of which {done:,} are done" if done else ""),
        "Epochs": f"{epochs:,.1f}",
    } | _compiled_rows(compiled)
    if compiled.bound:
        facts["least_run_seconds"] = seconds = (plan.steps - done) * compiled.bound.least_step_seconds
        rows["Minimum total time"] = f"{format_duration(seconds)} for {plan.steps - done:,} steps, by the same bound"
    if not compiled.step.fits:
        rows["To make it fit"] = f"Try {compiled.memory_advice}."
    return json.dumps(facts | compiled.facts()) if settings.json else _format_table(rows)


def _select_workload(settings: BenchmarkSettings, on_cpu: bool) -> Workload:
    tokens = settings.batch_tokens or (CPU_TOKENS if on_cpu else TOKENS)
    if settings.model is not None:
        workload = model_workload(settings.model, tokens)
    else:
        workload = preset_workload(settings.preset or (CPU_PRESET if on_cpu else PRESET), tokens)
    return replace(workload, requested=HardwareSettings(fsdp=settings.fsdp, remat=settings.remat))


def _compile_for_target(workload: Workload, devices: Devices, settings: BenchmarkSettings) -> Results:
    training = plan_training(workload, devices)
    compiled = compile_step(
        training.settings, training.plan, training.data, devices, settings.target, workload.requested
    )
    if settings.hlo:
        _write(settings.hlo, compiled.hlo)
    return compiled.facts(), _compiled_rows(compiled)


def _time_on_devices(workload: Workload, devices: Devices) -> Results:
    sentences = CPU_SENTENCES if devices[0].platform == "cpu" else SENTENCES_PER_DEVICE * len(devices)
    # Decoding goes first, since it needs less memory and a peak can't be reset.
    decoding, decoding_memory = time_decoding(workload, devices, sentences), peak_memory(devices)
    training, memory = time_training(workload, devices, STEPS), peak_memory(devices)
    facts = asdict(training.step) | {
        "training": asdict(training.speed),
        "decoding": {f"beam_{beam}": asdict(speed) for beam, speed in decoding.items()},
        "decoding_peak_memory_bytes": decoding_memory,
        "peak_memory_bytes": memory,
    }
    rows = _step_rows(training.step) | {"Training": _format_speed(training.speed)}
    rows |= {f"Decoding, beam {beam}": _format_speed(speed) for beam, speed in decoding.items()}
    if memory and decoding_memory:
        scope = "the process" if devices[0].platform == "cpu" else "a device"
        rows["Peak memory"] = (
            f"{_format_bytes(decoding_memory)} in decoding, {_format_bytes(memory)} in all, for {scope}"
        )
    return facts, rows


def _write(path: str, text: str) -> None:
    with os_errors_for(path):
        Path(path).write_text(text, encoding="utf-8")


def _step_rows(step: Step) -> dict[str, str]:
    verdict = "It fits." if step.fits else "It does not fit."
    trained = "" if step.trained_parameters == step.parameters else f"; {step.trained_parameters:,} are trainable"
    return {
        "Parameters": f"{step.parameters:,}{trained}",
        "Devices": f"{step.devices} × {step.device}, in {step.precision}",
        "Tokens in a step": "{:,} target tokens, in {:,} rows of {} source and {} target positions".format(
            step.step_tokens, step.rows, *step.row_lengths
        ),
        "Micro-batches": str(step.micro_batches),
        "Saving memory": f"With {describe_savings(step)}",
        "Memory": f"{_format_bytes(step.memory_bytes)} on each device by the compiler's count, "
        f"of {_format_bytes(step.memory_limit_bytes)} usable. {verdict}",
    }


def _compiled_rows(compiled: CompiledStep) -> dict[str, str]:
    return _step_rows(compiled.step) | (_bound_rows(compiled.bound) if compiled.bound else {})


def _bound_rows(bound: Bound) -> dict[str, str]:
    return {
        "Kernels": f"{bound.kernels:,} in a step, on each device",
        "Traffic": f"{_format_bytes(bound.traffic_bytes)} in a step, on each device",
        "Minimum step time": f"{_format_seconds(bound.least_step_seconds)}. This is a bound, not a forecast: "
        f"the longer of {_format_seconds(bound.arithmetic_seconds)} of arithmetic and "
        f"{_format_seconds(bound.traffic_seconds)} of traffic, each at the GPU's peak.",
    }


def _format_table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in rows.items())


def _format_speed(speed: Speed) -> str:
    tokens = speed.tokens_per_second
    return (
        f"{tokens.median:,.0f} target tokens/s ({tokens.min:,.0f}–{tokens.max:,.0f}), {speed.share_of_peak:.0%} of "
        f"the peak of {speed.peak_flops / 1e12:,.3g} TFLOP/s in {speed.precision}, with {speed.kernels}"
    )


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _format_seconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms" if seconds >= 0.001 else f"{1e6 * seconds:,.1f} µs"

"""Runs `transformer benchmark` and `train --dry-run`, and formats their results."""

import json
from pathlib import Path

from transformer.benchmark.compiled import Bound, CompiledStep, Step, compile_step, select_devices
from transformer.benchmark.results import Sweep
from transformer.benchmark.settings import STANDARD_OUTPUT, BenchmarkSettings, DryRunSettings
from transformer.benchmark.sweep import compile_for_target, time_on_devices
from transformer.benchmark.table import draw, format_bytes, format_seconds, format_table
from transformer.errors import TransformerError, import_extra, os_errors_for
from transformer.kernels.hardware import hardware_of
from transformer.storage.checkpoints import saved_steps
from transformer.terminal import format_duration
from transformer.training.launch import step_settings
from transformer.training.memory import describe_savings
from transformer.training.setup import draft_run
from transformer.training.spec import RunSpec


def benchmark(settings: BenchmarkSettings) -> str:
    """Time this hardware, or compile for a target. Write the files that were asked for, and return the report."""
    if settings.plot:
        import_extra("matplotlib", "plots", "--plot")
    sweep = compile_for_target(settings) if settings.target else time_on_devices(settings)
    as_json = json.dumps({"model": sweep.model, "target": settings.target} | sweep.facts(), indent=1)
    if settings.json and settings.json != STANDARD_OUTPUT:
        _write(settings.json, f"{as_json}\n".encode())
    if settings.hlo:
        _write(settings.hlo, sweep.hlo.encode())
    if settings.plot:
        _write(settings.plot, draw(sweep, Path(settings.plot).suffix[1:].lower()))
    if settings.json == STANDARD_OUTPUT:
        return as_json
    return f"{_format_rows(_sweep_rows(sweep))}\n\n{format_table(sweep.results)}"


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
        "Sequences" if spec.pre_trains else "Pairs kept": f"{pairs:,}",
        "Steps": f"{plan.steps:,}" + (f", of which {done:,} are done" if done else ""),
        "Epochs": f"{epochs:,.1f}",
    } | _compiled_rows(compiled)
    if compiled.bound:
        facts["least_run_seconds"] = seconds = (plan.steps - done) * compiled.bound.least_step_seconds
        rows["Minimum total time"] = f"{format_duration(seconds)} for {plan.steps - done:,} steps, by the same bound"
    if not compiled.step.fits:
        rows["To make it fit"] = f"Try {compiled.memory_advice}."
    return json.dumps(facts | compiled.facts()) if settings.json else _format_rows(rows)


def _sweep_rows(sweep: Sweep) -> dict[str, str]:
    """What stands above the table. It describes the best of training's settings, if any was measured."""
    rows = {"Model": sweep.model, "Devices": f"{sweep.devices} × {sweep.device}"}
    if (training := sweep.training) and training.step:
        rows |= _step_rows(training.step) | (_bound_rows(training.bound) if training.bound else {})
        rows["Devices"] = f"{sweep.devices} × {sweep.device}; training in {training.step.precision}"
    if sweep.sentences:
        source = f"lines of {sweep.input}, text in and text out" if sweep.input else "of random tokens"
        rows["Sentences"] = f"{sweep.sentences:,} {source}" + (f", to {sweep.task}" if sweep.task else "")
    return rows


def _write(path: str, content: bytes) -> None:
    with os_errors_for(path):
        Path(path).write_bytes(content)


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
        "Memory": f"{format_bytes(step.memory_bytes)} on each device by the compiler's count, "
        f"of {format_bytes(step.memory_limit_bytes)} usable. {verdict}",
    }


def _compiled_rows(compiled: CompiledStep) -> dict[str, str]:
    return _step_rows(compiled.step) | (_bound_rows(compiled.bound) if compiled.bound else {})


def _bound_rows(bound: Bound) -> dict[str, str]:
    return {
        "Kernels": f"{bound.kernels:,} in a step, on each device",
        "Traffic": f"{format_bytes(bound.traffic_bytes)} in a step, on each device",
        "Minimum step time": f"{format_seconds(bound.least_step_seconds)}. This is a bound, not a forecast: "
        f"the longer of {format_seconds(bound.arithmetic_seconds)} of arithmetic and "
        f"{format_seconds(bound.traffic_seconds)} of traffic, each at the GPU's peak.",
    }


def _format_rows(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in rows.items())

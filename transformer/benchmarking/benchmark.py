"""`transformer benchmark`: times the hardware at hand, or compiles for a target."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformer.benchmarking import wording
from transformer.benchmarking.decoding import time_decoding
from transformer.benchmarking.settings import STANDARD_OUTPUT, BenchmarkSettings
from transformer.benchmarking.speeds import peak_memory
from transformer.benchmarking.step import chosen_devices, compile_step
from transformer.benchmarking.training import time_training
from transformer.benchmarking.workload import Workload, model_workload, planned_training, preset_workload
from transformer.devices import Devices
from transformer.errors import naming

STEPS = 10
# A CPU gets less work, so that it ends within a minute or two.
CPU_PRESET, CPU_TOKENS, CPU_SENTENCES = "tiny", 2048, 256
PRESET, TOKENS, SENTENCES_ON_A_DEVICE = "base", 25_000, 4096

Results = tuple[dict[str, Any], dict[str, str]]  # For JSON, and in words.


def benchmark(settings: BenchmarkSettings) -> str:
    """Writes the files that the settings name, and gives what is to be printed."""
    devices = chosen_devices(settings.target, settings.devices)
    workload = _workload(settings, on_cpu=devices[0].platform == "cpu")
    facts, rows = _compiled(workload, devices, settings) if settings.target else _timed(workload, devices)
    as_json = json.dumps({"model": workload.name, "target": settings.target} | facts, indent=1)
    if settings.json == STANDARD_OUTPUT:
        return as_json
    if settings.json:
        _write(settings.json, as_json + "\n")
    return wording.table({"Model": workload.name} | rows)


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
    return compiled.facts(), wording.compiled_rows(compiled)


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
    rows = wording.step_rows(training.step) | {"Training": wording.speed(training.speed)}
    rows |= {f"Decoding, beam {beam}": wording.speed(speed) for beam, speed in decoding.items()}
    if memory and decoding_memory:
        holder = "the process" if devices[0].platform == "cpu" else "a device"
        rows["Peak memory"] = (
            f"{wording.size(decoding_memory)} in decoding, {wording.size(memory)} in all, for {holder}"
        )
    return facts, rows


def _write(path: str, text: str) -> None:
    with naming(path):
        Path(path).write_text(text, encoding="utf-8")

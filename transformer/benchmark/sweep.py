"""Measures every setting of a benchmark.

Each timed setting has a process of its own. A peak of memory can't be reset, and the system may end a process that
runs out of it.
"""

import itertools
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import jax

from transformer.benchmark.compiled import GPUS, compile_step, select_devices
from transformer.benchmark.decoding import Job, RandomTokens, RealText, compile_decoding, time_decoding
from transformer.benchmark.results import Result, Sweep
from transformer.benchmark.settings import BenchmarkSettings, Setting
from transformer.benchmark.timing import TimedTraining, peak_memory, time_training
from transformer.benchmark.workload import Workload, model_workload, plan_training, preset_workload
from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.pipeline import is_blank
from transformer.errors import TransformerError, is_out_of_memory
from transformer.formats.detect import read_column
from transformer.formats.lines import display_name
from transformer.parallel.devices import Devices, local_devices
from transformer.runtime import accelerator_plugins, tune_process
from transformer.terminal import note
from transformer.training.config import HardwareSettings

STEPS = 10
# A CPU gets less work, so that it ends within a minute or two.
CPU_PRESET, CPU_TOKENS, CPU_SENTENCES = "tiny", 2048, 256
PRESET, TOKENS = "base", 25_000
MIN_BATCHES = 4  # The sentences fill the largest batch this many times.

Value = TypeVar("Value")


class Machine(NamedTuple):
    device: str
    devices: int
    is_cpu: bool


class Trial(NamedTuple):
    """What a process needs to measure one setting."""

    settings: BenchmarkSettings
    setting: Setting
    workload: Workload
    lines: Sequence[str]
    sentences: int  # Without lines, this many sentences of random tokens are decoded.


def time_on_devices(settings: BenchmarkSettings) -> Sweep:
    # A process that has used an accelerator keeps its memory, so this one leaves accelerators to its children.
    cpu_only = jax.config.values["jax_platforms"] == "cpu" or not accelerator_plugins()
    machine, workload = _inspect(settings) if cpu_only else in_own_process(_inspect, settings)
    grid, count = settings.grid(), _sentence_count(settings, machine)
    lines = [] if settings.input is None else _read_sources(settings.input, settings.encoding, count)
    results = []
    for number, setting in enumerate(grid, 1):
        note(f"Compiling and timing {number} of {len(grid)}: {setting.group}, {setting.choices}.")
        results.append(_measure(Trial(settings, setting, workload, lines, count), machine))
    sentences = None if settings.only == "training" else len(lines) or count
    name = None if settings.input is None else display_name(settings.input)
    return Sweep(workload.name, machine.device, machine.devices, results, sentences, name)


def compile_for_target(settings: BenchmarkSettings) -> Sweep:
    assert settings.target
    devices, gpu = select_devices(settings.target, settings.devices), GPUS[settings.target]
    workload, results, texts = _select_workload(settings, on_cpu=False), [], []
    for setting in settings.grid():
        if setting.work == "training":
            result, hlo = _compile_training(settings, setting, workload, devices)
        else:
            note(f"Compiling decoding for the {gpu.name}: {setting.group}, {setting.choices}.")
            try:
                result, hlo = compile_decoding(workload.model, setting, devices, gpu)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                result, hlo = Result(setting, out_of_memory=True), ""
        results.append(result)
        if settings.hlo and (setting.work == "training" or not settings.trains):
            texts.append(hlo)
    return Sweep(workload.name, gpu.name, len(devices), results, hlo="\n".join(texts))


def _compile_training(
    settings: BenchmarkSettings, setting: Setting, workload: Workload, devices: Devices
) -> tuple[Result, str]:
    run = plan_training(replace(workload, precision=setting.precision), devices)
    compiled = compile_step(run.settings, run.plan, run.data, devices, settings.target, workload.requested)
    step, bound = compiled.step, compiled.bound
    assert bound
    most = step.step_tokens / bound.least_step_seconds
    result = Result(setting, not step.fits, step.precision, step.memory_bytes, step)
    return replace(result, bound=bound, most_tokens_per_second=most), compiled.hlo


def _inspect(settings: BenchmarkSettings) -> tuple[Machine, Workload]:
    devices = local_devices(settings.devices)
    machine = Machine(devices[0].device_kind, len(devices), devices[0].platform == "cpu")
    return machine, _select_workload(settings, machine.is_cpu)


def _select_workload(settings: BenchmarkSettings, on_cpu: bool) -> Workload:
    tokens = settings.batch_tokens or (CPU_TOKENS if on_cpu else TOKENS)
    if settings.model is not None:
        workload = model_workload(settings.model, tokens)
    else:
        workload = preset_workload(settings.preset or (CPU_PRESET if on_cpu else PRESET), tokens)
    return replace(workload, requested=HardwareSettings(fsdp=settings.fsdp, remat=settings.remat))


def _sentence_count(settings: BenchmarkSettings, machine: Machine) -> int:
    """Every setting gets the same sentences, so that the rows can be compared."""
    on_cpu = CPU_SENTENCES if settings.input is None else WINDOW_LINES
    largest = max(each.fixed_batch_size or 0 for each in settings.grid())
    return max(on_cpu if machine.is_cpu else WINDOW_LINES * machine.devices, MIN_BATCHES * largest * machine.devices)


def _read_sources(path: str, encoding: str | None, most: int) -> list[str]:
    texts = itertools.filterfalse(is_blank, (row[0] for row in read_column(path, None, encoding).rows))
    if not (lines := list(itertools.islice(texts, most))):
        raise TransformerError(f"{display_name(path)}: has no text to decode.")
    return lines


def _measure(trial: Trial, machine: Machine) -> Result:
    try:
        result = in_own_process(_time, trial)
        # A CPU's figure would include the compiler's memory, unless an earlier setting or run had cached the programs.
        return replace(result, memory_bytes=in_own_process(_warm_memory, trial)) if machine.is_cpu else result
    except MemoryError:
        return Result(trial.setting, out_of_memory=True)


def _time(trial: Trial) -> Result:
    if trial.setting.work == "decoding":
        return time_decoding(_load(trial), trial.setting)
    timed = _train(trial, STEPS)
    step, memory = timed.step, timed.peak_memory_bytes
    return Result(trial.setting, False, step.precision, memory, step, timed.speed, timed.latency)


def _warm_memory(trial: Trial) -> int | None:
    if trial.setting.work == "training":
        return _train(trial, steps=1).peak_memory_bytes
    job = _load(trial)
    job.decode(job.sources, trial.setting.beam or 1, trial.setting.fixed_batch_size)
    return peak_memory(job.engine.model.devices)


def _train(trial: Trial, steps: int) -> TimedTraining:
    workload = replace(trial.workload, precision=trial.setting.precision)
    return time_training(workload, local_devices(trial.settings.devices), steps)


def _load(trial: Trial) -> Job:
    devices, precision = local_devices(trial.settings.devices), trial.setting.precision
    if trial.lines:
        return RealText(trial.workload.name, precision, devices, trial.lines, trial.settings.prompt)
    return RandomTokens(replace(trial.workload, precision=precision), devices, trial.sentences)


def in_own_process(function: Callable[..., Value], *arguments: Any) -> Value:
    """Return the function's result from a new process. Raise MemoryError if that process runs out of memory."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, arguments))
    with receiver:
        with sender:
            process.start()
        try:
            answer = receiver.recv()
        except EOFError:
            process.join()
            answer = _cause_of_death(process.exitcode)
        except BaseException:
            process.kill()
            raise
        finally:
            process.join()  # The next setting must find the memory free.
    if isinstance(answer, Exception):
        raise answer
    return answer


def _answer(sender: Connection, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears of it too, and ends this process.
    tune_process()
    try:
        answer = function(*arguments)
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, TransformerError | OSError)):
            raise
        answer = MemoryError() if is_out_of_memory(error) else error
    sender.send(answer)


def _cause_of_death(status: int | None) -> Exception:
    """Linux ends a process with SIGKILL when the machine or the container has no memory left."""
    if hasattr(signal, "SIGKILL") and status == -signal.SIGKILL:
        return MemoryError()
    return TransformerError(f"The process that measured this setting ended with status {status}.")

"""Measures one setting of decoding: on the local devices, or by compiling it for a GPU that this machine lacks."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from transformer.benchmark.compiled import COMPILER_OPTIONS, Gpu, explain_missing_tools, roofline_bound
from transformer.benchmark.lowering import loaded_model, lowered_programs
from transformer.benchmark.results import Latency, Result, Spread
from transformer.benchmark.settings import Setting
from transformer.benchmark.timing import Pass, peak_memory, summarize, within_time_budget
from transformer.benchmark.workload import MIN_PAIRS, Workload, synthetic_pairs
from transformer.decoding.options import DecodeOptions, Precision
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.errors import TransformerError
from transformer.loading import load
from transformer.model.config import ModelConfig
from transformer.model.network import initial_params
from transformer.parallel.devices import Devices
from transformer.search.state import Sentence, SpecialTokens
from transformer.training.logging import step_work

PASSES = 3
MIN_REQUESTS, MAX_REQUESTS, LATENCY_BUDGET_SECONDS = 3, 200, 10

Lengths = list[tuple[int, int]]  # The tokens in each source and in its output.


class Job(Protocol):
    """A loaded model, and the sources that it is timed on."""

    engine: Engine
    sources: Sequence[Any]
    task: str | None

    def decode(self, sources: Sequence[Any], beam: int, batch_size: int | None) -> Lengths: ...


class RandomTokens:
    """Random weights don't stop at realistic lengths, so end-of-sentence is banned and each output's length is set."""

    def __init__(self, workload: Workload, devices: Devices, count: int) -> None:
        config = workload.model
        model = DeviceModel(config, initial_params(config, seed=0), workload.precision, devices)
        self.engine = Engine(model, SpecialTokens(config.start_id, config.end_id, banned=(config.end_id,)))
        pairs = zip(*synthetic_pairs(config, count), strict=True)
        self.sources: Sequence[Any] = [Sentence(source, len(target)) for source, target in pairs]
        self.task: str | None = None

    def decode(self, sources: Sequence[Sentence], beam: int, batch_size: int | None) -> Lengths:
        found = self.engine.generate(sources, DecodeOptions(beam=beam, batch_size=batch_size))
        return [(len(source.ids), len(best.ids)) for source, (best,) in zip(sources, found, strict=True)]


class RealText:
    """Text in and text out, with the model's own generation settings."""

    def __init__(
        self, model: str, precision: Precision, devices: Devices, lines: Sequence[str], prompt: Mapping[str, str]
    ) -> None:
        self._model, self._prompt = load(model, precision=precision, devices=len(devices)), prompt
        self.engine = self._model.engine
        self.sources: Sequence[Any] = lines
        self.task: str | None = self._model.resolve_options({**prompt, "beam": 1}).task

    def decode(self, sources: Sequence[str], beam: int, batch_size: int | None) -> Lengths:
        found = self._model.translate_detailed(sources, beam=beam, batch_size=batch_size, **self._prompt)
        return [(each.input_tokens, each.output_tokens) for each in found]


def time_decoding(job: Job, setting: Setting) -> Result:
    """The memory is the process's peak, so the process must have measured nothing else."""
    model, beam, batch_size = job.engine.model, setting.beam or 1, setting.fixed_batch_size
    passes = timed_passes(job, beam, batch_size)
    memory = peak_memory(model.devices)
    latency = _time_requests(job, beam, batch_size)
    speed = summarize(passes, model.model_def.backend, model.devices)
    return Result(
        setting,
        precision_used=speed.precision,
        memory_bytes=memory,
        speed=speed,
        latency=latency,
        sentences_per_second=Spread.of([len(job.sources) / each.seconds for each in passes]),
        input_fills_batch=None if batch_size is None else len(job.sources) >= batch_size * len(model.devices),
        task=job.task,
    )


def timed_passes(job: Job, beam: int, batch_size: int | None) -> list[Pass]:
    """Decode all the sources in one call, a few times. A first call compiles, and isn't counted."""
    if not _timed(job, job.sources, beam, batch_size).tokens:
        raise TransformerError("--input has no words, so every line would be copied and none decoded.")
    return within_time_budget(_timed(job, job.sources, beam, batch_size) for _ in range(PASSES))


def _time_requests(job: Job, beam: int, batch_size: int | None) -> Latency:
    """Send requests one after another. Each has consecutive sources, and no two begin with the same one."""
    count = len(job.sources)
    size = min(batch_size or 1, count)
    requests, rehearsed = [], []
    # The shapes depend on a request's lengths, so every request is rehearsed, and none compiles while it is timed.
    for start in np.random.default_rng(0).permutation(count)[:MAX_REQUESTS].tolist():
        requests.append([job.sources[index % count] for index in range(start, start + size)])
        rehearsed.append(_timed(job, requests[-1], beam, batch_size).seconds)
        # The median leaves out the time that compiling took.
        if len(requests) >= MIN_REQUESTS and len(requests) * statistics.median(rehearsed) > LATENCY_BUDGET_SECONDS:
            break
    return Latency.of([_timed(job, request, beam, batch_size).seconds for request in requests], size)


def _timed(job: Job, sources: Sequence[Any], beam: int, batch_size: int | None) -> Pass:
    started = time.perf_counter()
    try:
        lengths = job.decode(sources, beam, batch_size)
    except TransformerError as error:
        if job.engine.has_run_out_of_memory:
            raise MemoryError from error
        raise
    seconds = time.perf_counter() - started
    if batch_size and job.engine.has_run_out_of_memory:
        raise MemoryError  # The engine went on with a smaller batch, which is not the setting that was asked for.
    inputs, outputs = np.array(lengths).T
    return Pass(seconds, int(outputs.sum()), _decoding_flops(job.engine.model.model_def.config, inputs, outputs, beam))


def compile_decoding(config: ModelConfig, setting: Setting, devices: Devices, gpu: Gpu) -> tuple[Result, str]:
    """Compile the encoder and the round, and return their HLO text too. All GPUs decode alike, so one is enough.

    The bound is for a step in which every slot makes a token, with the encoder's work for that many tokens.
    """
    options = DecodeOptions(beam=setting.beam or 1, batch_size=setting.fixed_batch_size)
    sources, targets = (np.array(list(map(len, side))) for side in synthetic_pairs(config, MIN_PAIRS))
    model = loaded_model(config, setting.precision, devices[:1])
    # The engine would make a batch smaller than was asked for, if there were too few sentences to keep it busy.
    lowered = lowered_programs(model, options, np.resize(sources, max(len(sources), 8 * (options.batch_size or 0))))
    with explain_missing_tools():
        programs = [each.compile(COMPILER_OPTIONS) for each in (lowered.encoder, lowered.round)]
    memory = lowered.held_bytes + max(each.memory_analysis().temp_size_in_bytes for each in programs)

    slots, precision = lowered.shape.slots, model.network.backend.precision
    share, (encoder_hlo, round_hlo) = slots / targets.sum(), (each.as_text() for each in programs)
    # The compiler doesn't know how many scans a round has, so its text counts as one.
    runs = [(encoder_hlo, share * sources.sum() / lowered.encoder_tokens), (round_hlo, 1 / lowered.shape.scan_steps)]
    bound = roofline_bound(gpu, precision, share * _decoding_flops(config, sources, targets, options.beam), runs)
    result = Result(
        setting,
        out_of_memory=memory > gpu.usable_memory,
        precision_used=precision,
        memory_bytes=memory,
        batch_size_used=slots,
        bound=bound,
        most_tokens_per_second=len(devices) * slots / bound.least_step_seconds,
    )
    return result, f"{encoder_hlo}\n{round_hlo}"


def _decoding_flops(config: ModelConfig, sources: np.ndarray, targets: np.ndarray, beam: int) -> float:
    """The forward pass is a third of a training step. Beams share the work on their source."""
    encoder_flops, total_flops = (
        step_work(config, sources, lengths, 0).flops / 3 for lengths in (0 * targets, targets)
    )
    return encoder_flops + beam * (total_flops - encoder_flops)

"""Times decoding with seeded weights. They never choose to stop, so each output is held to its seeded length."""

import time

import numpy as np

from transformer.benchmarking.speeds import Pass, Speed, product_peak, speed_of, while_patient
from transformer.benchmarking.workload import Workload, seeded_pairs
from transformer.decoding.engine.queue import Engine
from transformer.decoding.options import DecodeOptions
from transformer.decoding.search.settings import Sentence, SpecialTokens
from transformer.devices import Devices
from transformer.inference.placed import PlacedModel
from transformer.model.config import ModelConfig
from transformer.model.network import initial_params
from transformer.terminal import note
from transformer.training.throughput import step_work

BEAMS = (1, 4)
PASSES = 3


def time_decoding(workload: Workload, devices: Devices, count: int) -> dict[int, Speed]:
    """For `count` sentences, by the beam's width."""
    config = workload.model
    model = PlacedModel(config, initial_params(config, seed=0), workload.precision, devices)
    engine = Engine(model, SpecialTokens(config.start_id, config.end_id, banned=(config.end_id,)))
    sentences = [Sentence(source, len(target)) for source, target in zip(*seeded_pairs(config, count), strict=True)]
    sources = np.array([len(sentence.ids) for sentence in sentences])
    peak = product_peak(model.network.kernels, devices)

    def decode(beam: int) -> Pass:
        started = time.perf_counter()
        written = np.array([len(best.ids) for (best,) in engine.run(sentences, DecodeOptions(beam=beam))])
        return Pass(time.perf_counter() - started, int(written.sum()), _flops(config, sources, written, beam))

    def speed(beam: int) -> Speed:
        note(f"Compiling and timing decoding at beam {beam}.")
        decode(beam)
        return speed_of(while_patient(decode(beam) for _ in range(PASSES)), model.network.kernels, peak)

    return {beam: speed(beam) for beam in BEAMS}


def _flops(config: ModelConfig, sources: np.ndarray, targets: np.ndarray, beam: int) -> float:
    """The forward pass is a third of a training step. Beams share the work on their source."""
    on_sources, on_both = (step_work(config, sources, lengths, 0).flops / 3 for lengths in (0 * targets, targets))
    return on_sources + beam * (on_both - on_sources)

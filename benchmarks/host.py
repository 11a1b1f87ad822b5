"""The host's processor time for a greedy round on 8 GPUs of 1,024 rows each, with the compiled programs stubbed out.

The stub ends each sentence at its length limit. Its own time is left out, and so are the transfers to the devices.
"""

import itertools
import statistics
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import tyro

from transformer.benchmark.workload import synthetic_pairs
from transformer.engine import runner
from transformer.engine.block_manager import StepOutputs, idle_inputs
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.engine.queue import MAX_NEW_TOKENS, pack_arrays, unpack_arrays
from transformer.engine.shapes import RunnerShape
from transformer.kernels.hardware import Hardware
from transformer.model.config import ModelConfig
from transformer.model.network import initial_params
from transformer.parallel.devices import local_devices
from transformer.search.options import SearchOptions
from transformer.search.state import SearchConfig, Sentence, SpecialTokens, new_slots

DEVICES, ROWS = 8, 1024
# Only the vocabulary matters to the host.
CONFIG = replace(ModelConfig(), width=8, feed_forward=8, heads=1, head_width=8, encoder_layers=1, decoder_layers=1)


class StubbedRound:
    def __init__(self, search: SearchConfig, shape: RunnerShape, calls: list[tuple[float, float]]) -> None:
        self._like, self._steps, self._calls = idle_inputs(shape, search), shape.scan_steps, calls
        slots = StepOutputs.of(new_slots(search, DEVICES * shape.slots, shape.length))
        slots.finished.tokens[:] = np.random.default_rng(0).integers(3, CONFIG.vocab_size, slots.finished.tokens.shape)
        slots.finished.rank[:] = -1
        self._slots = slots

    def __call__(self, weights: object, source: object, slots: object, target: object, packed: np.ndarray) -> tuple:
        started, inputs, state = time.thread_time(), unpack_arrays(packed, self._like), self._slots
        limits = inputs.records[..., MAX_NEW_TOKENS].ravel()
        reached = state.position * ~inputs.starts.ravel() + self._steps * inputs.scans[0]
        state.position[:] = state.finished.length[:, 0] = np.minimum(np.minimum(reached, inputs.room.ravel()), limits)
        state.running[:] = state.position < limits
        outputs = pack_arrays(state).reshape(*inputs.room.shape, -1)
        self._calls.append((started, time.thread_time()))
        return slots, target, outputs


def main(sentences: int = DEVICES * 4096 * 2, repeats: int = 5) -> None:
    """Decode this many sentences, with lengths like WMT's, in one request."""
    devices = local_devices(DEVICES)
    model = DeviceModel(CONFIG, initial_params(CONFIG, 0), "float32", devices, Hardware("gpu"))
    engine = Engine(model, SpecialTokens(CONFIG.start_id, CONFIG.end_id))
    pairs = zip(*synthetic_pairs(CONFIG, sentences), strict=True)
    waiting, calls = [Sentence(source, len(target)) for source, target in pairs], []
    full_rounds, all_rounds = [], []
    with (
        mock.patch.object(runner, "encoding_program", lambda *_: lambda weights, source, inputs: source),
        mock.patch.object(runner, "round_program", lambda _, search, shape, __: StubbedRound(search, shape, calls)),
    ):
        for _ in range(1 + repeats):
            calls.clear()
            started = time.thread_time()
            found = list(engine.generate(waiting, SearchOptions(beam=1, batch_size=ROWS)))
            seconds = time.thread_time() - started - sum(end - start for start, end in calls)
            assert [len(best.ids) for (best,) in found] == [each.max_new_tokens for each in waiting]
            gaps = [start - end for (_, end), (start, _) in itertools.pairwise(calls)]
            full_rounds.append(statistics.median(gaps[len(gaps) // 4 : len(gaps) // 2]))
            all_rounds.append(seconds / len(calls))
    full, mean = (1000 * statistics.median(each[1:]) for each in (full_rounds, all_rounds))
    print(f"A round in which every slot is busy: {full:.1f} ms.")
    print(f"The mean of all {len(calls)} rounds, with queueing the request: {mean:.1f} ms.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

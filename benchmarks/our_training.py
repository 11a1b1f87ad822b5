"""Times our training step, fed as `train.py` feeds it, and the machine's best matrix product."""

import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
from harness import timed

from transformer import tune_process
from transformer.benchmark import timing
from transformer.data.batching import CorpusWeight, Position
from transformer.data.prepare import PreparedData
from transformer.data.store import open_store
from transformer.interop.families import TRANSFORMER
from transformer.kernels.backend_selection import checked_backend, training_backend
from transformer.kernels.hardware import hardware_of
from transformer.model.config import ModelConfig
from transformer.model.network import initial_params
from transformer.parallel.devices import local_devices
from transformer.training.logging import Work
from transformer.training.loop import prepared_steps
from transformer.training.memory import memory_limit
from transformer.training.optimizer import OptimizerSettings
from transformer.training.plan import make_plan
from transformer.training.spec import RunSpec
from transformer.training.state import TrainState
from transformer.training.step import StepSettings


def matmul_peak() -> dict[str, Any]:
    """FLOP/s of a large product on all devices, in each precision."""
    tune_process()
    devices = local_devices()
    hardware = hardware_of(devices[0])
    kernels = {name: checked_backend(hardware, name, devices[0]) for name in ("float32", "bfloat16")}
    return {"flops": {name: timing.matmul_peak(each, devices) for name, each in kernels.items()}}


class Step(NamedTuple):
    seconds: float
    work: Work


class Trainer:
    """Has taken its first step, which compiles, and is ready for `passes` passes of `steps` steps each."""

    def __init__(
        self, model: ModelConfig, data: Path, tokens: int, steps: int, passes: int, precision: str, optimizer: str
    ) -> None:
        tune_process()
        devices = local_devices()
        hardware = hardware_of(devices[0])
        store = open_store(data, model.vocab_size)
        prepared = PreparedData(store, [CorpusWeight(len(store), 1)], "")
        config = RunSpec.resolve(
            {"out": "unused", "batch_tokens": tokens, "steps": 1 + steps * passes, "precision": precision}
        )
        plan, params = make_plan(config, prepared, TRANSFORMER, hardware), initial_params(model, seed=0)
        kernels = training_backend(plan.precision, hardware, model, devices)
        rates = OptimizerSettings(optimizer, 1e-4, config.muon_rate, config.weight_decay)
        self.state = TrainState(StepSettings(model, kernels, rates), devices, params)
        compiling_seconds, fit = timed(lambda: self.state.fit(plan.rows, plan.row_shape, memory_limit(devices)))
        self.batches = prepared_steps(self.state, prepared, plan, 0, fit.accumulate, 0, Position())
        first_seconds, _ = timed(lambda: jax.device_get(self.state.step(next(self.batches).batch, 1.0)))
        self.steps_in_a_pass = steps
        self.facts = {
            "precision": kernels.precision,
            "kernels": kernels.description,
            "first_step_seconds": compiling_seconds + first_seconds,
            "micro_batches": fit.accumulate,
        }

    def description(self) -> dict[str, Any]:
        return self.facts

    def take_steps(self) -> list[Step]:
        """As in the training loop, one step is queued behind the one being waited for."""
        batches = itertools.islice(self.batches, self.steps_in_a_pass)
        queued = ((fed.work, self.state.step(fed.batch, 1.0)) for fed in batches)
        steps, started = [], time.perf_counter()
        for (work, outcome), _ in itertools.pairwise(itertools.chain(queued, [None])):
            jax.block_until_ready(outcome)
            steps.append(Step(time.perf_counter() - started, work))
            started = time.perf_counter()
        return steps

    def timed_pass(self) -> dict[str, float]:
        steps = self.take_steps()
        seconds = sum(step.seconds for step in steps)
        return {
            "tokens_per_second": sum(step.work.target_tokens for step in steps) / seconds,
            "flops_per_second": sum(step.work.flops for step in steps) / seconds,
        }

"""Times our training step, fed as `train.py` feeds it, and the machine's best matrix product."""

import contextlib
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import spread, timed

from transformer import tune_process
from transformer.data.batches import Position, Share
from transformer.data.preparation import Prepared
from transformer.data.store import open_store
from transformer.devices import local_devices, parallel, replicate
from transformer.interop.families import OWN
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import hardware_of
from transformer.model.config import ModelConfig
from transformer.model.network import count_params, initial_params
from transformer.training.config import TrainConfig
from transformer.training.feeding import feeds
from transformer.training.run.plan import make_plan
from transformer.training.step.optimizer import OptimizerSettings
from transformer.training.step.state import DeviceState, micro_batches
from transformer.training.step.step import StepSettings


def product_peak() -> dict[str, Any]:
    """FLOP/s of a large product on all devices, in each precision."""
    tune_process()
    devices = local_devices()
    hardware = hardware_of(devices[0])
    size = 1536 if hardware.is_cpu else 8192
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    peaks = {}
    for name in ("float32", "bfloat16", "int8"):
        kernels = Kernels(hardware, name)
        multiply = parallel(lambda rows, kernel, _, k=kernels: k.product(rows, kernel), devices, (None, None, 0))
        arguments = *replicate((matrix, kernels.converted(matrix)), devices), np.zeros(len(devices))
        seconds = min(timed(lambda a=arguments, f=multiply: f(*a).block_until_ready())[0] for _ in range(8))
        peaks[name] = len(devices) * 2 * size**3 / seconds
    return {"flops": peaks, "device": devices[0].device_kind, "devices": len(devices), "on_cpu": hardware.is_cpu}


def train(
    model: ModelConfig, data: Path, tokens: int, steps: int, precision: str = "auto", profile: Path | None = None
) -> dict[str, Any]:
    tune_process()
    devices = local_devices()
    hardware = hardware_of(devices[0])
    store = open_store(data, model.vocab_size)
    prepared = Prepared(store, [Share(len(store), 1)], "")
    config = TrainConfig(out="unused", batch_tokens=tokens, steps=steps + 2, precision=precision)
    plan, params = make_plan(config, prepared, OWN, hardware), initial_params(model, seed=0)
    settings = StepSettings(model, Kernels(hardware, plan.precision), OptimizerSettings("adam", 1e-4))
    state = DeviceState(settings, devices, params)
    accumulate = micro_batches(model, count_params(params), plan.rows, plan.row_shape, devices, hardware)
    batches = feeds(state, prepared, plan, 0, accumulate, 0, Position())
    first_seconds, first = timed(lambda: jax.device_get(state.step(next(batches).feed, 1.0)))

    # As in the training loop, one step is queued behind the one being waited for.
    speeds, flops = [], []
    with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
        started, fed = time.perf_counter(), next(batches)
        outcome = state.step(fed.feed, 1.0)
        while fed:
            following = next(batches, None)
            queued = state.step(following.feed, 1.0) if following else outcome
            jax.block_until_ready(outcome)
            seconds, started = time.perf_counter() - started, time.perf_counter()
            speeds.append(fed.work.target_tokens / seconds)
            flops.append(fed.work.flops / seconds)
            fed, outcome = following, queued
    return {
        "precision": plan.precision,
        "tokens_per_second": spread(speeds[1:] or speeds),
        "model_flops_per_second": float(np.median(flops[1:] or flops)),
        "first_step_seconds": first_seconds,
        "first_loss": float(first.totals.loss / first.totals.tokens),
        "first_gradient_norm": float(first.gradient_norm),
        "micro_batches": accumulate,
    }

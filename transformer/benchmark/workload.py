"""What is measured: an architecture, how it is trained, and seeded sentences in place of a corpus."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer.data.batching import CorpusWeight
from transformer.data.prepare import PreparedData
from transformer.data.store import TokenStore
from transformer.interop.families import FAMILIES, TRANSFORMER
from transformer.kernels.hardware import hardware_of
from transformer.kernels.selection import training_backend
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.training.config import ARCHITECTURE, FINE_TUNING
from transformer.training.optimizer import OptimizerSettings
from transformer.training.plan import Plan, make_plan
from transformer.training.spec import RunSpec
from transformer.training.step import StepSettings

LONGEST = 100
MIN_PAIRS = 8192  # Enough that the longest sentence, and so the rows' shape, is always the same.


@dataclass(frozen=True)
class Workload:
    name: str
    model: ModelConfig
    batch_tokens: int
    optimizer: str = "adam"
    precision: str = "auto"
    family: str = TRANSFORMER.name


@dataclass(frozen=True)
class Training:
    """A workload's run, as `train` would plan it for some devices."""

    data: PreparedData
    plan: Plan
    settings: StepSettings


def preset_workload(preset: str, batch_tokens: int) -> Workload:
    """With the largest vocabulary that the preset allows."""
    config = RunSpec.resolve({"out": "unused", "preset": preset})
    sizes: dict[str, Any] = {name: getattr(config, name) for name in (*ARCHITECTURE, "vocab_size", "dropout")}
    model = ModelConfig(head_width=sizes["width"] // sizes["heads"], **sizes)
    return Workload(preset, model, batch_tokens, config.optimizer)


def model_workload(name: str, batch_tokens: int) -> Workload:
    """As it would be fine-tuned."""
    from transformer.loading import read_model  # Presets need none of the libraries for text and files.

    model = read_model(name)
    return Workload(name, model.config, batch_tokens, FINE_TUNING["optimizer"], family=model.family)


def seeded_pairs(config: ModelConfig, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """Lengths like WMT's in pieces: a mean of about 28, a long tail, and targets near their sources."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(3.2, 0.5, count)
    longest = min(LONGEST, config.max_positions or LONGEST)
    sides = (np.clip(side, 3, longest).astype(int) for side in (lengths, lengths * random.normal(1.03, 0.12, count)))
    sources, targets = (
        [[*random.integers(3, config.vocab_size, length - 1).tolist(), config.end_id] for length in side]
        for side in sides
    )
    return sources, targets


def training_pairs(workload: Workload) -> tuple[list[list[int]], list[list[int]]]:
    """Enough for more than a step, since a plan never has more rows than its corpus."""
    return seeded_pairs(workload.model, max(MIN_PAIRS, workload.batch_tokens // 16))


def planned_training(workload: Workload, devices: Devices, steps: int = 1) -> Training:
    store = TokenStore.of(*training_pairs(workload))
    data = PreparedData(store, [CorpusWeight(len(store), 1)], report="")
    config = RunSpec.resolve(
        {"out": "unused", "batch_tokens": workload.batch_tokens, "steps": steps, "precision": workload.precision}
    )
    family, hardware = FAMILIES[workload.family], hardware_of(devices[0])
    plan = make_plan(config, data, family, hardware)
    backend = training_backend(plan.precision, hardware, workload.model, devices)
    # A low rate, since there is no warm-up. It doesn't change the work.
    optimizer = OptimizerSettings(workload.optimizer, 1e-4, 1e-4, config.weight_decay)
    settings = StepSettings(workload.model, backend, optimizer, frozen_rows=family.frozen_rows(workload.model))
    return Training(data, plan, settings)

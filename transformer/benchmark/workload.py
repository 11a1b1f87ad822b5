"""What a benchmark measures: an architecture, its training settings, and synthetic sentences in place of a corpus."""

from dataclasses import dataclass, field

import numpy as np

from transformer.buckets import connected, is_bucket, run_path
from transformer.data.batching import CorpusWeight
from transformer.data.prepare import PreparedData
from transformer.data.store import TokenStore
from transformer.interop.families import FAMILIES, TRANSFORMER
from transformer.interop.importer import import_architecture
from transformer.kernels.backend_selection import training_backend
from transformer.kernels.hardware import hardware_of
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.storage.folder import is_model_folder, read_folder
from transformer.training.config import FINE_TUNING, HardwareSettings
from transformer.training.optimizer import OptimizerSettings
from transformer.training.plan import Plan, make_plan
from transformer.training.spec import RunSpec
from transformer.training.step import StepSettings

MAX_SENTENCE_TOKENS = 100
MIN_PAIRS = 8192  # With this many, the longest sentence is always the same, and so is the shape of the rows.


@dataclass(frozen=True)
class Workload:
    name: str
    model: ModelConfig
    batch_tokens: int
    optimizer: str = "adam"
    precision: str = "auto"
    family: str = TRANSFORMER.name
    requested: HardwareSettings = field(default_factory=HardwareSettings)  # Its flags for saving memory are followed.


@dataclass(frozen=True)
class PlannedTraining:
    """A workload's run, as `train` would plan it for some devices."""

    data: PreparedData
    plan: Plan
    settings: StepSettings


def preset_workload(preset: str, batch_tokens: int) -> Workload:
    """Use a preset's architecture, with the largest vocabulary that the preset allows."""
    spec = RunSpec.resolve({"out": "unused", "preset": preset})
    return Workload(preset, spec.new_model(spec.vocab_size or 0), batch_tokens, spec.optimizer)


def model_workload(name: str, batch_tokens: int) -> Workload:
    """Use an existing model's architecture, with the optimizer for fine-tuning. No weights are read."""
    with connected(folder := run_path(name)):
        run = read_folder(folder) if is_bucket(folder) or is_model_folder(folder) else None
    family, config = (run.family, run.config) if run else import_architecture(name)
    return Workload(name, config, batch_tokens, FINE_TUNING["optimizer"], family=family)


def synthetic_pairs(config: ModelConfig, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """Draw random token ids with lengths like WMT's: a mean of about 28, a long tail, and similar on both sides."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.2, 0.5, count)
    longest = min(MAX_SENTENCE_TOKENS, config.max_positions or MAX_SENTENCE_TOKENS)
    sides = (np.clip(side, 3, longest).astype(int) for side in (lengths, lengths * rng.normal(1.03, 0.12, count)))
    sources, targets = (
        [[*rng.integers(3, config.vocab_size, length - 1).tolist(), config.end_id] for length in side] for side in sides
    )
    return sources, targets


def training_pairs(workload: Workload) -> tuple[list[list[int]], list[list[int]]]:
    """Draw enough pairs for more than one step, since a step never has more rows than the corpus fills."""
    return synthetic_pairs(workload.model, max(MIN_PAIRS, workload.batch_tokens // 16))


def plan_training(workload: Workload, devices: Devices, steps: int = 1) -> PlannedTraining:
    store = TokenStore.of(*training_pairs(workload))
    data = PreparedData(store, [CorpusWeight(len(store), 1)], report="")
    spec = RunSpec.resolve(
        {"out": "unused", "batch_tokens": workload.batch_tokens, "steps": steps, "precision": workload.precision}
    )
    family, hardware = FAMILIES[workload.family], hardware_of(devices[0])
    plan = make_plan(spec, data, family, hardware)
    backend = training_backend(
        plan.precision, hardware, workload.model, devices, plan.row_shape, plan.rows // len(devices)
    )
    # The learning rate is low, since there is no warm-up. It doesn't affect the speed.
    optimizer = OptimizerSettings(workload.optimizer, 1e-4, 1e-4, spec.weight_decay)
    settings = StepSettings(workload.model, backend, optimizer, frozen_rows=family.frozen_rows(workload.model))
    return PlannedTraining(data, plan, settings)

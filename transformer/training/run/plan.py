"""What a run settles at its first start."""

import math
from dataclasses import dataclass, replace

import numpy as np

from transformer.data.batches import choose_row_shape, rows_in_epoch
from transformer.data.packing import RowShape, round_up
from transformer.data.preparation import Prepared
from transformer.data.store import TokenStore
from transformer.interop.families.family import Family
from transformer.kernels.hardware import Hardware
from transformer.kernels.precision import training_precision
from transformer.storage.folder import Usage
from transformer.training.config import TrainConfig

FEWEST_STEPS = 400


@dataclass(frozen=True)
class Plan:
    steps: int
    warmup_steps: int
    learning_rate: float
    valid_every: int
    precision: str
    rows: int  # In a step.
    row_shape: RowShape
    steps_in_epoch: float


def make_plan(config: TrainConfig, data: Prepared, family: Family, hardware: Hardware) -> Plan:
    shape = choose_row_shape(data.store)
    epoch_rows = rows_in_epoch(data.store, data.shares, shape)
    epoch_pairs = sum(math.ceil(share.pairs * share.weight) for share in data.shares)
    row_tokens = data.store.target.lengths.mean() * epoch_pairs / epoch_rows
    rows = min(max(round(config.batch_tokens / row_tokens), 1), epoch_rows)
    if rows > 16:
        rows = round_up(rows - 2, 4)  # Divides among devices with less padding.
    by_epochs = max(math.ceil(config.epochs * epoch_rows / rows), FEWEST_STEPS, 2 * (config.warmup_steps or 0))
    steps = config.steps or min(by_epochs, config.max_steps)
    return Plan(
        steps=steps,
        warmup_steps=steps // 10 if config.warmup_steps is None else config.warmup_steps,
        learning_rate=config.learning_rate or family.fine_tuning_rate,
        valid_every=config.valid_every or min(math.ceil(steps / 5), 2000),
        precision=training_precision(config.precision, hardware),
        rows=rows,
        row_shape=shape,
        steps_in_epoch=epoch_rows / rows,
    )


def learnt_usage(store: TokenStore, prefix: str, initial: Usage | None) -> Usage:
    """Decoding's limits follow the lengths that the model is trained on."""
    sources, targets = store.source.lengths, store.target.lengths
    usage = initial or Usage(max_source_length=32, length_margin=16, max_output_length=2048)
    return replace(
        usage,
        max_source_length=max(round_up(sources.max(), 16), usage.max_source_length),
        length_margin=max(int(np.quantile(targets - 2 * sources, 0.999, method="higher")) + 8, usage.length_margin),
        options=usage.options | {"prefix": prefix},
    )

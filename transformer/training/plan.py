"""What a run settles at its first start."""

import math
from dataclasses import dataclass

from transformer.data.batching import RowShape, choose_row_shape, rows_in_epoch
from transformer.data.prepare import PreparedData
from transformer.data.store import TokenStore
from transformer.interop.families.family import Family
from transformer.kernels.hardware import Hardware
from transformer.kernels.selection import training_precision
from transformer.model.config import ModelConfig
from transformer.model.network import count_params, param_shapes
from transformer.training.config import TrainConfig, chosen_settings

MIN_STEPS = 400
LORA_RATE = 2e-3  # For every family, since an adapter's gain follows the size of its matrix.
MAX_PARAMETERS_FOR_A_TOKEN = 50  # Good runs on small corpora have fewer than 10.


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


def make_plan(config: TrainConfig, data: PreparedData, family: Family, hardware: Hardware) -> Plan:
    shape = choose_row_shape(data.store)
    epoch_rows = rows_in_epoch(data.store, data.shares, shape)
    epoch_pairs = sum(math.ceil(share.pairs * share.weight) for share in data.shares)
    row_tokens = data.store.target.lengths.mean() * epoch_pairs / epoch_rows
    wanted = min(config.batch_tokens / row_tokens, epoch_rows)
    multiple = 4 if wanted > 16 else 1  # Divides among devices with less padding.
    rows = multiple * max(round(wanted / multiple), 1)
    steps = total_steps(config, epoch_rows / rows)
    return Plan(
        steps=steps,
        warmup_steps=steps // 10 if config.warmup_steps is None else config.warmup_steps,
        learning_rate=config.learning_rate or (LORA_RATE if config.lora_rank else family.fine_tuning_rate),
        valid_every=config.valid_every or min(math.ceil(steps / 5), 2000),
        precision=training_precision(config.precision, hardware),
        rows=rows,
        row_shape=shape,
        steps_in_epoch=epoch_rows / rows,
    )


def total_steps(config: TrainConfig, steps_in_epoch: float) -> int:
    """A length that the user chose is followed. Only a preset's own is held within its bounds."""
    chosen = chosen_settings(config)
    steps = max(math.ceil(round(config.epochs * steps_in_epoch, 6)), 1)
    if "epochs" in chosen:
        return config.steps or min(steps, chosen.get("max_steps", steps))
    if not config.init_from:
        steps = max(steps, MIN_STEPS, 2 * (config.warmup_steps or 0))
    return config.steps or min(steps, config.max_steps)


def advice(config: TrainConfig, plan: Plan, model: ModelConfig, store: TokenStore) -> list[str]:
    """Warnings about a plan that will be followed, but is unlikely to be what the user meant."""
    size, tokens = count_params(param_shapes(model)), int(store.target.lengths.sum())
    warnings = []
    if config.steps and "epochs" in chosen_settings(config):
        warnings.append("--steps sets the length of this run, so --epochs is not used.")
    corpora = (*config.corpora, *(each.corpus for each in config.valid_sets))
    if config.columns and all(len(each.paths) == 2 for each in corpora):
        warnings.append("--columns is not used: of two aligned files, the first is the source.")
    if plan.warmup_steps >= plan.steps:
        warnings.append(f"the run ends within its {plan.warmup_steps:,} steps of warm-up. See --warmup-steps.")
    if not config.init_from and config.preset != "demo" and size > MAX_PARAMETERS_FOR_A_TOKEN * tokens:
        smaller = "more data" if config.preset == "tiny" else "--preset tiny"
        warnings.append(
            f"the preset {config.preset} is too large for the data: {size:,} parameters for {tokens:,} target tokens, "
            f"over {plan.steps / plan.steps_in_epoch:,.0f} epochs. Try {smaller}, or fine-tune with --init-from."
        )
    return [f"Warning: {warning}" for warning in warnings]

"""What a run settles at its first start, and what may change when it is started again."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import msgspec
import numpy as np

from transformer.data.batches import choose_row_shape, rows_in_epoch
from transformer.data.packing import RowShape, round_up
from transformer.data.store import TokenStore
from transformer.errors import TransformerError
from transformer.model.precision import chosen_precision
from transformer.settings import flag
from transformer.storage.folder import Usage
from transformer.training.config import TrainConfig
from transformer.training.optimizer import rate_factor
from transformer.training.preparation import Prepared
from transformer.training.presets import FINE_TUNING_RATES

FEWEST_STEPS = 400
# The data is compared by its contents, and the rest of these don't change what a step computes.
MAY_CHANGE = {
    *("out", "train", "valid", "columns", "encoding", "corpus", "preset", "config", "init_from"),
    *("steps", "epochs", "max_steps", "valid_every", "patience", "time_limit"),
    *("save_every", "keep_latest", "keep_best", "log_every", "profile"),
    *("precision", "devices", "accumulate", "remat", "shard_optimizer"),
    *("coordinator", "hosts", "host_id", "peer_timeout"),
}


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


@dataclass(frozen=True)
class Identities:
    """Checksums of what a run is made from."""

    training_data: list[str]
    validation_data: str | None
    tokenizer: str = ""


@dataclass(frozen=True)
class RunRecord:
    """The `training` part of `config.json`."""

    settings: dict[str, Any]
    plan: Plan
    identities: Identities


def make_plan(config: TrainConfig, data: Prepared, family: str) -> Plan:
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
        learning_rate=config.learning_rate or FINE_TUNING_RATES[family],
        valid_every=config.valid_every or min(math.ceil(steps / 5), 2000),
        precision=chosen_precision(config.precision),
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


def recorded_settings(config: TrainConfig) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode({f.name: getattr(config, f.name) for f in fields(config)}))


def check_same_run(config: TrainConfig, identities: Identities, record: RunRecord) -> None:
    differences = [
        f"the {name.replace('_', ' ')} has changed"
        for name, identity in vars(identities).items()
        if identity != getattr(record.identities, name)
    ]
    now = recorded_settings(config)
    differences += [
        f"{flag(name)} was {before!r} and is now {now[name]!r}"
        for name, before in record.settings.items()
        if name in now and name not in MAY_CHANGE and before != now[name]
    ]
    if differences:
        raise TransformerError(
            f"{config.out} holds a different run: {'; '.join(differences)}. "
            "Repeat its settings (they are in its config.json), or choose another --out."
        )


def continued_plan(config: TrainConfig, plan: Plan, step: int) -> tuple[Plan, list[str]]:
    """The stored plan with the changes that are allowed, and what to tell the user about them."""
    notes = []
    steps = config.steps or plan.steps
    if steps < plan.steps:
        raise TransformerError(f"{config.out} is a run of {plan.steps} steps. --steps can extend it, but not cut it.")
    if steps > plan.steps:
        old, new = (rate_factor(config.schedule, step + 1, plan.warmup_steps, total) for total in (plan.steps, steps))
        effect = "The schedule doesn't depend on the total, so it just goes on."
        if config.schedule == "linear":
            effect = f"The schedule now reaches zero later: the rate goes from {old:.1%} of its peak to {new:.1%}."
        notes.append(f"Extending the run from {plan.steps} to {steps} steps. {effect}")
    precision = plan.precision if config.precision == "auto" else config.precision
    if precision != plan.precision:
        notes.append(f"Changing the precision from {plan.precision} to {precision}.")
    return replace(plan, steps=steps, precision=precision, valid_every=config.valid_every or plan.valid_every), notes

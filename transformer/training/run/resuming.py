"""What is recorded of a run, and what may change when it is started again."""

from dataclasses import dataclass, fields, replace
from typing import Any

import msgspec

from transformer.errors import TransformerError
from transformer.settings import flag
from transformer.training.config import TrainConfig
from transformer.training.inputs import Inputs
from transformer.training.run.plan import Plan
from transformer.training.step.optimizer import rate_factor

OWN_OPTIMIZER = "the caller's own"
# The data is compared by its contents, and the rest of these don't change what a step computes.
MAY_CHANGE = {
    *("out", "train", "valid", "columns", "encoding", "corpus", "preset", "config", "init_from"),
    *("steps", "epochs", "max_steps", "valid_every", "patience", "time_limit"),
    *("save_every", "keep_latest", "keep_best", "log_every", "profile"),
    *("precision", "devices", "accumulate", "remat", "shard_optimizer"),
    *("coordinator", "hosts", "host_id", "peer_timeout"),
}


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


def recorded_settings(inputs: Inputs) -> dict[str, Any]:
    settings = {field.name: getattr(inputs.config, field.name) for field in fields(TrainConfig)}
    if inputs.own_optimizer:
        settings["optimizer"] = OWN_OPTIMIZER
    return msgspec.json.decode(msgspec.json.encode(settings))


def check_same_run(inputs: Inputs, identities: Identities, record: RunRecord) -> None:
    differences = [
        f"the {name.replace('_', ' ')} has changed"
        for name, identity in vars(identities).items()
        if identity != getattr(record.identities, name)
    ]
    now = recorded_settings(inputs)
    differences += [
        f"{flag(name)} was {before!r} and is now {now[name]!r}"
        for name, before in record.settings.items()
        if name in now and name not in MAY_CHANGE and before != now[name]
    ]
    if differences:
        raise TransformerError(
            f"{inputs.config.out} holds a different run: {'; '.join(differences)}. "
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

"""What is recorded of a run: the `training` part of its `config.json`."""

from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from transformer.data.cleaning.rules import Codes
from transformer.decoding.task import Task
from transformer.training.config import TrainConfig
from transformer.training.inputs import Inputs
from transformer.training.run.cleaning import cleaned_languages, excluded_identities
from transformer.training.run.mixing import is_mixed
from transformer.training.run.plan import Plan

OWN_OPTIMIZER = "the caller's own"


@dataclass(frozen=True)
class Identities:
    """Checksums of what a run is made from."""

    training_data: list[str]
    validation_data: str | None
    tokenizer: str = ""
    more_validation: list[str] = field(default_factory=list)  # The first set's own task, and all of the other sets.
    tasks: list[str] = field(default_factory=list)  # As given for each corpus, if any has one of its own.
    excluded: list[str] = field(default_factory=list)
    cleaned_as: list[Codes] = field(default_factory=list)  # With --clean, the languages named for each corpus.


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    plan: Plan
    identities: Identities
    # The defaults are those of release 0.1, which recorded neither.
    reading_rules: int = 1
    initial_weights: int | None = None  # The checksum of those that were fine-tuned.
    held_out: int | None = None  # The checksum of the pairs that --valid-split took.
    tasks: list[Task] = field(default_factory=list)  # As settled for each corpus, if any has one of its own.


def data_identities(inputs: Inputs) -> Identities:
    split = f"{inputs.config.valid_split} held out" if inputs.config.valid_split else None
    validation = inputs.validation.identity() if inputs.validation else split
    more = []
    for place, each in enumerate(inputs.valid_sets):
        if place or split:
            more.append(f"{each.name} {each.corpus.identity()} {each.task}")
        elif each.task:
            more.append(str(each.task))
    tasks = [f"{inputs.config.task} {corpus.task}" for corpus in inputs.corpora] if is_mixed(inputs.corpora) else []
    return Identities(
        [corpus.identity() for corpus in inputs.corpora],
        validation,
        more_validation=more,
        tasks=tasks,
        excluded=excluded_identities(inputs),
        cleaned_as=cleaned_languages(inputs),
    )


def recorded_settings(inputs: Inputs) -> dict[str, Any]:
    settings = {each.name: getattr(inputs.config, each.name) for each in fields(TrainConfig)}
    del settings["prepare_only"]  # It belongs to one start, and not to the run.
    settings["freeze"] = sorted(set(inputs.config.freeze))
    if inputs.own_optimizer:
        settings["optimizer"] = OWN_OPTIMIZER
    return msgspec.json.decode(msgspec.json.encode(settings))

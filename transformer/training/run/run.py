"""A run, and how its folder is made ready: for a first start, or for going on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.data.corpus import PairEncoder, sample_texts
from transformer.data.preparation import Prepared, ValidationSet, encode_validation, prepare, read_validation
from transformer.errors import TransformerError
from transformer.hosts import is_leader
from transformer.interop.families import FAMILIES, OWN
from transformer.kernels.hardware import Hardware
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.settings import flag
from transformer.storage.checkpoints import saved_steps
from transformer.storage.folder import StoredModel, Usage, is_model_folder, read_folder, write_folder
from transformer.terminal import note
from transformer.text.bpe import train_bpe
from transformer.training.config import TrainConfig
from transformer.training.inputs import Inputs
from transformer.training.presets import ARCHITECTURE
from transformer.training.run.plan import Plan, learnt_usage, make_plan
from transformer.training.run.resuming import (
    Identities,
    RunRecord,
    check_same_run,
    continued_plan,
    recorded_settings,
)

TOKENIZER_SETTINGS = ("vocab_size", "max_han_piece", "tokenizer_sample", "seed", "init_from")


@dataclass(frozen=True)
class Run:
    """All that stays the same from one step to the next."""

    config: TrainConfig
    folder: Path
    model: StoredModel  # Has weights only at the start of fine-tuning.
    plan: Plan
    data: Prepared
    validation: ValidationSet | None
    own_optimizer: Any


def open_run(inputs: Inputs, folder: Path, hardware: Hardware) -> Run:
    config, valid = inputs.config, inputs.validation
    identities = Identities([corpus.identity() for corpus in inputs.corpora], valid.identity() if valid else None)
    held_out, tally = read_validation(valid, inputs.corpora[0]) if valid else ([], None)
    model, record = _previous(folder)
    saved = saved_steps(folder)
    if saved and model and record:
        identities = replace(identities, tokenizer=model.tokenizer.identity())
        check_same_run(inputs, identities, record)
        # The record of an earlier release's run may not have every setting.
        _check_architecture(config, model.config, config.out)
        plan, notes = continued_plan(config, record.plan, saved[-1])
    else:
        model = _first_model(inputs, identities, model, record)
        identities = replace(identities, tokenizer=model.tokenizer.identity())
        plan, notes = None, []

    prefix = model.usage.options.get("prefix", "") if config.prefix is None else config.prefix
    encode = PairEncoder(model.tokenizer, prefix, config.max_length)
    data = prepare(folder / "data", inputs.corpora, identities.training_data, encode, held_out)
    validation = encode_validation(valid.name, held_out, tally, encode) if valid and tally else None
    if plan is None:
        plan = make_plan(config, data, FAMILIES[model.family], hardware)
        model = replace(model, usage=learnt_usage(data.store, prefix, model.usage if config.init_from else None))
    if is_leader():
        write_folder(folder, model, msgspec.to_builtins(RunRecord(recorded_settings(inputs), plan, identities)))
        note("\n".join([data.report, *([validation.report] if validation else []), *notes]))
    return Run(config, folder, model, plan, data, validation, inputs.own_optimizer)


def _previous(folder: Path) -> tuple[StoredModel | None, RunRecord | None]:
    model, training = read_folder(folder) if is_model_folder(folder) else (None, None)
    if training is None and saved_steps(folder):
        raise TransformerError(f"{folder}: holds weights, but no run to go on with. Choose another --out.")
    return model, None if training is None else msgspec.convert(training, RunRecord)


def _first_model(
    inputs: Inputs, identities: Identities, previous: StoredModel | None, record: RunRecord | None
) -> StoredModel:
    config = inputs.config
    if config.init_from:
        return _initial_model(config, config.init_from)
    if (
        previous
        and record
        and record.identities.training_data == identities.training_data
        and all(record.settings[name] == getattr(config, name) for name in TOKENIZER_SETTINGS)
    ):
        tokenizer = previous.tokenizer
    else:
        texts = sample_texts(inputs.corpora, config.tokenizer_sample, config.seed)
        tokenizer = train_bpe(texts, config.vocab_size or 0, config.max_han_piece)
    sizes: dict[str, Any] = {name: getattr(config, name) for name in ARCHITECTURE}
    head_width = sizes["width"] // sizes["heads"]
    model = ModelConfig(vocab_size=tokenizer.size, head_width=head_width, dropout=config.dropout, **sizes)
    return StoredModel(OWN.name, model, tokenizer, Usage(), params={})


def _initial_model(config: TrainConfig, name: str) -> StoredModel:
    model = read_model(name)
    _check_architecture(config, model.config, name)
    return replace(model, config=replace(model.config, dropout=config.dropout))


def _check_architecture(config: TrainConfig, model: ModelConfig, name: str) -> None:
    for setting in (*ARCHITECTURE, "vocab_size"):
        asked, fixed = getattr(config, setting), getattr(model, setting)
        if asked not in (None, fixed) and not (setting == "vocab_size" and asked > fixed):
            raise TransformerError(f"{flag(setting)} can't be {asked}: in {name} it is {fixed}.")

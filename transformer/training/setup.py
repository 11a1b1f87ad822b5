"""Makes a run's folder ready for the loop: for a first start, or for going on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.data.corpus import PairEncoder, sample_texts
from transformer.errors import TransformerError
from transformer.hosts import is_leader
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.settings import flag
from transformer.storage.checkpoints import saved_steps
from transformer.storage.folder import StoredModel, Usage, is_model_folder, read_folder, write_folder
from transformer.terminal import note
from transformer.text.bpe import train_bpe
from transformer.training.config import TrainConfig
from transformer.training.plan import (
    Identities,
    Plan,
    RunRecord,
    check_same_run,
    continued_plan,
    learnt_usage,
    make_plan,
    recorded_settings,
)
from transformer.training.preparation import (
    Prepared,
    ValidationSet,
    encode_validation,
    prepare,
    read_validation,
)
from transformer.training.presets import ARCHITECTURE

TOKENIZER_SETTINGS = ("vocab_size", "max_han_piece", "tokenizer_sample", "seed", "init_from")


@dataclass(frozen=True)
class Run:
    config: TrainConfig
    folder: Path
    model: StoredModel  # Has weights only at the start of fine-tuning.
    plan: Plan
    data: Prepared
    validation: ValidationSet | None


def set_up(config: TrainConfig, folder: Path) -> Run:
    valid = config.validation
    identities = Identities([corpus.identity() for corpus in config.corpora], valid.identity() if valid else None)
    held_out, tally = read_validation(valid, config.corpora[0]) if valid else ([], None)
    model, record = _previous(folder)
    saved = saved_steps(folder)
    if saved and model and record:
        identities = replace(identities, tokenizer=model.tokenizer.identity())
        check_same_run(config, identities, record)
        plan, notes = continued_plan(config, record.plan, saved[-1])
    else:
        model = _first_model(config, identities, model, record)
        identities = replace(identities, tokenizer=model.tokenizer.identity())
        plan, notes = None, []

    prefix = model.usage.options.get("prefix", "") if config.prefix is None else config.prefix
    encode = PairEncoder(model.tokenizer, prefix, config.max_length)
    data = prepare(folder / "data", config.corpora, identities.training_data, encode, held_out)
    validation = encode_validation(valid.name, held_out, tally, encode) if valid and tally else None
    if plan is None:
        plan = make_plan(config, data, model.family)
        model = replace(model, usage=learnt_usage(data.store, prefix, model.usage if config.init_from else None))
    if is_leader():
        write_folder(folder, model, msgspec.to_builtins(RunRecord(recorded_settings(config), plan, identities)))
        note("\n".join([data.report, *([validation.report] if validation else []), *notes]))
    return Run(config, folder, model, plan, data, validation)


def _previous(folder: Path) -> tuple[StoredModel | None, RunRecord | None]:
    model, training = read_folder(folder) if is_model_folder(folder) else (None, None)
    if training is None and saved_steps(folder):
        raise TransformerError(f"{folder}: holds weights, but no run to go on with. Choose another --out.")
    return model, None if training is None else msgspec.convert(training, RunRecord)


def _first_model(
    config: TrainConfig, identities: Identities, previous: StoredModel | None, record: RunRecord | None
) -> StoredModel:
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
        texts = sample_texts(config.corpora, config.tokenizer_sample, config.seed)
        tokenizer = train_bpe(texts, config.vocab_size or 0, config.max_han_piece)
    sizes: dict[str, Any] = {name: getattr(config, name) for name in ARCHITECTURE}
    head_width = sizes["width"] // sizes["heads"]
    model = ModelConfig(vocab_size=tokenizer.size, head_width=head_width, dropout=config.dropout, **sizes)
    return StoredModel("transformer", model, tokenizer, Usage(), params={})


def _initial_model(config: TrainConfig, name: str) -> StoredModel:
    model = read_model(name)
    for setting in (*ARCHITECTURE, "vocab_size"):
        asked, fixed = getattr(config, setting), getattr(model.config, setting)
        if asked not in (None, fixed) and not (setting == "vocab_size" and asked > fixed):
            raise TransformerError(f"{flag(setting)} can't be {asked}: in {name} it is {fixed}.")
    return replace(model, config=replace(model.config, dropout=config.dropout))

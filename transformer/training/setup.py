"""Sets a run up."""

import contextlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import msgspec

from transformer.data.corpus import Pair
from transformer.data.prepare import PairEncoder, PreparedData, Selection, hold_out, prepare, source_key
from transformer.decoding.options import check_lengths, max_tokens
from transformer.decoding.tasks import stored_task
from transformer.errors import TransformerError
from transformer.formats.detect import READING_RULES
from transformer.interop.families import FAMILIES
from transformer.kernels.backend import XlaBackend
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.kernels.selection import training_backend
from transformer.parallel import hosts
from transformer.parallel.devices import Devices, configure, local_devices
from transformer.parallel.hosts import is_main_host
from transformer.storage.checkpoints import saved_steps, with_statistics
from transformer.storage.folder import StoredModel, is_model_folder, read_folder, write_folder
from transformer.storage.params import checksum
from transformer.terminal import note
from transformer.training import record as ownership
from transformer.training.config import TrainConfig, chosen_settings
from transformer.training.initial_model import (
    check_architecture,
    extended,
    first_model,
    fit_generation_config,
    unknown_advice,
)
from transformer.training.lora import Trainable, partition_shapes
from transformer.training.optimizer import OptimizerSettings
from transformer.training.plan import Plan, advice, make_plan
from transformer.training.record import (
    Fingerprints,
    RunRecord,
    data_fingerprints,
    held_out_checksum,
    read_held_out,
    recorded_settings,
    screen_for,
    write_held_out,
)
from transformer.training.resume import check_same_run, continued, with_its_own_defaults
from transformer.training.spec import Inputs
from transformer.training.step import StepSettings, TokenDropout
from transformer.training.tasks import (
    check_direction,
    check_same_languages,
    described,
    described_mix,
    has_corpus_tasks,
    main_corpus,
)
from transformer.training.validation import ValidationSet, of_the_trained_tasks, read_validation, validation_set

TOKENIZER_SETTINGS = (
    "vocab_size",
    "max_han_piece",
    "tokenizer_sample",
    "max_length",
    "seed",
    "init_from",
    "valid_split",
    "extend_vocabulary",
)


# A run, and how its folder is made ready: for a first start, or for going on.


@dataclass(frozen=True)
class Run:
    """All that stays the same from one step to the next."""

    config: TrainConfig
    folder: Path
    model: StoredModel  # Has weights only at the start of fine-tuning.
    plan: Plan
    data: PreparedData
    validations: list[ValidationSet]
    custom_optimizer: Any
    trainable: Trainable

    @property
    def validation(self) -> ValidationSet | None:
        """The set that chooses the best checkpoint."""
        return self.validations[0] if self.validations else None


def open_run(inputs: Inputs, folder: Path, hardware: Hardware) -> Run:
    return _open(inputs, folder, hardware, written=folder)


@contextlib.contextmanager
def draft_run(inputs: Inputs, hardware: Hardware) -> Iterator[Run]:
    """The run that `train` would start or go on with. Its folder is only read, and its data lasts until the exit."""
    folder = Path(inputs.config.out).expanduser()
    ownership.check_usable(folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        ownership.claim(scratch, ownership.PREPARED_DATA)
        (scratch / "data").mkdir()
        # Copies, since data that proves stale is written over.
        for file in ownership.PREPARED_DATA:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                shutil.copyfile(folder / file, scratch / file)
        yield _open(inputs, folder, hardware, written=scratch)


def _open(inputs: Inputs, folder: Path, hardware: Hardware, written: Path) -> Run:
    """What is already in `folder` is read. All that is made goes to `written`."""
    identities = data_fingerprints(inputs)
    earlier_model, earlier = _previous(folder)
    resumed = earlier if saved_steps(folder) else None
    inputs = with_its_own_defaults(inputs, resumed) if resumed else inputs
    config = inputs.config
    if resumed and earlier_model:
        identities = replace(identities, tokenizer=earlier_model.tokenizer.identity())
        identities = replace(identities, cleaned_as=resumed.identities.cleaned_as)  # The run remembers its languages.
        check_same_run(inputs, identities, resumed, folder)
        check_same_languages(config, earlier_model, resumed.settings)
        # The record of an earlier release's run may not have every setting.
        check_architecture(config, earlier_model.config, config.out)
        record, notes = continued(inputs, identities, resumed, saved_steps(folder)[-1])

    rules = resumed.reading_rules if resumed else READING_RULES
    chosen = read_held_out(folder, earlier.held_out) if earlier and _same_split(identities, rules, earlier) else []
    selection, held_out = _select(inputs, identities, rules, chosen)
    texts = read_validation(inputs, rules, held_out, folder)
    if resumed and earlier_model:
        model, tasks = earlier_model, resumed.tasks or [stored_task(earlier_model)] * len(inputs.corpora)
    else:
        prepared = earlier_model if _same_vocabulary(config, identities, earlier) else None
        model, tasks = first_model(config, selection, prepared, earlier.initial_weights if earlier else None)
        initial_weights = checksum(model.params) if config.init_from else None
        if config.extend_vocabulary:
            same_start = earlier is not None and earlier.initial_weights == initial_weights
            model = extended(model, config, selection, tasks, prepared if same_start else None)
    trainable = Trainable(config.lora_rank, config.freeze, model.generation_config.added_rows)
    if trainable.freeze:
        partition_shapes(trainable, model.config)  # So that a wrong name is refused before the corpus is tokenised.

    task, mix = stored_task(model), tasks if has_corpus_tasks(inputs.corpora) else []
    for corpus, each in zip(inputs.corpora, tasks, strict=True):
        check_direction(corpus, rules, each, model)
    corpus_stats = model.generation_config.source_habits if rules > 1 else None
    normalize = model.tokenizer.normalizer(corpus_stats) if corpus_stats else str
    asked_length = chosen_settings(config).get("max_length")
    check_lengths(model.config, max_length=asked_length, max_source_length=config.max_source_length)
    encode = PairEncoder(
        task.tokenizer(model), normalize, task.prefix, min(config.max_length, max_tokens(model.config))
    )
    validations = [validation_set(text, model, encode, config) for text in texts]
    if is_main_host():
        ownership.claim(written, ownership.PREPARED_DATA)
    how = f"{rules} {identities.validation_data} {zlib.crc32(msgspec.json.encode(corpus_stats))}"
    how = " ".join([how, *described(task), *identities.more_validation])
    if mix:
        how += f" {mix} {held_out_checksum(held_out)}"
    if selection.screen:
        how += f" {identities.excluded} {identities.cleaned_as}"
    encoders = [replace(encode, tokenizer=each.tokenizer(model), prefix=each.prefix) for each in tasks]
    unseen = of_the_trained_tasks(texts, model, mix)
    data = prepare(written / "data", selection, identities.training_data, encoders, unseen, how)
    data = replace(data, report=data.report.replace(str(written), str(folder)))

    if resumed:
        model = with_statistics(model, written)
    else:
        plan = make_plan(config, data, FAMILIES[model.family], hardware)
        identities = replace(identities, tokenizer=model.tokenizer.identity())
        record = RunRecord(recorded_settings(inputs), plan, identities, rules, initial_weights, tasks=mix)
        generation_config, notes = fit_generation_config(config, data.store, model)
        model, notes = (
            replace(model, generation_config=generation_config),
            notes + advice(config, plan, model.config, data.store),
        )
        notes += unknown_advice(config, model.tokenizer, data.store)
    if config.max_source_length:
        model = replace(
            model, generation_config=replace(model.generation_config, max_source_length=config.max_source_length)
        )
    if is_main_host():
        _write(written, model, record, held_out, trainable.has_frozen_params)
        told = described_mix(inputs.corpora, mix, model) if mix else described(task)
        note("\n".join([*told, data.report, *(each.report for each in validations), *notes]))
    return Run(config, folder, model, record.plan, data, validations, inputs.custom_optimizer, trainable)


def _previous(folder: Path) -> tuple[StoredModel | None, RunRecord | None]:
    model, training = read_folder(folder) if is_model_folder(folder) else (None, None)
    if training is None and saved_steps(folder):
        raise TransformerError(f"{folder}: holds weights, but no run to go on with. Choose another --out.")
    return model, None if training is None else msgspec.convert(training, RunRecord)


def _select(inputs: Inputs, identities: Fingerprints, rules: int, chosen: list[Pair]) -> tuple[Selection, list[Pair]]:
    """What to train on, and the pairs that are held out. `chosen` are those that an earlier start held out."""
    selection = Selection(inputs.corpora, rules, screen=screen_for(inputs, identities.cleaned_as))
    if inputs.config.valid_split and not chosen:
        # A validation set has one task. Its sources are still kept out of every corpus.
        main = tuple(corpus for corpus in inputs.corpora if corpus.task == main_corpus(inputs.corpora).task)
        chosen = hold_out(replace(selection, corpora=main), inputs.config.valid_split)
    return replace(selection, held_out=frozenset(source_key(source) for source, _ in chosen)), chosen


def _same_split(identities: Fingerprints, rules: int, earlier: RunRecord) -> bool:
    before = replace(earlier.identities, tokenizer=identities.tokenizer)
    return (earlier.reading_rules, before) == (rules, identities)


def _same_vocabulary(config: TrainConfig, identities: Fingerprints, earlier: RunRecord | None) -> bool:
    return (
        earlier is not None
        and (earlier.reading_rules, earlier.identities.training_data) == (READING_RULES, identities.training_data)
        and (earlier.identities.tasks, earlier.settings.get("tokenizer")) == (identities.tasks, config.tokenizer)
        and (earlier.identities.excluded, earlier.identities.cleaned_as) == (identities.excluded, identities.cleaned_as)
        and all(earlier.settings.get(name, False) == getattr(config, name) for name in TOKENIZER_SETTINGS)
    )


def _write(folder: Path, model: StoredModel, record: RunRecord, held_out: list[Pair], has_frozen_params: bool) -> None:
    if held_out:
        write_held_out(folder, held_out)
        record = replace(record, held_out=held_out_checksum(held_out))
    ownership.claim(folder, ownership.MODEL_AND_LOGS)
    write_folder(folder, model, msgspec.to_builtins(record), has_frozen_params)


# What a run asks of its training step.


def step_settings(run: Run, devices: Devices) -> StepSettings:
    config, plan = run.config, run.plan
    local = tuple(device for device in devices if device.process_index == jax.process_index())
    return StepSettings(
        run.model.config,
        check_same_backend(training_backend(plan.precision, hardware_of(local[0]), run.model.config, local)),
        OptimizerSettings(
            config.optimizer, plan.learning_rate, config.muon_rate, config.weight_decay, run.custom_optimizer
        ),
        config.label_smoothing,
        config.clip_norm,
        config.remat,
        config.shard_optimizer,
        FAMILIES[run.model.family].frozen_rows(run.model.config),
        run.trainable,
        FAMILIES[run.model.family].fine_tuning_rate if run.trainable.added_rows and not run.custom_optimizer else None,
        TokenDropout(config.source_dropout, config.target_dropout),
    )


def check_same_backend(backend: XlaBackend) -> XlaBackend:
    """Accelerators' hosts compile together, and would wait for ever for one that has another program."""
    chosen = sorted(set(hosts.from_all_hosts(f"{backend.precision} with {backend.description}")))
    if len(chosen) > 1 and not backend.hardware.is_cpu:
        raise TransformerError(
            f"The hosts' checks chose differently: {', and '.join(chosen)}. Give them the same software, or the "
            "same choice with TRANSFORMER_KERNELS=off or --precision float32."
        )
    return backend


# The devices that a run trains on, which each start settles anew.


def all_devices(config: TrainConfig) -> Devices:
    configure(config.devices, exactly=config.coordinator is not None)
    if config.coordinator:
        hosts.join(config.coordinator, config.hosts, config.host_id, config.peer_timeout)
    local = local_devices(config.devices)
    if jax.process_count() == 1:
        return local
    if len(local) < jax.local_device_count():
        raise TransformerError("With several hosts, each uses all its devices. Leave out --devices.")
    hosts.drop_unshared_cache()
    return tuple(jax.devices())


def described_devices(devices: Devices) -> str:
    found, count = hosts.devices_found(), jax.process_count()
    divided = f", {len(devices) // count} in each of {count} processes" if count > 1 else ""
    return f"Devices: {found} found, {len(devices)} used{divided}."

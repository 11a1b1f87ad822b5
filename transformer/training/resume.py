"""What may change when a run is started again."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.data.corpus import AnyCorpus, Corpus
from transformer.decoding.tasks import LANGUAGES
from transformer.errors import TransformerError
from transformer.loading import read_model
from transformer.settings import flag
from transformer.storage.checkpoints import DamagedCheckpoint, read_record, saved_steps
from transformer.storage.params import checksum
from transformer.training.config import (
    FORMER_TINY,
    TOKENIZER_TRAINING,
    TrainConfig,
    chosen_settings,
    with_other_tiny_defaults,
)
from transformer.training.initial_model import read_vocabulary
from transformer.training.optimizer import schedule_factor
from transformer.training.plan import total_steps
from transformer.training.record import Fingerprints, Progress, RunRecord, recorded_settings
from transformer.training.spec import Inputs

LENGTH = ("steps", "epochs", "max_steps")
# The data and the named models are compared by their contents. The rest don't change what a step computes.
MAY_CHANGE = {
    *("out", "train", "valid", "columns", "encoding", "corpus", "preset", "config", "init_from", "tokenizer"),
    "exclude",
    *(*LENGTH, "valid_every", "patience", "time_limit", "max_source_length"),
    *("save_every", "keep_latest", "keep_best", "log_every", "profile"),
    *("precision", "devices", "accumulate", "remat", "shard_optimizer"),
    *LANGUAGES,  # They are compared by their meaning.
    *("coordinator", "hosts", "host_id", "peer_timeout"),
}
# These may change only while there is no score that later ones must be compared with.
SCORING = {"bleu_lines", "bleu_tokenize", "best_by"}
# What a run did if its release had no such setting to record.
UNRECORDED: dict[str, Any] = {
    "lora_rank": None,
    "freeze": [],
    "extend_vocabulary": False,
    "tokenizer": None,
    "clean": False,
    "source_dropout": 0.0,
    "target_dropout": 0.0,
}


def with_its_own_defaults(inputs: Inputs, record: RunRecord) -> Inputs:
    """A run keeps the defaults that it began with, so that its own command still goes on with it."""
    before = UNRECORDED | record.settings
    kept = {name: value for name, value in FORMER_TINY.items() if before[name] == value}
    return replace(inputs, config=with_other_tiny_defaults(inputs.config, kept))


def check_same_run(inputs: Inputs, identities: Fingerprints, record: RunRecord, folder: Path) -> None:
    same = {
        "training data": _same_training_data(inputs, identities, record),
        "validation data": identities.validation_data == record.identities.validation_data
        or _same_pairs(inputs.validation, record.settings, record.identities.validation_data, record.reading_rules),
        "list of validation sets": identities.more_validation == record.identities.more_validation,
        "text of --exclude": identities.excluded == record.identities.excluded,
        "tokenizer": identities.tokenizer == record.identities.tokenizer,
    }
    differences = [f"the {name} has changed" for name, is_same in same.items() if not is_same]
    now, free = recorded_settings(inputs), MAY_CHANGE | (set() if _has_scores(folder) else SCORING)
    before = record.settings | {name: record.settings.get(name, value) for name, value in UNRECORDED.items()}
    if before["tokenizer"]:
        for name in filter(chosen_settings(inputs.config).get, TOKENIZER_TRAINING):
            differences.append(f"{flag(name)} can't go with the --tokenizer that it began with")
        free |= set(TOKENIZER_TRAINING)
    changed = [name for name in before if name in now and name not in free]
    if not _same_borrowed_vocabulary(inputs.config.tokenizer, before["tokenizer"], record):
        changed.insert(0, "tokenizer")
    if not _same_initial_model(inputs.config.init_from, record):
        changed.insert(0, "init_from")
    differences += [
        f"{flag(name)} was {before[name]!r} and is now {now[name]!r}" for name in changed if before[name] != now[name]
    ]
    if differences:
        moved = (
            " Its --init-from needn't still exist." if "init_from" in changed and record.settings["init_from"] else ""
        )
        raise TransformerError(
            f"{inputs.config.out} holds a different run: {'; '.join(differences)}. "
            f"Repeat its settings (they are in its config.json), or choose another --out.{moved}"
        )


def continued(inputs: Inputs, identities: Fingerprints, record: RunRecord, step: int) -> tuple[RunRecord, list[str]]:
    """The record with the changes that are allowed, and what to tell the user about them."""
    config, plan, notes = inputs.config, record.plan, []
    steps, setting = _new_total(config, record, step)
    if steps < plan.steps:
        raise TransformerError(
            f"{config.out} is a run of {plan.steps} steps ({plan.steps / plan.steps_in_epoch:.1f} epochs). "
            f"{flag(setting)} can extend it, but not cut it."
        )
    if steps > plan.steps:
        old, new = (
            schedule_factor(config.schedule, step + 1, plan.warmup_steps, total) for total in (plan.steps, steps)
        )
        effect = "The schedule doesn't depend on the total, so it just goes on."
        if config.schedule == "linear":
            effect = f"The schedule now reaches zero later: the rate goes from {old:.1%} of its peak to {new:.1%}."
        notes.append(f"Extending the run from {plan.steps} to {steps} steps. {effect}")
    precision = plan.precision if config.precision == "auto" else config.precision
    if precision != plan.precision:
        notes.append(f"Changing the precision from {plan.precision} to {precision}.")

    # The record holds the values that were used.
    unused = [name for name in LENGTH if steps == plan.steps or (config.steps and name != "steps")]
    settings = recorded_settings(inputs) | {name: record.settings[name] for name in unused}
    settings |= {name: record.settings.get(name) for name in LANGUAGES}
    settings["init_from"] = config.init_from or record.settings["init_from"]
    settings["tokenizer"] = record.settings.get("tokenizer")
    plan = replace(plan, steps=steps, precision=precision, valid_every=config.valid_every or plan.valid_every)
    return replace(record, settings=settings, plan=plan, identities=identities), notes


def _has_scores(folder: Path) -> bool:
    for step in saved_steps(folder):
        with contextlib.suppress(DamagedCheckpoint):
            progress = msgspec.convert(read_record(folder, step)["progress"], Progress)
            if progress.scores or (progress.fine_tunes and progress.at_start):
                return True
    return False


def _new_total(config: TrainConfig, record: RunRecord, step: int) -> tuple[int, str]:
    """The steps that are now asked for, and the setting that asks for them."""
    if config.steps:
        return config.steps, "steps"
    chosen, plan = chosen_settings(config), record.plan
    # Release 0.1 took a file's steps over --epochs, and its command must see the run that it began to its end.
    extends_it = step == plan.steps < total_steps(config, plan.steps_in_epoch)
    had_steps = record.settings["steps"] and (record.reading_rules > 1 or extends_it)
    for name in ("epochs", "max_steps"):
        if name in chosen and (chosen[name] != record.settings[name] or had_steps):
            return total_steps(config, plan.steps_in_epoch), name
    return plan.steps, "steps"


def _same_training_data(inputs: Inputs, identities: Fingerprints, record: RunRecord) -> bool:
    before = record.identities.training_data
    tables = record.settings["corpus"] or [{}]
    if not len(inputs.corpora) == len(before) == len(tables):
        return False
    return all(
        now == then or _same_pairs(corpus, record.settings | _given(table), then, record.reading_rules)
        for corpus, table, now, then in zip(inputs.corpora, tables, identities.training_data, before, strict=True)
    )


def _given(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value}


def _same_pairs(corpus: AnyCorpus | None, settings: dict[str, Any], identity: str | None, rules: int) -> bool:
    """Whether these are the recorded files, and a new --encoding or --columns reads them as the old ones did."""
    if not isinstance(corpus, Corpus):
        return False
    before = msgspec.structs.replace(corpus, columns=settings["columns"], encoding=settings["encoding"])
    both = itertools.zip_longest(*(filter(any, each.read(rules).rows) for each in (before, corpus)))
    return before.identity() == identity and all(old == new for old, new in both)


def _same_borrowed_vocabulary(name: str | None, before: str | None, record: RunRecord) -> bool:
    """The run has its own copy, so the model is read again only under a new name."""
    if name in (None, before) or (before and Path(name).expanduser().resolve() == Path(before).expanduser().resolve()):
        return True
    return read_vocabulary(name).tokenizer.identity() == record.identities.tokenizer


def _same_initial_model(name: str | None, record: RunRecord) -> bool:
    """It is read again only under a new name, since the run no longer needs it."""
    before = record.settings["init_from"]
    if name in (None, before):
        return True
    if before is None:
        return False
    if Path(name).expanduser().resolve() == Path(before).expanduser().resolve():
        return True
    return record.initial_weights is not None and checksum(read_model(name).params) == record.initial_weights

"""Compares a run's stored settings with those of a new start, and applies the changes that are allowed."""

import contextlib
import itertools
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.data.batching import rows_in_epoch
from transformer.data.corpus import AnyCorpus, Corpus, Pair
from transformer.data.prepare import PreparedData
from transformer.decoding.tasks import LANGUAGES
from transformer.errors import TransformerError
from transformer.loading import open_model
from transformer.settings import flag
from transformer.storage.checkpoints import DamagedCheckpoint, read_record, saved_steps
from transformer.storage.params import checksum
from transformer.terminal import excerpts
from transformer.training.config import ARCHITECTURE, TOKENIZER_TRAINING, preset_values
from transformer.training.initial_model import check_architecture, read_tokenizer_model
from transformer.training.languages import check_same_languages
from transformer.training.optimizer import schedule_factor
from transformer.training.plan import total_steps
from transformer.training.record import (
    HELD_OUT,
    Fingerprints,
    Progress,
    RateChange,
    RunRecord,
    StoredRun,
    held_out_checksum,
)
from transformer.training.spec import CUSTOM_OPTIMIZER, LENGTH, PER_START, RunSpec

# Files and models are compared by their contents, and languages by their meaning.
COMPARED_OTHERWISE = (
    "train",
    "corpus",
    "valid",
    "columns",
    "encoding",
    "exclude",
    "init_from",
    "tokenizer",
    "task",
    *LANGUAGES,
)
# These don't change what a step computes.
MAY_CHANGE = (
    *(*PER_START, *LENGTH, "preset", "patience", "max_source_length"),
    *("valid_every", "save_every", "keep_latest", "keep_best", "log_every", "report_to"),
)
# These may change only while the run has no validation score that later scores must be compared with.
SCORING = ("bleu_lines", "bleu_tokenize", "best_by")


def check_urls_given(requested: RunSpec, spec: RunSpec, record: RunRecord) -> None:
    """Without its query, a URL would be refused by its server, or would name another file."""
    for name in record.secret_urls:
        if getattr(spec, name) != getattr(requested, name):
            raise TransformerError(
                f"To resume {spec.out}, give {_spelling(name)} again. A run doesn't store a URL's query or password."
            )


def check_same_held_out(spec: RunSpec, record: RunRecord, held_out: list[Pair]) -> None:
    if record.held_out is not None and spec.valid_split and held_out_checksum(held_out) != record.held_out:
        raise TransformerError(
            f"{spec.out} can't be resumed: its {HELD_OUT} is missing or was edited, and this release holds out other "
            f"pairs. Restore that file, or start a new run from this one with --init-from {spec.out}."
        )


def check_same_run(spec: RunSpec, fingerprints: Fingerprints, stored: StoredRun) -> None:
    record = stored.record
    if record.settings["optimizer"] == CUSTOM_OPTIMIZER and not spec.custom_optimizer:
        raise TransformerError(
            f"{spec.out} was started with an optimizer of your own. Resume it from Python, with the same optimizer=."
        )
    if record.has_custom_loss != bool(spec.custom_loss):
        advice = "from Python, with the same loss=" if record.has_custom_loss else "without loss="
        raise TransformerError(f"{spec.out} was started with another loss. Resume it {advice}.")
    if spec.optimizer != "muon" and spec.muon_rate != record.settings["muon_rate"] and not spec.override("preset"):
        raise TransformerError(f"{spec.out} doesn't use Muon, so another --muon-rate would not be used.")
    inputs, settings = _changed_inputs(spec, fingerprints, stored), _changed_settings(spec, record)
    if inputs or settings:
        remedies = ["give it the data that it began with"] * bool(inputs) + ["leave out what differs"] * bool(settings)
        raise TransformerError(
            f"{spec.out} holds a different run: {'; '.join(inputs + settings)}. "
            f"To resume it, {' and '.join(remedies)}. To start a new run, choose another --out."
        )
    check_same_languages(spec, stored.model, record.settings)
    check_architecture(spec, stored.model.config, spec.out)


def update_record(spec: RunSpec, fingerprints: Fingerprints, record: RunRecord) -> tuple[RunRecord, list[str]]:
    """Apply the changes that are allowed. Also returns messages about them."""
    plan, notes = record.plan, []
    steps, setting = _new_total(spec, record)
    if steps < plan.steps:
        raise TransformerError(
            f"{spec.out} is a run of {plan.steps} steps ({plan.steps / plan.steps_in_epoch:.1f} epochs). "
            f"{flag(setting)} can extend it, but not cut it."
        )
    if steps > plan.steps:
        effect = "The schedule doesn't depend on the total, so it is unchanged."
        if spec.schedule == "linear":
            step = saved_steps(spec.folder)[-1] + 1
            old, new = (schedule_factor(spec.schedule, step, plan.warmup_steps, total) for total in (plan.steps, steps))
            effect = f"The learning rate now reaches zero later, so it goes from {old:.1%} of its peak to {new:.1%}."
        notes.append(f"Extending the run from {plan.steps} to {steps} steps. {effect}")
    precision = plan.precision if spec.precision == "auto" else spec.precision
    if precision != plan.precision:
        notes.append(f"Changing the precision from {plan.precision} to {precision}.")
    changes = _rate_changes(spec, record)
    for change in changes:
        if change.step == steps:
            raise TransformerError(
                f"{spec.out} has finished, so another {flag(change.setting)} would not be used. Extend it with --steps."
            )
        notes.append(
            f"Changing {flag(change.setting)} from {change.before:g} to {change.after:g}, after step {change.step}."
        )
    if spec.optimizer == "muon" and [change.setting for change in changes] == ["learning_rate"]:
        notes.append(f"The layers' matrices follow --muon-rate, which stays {spec.muon_rate:g}.")
    record = replace(record, rate_changes=(*record.rate_changes, *changes))
    plan = replace(plan, learning_rate=spec.override("learning_rate") or plan.learning_rate)

    # The record keeps the values that really took effect.
    unused = [name for name in LENGTH if steps == plan.steps or (spec.steps and name != "steps")]
    settings = spec.to_json() | {name: record.settings[name] for name in (*unused, *LANGUAGES, "tokenizer")}
    settings["init_from"] = spec.init_from or record.settings["init_from"]
    plan = replace(plan, steps=steps, precision=precision, valid_every=spec.valid_every or plan.valid_every)
    return replace(record, settings=settings, plan=plan, identities=fingerprints, secret_urls=spec.secret_urls), notes


def describe_inherited(requested: RunSpec, spec: RunSpec) -> list[str]:
    """Name the settings that the user once chose and has now left out. The preset's own values need no mention."""
    values = preset_values(spec.preset or "tiny", fine_tuning=bool(spec.init_from), pre_training=spec.pre_trains)
    defaults, shown = RunSpec(**values, preset="tiny", objective=spec.objective).with_tasks(spec.corpus_tasks[:1]), []
    for name, value in spec.to_json().items():
        if value is False or getattr(spec, name) in (getattr(requested, name), getattr(defaults, name)):
            continue
        words = value if isinstance(value, list) else [value]
        is_plain = not any(isinstance(word, dict) or word is True for word in words)
        shown.append(f"{_spelling(name)} {shlex.join(map(str, words))}" if is_plain else _spelling(name))
    return [f"Resuming with the run's own settings: {excerpts(shown)}."] if shown else []


def check_same_tokens(spec: RunSpec, record: RunRecord, data: PreparedData) -> str:
    """Check data that had to be prepared again. Returns a message for the user."""
    if record.data_checksums is None:
        # Without checksums, the number of rows that the data packs into is the only evidence.
        rows = rows_in_epoch(data.store, data.corpus_weights, record.plan.row_shape)
        is_same = rows == round(record.plan.steps_in_epoch * record.plan.rows)
        outcome = "It has the same size as before, but the run stored no checksum to compare it with."
    else:
        is_same, outcome = data.checksums == record.data_checksums, "It is the same as before."
    if not is_same:
        raise TransformerError(
            f"{spec.out} can't be resumed: its data/ folder is missing or damaged, and this release reads the training "
            f"files differently. Restore data/, or start a new run from this one with --init-from {spec.out}."
        )
    return f"The run's data/ folder was missing or damaged, and has been prepared again. {outcome}"


def _rate_changes(spec: RunSpec, record: RunRecord) -> list[RateChange]:
    """The optimizers' state doesn't depend on their learning rates, so the user may set new ones."""
    before = {"learning_rate": record.plan.learning_rate}
    before |= {"muon_rate": record.settings["muon_rate"]} if spec.optimizer == "muon" else {}
    changed = [name for name in before if spec.override(name) not in (None, before[name])]
    return [RateChange(saved_steps(spec.folder)[-1], name, before[name], getattr(spec, name)) for name in changed]


def _spelling(name: str) -> str:
    return "the [[corpus]] tables" if name == "corpus" else flag(name)


def _changed_inputs(spec: RunSpec, now: Fingerprints, stored: StoredRun) -> list[str]:
    settings, before = stored.record.settings, stored.record.identities
    is_same = {
        "training data": _same_training_data(spec, now, stored.record),
        "validation data": now.validation_data == before.validation_data
        or _same_pairs(spec.first_valid_corpus, settings, before.validation_data),
        "list of validation sets": now.more_validation == before.more_validation,
        "text of --exclude": now.excluded == before.excluded,
        "tokenizer": stored.model.tokenizer.identity() == before.tokenizer,
    }
    return [f"the {name} has changed" for name, same in is_same.items() if not same]


def _changed_settings(spec: RunSpec, record: RunRecord) -> list[str]:
    before, now = record.settings, spec.to_json()
    ignored = {*COMPARED_OTHERWISE, *MAY_CHANGE, *(() if _has_scores(spec.folder) else SCORING)}
    ignored |= {name for name in ARCHITECTURE if before[name] is None}  # These are compared with the model itself.
    ignored |= set(TOKENIZER_TRAINING) if before["tokenizer"] else set()
    # The plan holds the values of those that were left to their defaults.
    ignored |= {name for name in ("learning_rate", "warmup_steps") if now[name] == getattr(record.plan, name)}
    ignored |= {change.setting for change in _rate_changes(spec, record)}
    changed = [name for name in now if name not in ignored and before[name] != now[name]]
    if changed and now["preset"] != before["preset"]:
        changed = ["preset", *(name for name in changed if name in spec.overrides)]
    if spec.task and (other := set(record.corpus_tasks) - {spec.task}):
        before = before | {"task": min(other)}
        changed.insert(0, "task")
    if not _is_the_runs_tokenizer(spec.tokenizer, before["tokenizer"], record):
        changed.insert(0, "tokenizer")
    if not _same_initial_model(spec, before["init_from"], record):
        changed.insert(0, "init_from")
    return [f"{flag(name)} was {before[name]!r} and is now {now[name]!r}" for name in changed]


def _has_scores(folder: Path) -> bool:
    for step in saved_steps(folder):
        with contextlib.suppress(DamagedCheckpoint):
            progress = msgspec.convert(read_record(folder, step)["progress"], Progress)
            if progress.scores or (progress.fine_tunes and progress.at_start):
                return True
    return False


def _new_total(spec: RunSpec, record: RunRecord) -> tuple[int, str]:
    """The number of steps that is now asked for, and the setting that asks for it."""
    if spec.steps:
        return spec.steps, "steps"
    for name in ("epochs", "max_steps"):
        if name in spec.overrides and (getattr(spec, name) != record.settings[name] or record.settings["steps"]):
            return total_steps(spec, record.plan.steps_in_epoch), name
    return record.plan.steps, "steps"


def _same_training_data(spec: RunSpec, fingerprints: Fingerprints, record: RunRecord) -> bool:
    before, tables = record.identities.training_data, record.settings["corpus"] or [{}]
    if not len(spec.corpora) == len(before) == len(tables):
        return False
    return all(
        now == then or _same_pairs(corpus, record.settings | {name: table[name] for name in table if table[name]}, then)
        for corpus, table, now, then in zip(spec.corpora, tables, fingerprints.training_data, before, strict=True)
    )


def _same_pairs(corpus: AnyCorpus | None, settings: dict[str, Any], fingerprint: str | None) -> bool:
    """Whether these are the stored run's files, and a new --encoding or --columns reads the same pairs from them."""
    if not isinstance(corpus, Corpus):
        return False
    before = msgspec.structs.replace(corpus, columns=settings["columns"], encoding=settings["encoding"])
    if before.identity() != fingerprint:
        return False
    both = itertools.zip_longest(*(filter(any, each.read().rows) for each in (before, corpus)))
    return all(old == new for old, new in both)


def _is_the_runs_tokenizer(name: str | None, before: str | None, record: RunRecord) -> bool:
    """The run has its own copy of the tokenizer, so the model is read again only if it has another name."""
    if name is None or _same_path(name, before):
        return True
    return read_tokenizer_model(name).tokenizer.identity() == record.identities.tokenizer


def _same_initial_model(spec: RunSpec, before: str | None, record: RunRecord) -> bool:
    """The run no longer needs its initial model, so that is read again only if it has another name."""
    if spec.init_from is None or _same_path(spec.init_from, before):
        return True
    if record.initial_weights is None:
        return False
    return checksum(open_model(spec.init_from, spec.checkpoint, lazily=True).params) == record.initial_weights


def _same_path(name: str, other: str | None) -> bool:
    return other is not None and Path(name).expanduser().resolve() == Path(other).expanduser().resolve()

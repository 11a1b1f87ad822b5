"""What a run's folder records."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec

from transformer.cleaning.filters import Codes, CorpusCleaner
from transformer.data.batching import Position
from transformer.data.corpus import Pair
from transformer.data.prepare import MANIFEST, read_manifest
from transformer.data.store import STORE_FILES
from transformer.decoding.tasks import Task
from transformer.errors import TransformerError
from transformer.files import write_atomically, write_json
from transformer.formats.lines import fingerprint, is_stream
from transformer.storage.folder import CONFIG, is_model_folder
from transformer.storage.params import FROZEN_FILE
from transformer.training.config import TrainConfig
from transformer.training.plan import Plan
from transformer.training.spec import Inputs
from transformer.training.tasks import has_corpus_tasks

LOCK = ".lock"
CLAIMS = ".made.json"  # Lists the names that runs have begun to write.
PREPARED_DATA = tuple(f"data/{name}" for name in (*STORE_FILES, MANIFEST))
MODEL_AND_LOGS = (CONFIG, "tokenizer", "checkpoints", "metrics.jsonl", "curves.png")
HELD_OUT = "held_out.jsonl"

OWN_OPTIMIZER = "the caller's own"


# How far a run has come: all that a checkpoint holds besides arrays.


class ValidationScores(NamedTuple):
    """Of one validation set."""

    loss: float
    bleu: float


@dataclass
class Progress:
    step: int = 0
    position: Position = field(default_factory=Position)
    skipped: int = 0
    skipped_in_a_row: int = 0
    # Sums since the last line of the log.
    loss: float = 0.0
    cross_entropy: float = 0.0
    tokens: float = 0.0
    scores: list[tuple[int, float]] = field(default_factory=list)  # Each validation's step and score, after step 0.
    # Of each set. Step 0 has no checkpoint, so it is never the best, and patience doesn't count it.
    at_start: list[ValidationScores] = field(default_factory=list)
    at_best: list[ValidationScores] = field(default_factory=list)
    fine_tunes: bool = False  # A resumed run may no longer be given its --init-from.
    owes_validation: bool = False  # This step's failed.

    def best_steps(self, count: int) -> list[int]:
        return [step for step, _ in sorted(self.scores, key=lambda scored: scored[::-1], reverse=True)[:count]]

    def validations_since_best(self) -> int:
        scores = [score for _, score in self.scores]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0


# Users may keep their own files in a run's folder. Only what a run made is ever replaced.


def check_usable(folder: Path) -> None:
    _check_free(folder, (*MODEL_AND_LOGS, *PREPARED_DATA))
    if (folder / LOCK).exists() and (folder / LOCK).stat().st_size:  # Locking would empty it.
        raise _not_ours(folder, LOCK)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    check_usable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise TransformerError(f"{folder}: is in use by another training run.") from error
    try:
        yield
    finally:
        lock.release()


def claim(folder: Path, names: Sequence[str]) -> None:
    """Call it just before writing them, so that a start that fails sooner leaves no claim on the names."""
    _check_free(folder, names)
    if not (claimed := _claimed(folder)).issuperset(names):
        write_json(folder / CLAIMS, sorted(claimed.union(names)))


def discard(folder: Path, name: str) -> None:
    """Remove a file that an earlier start made, and this one has no use for."""
    if name in _claimed(folder):
        (folder / name).unlink(missing_ok=True)


def _check_free(folder: Path, names: Sequence[str]) -> None:
    claimed = _claimed(folder)
    for name in names:
        if os.path.lexists(folder / name) and name not in claimed:
            raise _not_ours(folder, name)
    # A run's data may have been deleted, and the user's put in its place.
    if _is_json(folder / "data" / MANIFEST) and not read_manifest(folder / "data"):
        raise _not_ours(folder, f"data/{MANIFEST}")
    if (folder / CONFIG).exists() and not is_model_folder(folder):
        raise _not_ours(folder, CONFIG)


def _claimed(folder: Path) -> set[str]:
    # Release 0.1 kept no list, and a copy of a folder may lack its hidden files.
    if not _is_json(folder / CLAIMS):
        if not is_model_folder(folder):
            was_preparing = all((folder / name).exists() for name in (LOCK, *PREPARED_DATA[:-1]))
            return set(PREPARED_DATA) if was_preparing else set()
        settings = (json.loads((folder / CONFIG).read_bytes()).get("training") or {}).get("settings", {})
        asked = {
            HELD_OUT: settings.get("valid_split"),
            FROZEN_FILE: settings.get("lora_rank") or settings.get("freeze"),
        }
        return {*MODEL_AND_LOGS, *PREPARED_DATA, *filter(asked.get, asked)}
    return set(json.loads((folder / CLAIMS).read_bytes()))


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _not_ours(folder: Path, name: str) -> TransformerError:
    return TransformerError(
        f"{folder}: has a {name} that isn't from one of our runs. Move it, or choose another --out."
    )


# The pairs that --valid-split takes. Choosing them means reading the whole corpus, so later starts read them back.


def write_held_out(folder: Path, pairs: list[Pair]) -> None:
    claim(folder, [HELD_OUT])
    write_atomically(folder / HELD_OUT, _encoded(pairs))


def held_out_checksum(pairs: list[Pair]) -> int:
    return zlib.crc32(_encoded(pairs))


def read_held_out(folder: Path, checksum: int | None) -> list[Pair]:
    """There are none if the file has been removed or edited."""
    path = folder / HELD_OUT
    contents = path.read_bytes() if path.is_file() else b""
    if zlib.crc32(contents) != checksum:
        return []
    return [(record["source"], record["target"]) for record in msgspec.json.Decoder().decode_lines(contents)]


def _encoded(pairs: list[Pair]) -> bytes:
    return msgspec.json.Encoder().encode_lines([{"source": source, "target": target} for source, target in pairs])


# What `--clean` and `--exclude` mean for a run.


def excluded_identities(inputs: Inputs) -> list[str]:
    for path in filter(is_stream, inputs.config.exclude):
        raise TransformerError(f"{path}: training reads --exclude more than once, so it needs a real file.")
    return sorted(set(map(fingerprint, inputs.config.exclude)))


def cleaned_languages(inputs: Inputs) -> list[Codes]:
    """Those that are named for each corpus. One with its own prefix may well be in others than the run's."""
    if not inputs.config.clean:
        return []
    tasks = [each.task if "prefix" in each.task else inputs.config.task | each.task for each in inputs.corpora]
    return [(task.get("source_language"), task.get("target_language")) for task in tasks]


def screen_for(inputs: Inputs, languages: list[Codes]) -> CorpusCleaner | None:
    config = inputs.config
    if not (config.clean or config.exclude):
        return None
    return CorpusCleaner(
        dict(zip(inputs.corpora, languages, strict=False)), config.exclude, config.columns, config.encoding
    )


# What is recorded of a run: the `training` part of its `config.json`.


@dataclass(frozen=True)
class Fingerprints:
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
    identities: Fingerprints
    # The defaults are those of release 0.1, which recorded neither.
    reading_rules: int = 1
    initial_weights: int | None = None  # The checksum of those that were fine-tuned.
    held_out: int | None = None  # The checksum of the pairs that --valid-split took.
    tasks: list[Task] = field(default_factory=list)  # As settled for each corpus, if any has one of its own.


def data_fingerprints(inputs: Inputs) -> Fingerprints:
    split = f"{inputs.config.valid_split} held out" if inputs.config.valid_split else None
    validation = inputs.validation.identity() if inputs.validation else split
    more = []
    for place, each in enumerate(inputs.valid_sets):
        if place or split:
            more.append(f"{each.name} {each.corpus.identity()} {each.task}")
        elif each.task:
            more.append(str(each.task))
    tasks = (
        [f"{inputs.config.task} {corpus.task}" for corpus in inputs.corpora] if has_corpus_tasks(inputs.corpora) else []
    )
    return Fingerprints(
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
    if inputs.custom_optimizer:
        settings["optimizer"] = OWN_OPTIMIZER
    return msgspec.json.decode(msgspec.json.encode(settings))

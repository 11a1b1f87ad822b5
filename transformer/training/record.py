"""What a run's folder records: the run's settings and plan, its progress, and the pairs that it holds out.

Users may keep their own files in the folder. So a run *claims* a name before it writes it, and replaces no other file.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec

from transformer import buckets
from transformer.cleaning.filters import LanguageCodes
from transformer.data.batching import Position
from transformer.data.corpus import Pair
from transformer.data.layout import held_out_files
from transformer.data.prepare import read_manifest
from transformer.data.store import MANIFEST, STORE_FILES
from transformer.decoding.options import Task
from transformer.decoding.tasks import Prompt
from transformer.errors import TransformerError
from transformer.files import write_atomically, write_json
from transformer.formats.lines import fingerprint, is_stream
from transformer.storage.checkpoints import saved_steps
from transformer.storage.folder import (
    CONFIG,
    StoredModel,
    is_model_folder,
    read_folder,
    read_training_record,
    write_folder,
)
from transformer.storage.params import FROZEN_FILE
from transformer.training.config import TrainSettings
from transformer.training.languages import has_corpus_prompts
from transformer.training.plan import Plan
from transformer.training.spec import RunSpec

LOCK_FILE = ".lock"
CLAIMS_FILE = ".made.json"  # It lists the names that runs have claimed.
PREPARED_DATA = tuple(f"data/{name}" for name in (*STORE_FILES, MANIFEST))
MODEL_AND_LOGS = (CONFIG, "tokenizer", "checkpoints", "metrics.jsonl", "curves.png")
HELD_OUT = "held_out.jsonl"


class ValidationScores(NamedTuple):
    """The scores on one validation set."""

    loss: float
    bleu: float | None  # Pre-training has only a loss.
    # A translation run has these only if one of them chooses its best checkpoint.
    rouge1: float | None = None
    rouge2: float | None = None
    rougeL: float | None = None
    exact: float | None = None

    def measured(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def rank(self, best_by: str) -> float:
        """The score by which --best-by compares checkpoints. Higher is better."""
        return -self.loss if best_by == "loss" else self.measured()[score_name(best_by)]


def score_name(best_by: str) -> str:
    return "rougeL" if best_by == "rouge" else best_by


@dataclass
class Progress:
    """How far a run has come. A checkpoint stores it beside the arrays."""

    step: int = 0
    position: Position = field(default_factory=Position)
    skipped: int = 0
    skipped_in_a_row: int = 0
    # These three are sums over the steps since the last line of the log.
    loss: float = 0.0
    cross_entropy: float = 0.0
    tokens: float = 0.0
    scores: list[tuple[int, float]] = field(default_factory=list)  # Each validation's step and score, after step 0.
    # These have an entry for each set. Step 0 has no checkpoint, so it is never the best, and patience ignores it.
    at_start: list[ValidationScores] = field(default_factory=list)
    at_best: list[ValidationScores] = field(default_factory=list)
    fine_tunes: bool = False  # A resumed run may no longer be given its --init-from.
    owes_validation: bool = False  # A step is saved before it is validated. If that didn't end, resuming does it.

    def best_steps(self, count: int) -> list[int]:
        return [step for step, _ in sorted(self.scores, key=lambda scored: scored[::-1], reverse=True)[:count]]

    def validations_since_best(self) -> int:
        scores = [score for _, score in self.scores]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0


@dataclass(frozen=True)
class Fingerprints:
    """Checksums of a run's inputs."""

    training_data: list[str]
    validation_data: str | None
    tokenizer: str = ""
    more_validation: list[str] = field(default_factory=list)  # The first set's own prompt, and all of the other sets.
    tasks: list[str] = field(default_factory=list)  # Each corpus's prompt as given, if any has its own.
    excluded: list[str] = field(default_factory=list)
    cleaned_as: list[LanguageCodes] = field(default_factory=list)  # With --clean, the languages named for each corpus.


def data_fingerprints(spec: RunSpec) -> Fingerprints:
    for path in filter(is_stream, spec.exclude):
        raise TransformerError(f"{path}: training reads --exclude more than once, so it needs a real file.")
    split = f"{spec.valid_split} held out" if spec.valid_split else None
    more_validation = []
    for index, each in enumerate(spec.valid_sets):
        if index or split:
            more_validation.append(f"{each.name} {each.corpus.identity()} {each.prompt}")
        elif each.prompt:
            more_validation.append(str(each.prompt))
    # A corpus with its own prefix may be in other languages than the run.
    prompts = [each.prompt if "prefix" in each.prompt else spec.prompt | each.prompt for each in spec.corpora]
    return Fingerprints(
        [corpus.identity() for corpus in spec.corpora],
        spec.first_valid_corpus.identity() if spec.first_valid_corpus else split,
        more_validation=more_validation,
        tasks=[f"{spec.prompt} {corpus.prompt}" for corpus in spec.corpora] if has_corpus_prompts(spec.corpora) else [],
        excluded=sorted(set(map(fingerprint, held_out_files(spec.exclude)))),
        cleaned_as=[(prompt.get("source_language"), prompt.get("target_language")) for prompt in prompts if spec.clean],
    )


@dataclass(frozen=True)
class RateChange:
    """A peak learning rate that a resumed run changed. It applies to the steps after `step`."""

    step: int
    setting: str
    before: float
    after: float


@dataclass(frozen=True)
class RunRecord:
    """The `training` part of a run's `config.json`."""

    settings: dict[str, Any]  # From `RunSpec.to_json`.
    plan: Plan
    identities: Fingerprints
    data_checksums: dict[str, int] | None  # They cover the files in `data/`. A migrated run may lack them.
    normalizes_sources: bool = True  # Whether the sources in `data/` were normalised before they were tokenised.
    initial_weights: int | None = None  # The checksum of the parameters that were fine-tuned.
    held_out: int | None = None  # The checksum of the pairs that --valid-split took.
    tasks: list[Prompt] = field(default_factory=list)  # Each corpus's resolved prompt, if any corpus sets its own.
    corpus_tasks: tuple[Task, ...] = ()  # A run that began without them goes on reading its files as it did.
    source_limit: int | None = None  # Sources were read up to this many tokens, except for translation.
    secret_urls: tuple[str, ...] = ()  # These settings are stored without their URLs' queries and passwords.
    rate_changes: tuple[RateChange, ...] = ()
    has_custom_loss: bool = False


class StoredRun(NamedTuple):
    model: StoredModel
    record: RunRecord


def read_stored_run(folder: Path) -> StoredRun | None:
    model = read_folder(folder) if is_model_folder(folder) else None
    if model and (record := read_training_record(folder)):
        # A setting that is newer than the run takes its field's default, which must leave such runs as they were.
        settings = msgspec.json.decode(msgspec.json.encode(TrainSettings())) | record["settings"]
        return StoredRun(model, msgspec.convert(record | {"settings": settings}, RunRecord))
    if saved_steps(folder):
        raise TransformerError(f"{folder}: holds a model, but no run to resume. Choose another --out.")
    return None


def write_stored_run(folder: Path, model: StoredModel, record: RunRecord, held_out: list[Pair]) -> None:
    if held_out:
        claim(folder, [HELD_OUT])
        write_atomically(folder / HELD_OUT, _as_json_lines(held_out))
        record = replace(record, held_out=held_out_checksum(held_out))
    claim(folder, MODEL_AND_LOGS)
    write_folder(folder, model, msgspec.to_builtins(record))


def upload_stored_run(local: Path, folder: Path, with_data: bool) -> None:
    """Copy a run's files to its bucket. The manifest and `config.json` each follow the files that they describe."""
    held_out = [HELD_OUT] if (local / HELD_OUT).exists() else []
    tokenizer = [f"tokenizer/{path.name}" for path in (local / "tokenizer").iterdir()]
    claim(folder, [*PREPARED_DATA, *MODEL_AND_LOGS, *held_out])
    for name in (*(PREPARED_DATA if with_data else ()), *held_out, *tokenizer, CONFIG):
        buckets.upload(local / name, folder / name)


def held_out_checksum(pairs: list[Pair]) -> int:
    return zlib.crc32(_as_json_lines(pairs))


def read_held_out(folder: Path, checksum: int | None) -> list[Pair]:
    """Read back the pairs of --valid-split, to save reading the corpus. A removed or edited file gives none."""
    path = folder / HELD_OUT
    contents = path.read_bytes() if path.is_file() else b""
    if zlib.crc32(contents) != checksum:
        return []
    return [(record["source"], record["target"]) for record in msgspec.json.Decoder().decode_lines(contents)]


def _as_json_lines(pairs: list[Pair]) -> bytes:
    return msgspec.json.Encoder().encode_lines([{"source": source, "target": target} for source, target in pairs])


def check_usable(folder: Path) -> None:
    _check_free(folder, (*MODEL_AND_LOGS, *PREPARED_DATA))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if buckets.is_bucket(folder):
            is_ours = (folder / LOCK_FILE).read_bytes().startswith(buckets.LOCK_PREFIX)
        else:
            is_ours = not (folder / LOCK_FILE).stat().st_size
        if not is_ours:  # Locking would overwrite it.
            raise _foreign_file_error(folder, LOCK_FILE)


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    check_usable(folder)
    if buckets.is_bucket(folder):
        with buckets.lock(folder / LOCK_FILE):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK_FILE, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise TransformerError(f"{folder}: is in use by another training run.") from error
    try:
        yield
    finally:
        lock.release()


def claim(folder: Path, names: Sequence[str]) -> None:
    """Call this just before writing the files, so that a start that fails earlier leaves no claim on their names."""
    _check_free(folder, names)
    if not (claimed := _claimed(folder)).issuperset(names):
        write_json(folder / CLAIMS_FILE, sorted(claimed.union(names)))


def discard(folder: Path, name: str) -> None:
    """Remove a file that this start doesn't need, but only if an earlier start claimed it."""
    if name in _claimed(folder):
        (folder / name).unlink(missing_ok=True)


def _check_free(folder: Path, names: Sequence[str]) -> None:
    claimed = _claimed(folder)
    for name in names:
        if name not in claimed and (os.path.lexists(folder / name) or (folder / name).exists()):
            raise _foreign_file_error(folder, name)
    # A run's data may have been deleted, and the user's put in its place.
    if _is_json(folder / "data" / MANIFEST) and not read_manifest(folder / "data"):
        raise _foreign_file_error(folder, f"data/{MANIFEST}")
    if (folder / CONFIG).exists() and not is_model_folder(folder):
        raise _foreign_file_error(folder, CONFIG)


def _claimed(folder: Path) -> set[str]:
    # A copy of a folder may lack its hidden files. The claims are then inferred from what the folder holds.
    if not _is_json(folder / CLAIMS_FILE):
        if not is_model_folder(folder):
            was_preparing = all((folder / name).exists() for name in (LOCK_FILE, *PREPARED_DATA[:-1]))
            return set(PREPARED_DATA) if was_preparing else set()
        settings = (json.loads((folder / CONFIG).read_bytes()).get("training") or {}).get("settings", {})
        optional = {
            HELD_OUT: settings.get("valid_split"),
            FROZEN_FILE: settings.get("lora_rank") or settings.get("freeze"),
        }
        return {*MODEL_AND_LOGS, *PREPARED_DATA, *filter(optional.get, optional)}
    return set(json.loads((folder / CLAIMS_FILE).read_bytes()))


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if buckets.is_failed_request(error):
            raise
        return False
    return True


def _foreign_file_error(folder: Path, name: str) -> TransformerError:
    return TransformerError(f"{folder}: has a {name} that no training run wrote. Move it, or choose another --out.")

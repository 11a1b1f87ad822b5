"""Starts or resumes a run: its data, the initial model and the run's folder."""

import contextlib
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from transformer import buckets
from transformer.cleaning.filters import CorpusCleaner
from transformer.data.corpus import Pair, main_corpus
from transformer.data.prepare import (
    Manifest,
    PairEncoder,
    PreparedData,
    Selection,
    open_prepared,
    read_manifest,
    write_prepared,
)
from transformer.data.span_corruption import SpanCorruption, TextEncoder
from transformer.data.split import hold_out, text_key
from transformer.data.store import MANIFEST, STORE_FILES, store_checksums
from transformer.decoding.options import Task, check_lengths, max_tokens
from transformer.decoding.tasks import Prompt, stored_prompt
from transformer.errors import TransformerError
from transformer.files import temporary_folder
from transformer.interop.families import FAMILIES
from transformer.kernels.hardware import Hardware
from transformer.loading import open_model
from transformer.parallel import hosts
from transformer.parallel.devices import cpu_count, host_memory
from transformer.storage.checkpoints import saved_steps
from transformer.storage.folder import StoredModel
from transformer.text.normalize import CorpusStatistics
from transformer.training.config import TOKENIZER_TRAINING
from transformer.training.initial_model import InitialModel, initial_model, with_characters
from transformer.training.languages import (
    check_direction,
    describe_languages,
    describe_mix,
    has_corpus_prompts,
)
from transformer.training.lora import Trainable, partition_shapes
from transformer.training.plan import Plan, fit_generation_config, make_plan, plan_warnings, unknown_token_warnings
from transformer.training.record import (
    PREPARED_DATA,
    Fingerprints,
    RunRecord,
    StoredRun,
    check_usable,
    claim,
    data_fingerprints,
    held_out_checksum,
    read_held_out,
    read_stored_run,
    upload_stored_run,
    write_stored_run,
)
from transformer.training.resume import (
    check_same_held_out,
    check_same_run,
    check_same_tokens,
    check_urls_given,
    describe_inherited,
    update_record,
)
from transformer.training.spec import RunSpec
from transformer.training.tasks import RunTasks, describe_task, infer_tasks, source_limit, with_task
from transformer.training.validation import (
    ValidationSet,
    ValidationText,
    pairs_of_trained_prompts,
    read_validation,
    tokenize_validation,
)

# Each process that prepares data holds a tokenizer, and one process can hand out text to only so many.
BYTES_PER_WORKER, MAX_WORKERS = 2**30, 32
# A tokenizer that an earlier start trained is reused only if these are unchanged.
TOKENIZER_INPUTS = (
    *TOKENIZER_TRAINING,
    *("tokenizer", "max_length", "seed", "init_from", "valid_split", "extend_vocabulary"),
)


@dataclass(frozen=True)
class Run:
    """All that stays the same from one step to the next."""

    spec: RunSpec
    model: StoredModel  # It has parameters only at the start of fine-tuning.
    plan: Plan
    data: PreparedData
    validations: list[ValidationSet]
    initial_checksum: int | None  # It covers the parameters that --init-from names.

    @property
    def folder(self) -> Path:
        return self.spec.folder

    @property
    def trainable(self) -> Trainable:
        return _trainable(self.spec, self.model)

    @property
    def validation(self) -> ValidationSet | None:
        """The set that chooses the best checkpoint."""
        return self.validations[0] if self.validations else None


class Splits(NamedTuple):
    """A run's text, before it is tokenised."""

    fingerprints: Fingerprints
    training: Selection
    held_out: list[Pair]
    validation: list[ValidationText]


def open_run(spec: RunSpec, hardware: Hardware, workdir: Path | None = None) -> Run:
    """Read what is already in the run's folder, and write all that is new to `workdir`, by default the same folder."""
    if buckets.is_bucket(workdir or spec.folder):
        return _open_in_bucket(spec, hardware)
    stored, workdir = read_stored_run(spec.folder), workdir or spec.folder
    if stored and saved_steps(spec.folder):
        return resume_run(spec, stored, workdir)
    spec.check()
    if spec.valid and spec.is_demo:
        raise TransformerError("--valid needs --train.")
    return continue_prepared(spec, stored, hardware, workdir) if stored else start_run(spec, hardware, workdir)


@contextlib.contextmanager
def draft_run(spec: RunSpec, hardware: Hardware) -> Iterator[Run]:
    """Open the run as `train` would, but write only to a temporary folder."""
    with buckets.connected(spec.folder):
        check_usable(spec.folder)
        with _workdir_with_data(spec.folder) as workdir:
            yield open_run(spec, hardware, workdir)


def _open_in_bucket(spec: RunSpec, hardware: Hardware) -> Run:
    """Each host memory-maps its own copy of the tokens. The maps outlive the files, so a kill leaves none behind."""

    def modified(workdir: Path) -> list[int]:
        return [path.stat().st_mtime_ns for name in PREPARED_DATA if (path := workdir / name).exists()]

    with _workdir_with_data(spec.folder) as workdir:
        downloaded = modified(workdir)
        run = open_run(spec, hardware, workdir)
        if hosts.is_main_host():
            upload_stored_run(workdir, spec.folder, with_data=modified(workdir) != downloaded)
    return run


@contextlib.contextmanager
def _workdir_with_data(folder: Path) -> Iterator[Path]:
    """The prepared files are copied, since data that proves to be stale is overwritten."""
    with temporary_folder() as workdir:
        claim(workdir, PREPARED_DATA)
        buckets.copy_to_local(folder, PREPARED_DATA, workdir)
        yield workdir


def start_run(spec: RunSpec, hardware: Hardware, workdir: Path) -> Run:
    fingerprints = data_fingerprints(spec)
    spec, pretrained, tasks = _with_tasks(spec)
    splits = _read_splits(spec, fingerprints)
    return _plan_run(spec, splits, initial_model(spec, splits.training, pretrained), tasks, hardware, workdir)


def continue_prepared(spec: RunSpec, stored: StoredRun, hardware: Hardware, workdir: Path) -> Run:
    """Start a run that was prepared but has no checkpoint. Any setting may change, and what still fits is reused."""
    record, fingerprints = stored.record, data_fingerprints(spec)
    if spec.is_demo and fingerprints.training_data != record.identities.training_data:
        raise TransformerError(
            f"{spec.out} holds a run that has no checkpoint yet, so --out alone can't resume it. "
            "Repeat the run's whole command."
        )
    spec, pretrained, tasks = _with_tasks(spec)
    reads_alike = spec.corpus_tasks == record.corpus_tasks and all(
        getattr(spec, name) == record.settings[name] for name in ("source_template", "objective")
    )
    same_split = reads_alike and replace(record.identities, tokenizer="") == fingerprints
    splits = _read_splits(spec, fingerprints, read_held_out(spec.folder, record.held_out) if same_split else [])
    earlier = InitialModel(stored.model, record.tasks, record.initial_weights)
    reusable = earlier if reads_alike and _can_reuse_tokenizer(spec, fingerprints, record) else None
    return _plan_run(spec, splits, initial_model(spec, splits.training, pretrained, reusable), tasks, hardware, workdir)


def resume_run(requested: RunSpec, stored: StoredRun, workdir: Path) -> Run:
    """Go on from a checkpoint, with the settings in the run's record and the tokens in its `data/` folder."""
    model, record = stored
    spec = requested.resuming(record.settings).with_tasks(record.corpus_tasks)
    check_urls_given(requested, spec, record)
    spec.check()
    # The run keeps its own tokenizer, and the languages in which it was cleaned.
    original = record.identities
    fingerprints = replace(data_fingerprints(spec), tokenizer=original.tokenizer, cleaned_as=original.cleaned_as)
    check_same_run(spec, fingerprints, stored)
    record, notes = update_record(spec, fingerprints, record)
    if spec.task and not record.corpus_tasks:  # The run's task was only guessed, so it may be corrected.
        options = model.generation_config.options | {"task": spec.task}
        model = model.with_generation(options=options, summarises=spec.task == "summarize")
    splits = _read_splits(spec, fingerprints, read_held_out(spec.folder, record.held_out))
    check_same_held_out(spec, record, splits.held_out)
    statistics = model.generation_config.source_habits if record.normalizes_sources else None
    tokenization = Tokenization(spec, splits, model, record.tasks, statistics, record.source_limit, workdir)
    data = tokenization.restore(record)
    notes = [describe_task(spec, model), *describe_inherited(requested, spec), *notes]
    return _store_run(tokenization, model, replace(record, data_checksums=data.checksums), data, notes)


def _with_tasks(spec: RunSpec) -> tuple[RunSpec, StoredModel | None, RunTasks]:
    """Infer the tasks, on which the reading of the data depends. Also returns the model that --init-from names."""
    pretrained = open_model(spec.init_from, spec.checkpoint, lazily=True) if spec.init_from else None
    tasks = infer_tasks(spec, pretrained)
    return spec.with_tasks(tasks.of_corpora), pretrained, tasks


class Tokenization:
    """Tokenises a run's validation sets, and its training data unless the `data/` folder already holds that."""

    def __init__(
        self,
        spec: RunSpec,
        splits: Splits,
        model: StoredModel,
        mix: list[Prompt],
        statistics: CorpusStatistics | None,
        source_limit: int | None,
        workdir: Path,
    ) -> None:
        """`mix` has each corpus's prompt, or is empty if all corpora share the model's.

        Sources are normalised only if there are `statistics`.
        """
        self.spec, self.splits, self.workdir = spec, splits, workdir
        self._model, self._mix, self._folder = model, mix, workdir / "data"
        self._statistics, self._source_limit = statistics, source_limit
        self._corruption = SpanCorruption(model.tokenizer) if spec.pre_trains else None
        check_lengths(model.config, max_length=spec.override("max_length"), max_source_length=spec.max_source_length)
        self.validations = [
            tokenize_validation(text, model, self._encoder(stored_prompt(model), text.task), spec)
            for text in splits.validation
        ]

    def _encoder(self, prompt: Prompt, task: Task | None) -> PairEncoder:
        model = self._model
        normalize = model.tokenizer.normalizer(self._statistics) if self._statistics else str
        limits = (
            min(self.spec.max_length, max_tokens(model.config)),
            None if task == "translate" else self._source_limit,
        )
        if self.spec.pre_trains:
            return TextEncoder(model.tokenizer, str, "", limits[0])
        # A prompt is never cut, since its end may hold the question.
        return PairEncoder(prompt.tokenizer(model), normalize, prompt.prefix, *limits, cuts_sources=task == "summarize")

    def prepare(self) -> PreparedData:
        """The training data of a new run."""
        manifest = read_manifest(self._folder)
        if manifest and manifest.key == [self._key()] and manifest.checksums == store_checksums(self._folder):
            return self._reuse(manifest)
        self._check_may_write()
        return self._open(self._write(self._folder), self._folder)

    def restore(self, record: RunRecord) -> PreparedData:
        """The training data of a resumed run, which must be exactly the tokens that it began with."""
        manifest, checksums = read_manifest(self._folder), store_checksums(self._folder)
        if manifest and checksums == record.data_checksums:
            return replace(self._reuse(manifest), checksums=checksums)
        self._check_may_write()
        # The old files are replaced only by the same tokens, since this release may be unable to make them again.
        with tempfile.TemporaryDirectory(dir=self.workdir, prefix=".data-", ignore_cleanup_errors=True) as name:
            manifest = self._write(scratch := Path(name))
            outcome = check_same_tokens(self.spec, record, self._open(manifest, scratch))
            self._folder.mkdir(exist_ok=True)
            for file in (*STORE_FILES, MANIFEST):
                shutil.move(scratch / file, self._folder / file)
        data = self._open(manifest, self._folder)
        return replace(data, report=f"{outcome}\n{data.report}")

    def _check_may_write(self) -> None:
        if not hosts.is_main_host():
            raise TransformerError(
                f"{self.spec.folder / 'data'} doesn't hold the data that this host expects. Check that all hosts have "
                "the same --init-from or --tokenizer model and software, and that the folder's mount is up to date."
            )

    def _key(self) -> str:
        """A hash of all that decides what is in the `data/` folder."""
        spec, model, splits = self.spec, self._model, self.splits
        parts = [replace(splits.fingerprints, tokenizer=model.tokenizer.identity()), spec.max_length]
        parts += [max_tokens(model.config), self._source_limit, spec.corpus_tasks, spec.source_template, spec.objective]
        parts += [stored_prompt(model), self._mix, self._statistics, held_out_checksum(splits.held_out)]
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()

    def _write(self, folder: Path) -> Manifest:
        model, splits = self._model, self.splits
        claim(self.workdir, PREPARED_DATA)
        prompts = self._mix or [stored_prompt(model)] * len(self.spec.corpora)
        encoders = list(itertools.starmap(self._encoder, itertools.zip_longest(prompts, self.spec.corpus_tasks)))
        unseen = pairs_of_trained_prompts(splits.validation, model, self._mix)
        return write_prepared(folder, self._key(), splits.training, splits.fingerprints.training_data, encoders, unseen)

    def _open(self, manifest: Manifest, folder: Path) -> PreparedData:
        data = open_prepared(folder, manifest, self.spec.corpora, self._model.tokenizer.size)
        return replace(data, corruption=self._corruption)

    def _reuse(self, manifest: Manifest) -> PreparedData:
        data = self._open(manifest, self._folder)
        return replace(data, report=f"Reusing the prepared data in {self.spec.folder / 'data'}.\n{data.report}")


def _read_splits(spec: RunSpec, fingerprints: Fingerprints, held_out: list[Pair] | None = None) -> Splits:
    """`held_out` are the pairs that an earlier start chose for --valid-split, which saves reading the corpus."""
    languages = dict(zip(spec.corpora, fingerprints.cleaned_as, strict=False))
    workers = max(min(cpu_count(), host_memory() // BYTES_PER_WORKER, MAX_WORKERS), 1)
    selection = Selection(spec.corpora, CorpusCleaner(languages, spec.exclude, spec.columns, spec.encoding, workers))
    # A translation gives its source away. Other targets, such as labels, may be shared.
    held_out, both_sides = held_out or [], spec.run_task == "translate"
    if spec.valid_split and not held_out:
        # A validation set has one prompt, so it comes from the corpora of that prompt. Its texts leave every corpus.
        main = tuple(corpus for corpus in spec.corpora if corpus.prompt == main_corpus(spec.corpora).prompt)
        held_out = hold_out(replace(selection, corpora=main).pairs, spec.valid_split, both_sides, workers)
    keys = frozenset(text_key(text) for pair in held_out for text in pair[: 2 if both_sides else 1])
    selection = replace(selection, held_out=keys, both_sides=both_sides)
    return Splits(fingerprints, selection, held_out, read_validation(spec, held_out, spec.folder))


def _can_reuse_tokenizer(spec: RunSpec, now: Fingerprints, record: RunRecord) -> bool:
    validation = {name: getattr(now, name) for name in ("validation_data", "more_validation", "tokenizer")}
    same_text = replace(record.identities, **validation) == now
    return same_text and all(record.settings[name] == getattr(spec, name) for name in TOKENIZER_INPUTS)


def _plan_run(
    spec: RunSpec, splits: Splits, initial: InitialModel, tasks: RunTasks, hardware: Hardware, workdir: Path
) -> Run:
    model = with_task(initial.model, spec, tasks.sources)
    if spec.init_from and spec.extend_vocabulary is None and tasks.characters:
        model = with_characters(model, tasks.characters, spec.seed)
    mix = initial.prompts if has_corpus_prompts(spec.corpora) else []
    # Mistakes are refused before the corpus is tokenised, which can take long.
    if spec.freeze:
        partition_shapes(_trainable(spec, model), model.config)
    for corpus, prompt in zip(spec.corpora, initial.prompts, strict=True):
        check_direction(corpus, prompt, model)

    limit = source_limit(spec, model)
    tokenization = Tokenization(spec, splits, model, mix, model.generation_config.source_habits, limit, workdir)
    data = tokenization.prepare()
    plan = make_plan(spec, data, FAMILIES[model.family], hardware)
    generation_config, notes = fit_generation_config(spec, data.store, model, limit)
    notes.insert(0, describe_task(spec, model, tasks.reason))
    notes += plan_warnings(spec, plan, model.config, data.store)
    notes += unknown_token_warnings(spec, model.tokenizer, data.store)
    fingerprints = replace(splits.fingerprints, tokenizer=model.tokenizer.identity())
    record = RunRecord(spec.to_json(), plan, fingerprints, data.checksums, initial_weights=initial.checksum, tasks=mix)
    record = replace(record, corpus_tasks=spec.corpus_tasks, source_limit=limit, secret_urls=spec.secret_urls)
    record = replace(record, has_custom_loss=bool(spec.custom_loss))
    model = replace(model, generation_config=generation_config)
    return _store_run(tokenization, model, record, data, notes)


def _store_run(
    tokenization: Tokenization,
    model: StoredModel,
    record: RunRecord,
    data: PreparedData,
    notes: list[str],
) -> Run:
    """Write the run's folder, and tell the user what was read."""
    spec, validations = tokenization.spec, tokenization.validations
    if spec.max_source_length:
        model = model.with_generation(max_source_length=spec.max_source_length)
    if hosts.is_main_host():
        write_stored_run(tokenization.workdir, model, record, tokenization.splits.held_out)
    prompts = (
        describe_mix(spec.corpora, record.tasks, model) if record.tasks else describe_languages(stored_prompt(model))
    )
    hosts.note_once("\n".join([*prompts, data.report, *(each.report for each in validations), *notes]))
    return Run(spec, model, record.plan, data, validations, record.initial_weights)


def _trainable(spec: RunSpec, model: StoredModel) -> Trainable:
    return Trainable(spec.lora_rank, spec.freeze, model.generation_config.added_rows)

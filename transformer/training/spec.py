"""RunSpec: a run's settings, resolved once from the preset, the TOML file and the flags."""

import functools
import itertools
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.buckets import is_bucket, run_path
from transformer.data.batching import Batch
from transformer.data.corpus import (
    DEMO,
    HELD_OUT_SET,
    PROMPT_SETTINGS,
    AnyCorpus,
    Corpus,
    CorpusTable,
    PairsInMemory,
    TextCorpus,
    ValidSet,
    main_corpus,
    normalize_valid_setting,
    parse_valid_sets,
    prompt_settings,
)
from transformer.data.tasks import task_of_prefix
from transformer.decoding.options import Task
from transformer.errors import TransformerError
from transformer.formats.names import prompt_languages
from transformer.model.config import ModelConfig
from transformer.settings import check_settings, flag
from transformer.terminal import without_secrets
from transformer.tokenizers.base import DEFAULT_SENTINELS
from transformer.training.config import (
    ARCHITECTURE,
    MIN_VOCAB_SIZE,
    PRESETS,
    TOKENIZER_TRAINING,
    VARIANTS,
    HardwareSettings,
    TrainSettings,
    preset_values,
)

SETTINGS = {each.name: each for each in fields(TrainSettings)}
CUSTOM_OPTIMIZER = "the caller's own"  # The run's folder stores this in place of an optimizer's name.
SPAN_CORRUPTION = "span-corruption"
ONLY_FOR_PAIRS = (*PROMPT_SETTINGS, "task", "source_template", "clean", "max_source_length")
OPTIMIZER_SETTINGS = ("optimizer", "learning_rate", "muon_rate", "weight_decay")
# An optax optimizer has its own schedule, so its updates are scaled only if the user sets one of these.
CUSTOM_OPTIMIZER_DEFAULTS = {"schedule": "constant", "warmup_steps": 0}

FILE_SETTINGS = ("train", "corpus", "valid", "exclude")
LENGTH = ("steps", "epochs", "max_steps")
# These belong to one start of a run, so a resumed run doesn't take them from its folder.
PER_START = (*HardwareSettings.__annotations__, "out", "config", "prepare_only", "time_limit", "profile")

Callback = Callable[[dict[str, Any]], object]  # It is given each line of metrics.jsonl.
TokenLoss = Callable[[Any, Batch], Any]  # From the logits and the batch, it gives each target token's loss.


@dataclass(frozen=True, kw_only=True)
class RunSpec(TrainSettings):
    """Every setting with its final value, and the objects that a program may pass to `train` beside them."""

    overrides: frozenset[str] = frozenset()
    """The names of the settings that the user set, in the TOML file or directly."""
    corpus_tasks: tuple[Task, ...] = field(default=(), compare=False)
    """Each corpus's task, once it has been inferred. Runs that began before tasks were stored have none."""
    pairs: PairsInMemory | None = field(default=None, compare=False)
    custom_optimizer: Any = field(default=None, compare=False)
    callbacks: tuple[Callback, ...] = field(default=(), compare=False)
    custom_loss: TokenLoss | None = field(default=None, compare=False)

    @classmethod
    def resolve(
        cls,
        settings: Mapping[str, Any],
        optimizer: Any = None,
        pairs: Iterable[Sequence[str]] | None = None,
        callbacks: Sequence[Callback] = (),
        loss: TokenLoss | None = None,
    ) -> "RunSpec":
        """Apply `settings` over the TOML file that they name, and that over the preset. Check the result."""
        if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
            raise TransformerError("callbacks takes a list of functions, each of which is given a dict of metrics.")
        overrides = _with_config_file(_checked(settings))
        if not (loss is None or callable(loss)):
            raise TransformerError("loss takes a function of the logits and the batch.")
        if loss and overrides.get("label_smoothing"):
            raise TransformerError("With a loss of your own, leave out label_smoothing, which is a setting of ours.")
        has_data = overrides.get("train") or overrides.get("corpus") or pairs is not None
        preset = overrides.get("preset") or ("tiny" if has_data else "demo")
        pre_training = overrides.get("objective") == SPAN_CORRUPTION
        values = preset_values(preset, fine_tuning=bool(overrides.get("init_from")), pre_training=pre_training)
        if optimizer is not None:
            _check_custom_optimizer(optimizer, overrides)
            values = values | CUSTOM_OPTIMIZER_DEFAULTS
        values = values | overrides | {"preset": preset}
        spec = cls(
            **values,
            overrides=frozenset(name for name, value in overrides.items() if value is not None or name != "preset"),
            pairs=None if pairs is None else PairsInMemory(pairs),
            custom_optimizer=optimizer,
            callbacks=tuple(callbacks),
            custom_loss=loss,
        )
        _check_launch(spec)
        # A run that is resumed may take more settings from its folder, so it is checked once it has them.
        if not (is_bucket(spec.folder) or (spec.folder / "config.json").exists()):
            spec.check()
        return spec

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        if self.pre_trains:
            _check_pre_training(self)
        _check_data(self)
        _check_model(self)

    @property
    def folder(self) -> Path:
        return run_path(self.out)

    @property
    def is_demo(self) -> bool:
        return not (self.train or self.corpus or self.pairs)

    @property
    def pre_trains(self) -> bool:
        return self.objective == SPAN_CORRUPTION

    @property
    def prompt(self) -> dict[str, str]:
        return prompt_settings(self)

    def prompt_with(self, own: dict[str, str]) -> dict[str, str]:
        """The prompt of data that has settings of its own. With its own prefix, it may be in other languages."""
        return own if "prefix" in own else self.prompt | own

    @property
    def corpora(self) -> tuple[AnyCorpus, ...]:
        if self.pairs:
            return (self.pairs,)
        tables = self.corpus or [CorpusTable(self.train or DEMO + "train")]
        tasks = itertools.chain(self.corpus_tasks, itertools.repeat(None))
        return tuple(self._to_read(table, task, table.prompt) for table, task in zip(tables, tasks, strict=False))

    @property
    def run_task(self) -> Task | None:
        """The task that the run stores, which is that of the corpora whose prompt it stores."""
        tasks = dict(zip(self.corpora, self.corpus_tasks, strict=False))
        return tasks.get(main_corpus(self.corpora))

    def task_of(self, valid: ValidSet) -> Task | None:
        """A validation set with its own prefix may be for another task than the run's."""
        return self.run_task and (task_of_prefix(valid.prefix or "") or self.run_task)

    @property
    def valid_sets(self) -> tuple[ValidSet, ...]:
        """The sets that `valid` names, or else the data set's own. Those of `valid_split` are not among them."""
        if self.is_demo and not (self.valid or self.valid_split):
            return (ValidSet(DEMO + "valid"),)
        if not (self.valid or self.valid_split) and isinstance(main := main_corpus(self.corpora), Corpus):
            return (ValidSet(files, "", main.columns, main.encoding),) if (files := main.validation_files()) else ()
        return tuple(
            msgspec.structs.replace(each, columns=each.columns or self.columns, encoding=each.encoding or self.encoding)
            for each in parse_valid_sets(self.valid)
        )

    def valid_corpus(self, valid: ValidSet) -> Corpus:
        prompt = valid.prompt if "prefix" in valid.prompt else main_corpus(self.corpora).prompt | valid.prompt
        return self._to_read(valid.corpus, self.task_of(valid), prompt)

    @property
    def first_valid_corpus(self) -> Corpus | None:
        """The files of the set that chooses the best checkpoint, unless that set is held out by `valid_split`."""
        return self.valid_corpus(self.valid_sets[0]) if self.valid_sets and not self.valid_split else None

    @property
    def secret_urls(self) -> tuple[str, ...]:
        """The settings that have a URL with a query or a password, either of which may be a key."""
        return tuple(name for name in FILE_SETTINGS if _without_secrets(self._files(name)) != self._files(name))

    def with_tasks(self, corpus_tasks: tuple[Task, ...]) -> "RunSpec":
        """This spec with the tasks of its corpora, and with the metric that suits them unless the user chose one."""
        spec = replace(self, corpus_tasks=corpus_tasks)
        if spec.best_by != "auto":
            return spec
        if spec.pre_trains:
            return replace(spec, best_by="loss")
        return replace(spec, best_by="bleu" if spec.run_task in (None, "translate") else "rouge")

    def new_model(self, vocab_size: int) -> ModelConfig:
        """The architecture of a run from scratch."""
        sizes = {name: value for name in ARCHITECTURE if (value := getattr(self, name)) is not None}
        sizes["max_positions"] = self.max_length if self.positions == "learnt" else 0
        return ModelConfig(vocab_size, head_width=sizes["width"] // sizes["heads"], dropout=self.dropout, **sizes)

    def override(self, name: str) -> Any:
        """The setting's value if the user set it, and otherwise None."""
        return getattr(self, name) if name in self.overrides else None

    def to_json(self) -> dict[str, Any]:
        """The settings as the run's folder stores them. A URL's query and password are left out."""
        settings = {name: getattr(self, name) for name in SETTINGS if name != "prepare_only"}
        settings |= {name: _without_secrets(self._files(name)) for name in self.secret_urls}
        settings |= {"freeze": sorted(set(self.freeze)), "checkpoint": str(self.checkpoint)}
        if self.custom_optimizer:
            settings["optimizer"] = CUSTOM_OPTIMIZER
        return msgspec.json.decode(msgspec.json.encode(settings))

    def resuming(self, stored: Mapping[str, Any]) -> "RunSpec":
        """This spec for a run that has already begun: what the user didn't set comes from the `stored` settings.

        So a run is not affected when a later release changes a default.
        """
        not_stored = {*self.overrides, *PER_START, "steps", "max_source_length"}
        if self.override("preset") not in (None, stored["preset"]):
            not_stored |= {name for values in PRESETS.values() for name in values}  # Another preset sets these too.
        if not self.is_demo:
            not_stored |= {"train", "corpus"}  # Training data in one form replaces the stored data in the other.
        if stored["optimizer"] == CUSTOM_OPTIMIZER:
            not_stored.add("optimizer")
        inherited = {name: value for name, value in stored.items() if name not in not_stored}
        return replace(self, **check_settings(TrainSettings, inherited, f"{self.out}/config.json"))

    def _files(self, name: str) -> Any:
        """The setting as paths and tables. An argument of --valid is parsed, since it may hold two URLs."""
        return msgspec.to_builtins(parse_valid_sets(self.valid) if name == "valid" else getattr(self, name))

    def _to_read(self, table: CorpusTable, task: Task | None, prompt: dict[str, str]) -> Corpus:
        keys = msgspec.structs.asdict(table)
        keys |= {"columns": table.columns or self.columns, "encoding": table.encoding or self.encoding}
        keys |= {"source_template": self.source_template, "task": task}
        keys["languages"] = prompt_languages(self.prompt_with(prompt))
        return (TextCorpus if self.pre_trains else Corpus)(**keys)


class _FieldsThatWereSet:
    """Shows the `dataclasses` module only the settings that were passed, so that a copy doesn't fix the others."""

    def __get__(self, config: Any, _: type) -> dict[str, Field[Any]]:
        return SETTINGS if config is None else {name: SETTINGS[name] for name in vars(config)}


class TrainConfig:
    """The settings for `train`, as keywords with the names of `train.py`'s flags.

    It holds only the settings that you pass. Reading any other attribute gives the value that a new run would get.
    `dataclasses.replace(config, preset="base")` therefore changes every value that came from the preset.
    """

    __slots__ = ("__dict__", "_spec")
    __dataclass_fields__ = _FieldsThatWereSet()

    def __init__(self, **settings: Any) -> None:
        vars(self).update(_checked(settings))
        object.__setattr__(self, "_spec", RunSpec.resolve(vars(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise AttributeError(f"TrainConfig has no setting {name!r}")
        return getattr(self._spec, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"Use dataclasses.replace(config, {name}=…) to change a TrainConfig.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainConfig) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"TrainConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(TrainConfig, **vars(self)), ()


def _without_secrets(value: Any) -> Any:
    """`value` is a path, a list of them, or a table that has some."""
    if isinstance(value, dict):
        return value | {key: _without_secrets(value[key]) for key in ("train", "files") if key in value}
    return without_secrets(value) if isinstance(value, str) else type(value)(map(_without_secrets, value))


def _checked(settings: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """Accept hyphens in names, and a single value in place of a list."""
    named = {name.replace("-", "_"): value for name, value in settings.items()}
    listed = ("train", "exclude", "freeze", "report_to")
    lists = {name: [named[name]] for name in listed if isinstance(named.get(name), str | Path)}
    valid = {"valid": normalize_valid_setting(named["valid"], origin)} if "valid" in named else {}
    return check_settings(TrainSettings, named | lists | valid, origin)


def _with_config_file(settings: dict[str, Any]) -> dict[str, Any]:
    if not (path := settings.get("config")):
        return settings
    if "://" in path:
        raise TransformerError("--config must be a local or mounted file.")
    try:
        from_file = _checked(tomllib.loads(Path(path).read_text("utf-8-sig")), origin=path)
    except OSError as error:
        raise TransformerError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise TransformerError(f"{path}: not valid TOML in UTF-8: {error}") from error
    # A flag also replaces the file's other way of saying the same thing.
    alternatives = {
        "train": "corpus",
        "steps": "epochs",
        "epochs": "steps",
        "valid": "valid_split",
        "valid_split": "valid",
    }
    replaced = {other for name, other in alternatives.items() if settings.get(name)}
    return {name: value for name, value in from_file.items() if name not in replaced} | settings


def _check_custom_optimizer(optimizer: Any, overrides: Mapping[str, Any]) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TransformerError(
            f"optimizer takes an optax optimizer, such as optax.lion(1e-4), not {type(optimizer).__name__}. "
            "The built-in optimizers are chosen by name in the settings."
        )
    clashes = [name for name in OPTIMIZER_SETTINGS if overrides.get(name) is not None]
    if clashes:
        raise TransformerError(f"With an optimizer of your own, leave out the settings of ours: {', '.join(clashes)}.")


def _check_pre_training(spec: RunSpec) -> None:
    if not (spec.train or spec.corpus):
        raise TransformerError("--objective span-corruption needs --train, with files of plain text.")
    unused = [flag(name) for name in ONLY_FOR_PAIRS if spec.override(name)]
    unused += [name for each in (*spec.corpus, *parse_valid_sets(spec.valid)) for name in prompt_settings(each)]
    if unused:
        raise TransformerError(f"Pre-training cuts plain text by --max-length. Leave out {', '.join(unused)}.")
    if spec.best_by not in ("auto", "loss") or spec.override("bleu_lines") or spec.override("bleu_tokenize"):
        raise TransformerError("Pre-training validates only the loss. Leave out --best-by and the settings of BLEU.")
    if not (spec.init_from or spec.tokenizer) and (spec.vocab_size or 0) < MIN_VOCAB_SIZE + DEFAULT_SENTINELS:
        raise TransformerError(
            f"With its sentinels, --vocab-size must be at least {MIN_VOCAB_SIZE + DEFAULT_SENTINELS}."
        )


def _check_data(spec: RunSpec) -> None:
    if not all(table.train for table in spec.corpus):
        raise TransformerError('Each [[corpus]] needs its files, as in train = "pairs.tsv".')
    if spec.valid_split and any(each.name in ("", HELD_OUT_SET) for each in spec.valid_sets):
        raise TransformerError(
            "Give either --valid FILE or --valid-split, not both. "
            f"To use both, name the other set, as in --valid news=FILE. The split is named {HELD_OUT_SET}."
        )
    if spec.train and spec.corpus:
        raise TransformerError("Give either --train or [[corpus]] tables, not both.")
    if spec.pairs and (spec.train or spec.corpus):
        raise TransformerError("Give either pairs or the files to train on, not both.")
    if spec.pairs and not spec.valid:
        for name in filter(
            spec.override, ("columns", "encoding", "source_template", *(() if spec.valid_split else ("patience",)))
        ):
            raise TransformerError(f"With pairs, {name} needs valid.")
    if spec.source_template is not None and spec.is_demo:
        raise TransformerError("--source-template needs --train.")
    if spec.patience and not (spec.valid_sets or spec.valid_split):
        raise TransformerError("--patience needs --valid or --valid-split.")
    if spec.pre_trains:
        return  # The other checks are for pairs.
    for corpus in (*spec.corpora, *(each.corpus for each in spec.valid_sets)):
        names_target = spec.source_template and len(corpus.columns or ()) == 1
        if (
            corpus.columns is not None
            and len({str(name).casefold() for name in corpus.columns}) != 2
            and not names_target
        ):
            raise TransformerError("--columns takes two different columns: the source's and the target's.")
    for name in spec.prompt:
        if spec.corpus and all(name in each.prompt for each in spec.corpus):
            raise TransformerError(
                f"{flag(name)} would not be used, since every [[corpus]] has its own. Leave it out: "
                "the run stores that of the first."
            )


def _check_model(spec: RunSpec) -> None:
    if spec.tokenizer == "":
        raise TransformerError("--tokenizer takes a model: a run's folder, or a Hugging Face name or folder.")
    clashes = [flag(name) for name in ("init_from", "extend_vocabulary", *TOKENIZER_TRAINING) if spec.override(name)]
    if spec.tokenizer and clashes:
        raise TransformerError(
            f"--tokenizer can't go with {' or '.join(clashes)}: it gives a new model the vocabulary of "
            f"{spec.tokenizer}, unchanged."
        )
    if not spec.init_from:
        for name in (*ARCHITECTURE, "vocab_size", "learning_rate"):
            if getattr(spec, name) is None and name not in VARIANTS:
                raise TransformerError(f"{name} can be None only with --init-from.")
        if spec.checkpoint != "best":
            raise TransformerError("--checkpoint needs --init-from RUN. A run always resumes from its latest step.")
        if spec.lora_rank:
            raise TransformerError("--lora-rank needs --init-from: adapters change a model that is already trained.")
        if spec.extend_vocabulary:
            raise TransformerError("--extend-vocabulary needs --init-from: a new vocabulary can encode any text.")
    if spec.width and spec.heads and spec.width % spec.heads:
        raise TransformerError(f"heads ({spec.heads}) must divide width ({spec.width}).")
    if not spec.init_from:
        spec.new_model(spec.vocab_size or 0)  # This refuses an impossible design before the data is read.


def _check_launch(spec: RunSpec) -> None:
    if not spec.out:
        raise TransformerError("Name the run's folder with --out.")
    if "://" in spec.out and not is_bucket(spec.out):
        raise TransformerError("--out must be a local or mounted folder, or gs://BUCKET/RUN.")
    if spec.fsdp and spec.shard_optimizer is False:
        raise TransformerError("--fsdp shards the optimizer's state too. Leave out --no-shard-optimizer.")
    has_rank = spec.hosts is not None and spec.host_id is not None and spec.host_id < spec.hosts
    if spec.coordinator not in (None, "auto") and not has_rank:
        raise TransformerError("--coordinator HOST:PORT needs --hosts N, and --host-id from 0 to N - 1.")
    if spec.coordinator is None and (spec.hosts or spec.host_id is not None):
        raise TransformerError("--hosts and --host-id need --coordinator.")

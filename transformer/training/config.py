"""The settings of training. The flags of `train.py` and the keys of its TOML file are these fields."""

import copy
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, structs

from transformer.data.corpus import DEMO, TASK, Corpus, task_settings
from transformer.decoding.options import SourceLength
from transformer.errors import TransformerError
from transformer.model.config import Activation, Positions
from transformer.settings import Count, Fraction, Natural, NonNegative, Positive, Seed, checked, flag

_BASE: dict[str, Any] = {
    # Paper §3, §5 and table 3.
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "norm_position": "post",
    "activation": "relu",
    "positions": "sinusoidal",
    "vocab_size": 37_000,
    "dropout": 0.1,
    "batch_tokens": 25_000,
    "optimizer": "adam",
    "schedule": "inverse_sqrt",
    "learning_rate": (512 * 4000) ** -0.5,
    "warmup_steps": 4000,
    "epochs": 60,
    "max_steps": 100_000,
    "keep_latest": 5,
}

_TINY: dict[str, Any] = {
    "width": 128,
    "feed_forward": 256,
    "heads": 4,
    "encoder_layers": 4,
    "decoder_layers": 4,
    "norm_position": "pre",
    "activation": "relu",
    "positions": "sinusoidal",
    "vocab_size": 8000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": _TINY
    | {
        "width": 64,
        "feed_forward": 128,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "vocab_size": 1000,
        "dropout": 0.0,
        "batch_tokens": 768,
        "epochs": 1,
        "max_steps": 400,
    },
    "tiny": _TINY
    | {
        "max_han_piece": 1,  # A small corpus has too few examples of each Chinese word.
        # On a small corpus, hiding tokens does more than hiding activations.
        "dropout": 0.1,
        "source_dropout": 0.05,
        "target_dropout": 0.15,
        "label_smoothing": 0.2,
        "learning_rate": 0.008,
        "weight_decay": 0.2,
        "epochs": 13,
    },
    "small": _TINY
    | {
        "width": 256,
        "feed_forward": 1024,
        "encoder_layers": 6,
        "decoder_layers": 4,
        "vocab_size": 16_000,
        "batch_tokens": 8192,
        "learning_rate": 0.002,
        "muon_rate": 0.005,
        "epochs": 30,
    },
    "base": _BASE,
    "big": _BASE
    | {
        "width": 1024,
        "feed_forward": 4096,
        "heads": 16,
        "dropout": 0.3,
        "learning_rate": (1024 * 4000) ** -0.5,
        "max_steps": 300_000,
        "keep_latest": 20,
    },
}

# What release 0.1's `tiny` had instead. Its runs go on with these.
FORMER_TINY: dict[str, Any] = {
    "max_han_piece": 4,
    "dropout": 0.15,
    "source_dropout": 0.0,
    "target_dropout": 0.0,
    "label_smoothing": 0.1,
    "learning_rate": 0.005,
    "weight_decay": 0.1,
    "epochs": 12,
}

# What a preset's new runs remember for decoding. With the paper's penalty, `tiny` writes too little.
# A stronger one loosens the bound on live beams, and waiting for that would nearly double a search's time.
DECODING: dict[str, dict[str, Any]] = {"tiny": {"length_penalty": "average", "alpha": 1.3, "stopping": "heuristic"}}

# What the initial model decides when there is one.
ARCHITECTURE = (
    *("width", "feed_forward", "heads", "encoder_layers", "decoder_layers"),
    *("norm_position", "activation", "positions"),
)

# With --init-from, these replace the preset's.
FINE_TUNING: dict[str, Any] = dict.fromkeys((*ARCHITECTURE, "vocab_size", "learning_rate", "warmup_steps")) | {
    "max_han_piece": 4,  # Unused, but recorded, so it must stay as earlier runs have it.
    "optimizer": "adamw",
    "weight_decay": 0.01,
    "schedule": "linear",
    "dropout": 0.1,
    "source_dropout": 0.0,
    "target_dropout": 0.0,
    "label_smoothing": 0.1,
    "epochs": 3,
}

NAME = re.compile(r"\w[\w.-]*")
UNNAMED, HELD_OUT = "valid", "held_out"

BleuTokenizer = Literal["auto", "13a", "zh", "intl", "char", "none", "ja-mecab", "ko-mecab"]
TOKENIZER_TRAINING = ("vocab_size", "max_han_piece", "tokenizer_sample")


# The validation sets that the setting `valid` names, in each of its forms.


class ValidSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[valid]]` table. What it leaves out is as in training."""

    files: tuple[str, ...] | str
    name: str = ""
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None
    prefix: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def corpus(self) -> Corpus:
        return Corpus(self.files, 1.0, self.columns, self.encoding)

    @property
    def task(self) -> dict[str, str]:
        """Its own options of decoding."""
        return task_settings(self)


def as_entries(valid: Any, origin: str = "") -> Any:
    """The setting as a list, whose tables have been checked. It may be one path, or a table of sets by name."""
    if isinstance(valid, Mapping):
        valid = [valid] if "files" in valid else [_table(name, value) for name, value in valid.items()]
    if isinstance(valid, str | os.PathLike):
        return [valid]
    if not isinstance(valid, list | tuple):
        return valid
    return [_checked_table(entry, origin) if isinstance(entry, Mapping) else entry for entry in valid]


def valid_sets(entries: Sequence[str | ValidSet]) -> tuple[ValidSet, ...]:
    """From tables, and from words as the flag takes them: FILE, NAME=FILE, NAME=SOURCE,TARGET and NAME.KEY=VALUE."""
    sets: list[ValidSet] = []
    for entry in entries:
        if isinstance(entry, ValidSet):
            sets.append(entry)
            continue
        name, equals, value = entry.partition("=")
        owner, _, key = name.rpartition(".")
        if not (equals and NAME.fullmatch(name)) or os.path.exists(entry):
            last = sets.pop() if sets else ValidSet(())
            sets.append(msgspec.structs.replace(last, files=(*last.corpus.paths, entry)))
        elif owner and (key := key.replace("-", "_")) in ("columns", "encoding", *TASK):
            if owner not in (names := [each.name for each in sets]):
                raise TransformerError(f"--valid {name}=… must follow {owner}=FILE.")
            place, setting = names.index(owner), tuple(value.split(",")) if key == "columns" else value
            sets[place] = msgspec.structs.replace(sets[place], **{key: setting})
        else:
            sets.append(ValidSet(_files(value), name))
    _check(sets)
    return tuple(sets)


def _table(name: Any, value: Any) -> Mapping[str, Any]:
    return {"name": name} | (dict(value) if isinstance(value, Mapping) else {"files": value})


def _checked_table(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    where = f"{origin}: [[valid]]" if origin else "[[valid]]"
    if "files" not in table:
        raise TransformerError(f'{where}: each set needs its files, as in files = "dev.tsv".')
    return checked(ValidSet, {str(key).replace("-", "_"): value for key, value in table.items()}, where)


def _files(value: str) -> tuple[str, ...]:
    """A comma may also be part of a file's name, or of an address."""
    is_one = os.path.exists(os.path.expanduser(value)) or value.count("://") == 1
    return (value,) if is_one else tuple(value.split(","))


def _check(sets: Sequence[ValidSet]) -> None:
    names = [each.name or UNNAMED for each in sets]
    for place, (each, name) in enumerate(zip(sets, names, strict=True)):
        paths = each.corpus.paths
        if len(paths) not in (1, 2) or not all(paths):
            raise TransformerError(
                f"A validation set is one file of pairs or two aligned files, not {list(paths)}. "
                "Several sets need names: --valid news=a.tsv captions=b.en,b.de"
            )
        if place and not each.name:
            raise TransformerError(f"The validation set {each.corpus.name} needs a name, since it isn't the first.")
        if not NAME.fullmatch(name):
            raise TransformerError(f"A validation set can't be named {name!r}. Use letters, digits, _, - and dots.")
        if name in names[:place]:
            raise TransformerError(f"Two validation sets are named {name}.")


# The settings that the user gives: those of the TOML file, and over them the flags or arguments.


def given_settings(declaring: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Checked against the fields of the class `declaring`."""
    given = _checked(declaring, settings)
    if given.get("config"):
        from_file = _checked(declaring, _read_toml(given["config"]), origin=given["config"])
        if given.get("train"):
            from_file.pop("corpus", None)
        # A length among the flags replaces the file's, in whichever unit each is.
        for name, other in (("steps", "epochs"), ("epochs", "steps")):
            if given.get(name):
                from_file.pop(other, None)
        if given.get("valid") or given.get("valid_split"):
            from_file = {name: value for name, value in from_file.items() if name not in ("valid", "valid_split")}
        given = from_file | given
    return {name: value for name, value in given.items() if value is not None or name != "preset"}


def _checked(declaring: type, settings: dict[str, Any], origin: str = "") -> dict[str, Any]:
    named = {name.replace("-", "_"): value for name, value in settings.items()}
    lone = {name: [named[name]] for name in ("train", "exclude", "freeze") if isinstance(named.get(name), str | Path)}
    valid = {"valid": as_entries(named["valid"], origin)} if "valid" in named else {}
    return checked(declaring, named | lone | valid, origin)


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise TransformerError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise TransformerError(f"{path}: not valid TOML in UTF-8: {error}") from error


# The settings of training. The flags of `train.py` and the keys of its TOML file are these fields.


@dataclass(frozen=True, init=False)
class TrainConfig:
    """Train a Transformer, or go on with the run in --out. Settings come from the preset, then --config, then flags."""

    out: str = ""
    """The run's folder."""
    train: tuple[str, ...] = ()
    """One file of pairs, or two aligned files. With no data, the synthetic demo is trained."""
    valid: tuple[str | ValidSet, ...] = ()
    """Validation data in the same forms, or named sets. The first chooses the best checkpoint."""
    valid_split: Count | None = None
    """Hold out this many training pairs, sharing no source with the rest, as the first validation set."""
    columns: tuple[str | int, ...] | None = None
    """The source's and the target's column: names, language tags, or numbers from 1."""
    encoding: str | None = None
    """The files' encoding, if not UTF-8."""
    clean: bool = False
    """Leave out duplicates, copied sources, wrong languages and implausible lengths, as `transformer clean` does."""
    exclude: tuple[str, ...] = ()
    """Test sets, as pairs or as lines of either side. A pair that shares a text with one is left out."""
    corpus: tuple[Corpus, ...] = ()
    """Several corpora, as [[corpus]] tables in the TOML file."""
    preset: Literal["demo", "tiny", "small", "base", "big"] | None = None
    """The model's size and recipe: tiny if data is named, and otherwise demo."""
    config: str | None = None
    """A TOML file of settings."""
    init_from: str | None = None
    """Fine-tune this model: one of our runs, or a Hugging Face name or folder."""
    lora_rank: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """With --init-from: train only an adapter of this rank beside each of the layers' matrices. 16 is usual."""
    freeze: tuple[str, ...] = ()
    """Parts that stay as they are, such as encoder, embedding, cross_attention or 'decoder/layer_[0-2]'."""
    prefix: str | None = None
    """Text put before each source. The run remembers it."""
    source_language: str | None = None
    """The model's own code, or a plain one such as de. NLLB, M2M100 and mBART need it. The run remembers it."""
    target_language: str | None = None
    """The same, for the targets. It also chooses BLEU's tokeniser."""

    tokenizer: str | None = None
    """Use this model's vocabulary, and learn none: one of our runs, or a Hugging Face name or folder."""
    vocab_size: Annotated[int, Meta(ge=280, le=2**20)] | None = None
    """The most pieces in the joint vocabulary. A small corpus gets fewer."""
    extend_vocabulary: bool = False
    """With --init-from: add the characters that the training data has and the model's vocabulary lacks."""
    max_han_piece: Count = 4
    """The most Chinese characters in one piece; 1 in tiny."""
    tokenizer_sample: Count = 500_000
    """The tokenizer learns from this many pairs, drawn with the seed."""
    max_length: Annotated[int, Meta(ge=2, le=2048)] = 256
    """Pairs with more tokens on either side are skipped."""
    max_source_length: SourceLength | None = None
    """Decoding splits lines with more tokens. By default, about the longest source that is trained on."""

    width: Annotated[int, Meta(ge=2, le=16384, multiple_of=2)] | None = None
    """The paper's d_model."""
    feed_forward: Annotated[int, Meta(ge=1, le=131072)] | None = None
    """The paper's d_ff."""
    heads: Count | None = None
    """Attention heads; must divide the width."""
    encoder_layers: Annotated[int, Meta(ge=1, le=128)] | None = None
    """Layers in the encoder."""
    decoder_layers: Annotated[int, Meta(ge=1, le=128)] | None = None
    """Layers in the decoder."""
    norm_position: Literal["post", "pre"] | None = None
    """LayerNorm after each residual sum, as in the paper, or before each sub-layer."""
    activation: Activation | None = None
    """Of the feed-forward networks. The paper's is relu."""
    positions: Positions | None = None
    """How the model knows the order of tokens: the paper's sinusoidal, T5's relative, or BART's learnt."""
    dropout: Fraction = 0.15
    """On the embeddings and on each sub-layer's output; 0.1 in tiny."""
    source_dropout: Fraction = 0.0
    """The share of the source's tokens that are hidden in training, which helps a small corpus; 0.05 in tiny."""
    target_dropout: Fraction = 0.0
    """The same, for the earlier target tokens that the decoder reads; 0.15 in tiny."""

    steps: Count | None = None
    """The run's total. By default it follows from --epochs. A larger number extends a run."""
    epochs: Positive = 12
    """Without --steps: passes over the corpus; 13 in tiny. A larger number extends a run."""
    max_steps: Count = 100_000
    """Without --steps: the most steps that the epochs may come to. The default binds only a preset's epochs."""
    batch_tokens: Count = 2048
    """Real target tokens in a step, over all devices and hosts."""
    optimizer: Literal["adam", "adamw", "muon"] = "muon"
    """Muon updates the layers' matrices, and AdamW the rest."""
    learning_rate: Positive | None = 0.005
    """Adam's peak rate; 0.008 in tiny. With --init-from, the default suits the model's family, or --lora-rank."""
    muon_rate: Positive = 0.01
    """Muon's peak rate."""
    schedule: Literal["inverse_sqrt", "linear", "constant"] = "linear"
    """After the warm-up, decay as in the paper, or in a line to zero, or not at all."""
    warmup_steps: Natural | None = None
    """By default, a tenth of the run."""
    weight_decay: NonNegative = 0.1
    """For adamw and muon; 0.2 in tiny."""
    label_smoothing: Fraction = 0.1
    """The share of each target that is spread over the whole vocabulary; 0.2 in tiny."""
    clip_norm: NonNegative = 1.0
    """Longer gradients are scaled down to this; 0 is off."""
    seed: Seed = 0
    """Fixes the first weights, the order of the data and dropout."""

    valid_every: Count | None = None
    """Steps between validations, each of which also saves. By default, a fifth of the run, up to 2,000."""
    bleu_lines: Count = 3000
    """Validation BLEU is of the greedy output for this many lines."""
    bleu_tokenize: BleuTokenizer = "auto"
    """sacreBLEU's tokeniser: auto is zh for Chinese, char for other scripts without spaces, and otherwise 13a."""
    best_by: Literal["bleu", "loss"] = "bleu"
    """What makes a checkpoint the best."""
    patience: Count | None = None
    """Stop after this many validations in a row without a new best."""
    time_limit: Positive | None = None
    """Save and exit after this many minutes."""
    save_every: Count | None = None
    """Steps between checkpoints. By default, as --valid-every."""
    keep_latest: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_best: Count = 2
    """How many of the best checkpoints to keep as well."""
    log_every: Count = 50
    """Steps between the lines of metrics.jsonl."""
    profile: str | None = None
    """Write a JAX profiler trace of a few steps to this folder."""
    prepare_only: bool = False
    """Learn the vocabulary and tokenise, then stop. The same command without it then starts at once, on any devices."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the matrix products. Weights stay float32. auto is bfloat16 where the hardware gains from it."""
    devices: Count | None = None
    """How many of this host's devices to use; by default, all."""
    accumulate: Count | None = None
    """Micro-batches in a step. By default, as few as fit by the compiler's count, and more if memory runs out."""
    remat: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    shard_optimizer: bool = False
    """Divide Adam's state among the devices, to save memory."""
    coordinator: str | None = None
    """For several hosts: the first one's HOST:PORT, or auto on a TPU pod or under Slurm."""
    hosts: Count | None = None
    """The number of processes."""
    host_id: Natural | None = None
    """This process's number, from 0."""
    peer_timeout: Count = 60
    """A host that is silent for this many seconds is lost, and the others stop."""

    def __init__(self, **settings: Any) -> None:
        settings.pop("_given", None)  # It comes along with `vars(config)`.
        given = given_settings(TrainConfig, settings)
        for name, value in (_defaults(given) | given | {"_given": given}).items():
            object.__setattr__(self, name, value)
        self._check_data()
        self._check_vocabulary()
        self._check_combinations()

    @property
    def task(self) -> dict[str, str]:
        return task_settings(self)

    @property
    def corpora(self) -> tuple[Corpus, ...]:
        if not self.corpus:
            return (Corpus(self.train or DEMO + "train", 1.0, self.columns, self.encoding),)
        return tuple(
            structs.replace(each, columns=each.columns or self.columns, encoding=each.encoding or self.encoding)
            for each in self.corpus
        )

    @property
    def valid_sets(self) -> tuple[ValidSet, ...]:
        if not (self.valid or self.train or self.corpus or self.valid_split):
            return (ValidSet(DEMO + "valid"),)
        return tuple(
            structs.replace(each, columns=each.columns or self.columns, encoding=each.encoding or self.encoding)
            for each in valid_sets(self.valid)
        )

    def _check_data(self) -> None:
        if not self.out:
            raise TransformerError("Name the run's folder with --out.")
        if "://" in self.out:
            raise TransformerError("--out must be a local or mounted folder.")
        if self.valid_split and any(each.name in ("", HELD_OUT) for each in self.valid_sets):
            raise TransformerError(
                "Give either --valid FILE or --valid-split, not both. "
                f"Beside the split, which is named {HELD_OUT}, a set needs a name of its own: --valid news=FILE"
            )
        if self.train and self.corpus:
            raise TransformerError("Give either --train or [[corpus]] tables, not both.")
        for corpus in (*self.corpora, *(each.corpus for each in self.valid_sets)):
            if len(corpus.paths) not in (1, 2):
                raise TransformerError(
                    f"A corpus is one file of pairs or two aligned files, not {len(corpus.paths)}. "
                    "Several corpora are [[corpus]] tables in the TOML file."
                )
            if corpus.columns is not None and len({str(name).casefold() for name in corpus.columns}) != 2:
                raise TransformerError("--columns takes two different columns: the source's and the target's.")
        for name in self.task:
            if self.corpus and all(name in each.task for each in self.corpus):
                raise TransformerError(
                    f"{flag(name)} would not be used, since every [[corpus]] has its own. Leave it out: "
                    "the run remembers that of the first."
                )

    def _check_vocabulary(self) -> None:
        if self.tokenizer is None:
            return
        if not self.tokenizer:
            raise TransformerError("--tokenizer takes a model: one of our runs, or a Hugging Face name or folder.")
        chosen = chosen_settings(self)
        clashes = [flag(name) for name in ("init_from", "extend_vocabulary", *TOKENIZER_TRAINING) if chosen.get(name)]
        if clashes:
            raise TransformerError(
                f"--tokenizer can't go with {' or '.join(clashes)}: it gives a new model the vocabulary of "
                f"{self.tokenizer}, unchanged."
            )

    def _check_combinations(self) -> None:
        if not self.init_from:
            for name in FINE_TUNING:
                if getattr(self, name) is None and name != "warmup_steps":
                    raise TransformerError(f"{name} can be None only with --init-from.")
        if self.lora_rank and not self.init_from:
            raise TransformerError("--lora-rank needs --init-from: adapters change a model that is already trained.")
        if self.extend_vocabulary and not self.init_from:
            raise TransformerError("--extend-vocabulary needs --init-from: a new vocabulary spells any text.")
        if self.width and self.heads and self.width % self.heads:
            raise TransformerError(f"heads ({self.heads}) must divide width ({self.width}).")
        if self.shard_optimizer and self.optimizer == "muon":
            raise TransformerError("--shard-optimizer needs --optimizer adam or adamw: Muon uses whole matrices.")
        if self.patience and not (self.valid_sets or self.valid_split):
            raise TransformerError("--patience needs --valid or --valid-split.")
        placed = self.hosts is not None and self.host_id is not None and self.host_id < self.hosts
        if self.coordinator not in (None, "auto") and not placed:
            raise TransformerError("--coordinator HOST:PORT needs --hosts N, and --host-id from 0 to N - 1.")
        if self.coordinator is None and (self.hosts or self.host_id is not None):
            raise TransformerError("--hosts and --host-id need --coordinator.")


def chosen_settings(config: TrainConfig) -> dict[str, Any]:
    """Those that the user gave, in the TOML file or directly."""
    given = vars(config)["_given"]
    if len(given) < len(fields(config)):
        return dict(given)
    # `dataclasses.replace` passes every setting on, chosen or not.
    usual = {field.name: field.default for field in fields(config)} | _defaults(given)
    return {name: value for name, value in given.items() if name == "preset" or value != usual[name]}


def with_other_tiny_defaults(config: TrainConfig, defaults: dict[str, Any]) -> TrainConfig:
    """These replace what the preset `tiny` gave. What the user chose stays, and the rest doesn't count as chosen."""
    chosen, tiny = chosen_settings(config), PRESETS["tiny"]
    if _copies_tiny(config):
        defaults = {name: value for name, value in defaults.items() if getattr(config, name) == tiny[name]}
        chosen = {name: value for name, value in chosen.items() if name not in defaults}
    elif config.preset != "tiny" or config.init_from:
        return config
    changed = copy.copy(config)
    for name, value in (defaults | chosen | {"_given": chosen}).items():
        object.__setattr__(changed, name, value)
    return changed


def _copies_tiny(config: TrainConfig) -> bool:
    """`dataclasses.replace` and `vars` pass on all of tiny's values, even to another preset or to a fine-tune."""
    given, tiny = vars(config)["_given"], PRESETS["tiny"]
    return tiny.keys() <= given.keys() and all(
        given[name] == tiny[name] for name in ("source_dropout", "target_dropout")
    )


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    has_data = given.get("train") or given.get("corpus")
    preset = given.get("preset") or ("tiny" if has_data else "demo")
    return PRESETS[preset] | (FINE_TUNING if given.get("init_from") else {}) | {"preset": preset}

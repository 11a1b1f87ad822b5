"""Reads and writes a model folder's `config.json` and `tokenizer/`. Its parameters are in `checkpoints/`."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from transformer.errors import TransformerError, first_line
from transformer.files import write_atomically, write_json
from transformer.model.config import ModelConfig
from transformer.storage import migrate
from transformer.text.normalize import CorpusStatistics
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import BpeTokenizer
from transformer.tokenizers.families import make_tokenizer

FORMAT_VERSION = 3
CONFIG = "config.json"


@dataclass(frozen=True)
class GenerationConfig:
    """How a model expects to be decoded. It is stored in `config.json` under "usage", so its field names are fixed."""

    # These are the statistics of the training sources, for normalising input. They are None if the sources weren't
    # normalised, as for the task `generate` and for an imported model.
    source_habits: CorpusStatistics | None = field(default=None, kw_only=True)
    max_source_length: int = 512  # A line with more tokens is split.
    length_margin: int = 64  # Output is capped at twice the source's tokens, plus this.
    max_output_length: int = 1024
    options: dict[str, Any] = field(default_factory=dict)  # These are defaults for DecodeOptions.
    banned_ids: tuple[int, ...] = ()
    renormalises: bool = False  # Beam search renormalises the log-probabilities after the logits processors.
    forces_end: bool = False  # The last position under the length cap is reserved for end-of-sentence.
    forced_first: tuple[int, ...] = ()  # Every output begins with these, unless a target language replaces them.
    summarises: bool = False  # A line is one text, so a long one is truncated instead of being split.
    prefixes: dict[str, str] = field(default_factory=dict)  # These are task prefixes, under keys such as "en to de".
    added_rows: tuple[int, ...] = ()  # These are the token ids that --extend-vocabulary added in this run.
    source_template: str | None = None  # The run built its sources from records' fields with this template.


@dataclass(frozen=True)
class FolderConfig:
    """The contents of `config.json`."""

    family: str  # It is "transformer", or the family that the initial parameters were imported from.
    model: ModelConfig
    tokenizer: str
    tokenizer_files: tuple[str, ...]
    usage: GenerationConfig
    training: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class StoredModel:
    """Everything that defines a model, whether it was read from a run or imported."""

    family: str
    config: ModelConfig
    tokenizer: Tokenizer
    generation_config: GenerationConfig
    params: dict[str, Any] = field(repr=False)
    origin: str = ""  # This says which checkpoint the parameters came from, for messages.

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """The tokens that are never generated. In our own vocabularies, no target holds padding or the start token."""
        control = (self.config.pad_id, self.config.start_id) if isinstance(self.tokenizer, BpeTokenizer) else ()
        return tuple(
            token for token in (*self.generation_config.banned_ids, *control) if token < self.config.vocab_size
        )

    def with_generation(self, **changes: Any) -> "StoredModel":
        return replace(self, generation_config=replace(self.generation_config, **changes))


def is_model_folder(folder: Path) -> bool:
    """Whether this package wrote the folder. A Hugging Face folder has a `config.json` too."""
    return (folder / CONFIG).is_file() and "format_version" in _read_config(folder)


def write_folder(folder: Path, model: StoredModel, training: dict[str, Any] | None = None) -> None:
    tokenizer = model.tokenizer
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    for name, contents in tokenizer.files.items():
        write_atomically(folder / "tokenizer" / name, contents)
    names = tuple(tokenizer.files)
    config = FolderConfig(model.family, model.config, tokenizer.kind, names, model.generation_config, training)
    write_json(folder / CONFIG, config)


def read_folder(folder: Path) -> StoredModel:
    """Read the model without its parameters."""
    stored = _read_config(folder)
    if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise TransformerError(
            f"{folder}: has format version {stored.get('format_version')}, and this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade the package."
        )
    try:
        config = msgspec.convert(stored, FolderConfig)
        files = {name: (folder / "tokenizer" / name).read_bytes() for name in config.tokenizer_files}
        tokenizer = make_tokenizer(config.tokenizer, files, str(folder))
    except (OSError, ValueError) as error:
        raise TransformerError(f"{folder}: its {CONFIG} or tokenizer is damaged: {first_line(error)}") from error
    generation_config = migrate.migrate_generation_config(folder, config, tokenizer)
    return StoredModel(config.family, config.model, tokenizer, generation_config, {})


def read_training_record(folder: Path) -> dict[str, Any] | None:
    """Read the record of the run that trained the model, in today's format. An averaged or saved model has none."""
    stored = _read_config(folder)
    if stored.get("training") and stored["format_version"] < FORMAT_VERSION:
        return migrate.migrate_record(folder, stored["training"], stored["model"])
    return stored.get("training")


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise TransformerError(f"{folder / CONFIG}: can't be read: {first_line(error)}") from error

"""All that is particular to a family of models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformer.model.config import ModelConfig
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import BpeTokenizer

Settings = dict[str, Any]  # The contents of a config.json.
Tensors = dict[str, Any]  # By transformers' names.


# All that is particular to a family of models.


@dataclass(frozen=True)
class HuggingFaceFormat:
    """How transformers stores the family's models."""

    model_type: str
    read_config: Callable[[Settings], ModelConfig]
    write_config: Callable[[ModelConfig], Settings]
    # Our name for each weight, with slashes, and theirs.
    weight_names: Callable[[ModelConfig], dict[str, str]]
    # The names under which a file may hold the shared embedding table.
    table_aliases: tuple[str, ...]
    length_setting: str  # The setting that holds the longest input, in tokens.
    length_margin: int
    # What transformers takes for the settings that config.json leaves out.
    defaults: Settings = field(default_factory=dict, hash=False)
    tokenizer_class: str = ""  # Its name there, where that alone tells two families of one `model_type` apart.
    summarises: bool = False  # Unless config.json names other tasks.
    # The first changes to the tensors after they are found.
    begin_import: Callable[[ModelConfig, Tensors], Tensors] = lambda _, tensors: tensors
    # The last changes to the tensors before they are written.
    finish_export: Callable[[ModelConfig, Tensors], Tensors] = lambda _, tensors: tensors


@dataclass(frozen=True)
class Family:
    name: str
    tokenizer: type[Tokenizer]
    fine_tuning_rate: float
    hugging_face: HuggingFaceFormat | None
    # The rows of the embedding table that training leaves as they are.
    frozen_rows: Callable[[ModelConfig], tuple[int, ...]] = lambda _: ()
    # Whether the tokenizer's files, in another toolkit's hands, add end-of-sentence to a source.
    files_add_end: bool = True


class Unsupported(Exception):
    """A setting that our model has no counterpart for."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name} = {value!r}")


# The models that are trained here from nothing.

OWN = Family("transformer", BpeTokenizer, fine_tuning_rate=3e-4, hugging_face=None, files_add_end=False)

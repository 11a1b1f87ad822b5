"""Describes a model family, such as Marian or T5: its tokenizer, its fine-tuning defaults and its stored format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformer.model.config import Activation, ModelConfig
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import BpeTokenizer

Settings = dict[str, Any]  # The contents of a config.json.
Tensors = dict[str, Any]  # The keys are transformers' names.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}


@dataclass(frozen=True)
class HuggingFaceFormat:
    """How transformers stores the family's models."""

    model_type: str
    read_config: Callable[[Settings], ModelConfig]
    write_config: Callable[[ModelConfig], Settings]
    # Maps each of our parameter paths, joined by slashes, to transformers' name.
    weight_names: Callable[[ModelConfig], dict[str, str]]
    # The names under which a file may hold the shared embedding table.
    table_aliases: tuple[str, ...]
    length_setting: str  # This key of config.json holds the maximum input length, in tokens.
    length_margin: int  # By default an output may have twice its source's tokens, plus this many.
    # transformers uses these values for the settings that config.json leaves out.
    defaults: Settings = field(default_factory=dict, hash=False)
    tokenizer_class: str = ""  # It is set only where two families share a `model_type`.
    summarises: bool = False  # The tasks that config.json names override this.
    # These hooks adjust the tensors just after they are read, and just before they are written.
    begin_import: Callable[[ModelConfig, Tensors], Tensors] = lambda _, tensors: tensors
    finish_export: Callable[[ModelConfig, Tensors], Tensors] = lambda _, tensors: tensors


@dataclass(frozen=True)
class Family:
    name: str
    tokenizer: type[Tokenizer]
    fine_tuning_learning_rate: float
    hugging_face: HuggingFaceFormat | None
    # Training doesn't update these rows of the embedding table.
    frozen_rows: Callable[[ModelConfig], tuple[int, ...]] = lambda _: ()
    # This says whether the tokenizer appends end-of-sentence to a source when another toolkit loads its files.
    tokenizer_adds_eos: bool = True


class UnsupportedSetting(Exception):
    """A setting that our model has no counterpart for."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name} = {value!r}")


# This is the family of the models that are trained here from scratch.
TRANSFORMER = Family(
    "transformer", BpeTokenizer, fine_tuning_learning_rate=3e-4, hugging_face=None, tokenizer_adds_eos=False
)

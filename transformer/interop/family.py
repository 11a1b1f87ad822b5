"""What we need to know of a family of Hugging Face models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformer.model.config import ModelConfig

Settings = dict[str, Any]  # The contents of a config.json.


@dataclass(frozen=True)
class Family:
    name: str  # Its `model_type`, and the kind of its tokenizer.
    read_config: Callable[[Settings], ModelConfig]
    write_config: Callable[[ModelConfig], Settings]
    # Our name for each weight, with slashes, and theirs.
    weight_names: Callable[[ModelConfig], dict[str, str]]
    # The names under which a file may hold the shared embedding table.
    table_aliases: tuple[str, ...]
    tokenizer_files: tuple[str, ...]
    length_setting: str  # The setting that holds the longest input, in tokens.
    length_margin: int


class Unsupported(Exception):
    """A setting that our model has no counterpart for."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name} = {value!r}")

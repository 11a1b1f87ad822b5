"""How long a model's sentences may be."""

from transformer.decoding.options import MAX_LENGTH
from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.settings import flag


def most_tokens(config: ModelConfig) -> int:
    """In a source or an output of this model."""
    return min(config.max_positions or MAX_LENGTH, MAX_LENGTH)


def check_lengths(config: ModelConfig, **settings: int | None) -> None:
    """Refuse a setting that would take a sentence past the end of a learnt table of positions."""
    for name, length in settings.items():
        if length and 0 < config.max_positions < length:
            raise TransformerError(
                f"{flag(name)} can't be {length:,}: the model has positions for only {config.max_positions:,} tokens."
            )

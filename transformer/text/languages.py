"""Settles a pair of languages for a model."""

from typing import NamedTuple

from transformer.errors import TransformerError
from transformer.text.language_codes import own_code
from transformer.text.tokenizer import Tokenizer


class Languages(NamedTuple):
    source: str | None = None
    target: str | None = None


def any_languages(tokenizer: Tokenizer) -> Languages:
    """A pair for checks and benchmarks, which may use any: English to German, if the model needs one and has them."""
    if not tokenizer.needs_languages:
        return Languages()

    def code(wanted: str, otherwise: str) -> str:
        try:
            return own_code(wanted, tokenizer.languages, "")
        except TransformerError:
            return otherwise

    return Languages(code("en", tokenizer.languages[0]), code("de", tokenizer.languages[-1]))

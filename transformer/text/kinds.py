"""The tokenizer classes, by the kind that a model's folder names."""

import contextlib
from collections.abc import Iterator, Mapping

from transformer.errors import TransformerError, first_line
from transformer.text.added_tokens import with_added_tokens
from transformer.text.bpe import BpeTokenizer
from transformer.text.marian import MarianTokenizer
from transformer.text.t5 import T5Tokenizer
from transformer.text.tokenizer import Tokenizer

TOKENIZERS: dict[str, type[Tokenizer]] = {each.kind: each for each in (BpeTokenizer, T5Tokenizer, MarianTokenizer)}


def make_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    with _reading(model_name):
        return TOKENIZERS[kind](files)


def import_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    """From the files that transformers wrote, and not those of one of our folders."""
    with _reading(model_name):
        return TOKENIZERS[kind](with_added_tokens(files))


@contextlib.contextmanager
def _reading(model_name: str) -> Iterator[None]:
    try:
        yield
    except TransformerError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise TransformerError(f"{model_name}: its tokenizer can't be read: {first_line(error)}") from error

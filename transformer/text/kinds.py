"""The tokenizer classes, by the kind that a model's folder names."""

import contextlib
from collections.abc import Iterator, Mapping

from transformer.errors import TransformerError, first_line
from transformer.text.added_tokens import ImportedTokenizer, with_added_tokens
from transformer.text.bart import BartTokenizer
from transformer.text.bpe import BpeTokenizer
from transformer.text.m2m100 import M2m100Tokenizer
from transformer.text.marian import MarianTokenizer
from transformer.text.mbart import MbartTokenizer
from transformer.text.nllb import NllbTokenizer
from transformer.text.t5 import T5Tokenizer
from transformer.text.tokenizer import Tokenizer

IMPORTED: dict[str, type[ImportedTokenizer]] = {
    each.kind: each
    for each in (T5Tokenizer, MarianTokenizer, BartTokenizer, NllbTokenizer, M2m100Tokenizer, MbartTokenizer)
}
TOKENIZERS: dict[str, type[Tokenizer]] = {BpeTokenizer.kind: BpeTokenizer, **IMPORTED}


def make_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    with _reading(model_name):
        return TOKENIZERS[kind](files)


def import_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str, rows: int | None = None) -> Tokenizer:
    """From the files that transformers wrote, and not those of one of our folders. `rows` is the model's vocab_size."""
    with _reading(model_name):
        return IMPORTED[kind](with_added_tokens(IMPORTED[kind].completed(files, rows)))


@contextlib.contextmanager
def _reading(model_name: str) -> Iterator[None]:
    try:
        yield
    except TransformerError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise TransformerError(f"{model_name}: its tokenizer can't be read: {first_line(error)}") from error

"""The tokenizer classes, by the kind that a model's folder names."""

from collections.abc import Mapping

from transformer.errors import TransformerError, first_line
from transformer.text.bpe import BpeTokenizer
from transformer.text.marian import MarianTokenizer
from transformer.text.t5 import T5Tokenizer
from transformer.text.tokenizer import Tokenizer

TOKENIZERS: dict[str, type[Tokenizer]] = {each.kind: each for each in (BpeTokenizer, T5Tokenizer, MarianTokenizer)}


def make_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    try:
        return TOKENIZERS[kind](files)
    except TransformerError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise TransformerError(f"{model_name}: its tokenizer can't be read: {first_line(error)}") from error

"""The tokenizer classes, by the kind that a model's folder names."""

from transformer.text.bpe import BpeTokenizer
from transformer.text.tokenizer import Tokenizer

TOKENIZERS: dict[str, type[Tokenizer]] = {tokenizer.kind: tokenizer for tokenizer in (BpeTokenizer,)}

"""The models that are trained here from nothing."""

from transformer.interop.families.family import Family
from transformer.text.bpe import BpeTokenizer

OWN = Family("transformer", BpeTokenizer, fine_tuning_rate=3e-4, hugging_face=None, files_add_end=False)

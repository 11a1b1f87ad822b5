"""The supported model families, keyed by the name that a model's folder stores."""

from transformer.interop.families.fairseq import BART, M2M100, MARIAN, MBART, NLLB
from transformer.interop.families.family import TRANSFORMER
from transformer.interop.families.t5 import MT5, T5

FAMILIES = {family.name: family for family in (TRANSFORMER, T5, MT5, MARIAN, BART, MBART, M2M100, NLLB)}

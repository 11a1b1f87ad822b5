"""The families of models, by the name that a model's folder gives."""

from transformer.interop.families.bart import BART, MBART
from transformer.interop.families.m2m100 import M2M100, NLLB
from transformer.interop.families.marian import MARIAN
from transformer.interop.families.own import OWN
from transformer.interop.families.t5 import MT5, T5

FAMILIES = {family.name: family for family in (OWN, T5, MT5, MARIAN, BART, MBART, M2M100, NLLB)}

"""The families of models, by the name that a model's folder gives."""

from transformer.interop.families.marian import MARIAN
from transformer.interop.families.own import OWN
from transformer.interop.families.t5 import T5

FAMILIES = {family.name: family for family in (OWN, T5, MARIAN)}

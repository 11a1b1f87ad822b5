"""The checksum of the weights in a resume record of version 1. It must stay as that release computed it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.storage.arrays import checksum


def first_releases_checksum(params: dict[str, Any], precision: str) -> int:
    """Of float32 or bfloat16 weights, with self-attention's first three projections fused."""
    weights = {name: np.asarray(weight) for name, weight in flatten_dict(params).items()}
    for *layer, _, leaf in [name for name in weights if name[-3:-1] == ("self_attention", "query")]:
        parts = [weights.pop((*layer, part, leaf)) for part in ("query", "key", "value")]
        weights[*layer, "fused", leaf] = np.concatenate(parts)
    if precision == "bfloat16":
        weights.setdefault(("embedding", "kernel"), weights["embedding", "table"])
        weights |= {name: weight.astype(jnp.bfloat16) for name, weight in weights.items() if name[-1] == "kernel"}
    return checksum(unflatten_dict(weights))

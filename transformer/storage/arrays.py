"""Tells one set of weights from another, and checks those that users hand in."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.errors import TransformerError


def checksum(tree: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


def checked_params(params: Mapping[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """A float32 copy, if they have the names and shapes of `like` and are finite."""
    if not isinstance(params, Mapping) or "params" in params:
        raise TransformerError('Give a tree of weights like `model.params`, with no "params" around it.')
    given, expected = (flatten_dict(dict(tree), sep="/") for tree in (params, like))
    for name in sorted(given.keys() ^ expected.keys()):
        raise TransformerError(f"The weights lack {name}." if name in expected else f"The model has no weight {name}.")
    copies = {name: np.array(weight, np.float32) for name, weight in given.items()}
    for name, weight in copies.items():
        if weight.shape != expected[name].shape:
            raise TransformerError(f"{name} has the shape {weight.shape}, but the model's is {expected[name].shape}.")
        if not np.isfinite(weight).all():
            raise TransformerError(f"{name} holds numbers that aren't finite.")
    return unflatten_dict(copies, sep="/")

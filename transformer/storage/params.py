"""Parameter trees: their checksums, and the frozen parameters that a LoRA run stores once."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.files import atomic_writer
from transformer.model.network import Params

FROZEN_FILE = "base.npz"
DOWN, UP, ROWS, GAIN = "_down", "_up", "_rows", "_gain"
FlatParams = dict[str, Any]  # Arrays by their names with slashes.


# Tells one set of weights from another, and checks those that users hand in.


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


# The base: the weights that a run doesn't train. They are stored once, and its checkpoints hold only the rest.
# A weight W of the base may have a change among those that train, under W's name and an ending:
#     an adapter      W + gain · up @ down
#     added rows      W[the added rows] + gain · rows
# The gain is a fixed number, kept in the base. It lets one learning rate suit weights of any size.


def frozen_checksum(base: FlatParams) -> int:
    layout = repr([(name, base[name].shape) for name in sorted(base)])
    return zlib.crc32(layout.encode(), checksum(base))


def write_frozen(folder: Path, base: FlatParams) -> None:
    with atomic_writer(folder / FROZEN_FILE) as file:
        np.savez(file, **base)


def read_frozen(folder: Path, expected_checksum: int) -> FlatParams:
    path = folder / FROZEN_FILE

    def unusable(state: str) -> TransformerError:
        return TransformerError(
            f"{path}: the run's base weights are {state}. Its checkpoints hold only what it trained, so put the "
            "file back from a copy of the run."
        )

    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            base = dict(stored)
    except FileNotFoundError as error:
        raise unusable("missing") from error
    except Exception as error:  # zipfile and numpy raise many kinds.
        if is_out_of_memory(error) or getattr(error, "errno", None):
            raise TransformerError(f"{path}: can't be read now ({first_line(error)}).") from error
        raise unusable("damaged") from error
    if frozen_checksum(base) != expected_checksum:
        raise unusable("damaged, or from another run")
    return base


def merge_into(base: FlatParams, trained: Params, added_rows: Sequence[int]) -> Params:
    """The whole model's weights. Entries of `base` are replaced one at a time, so that it needn't be held twice."""
    changes = flatten_dict(trained, sep="/")
    for name in [name.removesuffix(GAIN) for name in base if name.endswith(GAIN)]:
        gain = base.pop(name + GAIN)
        if name + ROWS in changes:
            base[name] = base[name].copy()
            base[name][list(added_rows)] += gain * changes.pop(name + ROWS)
        else:
            base[name] = base[name] + (gain * changes.pop(name + UP)) @ changes.pop(name + DOWN)
    return unflatten_dict(base | changes, sep="/")

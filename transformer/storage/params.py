"""Parameter trees: checksums, validation, and the frozen parameters of a run with LoRA or --freeze.

Frozen parameters are stored once, in base.npz, and checkpoints hold only the trainable ones. A frozen matrix W may have
a trainable delta, which is stored under W's name plus a suffix:

    LoRA adapter            W + gain · up @ down
    added embedding rows    W[added rows] + gain · rows

The gain is a constant, stored with the frozen parameters. It lets one learning rate suit matrices of any scale.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.buckets import is_failed_request
from transformer.errors import TransformerError, first_line, is_out_of_memory
from transformer.files import atomic_writer
from transformer.model.network import Params

FROZEN_FILE = "base.npz"
DOWN, UP, ROWS, GAIN = "_down", "_up", "_rows", "_gain"
FlatParams = dict[str, Any]  # The keys are parameter paths, joined with slashes.


def checksum(tree: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


def validate_params(params: Mapping[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Return a float32 copy of a user's parameters, which must be finite and have the names and shapes of `like`."""
    if not isinstance(params, Mapping) or "params" in params:
        raise TransformerError('Give a tree of parameters like `model.params`, with no "params" around it.')
    actual, expected = (flatten_dict(dict(tree), sep="/") for tree in (params, like))
    for name in sorted(actual.keys() ^ expected.keys()):
        raise TransformerError(f"The parameters lack {name}." if name in expected else f"Unknown parameter {name}.")
    copies = {name: np.array(array, np.float32) for name, array in actual.items()}
    for name, array in copies.items():
        if array.shape != expected[name].shape:
            raise TransformerError(f"{name} has the shape {array.shape}, but the model's is {expected[name].shape}.")
        if not np.isfinite(array).all():
            raise TransformerError(f"{name} holds numbers that aren't finite.")
    return unflatten_dict(copies, sep="/")


def frozen_checksum(frozen: FlatParams) -> int:
    layout = repr([(name, frozen[name].shape) for name in sorted(frozen)])
    return zlib.crc32(layout.encode(), checksum(frozen))


def write_frozen(folder: Path, frozen: FlatParams) -> None:
    with atomic_writer(folder / FROZEN_FILE) as file:
        np.savez(file, **frozen)


def read_frozen(folder: Path, expected_checksum: int) -> FlatParams:
    path = folder / FROZEN_FILE

    def unusable_error(state: str) -> TransformerError:
        return TransformerError(
            f"{path}: the run's frozen parameters are {state}. Its checkpoints hold only what it trained, so put the "
            "file back from a copy of the run."
        )

    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            frozen = dict(stored)
    except FileNotFoundError as error:
        raise unusable_error("missing") from error
    except Exception as error:  # zipfile and numpy raise many kinds.
        if is_out_of_memory(error) or is_failed_request(error) or getattr(error, "errno", None):
            raise TransformerError(f"{path}: can't be read now ({first_line(error)}).") from error
        raise unusable_error("damaged") from error
    if frozen_checksum(frozen) != expected_checksum:
        raise unusable_error("damaged, or from another run")
    return frozen


def merge_params(frozen: FlatParams, trained: Params, added_rows: Sequence[int]) -> Params:
    """Return the full model's parameters. `frozen` is updated in place, so that it is never held twice."""
    deltas = flatten_dict(trained, sep="/")
    for name in [name.removesuffix(GAIN) for name in frozen if name.endswith(GAIN)]:
        gain = frozen.pop(name + GAIN)
        if name + ROWS in deltas:
            frozen[name] = frozen[name].copy()
            frozen[name][list(added_rows)] += gain * deltas.pop(name + ROWS)
        else:
            frozen[name] = frozen[name] + (gain * deltas.pop(name + UP)) @ deltas.pop(name + DOWN)
    return unflatten_dict(frozen | deltas, sep="/")

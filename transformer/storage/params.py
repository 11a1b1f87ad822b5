"""Parameter trees: checksums, validation, and the frozen parameters of a run with LoRA or --freeze.

Frozen parameters are stored once, in base.npz, and checkpoints hold only the trainable ones. A frozen matrix W may have
a trainable delta, which is stored under W's name plus a suffix:

    LoRA adapter            W + gain · up @ down
    added embedding rows    W[added rows] + gain · rows

The gain is a constant, stored with the frozen parameters. It lets one learning rate suit matrices of any scale.
"""

import functools
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class LazyArray:
    """An array that each call of `np.asarray` reads or computes again, so that a model needn't be held whole."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)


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


def read_frozen(folder: Path, expected_checksum: int, lazily: bool = False) -> FlatParams:
    path = folder / FROZEN_FILE

    def unusable_error(state: str) -> TransformerError:
        return TransformerError(
            f"{path}: the run's frozen parameters are {state}. Its checkpoints hold only what it trained, so put the "
            "file back from a copy of the run."
        )

    try:
        archive = _Archive(path)
        frozen = {name: archive.lazy(name) if lazily else archive.read(name) for name in archive.names}
        found_checksum = frozen_checksum(frozen)
    except FileNotFoundError as error:
        raise unusable_error("missing") from error
    except Exception as error:  # zipfile and numpy raise many kinds.
        if is_out_of_memory(error) or is_failed_request(error) or getattr(error, "errno", None):
            raise TransformerError(f"{path}: can't be read now ({first_line(error)}).") from error
        raise unusable_error("damaged") from error
    if found_checksum != expected_checksum:
        raise unusable_error("damaged, or from another run")
    return frozen


class _Archive:
    """An open .npz file, which is closed once its last lazy array is gone."""

    def __init__(self, path: Path) -> None:
        file = path.open("rb")
        weakref.finalize(self, file.close)
        self._arrays: Any = np.lib.npyio.NpzFile(file)
        self.names: list[str] = self._arrays.files

    def read(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def lazy(self, name: str) -> LazyArray:
        with self._arrays.zip.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            return LazyArray(np.lib.format.read_array_header_1_0(entry)[0], functools.partial(self.read, name))


def merge_params(frozen: FlatParams, trained: Params, added_rows: Sequence[int]) -> Params:
    """Return the full model's parameters. Those that have a delta are lazy."""
    arrays = frozen | flatten_dict(trained, sep="/")

    def with_rows(*parts: Any) -> np.ndarray:
        merged, gain, rows = np.array(parts[0]), *map(np.asarray, parts[1:])
        merged[list(added_rows)] += gain * rows
        return merged

    def with_adapter(*parts: Any) -> np.ndarray:
        matrix, gain, up, down = map(np.asarray, parts)
        return matrix + (gain * up) @ down

    for name in [name.removesuffix(GAIN) for name in frozen if name.endswith(GAIN)]:
        merge, suffixes = (with_rows, (GAIN, ROWS)) if name + ROWS in arrays else (with_adapter, (GAIN, UP, DOWN))
        parts = [arrays[name], *(arrays.pop(name + suffix) for suffix in suffixes)]
        arrays[name] = LazyArray(arrays[name].shape, functools.partial(merge, *parts))
    return unflatten_dict(arrays, sep="/")


def read_all(params: Params) -> Params:
    """Turn lazy parameters into numpy arrays. It works in place, so that what they were computed from is freed."""
    for name, value in params.items():
        params[name] = read_all(value) if isinstance(value, dict) else np.asarray(value)
    return params

"""Finds the tensors of a Hugging Face model's weight files, without reading their numbers."""

import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from transformer.errors import TransformerError, first_line
from transformer.interop.hub import Repository, read_json
from transformer.interop.pytorch_file import pytorch_tensors
from transformer.interop.weight_file import UnreadTensor, WeightFile

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SAFETENSORS_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16, "F64": "<f8"}
# Files may hold counters and masks beside the weights.
SAFETENSORS_TYPES |= {"I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}


def read_tensors(repository: Repository) -> dict[str, Any]:
    """Each has `shape` and `reshape`, and `np.asarray` gives its numbers in float32."""
    path = repository.require(*WEIGHT_FILES)
    if path.name.endswith(".index.json"):
        shards = sorted({Path(shard).name for shard in read_json(path).get("weight_map", {}).values()})
        paths = [repository.require(shard) for shard in shards]
    else:
        paths = [path]
    tensors: dict[str, Any] = {}
    for each in paths:
        file = WeightFile(each, may_change=repository.is_local)
        tensors |= _safetensors(file) if each.suffix == ".safetensors" else pytorch_tensors(file)
    return tensors


def are_equal(tensor: Any, other: Any) -> bool:
    """PyTorch stores tied weights once, so they needn't be read."""
    return (isinstance(tensor, UnreadTensor) and tensor == other) or np.array_equal(tensor, other)


def _safetensors(file: WeightFile) -> dict[str, UnreadTensor]:
    """The library checks the file. It would read through a mapping that it keeps, and numpy has no bfloat16 for it."""
    try:
        with safe_open(file.path, "numpy"):
            length = int.from_bytes(file.stream.read(8), "little")
    except SafetensorError as error:
        raise TransformerError(f"{file.path}: is damaged: {first_line(error)}") from error
    entries, tensors = json.loads(file.stream.read(length)), {}
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise TransformerError(f"{file.path}: {name} has the type {entry['dtype']}, which isn't supported.")
        dtype, shape = np.dtype(SAFETENSORS_TYPES[entry["dtype"]]), tuple(entry["shape"])
        steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = UnreadTensor(file, 8 + length + entry["data_offsets"][0], dtype, shape, steps, shape)
    return tensors

"""Reads the tensors of a Hugging Face model's weight files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from transformer.errors import TransformerError, first_line
from transformer.interop.hub import Repository, read_json

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_tensors(repository: Repository) -> dict[str, Any]:
    path = repository.require(*WEIGHT_FILES)
    if path.name.endswith(".index.json"):
        shards = sorted({Path(shard).name for shard in read_json(path).get("weight_map", {}).values()})
        paths = [repository.require(shard) for shard in shards]
    else:
        paths = [path]
    return {key: tensor for each in paths for key, tensor in _read_file(each, repository.is_local).items()}


def _read_file(path: Path, may_change: bool) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return _read_pytorch(path)
    try:
        with safe_open(path, "numpy") as file:
            mapped = {} if may_change else _mapped_floats(path)
            return {key: mapped[key] if key in mapped else file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise TransformerError(f"{path}: is damaged: {first_line(error)}") from error


def _mapped_floats(path: Path) -> dict[str, np.ndarray]:
    """The float32 tensors of a file that safetensors has checked, without the copies that it would make."""
    contents = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    return {
        key: contents[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for key, entry in json.loads(contents[8:start].tobytes()).items()
        if key != "__metadata__" and entry["dtype"] == "F32"
    }


def _read_pytorch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise TransformerError(
            f"{path}: only PyTorch can read this format, and the model has no safetensors file. "
            'Run: pip install "torch>=2.6"'
        ) from error
    if torch.__version__ < "2.6":  # A TorchVersion, which compares by number.
        raise TransformerError(f'{path}: this PyTorch can\'t read it safely. Run: pip install "torch>=2.6"')
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}
    except Exception as error:
        raise TransformerError(f"{path}: is damaged, or holds something other than weights.") from error

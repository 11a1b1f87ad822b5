"""Reads the tensors of safetensors and `pytorch_model.bin` files, one at a time and without PyTorch.

A `pytorch_model.bin` holds a pickled state dict and the raw bytes of each storage. It is parsed here because importing
PyTorch takes seconds and hundreds of megabytes, and PyTorch can't read the format from before 1.6 lazily.
"""

import collections
import json
import math
import os
import pickle
import struct
import threading
import weakref
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from transformer.errors import TransformerError, first_line, os_errors_for
from transformer.interop.hub import Repository, read_json
from transformer.parallel.devices import aligned_empty

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# The integer types are listed because files may hold counters and masks beside the weights.
SAFETENSORS_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16, "F64": "<f8"}
SAFETENSORS_TYPES |= {"I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}
STORAGE_TYPES = {
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": jnp.bfloat16,
    "DoubleStorage": "<f8",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
ZIP_HEADER = struct.Struct("<26xHH")  # A local file header ends with the lengths of the two fields that follow it.
INSTALL_TORCH = 'pip install "torch>=2.6"'

Extents = dict[str, tuple[int, int]]  # Maps a storage's key to its start and length in the file.


class WeightFile:
    """An open file of weights. It stays readable if it is deleted, or if another file is renamed over it.

    Overwriting it in place is detected by its size and modification time. It is read rather than memory-mapped,
    because overwriting a mapped file would change arrays that are in use, or kill the process with SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        with os_errors_for(path):
            self.stream = path.open("rb")
            weakref.finalize(self, self.stream.close)
            self.size, self._mtime = self._size_and_mtime()

    def read(self, start: int, length: int) -> np.ndarray:
        """Read `length` bytes into a new array that XLA can use without copying it."""
        contents = aligned_empty((length,), np.uint8)
        with self._lock, os_errors_for(self.path):
            self.stream.seek(start)
            # The check comes after the read, so that it also catches a write during the read.
            if self.stream.readinto(contents.data) != length or self._size_and_mtime() != (self.size, self._mtime):
                raise TransformerError(f"{self.path}: was overwritten after it was opened. Load the model again.")
        return contents

    def _size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that stays in its file. Each call of `np.asarray` reads it again, as float32."""

    file: WeightFile
    start: int
    stored_dtype: np.dtype
    stored_shape: tuple[int, ...]
    strides: tuple[int, ...]  # These count elements, as in PyTorch, not bytes.
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        """The number of bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.stored_shape, self.strides, strict=True))
        return (last + 1) * self.stored_dtype.itemsize if all(self.stored_shape) else 0

    def reshape(self, shape: tuple[int, ...]) -> "LazyTensor":
        return replace(self, shape=shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.stored_dtype.kind in "biu":
            raise TransformerError(
                f"{self.file.path}: holds weights as {self.stored_dtype}. Only floats are supported."
            )
        strides = [stride * self.stored_dtype.itemsize for stride in self.strides]
        values = np.ndarray(self.stored_shape, self.stored_dtype, self.file.read(self.start, self.length), 0, strides)
        if not (values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned):
            stored, values = values, aligned_empty(self.stored_shape, np.float32)
            values[...] = stored
        return np.array(values.reshape(self.shape), dtype, copy=copy)


def read_tensors(repository: Repository, files: tuple[str, ...] = WEIGHT_FILES) -> dict[str, Any]:
    """Find a model's tensors by name. Each has `shape` and `reshape`, and `np.asarray` reads its values as float32."""
    path = repository.require(*files)
    if path.name.endswith(".index.json"):
        shards = sorted({Path(shard).name for shard in read_json(path).get("weight_map", {}).values()})
        paths = [repository.require(shard) for shard in shards]
    else:
        paths = [path]
    tensors: dict[str, Any] = {}
    for shard_path in paths:
        file = WeightFile(shard_path)
        tensors |= _read_safetensors(file) if shard_path.suffix == ".safetensors" else _read_pytorch(file)
    return tensors


def are_equal(tensor: Any, other: Any) -> bool:
    """PyTorch stores tied weights once, so they can be recognised as equal without being read."""
    return (isinstance(tensor, LazyTensor) and tensor == other) or np.array_equal(tensor, other)


def _read_safetensors(file: WeightFile) -> dict[str, LazyTensor]:
    """The library only validates the file: it would keep it memory-mapped, and can't give numpy arrays in bfloat16."""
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
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = LazyTensor(file, 8 + length + entry["data_offsets"][0], dtype, shape, strides, shape)
    return tensors


class _Storage(NamedTuple):
    type: str
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing, so a file can't run code. The few names that a state dict needs become plain records."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return name
        return {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_parameter": lambda view, *_: view,
            # A seventh argument is metadata that changes the values, such as negation. It makes `_View` fail.
            "torch._utils._rebuild_tensor_v2": lambda *parts: _View(*parts[:4], *parts[6:]),
        }[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> _Storage:
        _, storage_type, key, _device, _count, *view_metadata = pid
        if any(view_metadata):
            raise ValueError("a part of a storage")
        return self.storages.setdefault(key, _Storage(storage_type, key))


def _read_pytorch(file: WeightFile) -> dict[str, Any]:
    try:
        views, extents = _parse_zip(file.stream) if file.stream.read(2) == b"PK" else _parse_legacy(file.stream)
        return {name: _lazy_tensor(file, view, *extents[view.storage.key]) for name, view in views.items()}
    except Exception:  # A pickle can fail in any way.
        return _load_with_torch(file.path)


def _parse_zip(stream: IO[bytes]) -> tuple[dict[str, _View], Extents]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("big-endian")
        with archive.open(entries["data.pkl"]) as contents:
            views = _RestrictedUnpickler(contents).load()
    extents = {}
    for name, entry in entries.items():
        if entry.compress_type == zipfile.ZIP_STORED:
            stream.seek(entry.header_offset)
            header = ZIP_HEADER.size + sum(ZIP_HEADER.unpack(stream.read(ZIP_HEADER.size)))
            extents[name.removeprefix("data/")] = entry.header_offset + header, entry.file_size
    return views, extents


def _parse_legacy(stream: IO[bytes]) -> tuple[dict[str, _View], Extents]:
    """The format from before PyTorch 1.6 has five pickles, and then each storage, preceded by its element count."""
    stream.seek(0)
    magic_number, _version, system = (_RestrictedUnpickler(stream).load() for _ in range(3))
    if magic_number != LEGACY_MAGIC_NUMBER or not system["little_endian"]:
        raise ValueError("another format")
    unpickler, extents = _RestrictedUnpickler(stream), {}
    views = unpickler.load()
    for key in _RestrictedUnpickler(stream).load():
        count = int.from_bytes(stream.read(8), "little")
        extents[key] = stream.tell(), count * np.dtype(STORAGE_TYPES[unpickler.storages[key].type]).itemsize
        stream.seek(sum(extents[key]))
    return views, extents


def _lazy_tensor(file: WeightFile, view: _View, start: int, length: int) -> LazyTensor:
    dtype, shape = np.dtype(STORAGE_TYPES[view.storage.type]), tuple(view.shape)
    tensor = LazyTensor(file, view.offset * dtype.itemsize, dtype, shape, tuple(view.strides), shape)
    if min(view.offset, 0, *shape, *view.strides) < 0 or tensor.start + tensor.length > min(length, file.size - start):
        raise ValueError("out of bounds")
    return replace(tensor, start=start + tensor.start)


def _load_with_torch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise TransformerError(
            f"{path}: is damaged, or isn't a plain file of weights. To let PyTorch try, run: {INSTALL_TORCH}"
        ) from error
    if torch.__version__ < "2.6":  # This is a TorchVersion, which compares numerically.
        raise TransformerError(f"{path}: this PyTorch can't read it safely. Run: {INSTALL_TORCH}")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensors.pop(key).detach().float().numpy() for key in list(tensors)}
    except Exception as error:
        raise TransformerError(f"{path}: is damaged, or holds something other than weights.") from error

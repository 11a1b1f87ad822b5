"""Finds the tensors in a `pytorch_model.bin`: a pickled table of contents, and each storage's raw numbers.

PyTorch isn't needed for a plain file. Importing it takes seconds and hundreds of megabytes, and it can't map the
format that it wrote before 1.6.
"""

import collections
import pickle
import struct
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from transformer.errors import TransformerError
from transformer.interop.weight_file import UnreadTensor, WeightFile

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
OLD_FORMATS_MARK = 0x1950A86A20F9469CFC6C
ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow it.
INSTALL = 'pip install "torch>=2.6"'
Extents = dict[str, tuple[int, int]]  # Each storage's start and length in the file, by its key.


class _Storage(NamedTuple):
    type: str
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]


class _ContentsReader(pickle.Unpickler):
    """No name in the file is imported. The few that a table of weights needs stand for plain records."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return name
        return {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_parameter": lambda view, *_: view,
            # A seventh argument would ask for the numbers to be changed.
            "torch._utils._rebuild_tensor_v2": lambda *parts: _View(*parts[:4], *parts[6:]),
        }[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> _Storage:
        _, storage_type, key, _device, _count, *part_of_another = pid
        if any(part_of_another):
            raise ValueError("a part of a storage")
        return self.storages.setdefault(key, _Storage(storage_type, key))


def pytorch_tensors(file: WeightFile) -> dict[str, Any]:
    try:
        views, extents = _zip_contents(file.stream) if file.stream.read(2) == b"PK" else _old_contents(file.stream)
        return {name: _tensor(file, view, *extents[view.storage.key]) for name, view in views.items()}
    except Exception:  # A pickle can fail in any way.
        return _read_by_pytorch(file.path)


def _zip_contents(stream: IO[bytes]) -> tuple[dict[str, _View], Extents]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("big-endian")
        with archive.open(entries["data.pkl"]) as contents:
            views = _ContentsReader(contents).load()
    extents = {}
    for name, entry in entries.items():
        if entry.compress_type == zipfile.ZIP_STORED:
            stream.seek(entry.header_offset)
            header = ZIP_HEADER.size + sum(ZIP_HEADER.unpack(stream.read(ZIP_HEADER.size)))
            extents[name.removeprefix("data/")] = entry.header_offset + header, entry.file_size
    return views, extents


def _old_contents(stream: IO[bytes]) -> tuple[dict[str, _View], Extents]:
    """Five pickles, and then each storage after its count of numbers."""
    stream.seek(0)
    mark, _version, system = (_ContentsReader(stream).load() for _ in range(3))
    if mark != OLD_FORMATS_MARK or not system["little_endian"]:
        raise ValueError("another format")
    reader, extents = _ContentsReader(stream), {}
    views = reader.load()
    for key in _ContentsReader(stream).load():
        count = int.from_bytes(stream.read(8), "little")
        extents[key] = stream.tell(), count * np.dtype(STORAGE_TYPES[reader.storages[key].type]).itemsize
        stream.seek(sum(extents[key]))
    return views, extents


def _tensor(file: WeightFile, view: _View, start: int, length: int) -> UnreadTensor:
    dtype, shape = np.dtype(STORAGE_TYPES[view.storage.type]), tuple(view.shape)
    tensor = UnreadTensor(file, view.offset * dtype.itemsize, dtype, shape, tuple(view.steps), shape)
    if min(view.offset, 0, *shape, *view.steps) < 0 or tensor.start + tensor.length > min(length, file.size - start):
        raise ValueError("out of bounds")
    return replace(tensor, start=start + tensor.start)


def _read_by_pytorch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise TransformerError(
            f"{path}: is damaged, or isn't a plain file of weights. To let PyTorch try, run: {INSTALL}"
        ) from error
    if torch.__version__ < "2.6":  # A TorchVersion, which compares by number.
        raise TransformerError(f"{path}: this PyTorch can't read it safely. Run: {INSTALL}")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensors.pop(key).detach().float().numpy() for key in list(tensors)}
    except Exception as error:
        raise TransformerError(f"{path}: is damaged, or holds something other than weights.") from error

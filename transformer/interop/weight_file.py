"""An open file of weights, and tensors that stay in it until they are asked for."""

import contextlib
import io
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import platformdirs

from transformer.devices import aligned_empty
from transformer.errors import TransformerError, naming
from transformer.model.network import Params
from transformer.terminal import note

LARGEST_PAGE = 2**21  # Touching one byte of a mapped file may bring in this many.
# A larger tensor is an embedding table. It would be copied to where XLA can use it, and be there twice meanwhile.
MAPPED_SIZES = range(2**19, 2**25)


class WeightFile:
    """It stays open, so it may be deleted, or have another moved into its place."""

    def __init__(self, path: Path, may_change: bool) -> None:
        """A file that `may_change` could also be written over, which would kill a process that had mapped it."""
        self.path, self._may_change, self._lock = path, may_change, threading.Lock()
        with naming(path):
            self._hold(path.open("rb"))
            self._stamp = self._stamp_now()
            self.size = self._stamp[0]
            maps = self.size and not may_change and hasattr(mmap, "MADV_DONTNEED")
            self._mapping = mmap.mmap(self.stream.fileno(), 0, access=mmap.ACCESS_READ) if maps else None

    def read(self, start: int, length: int) -> np.ndarray:
        """Bytes, which take up memory only for as long as the caller keeps them."""
        if self._mapping is not None and length in MAPPED_SIZES:
            mapped = np.frombuffer(self._mapping, np.uint8, length, start)
            first, end = start - start % LARGEST_PAGE, start + length + -(start + length) % LARGEST_PAGE
            weakref.finalize(mapped, self._mapping.madvise, mmap.MADV_DONTNEED, first, end - first)
            return mapped
        contents = aligned_empty((length,), np.uint8)
        with self._lock, naming(self.path):
            self.stream.seek(start)
            self._check_unchanged(self.stream.readinto(contents) == length)
        return contents

    def make_private(self) -> None:
        """Go on with a nameless copy, which nobody can write over."""
        with self._lock, naming(self.path):
            if not self._may_change:
                return
            copy = _copy_on_disk(self.stream, self.size)
            if copy is None:
                note(f"Warning: the cache folder has no room for a copy of {self.path}, so it is kept in memory.")
                self.stream.seek(0)
                copy = io.BytesIO(self.stream.read())
            self._check_unchanged()
            self.stream.close()
            self._hold(copy)
            self._may_change = False

    def _hold(self, stream: Any) -> None:
        self.stream = stream
        weakref.finalize(self, stream.close)

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self, was_whole: bool = True) -> None:
        if not was_whole or (self._may_change and self._stamp_now() != self._stamp):
            raise TransformerError(f"{self.path}: was written over while it was being read. Try again.")


@dataclass(frozen=True)
class UnreadTensor:
    """`np.asarray` reads it as float32, afresh each time."""

    file: WeightFile
    start: int
    stored_type: np.dtype
    stored_shape: tuple[int, ...]
    steps: tuple[int, ...]  # In numbers, from one index of each axis to the next.
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        """In bytes."""
        last = sum((size - 1) * step for size, step in zip(self.stored_shape, self.steps, strict=True))
        return (last + 1) * self.stored_type.itemsize if all(self.stored_shape) else 0

    def reshape(self, shape: tuple[int, ...]) -> "UnreadTensor":
        return replace(self, shape=shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.stored_type.kind in "biu":
            raise TransformerError(f"{self.file.path}: holds weights as {self.stored_type}. Only floats are supported.")
        strides = [step * self.stored_type.itemsize for step in self.steps]
        values = np.ndarray(self.stored_shape, self.stored_type, self.file.read(self.start, self.length), 0, strides)
        if not (values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned):
            stored, values = values, aligned_empty(self.stored_shape, np.float32)
            values[...] = stored
        return np.array(values.reshape(self.shape), dtype, copy=copy)


def make_files_private(params: Params | None) -> None:
    """After this, unread weights stay as they are, whatever becomes of their files."""
    for file in {leaf.file for leaf in jax.tree.leaves(params) if isinstance(leaf, UnreadTensor)}:
        file.make_private()


def _cache_folder() -> Path:
    """The system's folder for temporary files is often in memory."""
    return platformdirs.user_cache_path("transformer")


def _copy_on_disk(stream: IO[bytes], size: int) -> IO[bytes] | None:
    folder = _cache_folder()
    with contextlib.suppress(OSError), contextlib.ExitStack() as unfinished:
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < 2 * size:
            return None
        copy, done = unfinished.enter_context(tempfile.TemporaryFile(dir=folder)), 0
        # Where the system has this call, it is faster, and some file systems then share the blocks.
        with contextlib.suppress(AttributeError, OSError):
            while count := os.copy_file_range(stream.fileno(), copy.fileno(), size - done, done, done):
                done += count
        stream.seek(done)
        copy.seek(done)
        shutil.copyfileobj(stream, copy)
        copy.flush()
        unfinished.pop_all()
        return copy
    return None

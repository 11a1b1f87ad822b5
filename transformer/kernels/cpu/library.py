"""Builds the native kernels with the system's compiler, stores them in the user's cache, and calls them."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import jaxlib
import numpy as np
import platformdirs

from transformer.errors import first_line
from transformer.kernels.hardware import cpu_features
from transformer.terminal import note

SOURCE = Path(__file__).with_name("source")
KERNELS = (
    *("matmul", "candidates", "paged_attention", "row_attention", "store"),
    *("attention_gradients", "gemm", "logsumexp"),
)
COMPILERS = ("c++", "g++", "clang++")
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread", "-w")
BUILD_TIMEOUT_SECONDS = 300
OPERAND_TYPES = (np.float32, np.int32, np.int8, np.bool_)


class InstructionSet(NamedTuple):
    features: tuple[str, ...]  # As the compiler names them.
    panel: int  # Outputs in a panel of packed weights.

    @property
    def has_bfloat16(self) -> bool:
        return "avx512bf16" in self.features


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    "bf16": InstructionSet((*_AVX512, "avx512vnni", "avx512bf16"), 64),
    "vnni": InstructionSet((*_AVX512, "avx512vnni"), 64),
    "avx512": InstructionSet(_AVX512, 64),
    "avx2": InstructionSet(_AVX2, 16),
}


class LoadedLibrary(NamedTuple):
    name: str  # The prefix of the kernels' FFI names. It holds a hash of the source, the flags and the platform.
    functions: ctypes.CDLL


class KernelsUnavailable(Exception):
    """The native kernels can't be used. The message tells the user why."""


@dataclass(frozen=True)
class Library:
    """The kernels for one instruction set."""

    instructions: str
    threads: int = 1  # The most that one call may use.

    @property
    def instruction_set(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.instructions]

    @property
    def description(self) -> str:
        return f"native {'AVX2' if self.instructions == 'avx2' else 'AVX-512'} kernels"

    def call(self, kernel: str, results: Any, *arrays: Any, **options: Any) -> Any:
        assert all(array.dtype in OPERAND_TYPES for array in arrays), "The kernels would misread this dtype."
        call = jax.ffi.ffi_call(f"{load_library(self.instructions).name}_{kernel}", results, **options)
        return call(*arrays, threads=np.int32(self.threads))


@functools.cache
def load_library(instructions: str) -> LoadedLibrary:
    """Load the library, building it first if it isn't cached, and register its kernels with XLA."""
    try:
        flags = _flags(INSTRUCTION_SETS[instructions])
        build_key = repr([flags, jaxlib.__version__, platform.libc_ver(), sorted(cpu_features())])
        sources = [path.read_bytes() for path in sorted(SOURCE.iterdir())]
        name = f"{instructions}_{hashlib.sha256(b''.join([build_key.encode(), *sources])).hexdigest()[:16]}"
        library = _open(name, flags)
        handlers = {kernel: getattr(library, f"transformer_{kernel}") for kernel in KERNELS}
    except (OSError, ValueError, AttributeError, subprocess.TimeoutExpired) as error:
        raise KernelsUnavailable(first_line(error)) from error
    for kernel, handler in handlers.items():
        jax.ffi.register_ffi_target(f"{name}_{kernel}", jax.ffi.pycapsule(handler), platform="cpu")
    return LoadedLibrary(name, library)


def _flags(instructions: InstructionSet) -> list[str]:
    features = [f"-m{feature}" for feature in instructions.features]
    user_flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    return [*FLAGS, *features, f"-DPANEL_IN_PYTHON={instructions.panel}", *user_flags]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("transformer") / "kernels"


def _open(name: str, flags: list[str]) -> ctypes.CDLL:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        if cached := _find_intact(folder, name):
            return ctypes.CDLL(str(cached))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # The lock only saves work. Each process builds in a separate folder, and moves the result into place.
        with filelock.FileLock(folder / ".lock", timeout=BUILD_TIMEOUT_SECONDS):
            return ctypes.CDLL(str(_find_intact(folder, name) or _build(folder, name, flags)))
    with tempfile.TemporaryDirectory() as scratch:  # The cache is read-only or full, or is mounted noexec.
        return ctypes.CDLL(str(_build(Path(scratch), name, flags)))


def _find_intact(folder: Path, name: str) -> Path | None:
    """Find a cached library whose checksum matches its file name. Loading a damaged one would crash the process."""
    for path in folder.glob(f"{name}.*.so"):
        if path.name == _file_name(name, path):
            return path
        path.unlink(missing_ok=True)
    return None


def _file_name(name: str, library: Path) -> str:
    return f"{name}.{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _build(folder: Path, name: str, flags: list[str]) -> Path:
    compiler = (
        shlex.split(os.environ.get("CXX", "")) or [found for each in COMPILERS if (found := shutil.which(each))][:1]
    )
    if not compiler or not shutil.which(compiler[0]):
        raise KernelsUnavailable("no C++ compiler was found")
    note("Building the native kernels. This is done once, and takes some seconds.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "built.so")
        command = [*compiler, *flags, f"-I{jax.ffi.include_dir()}", str(SOURCE / "calls.cc"), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, timeout=BUILD_TIMEOUT_SECONDS, errors="replace")
        if result.returncode or not built.exists():
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise KernelsUnavailable(f"{compiler[0]} failed: {(errors or ['with no message'])[0][:200]}")
        ctypes.CDLL(str(built))  # A library that can't be loaded must not be cached.
        return built.replace(folder / _file_name(name, built))

"""Builds the native kernels with the system's compiler, stores them in the user's cache, and calls them."""

import contextlib
import ctypes
import errno
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import jaxlib
import numpy as np
import platformdirs

from transformer.errors import TransformerError, first_line
from transformer.files import temporary_folder, write_atomically
from transformer.kernels.hardware import cpu_features
from transformer.terminal import note

SOURCE = Path(__file__).with_name("source")
KERNELS = (
    *("matmul", "candidates", "mixture", "paged_attention", "row_attention", "store"),
    *("attention_gradients", "gemm", "logsumexp"),
)
COMPILERS = ("c++", "g++", "clang++")
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread", "-w")
BUILD_TIMEOUT_SECONDS = 300
# This runs its arguments, and kills its own process group when its standard input is closed.
SUPERVISOR = 'exec 3<&0 </dev/null; { read line <&3; kill -s KILL 0; } >/dev/null 2>&1 & exec "$@"'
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
    if cached := _open_cached(folder, name):
        return cached
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The lock only saves work.
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=BUILD_TIMEOUT_SECONDS))
        if cached := _open_cached(folder, name):
            return cached
        # The build is in a temporary folder, which also serves if the cache is read-only, full or mounted noexec.
        built = _build(stack.enter_context(temporary_folder()), flags)
        path = folder / _file_name(name, built)
        try:
            write_atomically(path, built.read_bytes(), like=built)
            return ctypes.CDLL(str(path))
        except (OSError, TransformerError):
            with contextlib.suppress(OSError):
                path.unlink()  # A library that can't be loaded must not stay in the cache.
            return ctypes.CDLL(str(built))


def _open_cached(folder: Path, name: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if cached := _find_intact(folder, name):
            return ctypes.CDLL(str(cached))
    return None


def _find_intact(folder: Path, name: str) -> Path | None:
    """Find a cached library whose checksum matches its file name. Loading a damaged one would crash the process."""
    for path in folder.glob(f"{name}.*.so"):
        if path.name == _file_name(name, path):
            return path
        path.unlink(missing_ok=True)
    return None


def _file_name(name: str, library: Path) -> str:
    return f"{name}.{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _build(folder: Path, flags: list[str]) -> Path:
    compiler = (
        shlex.split(os.environ.get("CXX", "")) or [found for each in COMPILERS if (found := shutil.which(each))][:1]
    )
    if not compiler or not shutil.which(compiler[0]):
        raise KernelsUnavailable("no C++ compiler was found")
    note("Building the native kernels. This is done once, and takes some seconds.")
    built = folder / "built.so"
    command = [*compiler, *flags, f"-I{jax.ffi.include_dir()}", str(SOURCE / "calls.cc"), "-o", str(built)]
    result = _run_compiler(command, folder)
    if result.returncode or not built.exists():
        if any(os.strerror(number) in result.stderr for number in (errno.ENOSPC, errno.EDQUOT)):
            raise KernelsUnavailable(f"there is no space to build them in {folder.parent}: set TMPDIR")
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise KernelsUnavailable(f"{compiler[0]} failed: {(errors or ['with no message'])[0][:200]}")
    return built


def _run_compiler(command: list[str], scratch: Path) -> subprocess.CompletedProcess[str]:
    """The compiler and its children end when this call does, or when this process dies, since either closes a pipe."""
    reader, writer = os.pipe()
    try:
        return subprocess.run(
            ["/bin/sh", "-c", SUPERVISOR, "sh", *command],
            stdin=reader,
            capture_output=True,
            errors="replace",
            env=os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"},
            timeout=BUILD_TIMEOUT_SECONDS,
            start_new_session=True,
        )
    finally:
        os.close(reader)
        os.close(writer)

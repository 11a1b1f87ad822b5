"""Writing files safely: atomic replacement, and outputs that only one command may write."""

import atexit
import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import msgspec
import portalocker

from transformer.errors import TransformerError, os_errors_for

STDOUT = "-"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. A crash leaves either the old contents or the new."""
    partial = path.with_name(path.name + ".partial")
    with os_errors_for(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, contents: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(contents)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


class Output:
    """Where a command writes its results: standard output, or a file that it has locked."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._expected_size: int | None = None  # It is known once the file has been truncated.
        self.is_terminal = file.isatty()
        # Unlike a pipe or a device, a regular file can be truncated and resumed.
        self.is_file = name != STDOUT and stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    def truncate(self, size: int) -> None:
        """Truncate the file to `size` bytes. Writing continues from there."""
        if self.is_file:
            self._file.truncate(size)
            self._expected_size = size

    def write(self, line: bytes) -> None:
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            if self._name == STDOUT and isinstance(error, BrokenPipeError):
                raise
            with os_errors_for("standard output" if self._name == STDOUT else self._name):
                raise
        if self._expected_size is not None:
            self._expected_size += len(line)

    def verify(self) -> None:
        """Check that the file holds what was written, since other programs may ignore the lock."""
        if self._expected_size is None:
            return
        with os_errors_for(self._name):
            os.fsync(self._file.fileno())
        status = os.fstat(self._file.fileno())
        if status.st_size != self._expected_size or not status.st_nlink:
            raise TransformerError(f"{self._name}: another program changed or removed it, so it is incomplete.")


def check_output(name: str, input_path: str) -> None:
    """Refuse an --output that can't be written as plain text, or that would overwrite the input."""
    if name == STDOUT:
        return
    output = Path(name)
    if output.suffix.lower() in COMPRESSIONS:
        raise TransformerError(f"{output}: output is plain text. Pipe it through a compressor instead.")
    if output.is_dir() or not output.parent.is_dir():
        raise TransformerError(f"{output}: --output must be a file in a folder that exists.")
    with contextlib.suppress(OSError):
        # Standard input may have been redirected from the same file.
        input_status = os.fstat(0) if input_path == "-" else os.stat(os.path.expanduser(input_path))
        if output.is_file() and os.path.samestat(input_status, output.stat()):
            raise TransformerError(f"{output}: is also the input, which the output would overwrite.")


@contextlib.contextmanager
def open_output(name: str) -> Iterator[Output]:
    """Open and lock the output. A file keeps its contents until it is truncated, so an early error loses nothing."""
    if name in (STDOUT, "/dev/stdout"):
        yield Output(sys.stdout.buffer, STDOUT)
        return
    file = open(name, "ab")  # noqa: SIM115
    try:
        output = Output(file, name)
        if output.is_file:
            _lock(file, name)
        yield output
        output.verify()
    finally:
        with os_errors_for(name):
            file.close()


def _lock(file: IO[bytes], name: str) -> None:
    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked as error:
        raise TransformerError(f"{name}: another command is writing to it. Choose another --output.") from error
    except portalocker.LockException:
        pass  # Some network file systems have no locks.


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TransformerError(f"{folder}: already exists and isn't empty. Choose another folder.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose contents move to `folder` only if the block succeeds."""
    check_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with os_errors_for(folder), tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir()
        try:
            yield partial
        except TransformerError as error:
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)  # Background writes may create it again.
            error.args = (str(error).replace(str(partial), str(folder)),)  # The user knows only the final name.
            raise
        if not folder.exists():
            partial.rename(folder)
            return
        # An empty folder may be a mount, or someone's working directory, so it is filled and not replaced.
        # config.json moves last, since it marks the folder as a model.
        for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
            shutil.move(path, folder)

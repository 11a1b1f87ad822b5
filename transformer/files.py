"""Writing files safely: atomic replacement, and outputs that only one command may write."""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import msgspec
import portalocker

from transformer import buckets
from transformer.errors import TransformerError, os_errors_for

STDOUT = "-"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
MAX_NAME_BYTES = 234  # A file system allows 255, and a sidecar's name is longer than its file's.
DRAFT_NAME = re.compile(r"\.(.+)\.draft", re.DOTALL)

_temporary_paths: set[Path] = set()


def sidecar_path(path: Path, suffix: str) -> Path:
    """The path of a hidden file that belongs to `path`, in the same folder."""
    encoded = os.fsencode(path.name)
    name = path.name if len(encoded) <= MAX_NAME_BYTES else hashlib.sha256(encoded).hexdigest()
    return path.with_name(f".{name}.{suffix}")


def draft_path(output: Path) -> Path:
    """Where an output that is written whole collects its entries. A draft has its output's lock and permissions."""
    return output.with_name(f".{output.name}.draft")


def _output_of(path: Path) -> Path:
    return path.with_name(match[1]) if (match := DRAFT_NAME.fullmatch(path.name)) else path


def _opener_like(like: Path, extra_mode: int = 0) -> Callable[[Any, int], int]:
    """An opener for `open`, whose file is at no moment more accessible than `like`, if that exists."""

    def opener(path: Any, flags: int) -> int:
        if os.name != "posix" or not like.is_file():
            return os.open(path, flags, 0o666)
        status = like.stat()
        mode = stat.S_IMODE(status.st_mode) | extra_mode
        descriptor = os.open(path, flags | os.O_NOFOLLOW, mode & stat.S_IRWXU)
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, user, group)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode)
        return descriptor

    return opener


@contextlib.contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    """Remove the file or folder when the block ends."""
    try:
        _temporary_paths.add(path)
        yield path
    finally:
        _remove(path)
        _temporary_paths.discard(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def remove_temporary_files() -> None:
    """Clean up for a process that has to end without leaving its `with` blocks."""
    for path in list(_temporary_paths):
        _remove(path)


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder in `parent`, or in the system's temporary folder."""
    with _temporary(Path(tempfile.mkdtemp(dir=parent, prefix=".transformer-"))) as folder:
        yield folder


@contextlib.contextmanager
def atomic_writer(path: Path, like: Path | None = None, partial: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. A crash leaves either the old contents or the new.

    The file has the permissions of `like`, or by default those of the file that it replaces. Until it is complete, it
    is at `partial`, which by default is a hidden name beside `path`.
    """
    if buckets.is_bucket(path):
        with os_errors_for(path), temporary_folder() as folder:
            with open(folder / path.name, "xb") as file:
                yield file
            buckets.upload(folder / path.name, path)
        return
    partial = partial or sidecar_path(path, f"{os.urandom(6).hex()}.partial")
    with os_errors_for(path), _temporary(partial):
        with open(partial, "xb", opener=_opener_like(like or path)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_atomically(path: Path, contents: bytes, like: Path | None = None) -> None:
    with atomic_writer(path, like) as file:
        file.write(contents)


def write_json(path: Path, value: Any, like: Path | None = None) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n", like)


def prune_cache(folder: Path, max_bytes: int, pattern: str = "*") -> None:
    """Delete the least recently used files that exceed the size limit."""
    total = 0
    for path in sorted(folder.glob(pattern), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > max_bytes:
            path.unlink()


@contextlib.contextmanager
def lock_output(path: str | os.PathLike[str]) -> Iterator[None]:
    """Refuse a second writer of `path`, under any of its names. A pipe or a device is not locked.

    The lock is on a hidden file beside the output, since the output may be replaced, and since Windows lets no other
    handle read a locked file. That file is removed at the end.
    """
    output = _output_of(Path(os.path.realpath(path)))
    lock_path = sidecar_path(output, "writer.lock")
    was_killed = lock_path.exists()
    lock = _acquire(lock_path, output) if _is_regular(path) else None
    if lock is None:
        yield
        return
    try:
        # The file is removed while it is locked, so that no other command can hold it by then.
        with lock, _temporary(lock_path):
            if was_killed:
                _remove_partial_files(output)
            yield
    finally:
        if os.name == "nt":  # There, a file can be removed only when nobody has it open.
            _remove(lock_path)


def _is_regular(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path) or not os.path.exists(path)


def _acquire(lock_path: Path, output: Path) -> IO[bytes] | None:
    """Return the locked file, or None if the folder is read-only."""
    while True:
        try:
            lock = open(lock_path, "ab", opener=_opener_like(output, stat.S_IWUSR))  # noqa: SIM115
        except OSError:
            return None
        try:
            portalocker.lock(lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked as error:
            lock.close()
            raise TransformerError(f"{output}: another command is writing to it. Choose another output.") from error
        except portalocker.LockException:
            return lock  # Some network file systems have no locks.
        # The previous writer may have removed this file just after it was opened here.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), lock_path.stat()):
                return lock
        lock.close()


def _remove_partial_files(output: Path) -> None:
    """Remove what `atomic_writer` left in a process that was killed."""
    pattern = re.compile(re.escape(sidecar_path(output, "").name) + r"[0-9a-f]{12}\.partial")
    for path in output.parent.glob(".*.partial"):
        if pattern.fullmatch(path.name):
            _remove(path)


class Output:
    """Where a command writes its results: standard output, or a file that it has locked."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        # The file's expected size and the offset of the next write. They are known once `start_at` has been called.
        self._size: int | None = None
        self._position = 0
        self.is_terminal = file.isatty()
        # Unlike a pipe or a device, a regular file can be truncated and resumed.
        self.is_file = name != STDOUT and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        self.on_complete: Callable[[], None] = lambda: None  # It is called last, while the file is still locked.

    def start_at(self, offset: int) -> None:
        """Write from `offset`. The bytes after it stay in the file for as long as the new ones are the same."""
        if self.is_file:
            self._position, self._size = offset, os.fstat(self._file.fileno()).st_size

    def truncate(self, size: int) -> None:
        """Truncate the file to `size` bytes. Writing continues from there."""
        if self.is_file:
            self._file.truncate(size)
            self._position = self._size = size

    def would_overwrite(self, line: bytes) -> bool:
        """Whether the file has other bytes where `line` would go."""
        if self._size is None or self._position >= self._size:
            return False
        with open(self._name, "rb") as file:
            file.seek(self._position)
            return not line.startswith(file.read(len(line)))

    def write(self, line: bytes) -> None:
        if self.would_overwrite(line):
            self.truncate(self._position)
        present = 0 if self._size is None else self._size - self._position
        try:
            self._file.write(line[present:])
            self._file.flush()
        except OSError as error:
            if self._name == STDOUT and isinstance(error, BrokenPipeError):
                raise
            with os_errors_for("standard output" if self._name == STDOUT else self._name):
                raise
        if self._size is not None:
            self._position += len(line)
            self._size = max(self._size, self._position)

    def sync(self) -> None:
        """Put the file on disk, and check that it holds what was written, since other programs ignore the lock."""
        if self._size is None:
            return
        with os_errors_for(self._name):
            os.fsync(self._file.fileno())
        status = os.fstat(self._file.fileno())
        if status.st_size != self._size or not status.st_nlink:
            raise TransformerError(f"{self._name}: another program changed or removed it, so it is incomplete.")

    def verify(self) -> None:
        """Call this after the last write. It checks the file, and drops any old bytes that follow the new ones."""
        self.sync()
        if self._size is not None and self._position < self._size:
            self.truncate(self._position)


@contextlib.contextmanager
def open_output(name: str) -> Iterator[Output]:
    """Open and lock the output. A file keeps its contents until it is truncated, so an early error loses nothing."""
    if name in (STDOUT, "/dev/stdout"):
        yield Output(sys.stdout.buffer, STDOUT)
        return
    path = Path(name)
    opener = None if _output_of(path) == path else _opener_like(_output_of(path), stat.S_IRUSR | stat.S_IWUSR)
    with lock_output(name):
        file = open(name, "ab", opener=opener)  # noqa: SIM115
        try:
            output = Output(file, name)
            yield output
            output.verify()
        finally:
            with os_errors_for(name):
                file.close()
        output.on_complete()


def check_unused(folder: Path) -> None:
    if re.match(r"\w\w+:/", folder.as_posix()):  # A Path has dropped the URL's second slash.
        raise TransformerError("The output must be a local or mounted folder. Only training writes to a bucket.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TransformerError(f"{folder}: already exists and isn't empty. Choose another folder.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose contents move to `folder` only if the block succeeds."""
    check_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with os_errors_for(folder), temporary_folder(folder.parent) as scratch:
        partial = scratch / "partial"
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

"""Runs in a Google Cloud Storage bucket: their paths, copies to and from the local disk, and their lock.

A bucket replaces an object atomically, but it can't append to one, memory-map it or lock it.
"""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from transformer.errors import TransformerError, first_line
from transformer.terminal import note, without_secrets

RUN_URL = re.compile(r"gs://[a-z0-9][\w.-]*(/(?!\.\.?(/|$))[^/?#*\[\]]+)+/?")
# TensorStore raises ValueError for everything, and gcsfs a plain OSError for a refusal, so their messages are read.
FAILED_REQUEST = re.compile(r"^Forbidden|http_response_code='(40[0138]|429|5..)'|CURL error|retry attempts failed")
CLIENT_MODULES = ("gcsfs", "aiohttp", "google.auth", "google.api_core")
LEASE_SECONDS = 30.0  # A lock that hasn't been renewed for this long belongs to a run that was killed.
RENEWALS_PER_LEASE = 6
LOCK_PREFIX = b"transformer "

_leases: dict[Path, "_Lease"] = {}


def is_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def run_path(name: str | os.PathLike[str]) -> Path:
    """Return the path of a run's folder. In a bucket it is an `epath.Path`, which has the methods that runs use."""
    # A pathlib.Path drops a URL's second slash, and must not then become a local folder.
    if not (url := os.fspath(name)).startswith("gs:/"):
        return Path(name).expanduser()
    if not RUN_URL.fullmatch(url):
        raise TransformerError(f"{without_secrets(url)}: name a run in a bucket as gs://BUCKET/RUN, with no wildcards.")
    from etils import epath

    return cast(Path, epath.Path(url))


@contextlib.contextmanager
def connected(folder: Path) -> Iterator[None]:
    """Check that the folder's bucket can be reached, and explain its clients' errors. A local folder needs neither."""
    if not is_bucket(folder):
        yield
        return
    filesystem, bucket = _filesystem(folder), str(folder).split("/")[2]
    # Otherwise gcsfs would miss the objects that TensorStore and other hosts write.
    filesystem.dircache.use_listings_cache = False
    filesystem.invalidate_cache()
    try:
        filesystem.info(bucket)  # If it is missing, creating a folder would create the bucket.
    except FileNotFoundError as error:
        raise TransformerError(f"{folder}: there is no bucket named {bucket}.") from error
    except Exception as error:
        raise _unreachable(folder, error) from error
    try:
        yield
    except Exception as error:
        if is_failed_request(error):
            raise _unreachable(folder, error) from error
        raise


def is_failed_request(error: BaseException) -> bool:
    """Whether the network or the bucket's server caused the error."""
    if isinstance(error, TransformerError):
        return False
    from_client = type(error).__module__.startswith(CLIENT_MODULES) or isinstance(error, TimeoutError)
    return from_client or FAILED_REQUEST.search(str(error)) is not None


def upload(file: Path, path: Path) -> None:
    """The object appears only once it is whole."""
    check_lock(path)
    _filesystem(path).put_file(str(file), str(path))


def copy_to_local(folder: Path, names: Iterable[str], local: Path) -> None:
    """Copy those of the named files that exist. `folder` may be local too."""
    for name in names:
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            copy = _filesystem(folder).get_file if is_bucket(folder) else shutil.copyfile
            copy(str(folder / name), str(local / name))


@contextlib.contextmanager
def on_local_disk(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield a local folder as it is. For one in a bucket, yield a temporary folder with copies of the named files."""
    if not is_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        copy_to_local(folder, names, Path(name))
        yield Path(name)


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    """Keep other runs out of the folder that holds `path`, with a lease that a thread renews."""
    lease = _Lease(path)
    lease.acquire()
    _leases[path.parent] = lease
    try:
        yield
    finally:
        del _leases[path.parent]
        lease.release()


def check_lock(path: Path) -> None:
    """Refuse to write in a folder that another run took over while this one was suspended or cut off."""
    for folder, lease in list(_leases.items()):
        if folder in (path, *path.parents) and not lease.is_held():
            raise TransformerError(f"{folder}: another training run has taken it over, so this one has stopped.")


class _Lease:
    """Every write names the generation that it replaces, so only one of two runs can succeed.

    A waiting run watches the generation instead of reading a time, so the hosts' clocks needn't agree.
    """

    def __init__(self, path: Path) -> None:
        import tensorstore

        self._path, self._store = path, tensorstore.KvStore.open(str(path)).result()
        self._token = LOCK_PREFIX + secrets.token_hex(8).encode()
        self._generation, self._renewed = b"", 0.0
        self._writing, self._released = threading.Lock(), threading.Event()

    def acquire(self) -> None:
        found = self._store.read("").result()
        if found.state == "value":
            note(f"{self._path.parent} is locked. Waiting up to {LEASE_SECONDS:.0f} s to see if its run is alive.")
            deadline, latest = time.monotonic() + LEASE_SECONDS, found
            while latest.stamp.generation == found.stamp.generation and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / RENEWALS_PER_LEASE)
                latest = self._store.read("").result()
            found = found if latest.state == "value" else latest
        self._generation = found.stamp.generation
        if not self._renew():
            raise TransformerError(f"{self._path.parent}: is in use by another training run.")
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def is_held(self) -> bool:
        is_recent = time.monotonic() - self._renewed < LEASE_SECONDS / 2
        return bool(self._generation) and (is_recent or self._renew())

    def release(self) -> None:
        self._released.set()
        # A lock that can't be removed only makes the next start wait.
        if self._writing.acquire(timeout=LEASE_SECONDS):
            with contextlib.suppress(Exception):
                if generation := self._generation:
                    self._store.write("", None, if_equal=generation).result(LEASE_SECONDS)
            self._generation = b""
            self._writing.release()

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with contextlib.suppress(ValueError):  # The next write to the folder reports a failure that lasts.
                self._renew()

    def _renew(self) -> bool:
        with self._writing:
            if self._generation:
                started = time.monotonic()
                self._generation, self._renewed = self._write(), started
            return bool(self._generation)

    def _write(self) -> bytes:
        """Return the new generation, which is empty if another run has the lock."""
        if generation := self._store.write("", self._token, if_equal=self._generation).result().generation:
            return generation
        # If a reply is lost, the request is sent again, and conflicts with its own first attempt.
        found = self._store.read("").result()
        return found.stamp.generation if found.value == self._token else b""


def _filesystem(path: Path) -> Any:
    """Orbax uses the same instance, through epath."""
    from etils.epath import backend

    return backend.fsspec_backend.fs(path)


def _unreachable(folder: Path, error: Exception) -> TransformerError:
    return TransformerError(
        f"{folder}: the bucket can't be used ({without_secrets(first_line(error))}). "
        "Check the network and your Google Cloud credentials."
    )

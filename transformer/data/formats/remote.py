"""Opens URLs through fsspec, and turns the failures of its many back ends into plain errors."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from transformer.data.formats.wording import reason
from transformer.errors import TransformerError
from transformer.terminal import escaped


def open_remote(url: str) -> IO[bytes]:
    import fsspec

    with _plain_errors(url):
        system, name = fsspec.url_to_fs(url)
        return io.BufferedReader(_RemoteFile(system.open(name, "rb"), url))


class _RemoteFile(io.RawIOBase):
    """Errors are caught here, at each read, because further up they look like faults of the file's format."""

    def __init__(self, file: IO[bytes], url: str) -> None:
        self._file, self._url = file, url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _plain_errors(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _plain_errors(self._url):
            self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def _plain_errors(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # fsspec reports a refusal or a dead server as a missing file, with the real failure as its cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        if isinstance(cause, OSError):
            raise cause from None
        if isinstance(cause, ValueError) and ("range requests" in str(cause) or "seek streaming" in str(cause)):
            problem = "its server can't send parts of a file (range requests). Download the file first."
        elif status := getattr(cause, "status", None):
            problem = "no such file." if status == 404 else f"its server answers with status {status}."
        else:
            problem = f"can't be read: {reason(cause)}"
        raise TransformerError(f"{escaped(url)}: {problem}") from error

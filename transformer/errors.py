"""The error that users see, and helpers that turn other errors into it."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType


class TransformerError(Exception):
    """A problem that the user can fix. The commands print its message and exit with status 2."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TransformerError(
            f'{purpose} needs {module}. In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def os_errors_for(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report an OSError with `path` in its message, since a failed write doesn't say which file it was for."""
    try:
        yield
    except OSError as error:
        raise TransformerError(f"{path}: {error.strerror or first_line(error)}.") from error


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has one exception type for all failures, so the message has to be checked."""
    message = str(error)
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in message or "Out of memory" in message


def first_line(error: BaseException) -> str:
    """Shorten a library's error, so that it can be quoted in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]

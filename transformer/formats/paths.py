"""Lists the files of a folder or a glob pattern, on a disk or behind an fsspec URL, in an order that never varies."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from transformer.errors import TransformerError, os_errors_for
from transformer.files import COMPRESSIONS
from transformer.formats.lines import STDIN, display_name, remote_errors

WEB_URL = re.compile(r"https?://", re.IGNORECASE)  # A web server lists no folders.
# Tools and operating systems leave these beside the data.
HIDDEN_NAME = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|_SUCCESS|_temporary|Thumbs\.db|desktop\.ini", re.DOTALL)


def is_pattern(path: str) -> bool:
    """A file whose name has such characters is no pattern. In a URL, `?` begins the query."""
    if "://" in path:
        return not WEB_URL.search(path) and bool(re.search(r"[*\[]", path.partition("?")[0]))
    return bool(re.search(r"[*?\[]", path)) and not os.path.lexists(os.path.expanduser(path))


def is_folder(path: str) -> bool:
    if "://" not in path:
        return path != STDIN and os.path.isdir(os.path.expanduser(path))
    if WEB_URL.search(path) or is_pattern(path):
        return False
    import fsspec

    with os_errors_for(display_name(path)), remote_errors(path):
        filesystem, name = fsspec.url_to_fs(path)
        return filesystem.isdir(name)


def match_pattern(path: str) -> list[str]:
    """Return the files and folders that a pattern matches, as a shell would. Any other path matches only itself."""
    if not is_pattern(path):
        return [path]
    found = _remote_paths(path, "glob") if "://" in path else glob.glob(os.path.expanduser(path), recursive=True)
    # Only what a wildcard matched can be hidden, since the pattern may itself begin in a hidden folder.
    literal = set(_parts(os.path.expanduser(path)))
    if not (found := [each for each in found if not _is_hidden(set(_parts(each)) - literal)]):
        raise TransformerError(f"{display_name(path)}: no file matches this pattern.")
    if "**" in path:  # It matches a folder as well as the files in it.
        parents = {os.path.dirname(each.rstrip("/")) for each in found}
        found = [each for each in found if each.rstrip("/") not in parents]
    return in_order(found)


def files_in(folder: str) -> list[str]:
    """Return the files in a folder and its subfolders, except hidden ones. Each path begins with `folder`."""
    if "://" not in folder:
        return in_order(_local_files(os.path.expanduser(folder), frozenset()))
    depth = len(_parts(folder))
    return in_order(each for each in _remote_paths(folder, "find") if not _is_hidden(_parts(each)[depth:]))


def list_files(paths: Sequence[str]) -> list[str]:
    """Return the files that a command's arguments name, each once. An argument is a file, a folder or a pattern."""
    matches = [match for path in paths for match in match_pattern(path)]
    return in_order(file for match in matches for file in (files_in(match) if is_folder(match) else [match]))


def in_order(paths: Iterable[str]) -> list[str]:
    """Sort by code point, with numbers by their value, so part-2 precedes part-10. A repeated path is kept once."""

    def key(path: str) -> tuple[list[list[str | int]], str]:
        pieces = [re.split(r"([0-9]+)", part) for part in _parts(path)]
        return [[int(piece) if index % 2 else piece for index, piece in enumerate(part)] for part in pieces], path

    return sorted({_absolute(path): path for path in paths}.values(), key=key)


def relative_parts(files: Sequence[str], folder: str | None = None) -> list[tuple[str, ...]]:
    """Split each path into the names below `folder`, which by default is the deepest one that holds all the files."""
    parts = [_parts(_absolute(file)) for file in files]
    root = _parts(_absolute(folder)) if folder else os.path.commonprefix([each[:-1] for each in parts])  # noqa: RUF071
    return [each[len(root) :] for each in parts]


def folder_name(folder: str) -> str:
    return "".join(_parts(_absolute(folder))[-1:])


def without_compression(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSIONS else path


def _absolute(path: str) -> str:
    return path if "://" in path or path == STDIN else os.path.abspath(os.path.expanduser(path))


def _parts(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.replace(os.sep, "/").split("/")))


def _is_hidden(names: Iterable[str]) -> bool:
    return any(map(HIDDEN_NAME.fullmatch, names))


def _local_files(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Links are followed, since Hugging Face's cache is made of them, but never in a circle."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    with os_errors_for(display_name(folder)):
        entries = [entry for entry in os.scandir(folder) if not _is_hidden([entry.name])]
    for entry in entries:
        yield from _local_files(entry.path, ancestors | {real}) if entry.is_dir() else [entry.path]


def _remote_paths(url: str, method: str) -> list[str]:
    """Call one of fsspec's listing methods, and spell its results as `url` is spelt, with any user name and host."""
    import fsspec

    with os_errors_for(display_name(url)), remote_errors(url):
        filesystem, name = fsspec.url_to_fs(url)
        found = getattr(filesystem, method)(name)
    start = url.rstrip("/").removesuffix(name.strip("/"))
    return [start + each.lstrip("/") for each in found]

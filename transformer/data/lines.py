"""Opens files, compressed or not, and reads their lines."""

import codecs
import contextlib
import hashlib
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from transformer.errors import TransformerError, first_line

MAX_LINE_CHARACTERS = 100_000
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
STDIN = "-"


def display_name(path: str) -> str:
    return "standard input" if path == STDIN else path


def is_stream(path: str) -> bool:
    """Whether the path can be read only once, like a pipe."""
    return path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def format_suffix(path: str) -> str:
    """The suffix under any compression, in lower case: ".tsv" for PAIRS.TSV.GZ."""
    name = PurePosixPath(path.lower())
    if name.suffix == ".zip":
        with _open_stored(path) as file, zipfile.ZipFile(file) as archive:
            return PurePosixPath(_only_entry(archive, path).lower()).suffix
    return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    compression = COMPRESSIONS.get(PurePosixPath(path.lower()).suffix)
    with _open_stored(path) as file:
        if compression == "zip":
            with zipfile.ZipFile(file) as archive, archive.open(_only_entry(archive, path)) as entry:
                yield entry
        elif compression:
            from fsspec.compression import compr

            with compr[compression](file, mode="rb") as expanded:
                yield expanded
        else:
            yield file


def fingerprint(path: str) -> str:
    with _open_stored(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError as error:
        raise TransformerError(f"--encoding {encoding} is not a known text encoding.") from error


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    """The lines, without their ends. Only LF ends a line."""
    check_encoding(encoding)
    name, count = display_name(path), 0
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding or "utf-8", newline="\n")
        try:
            while whole := text.readline(MAX_LINE_CHARACTERS + len("\ufeff\r\n")):
                count += 1
                line = whole.rstrip("\r\n")
                if count == 1:
                    line = line.removeprefix("\ufeff")
                    if not whole.endswith("\n") and "\r" in line:
                        raise TransformerError(f"{name}: its lines end in CR alone. Save it with LF or CRLF.")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise too_long(f"{name}, line {count}")
                yield line
        except UnicodeError as error:
            # Text is decoded in blocks, so the fault may lie some lines past the last one read.
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise TransformerError(
                f"{name}, line {count + ahead + 1}: not valid {codecs.lookup(text.encoding).name}. "
                "Name the file's encoding, as in --encoding gbk or --encoding utf-16."
            ) from error


def check_text(text: object, where: str) -> str:
    """Hold text that came from a record or from Python to the rules for a line."""
    if not isinstance(text, str):
        raise TransformerError(f"{where} is {type(text).__name__}, not text.")
    if len(text) > MAX_LINE_CHARACTERS:
        raise too_long(where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TransformerError(f"{where}: holds half of a surrogate pair, which is not text.") from error
    return text


def too_long(where: str) -> TransformerError:
    return TransformerError(f"{where}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")


@contextlib.contextmanager
def _open_stored(path: str) -> Iterator[Any]:
    try:
        with _opener(path) as file:
            yield file
    except FileNotFoundError as error:
        raise TransformerError(f"{path}: no such file.") from error
    except IsADirectoryError as error:
        raise TransformerError(f"{path}: is a folder, not a file.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise TransformerError(f"{display_name(path)}: can't be read: {first_line(error)}") from error


def _opener(path: str) -> Any:
    if path == STDIN:
        # Not sys.stdin: Python aborts at exit if a thread is still waiting on that object.
        return open(0, "rb", closefd=False)
    if "://" not in path:
        return open(os.path.expanduser(path), "rb")
    import fsspec

    try:
        system, name = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise TransformerError(f"{path}: {first_line(error)}") from error
    return system.open(name, "rb")


def _only_entry(archive: zipfile.ZipFile, path: str) -> str:
    # macOS adds a folder of file attributes to the archives that it makes.
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        listed = ", ".join(names[:10]) + (", …" if len(names) > 10 else "")
        raise TransformerError(f"{path}: holds {len(names)} files ({listed}). Unpack it and name one.")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise TransformerError(f"{path}: is protected by a password. Unpack it first.")
    return names[0]

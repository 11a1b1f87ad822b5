"""Opens an input (a file, a URL or standard input, compressed or not) and reads it as lines of text."""

import codecs
import contextlib
import functools
import hashlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from transformer.errors import TransformerError
from transformer.files import COMPRESSIONS
from transformer.terminal import error_excerpt, escape, excerpts, without_secrets

STDIN = "-"
BOM = "\ufeff"
MAX_LINE_CHARACTERS = 100_000
SERVER_SCRIPTS = ("", ".php", ".asp", ".aspx", ".jsp", ".cgi")

# A document's first tag is followed by another tag or the end of the line. A tag in a sentence is followed by words.
REST_OF_TAG = r"(\s[^<>]*)?($|>\s*($|<)|<)"
# A document is recognised by its first line. The first pattern that matches gives its kind.
MARKUP_PATTERNS = {
    "SGML": rf"<(srcset|refset|tstset|mteval|doc){REST_OF_TAG}|<seg(\s[^<>]*)?>.*</seg>$",
    "HTML": rf"<(html|head|body|!doctype\s+html){REST_OF_TAG}",
    "XML": rf"<(\?xml|!doctype|dataset|tmx|xliff){REST_OF_TAG}",
}
# These suffixes allow a looser match. An HTML file whose first line has text among its tags is still read as lines.
MARKUP_BY_SUFFIX = {
    **dict.fromkeys((".sgm", ".sgml"), ("SGML", r"<[\w!?]")),
    ".xml": ("XML", r"<[\w!?]"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("HTML", r"(<[^<>]*>\s*)*<[^<>]*>?$")),
}
LEADING_COMMENTS = re.compile(r"^(\s*<!--.*?-->)*")


@dataclass(frozen=True)
class InputFile:
    """A path, a URL or standard input, and the encoding of its text."""

    path: str
    encoding: str | None = None

    @property
    def name(self) -> str:
        """The name to use in messages."""
        return display_name(self.path)

    @property
    def _lowercase_path(self) -> PurePosixPath:
        """The path whose suffixes give the compression and the format. A URL's query is usually dropped."""
        path = self.path.lower()
        if url := re.search(r"https?://[^/?#]*([^?#]*)", path):
            name = PurePosixPath(url[1])
            if name.suffix not in SERVER_SCRIPTS:  # In get.php?file=a.csv, the query names the file.
                return name
        return PurePosixPath(path)

    @functools.cached_property
    def suffix(self) -> str:
        """The suffix under any compression: ".tsv" for PAIRS.TSV.GZ."""
        name = self._lowercase_path
        if name.suffix == ".zip":
            with _open_raw(self.path) as file, zipfile.ZipFile(file) as archive:
                return PurePosixPath(_only_member(archive, self.name).lower()).suffix
        return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        compression = COMPRESSIONS.get(self._lowercase_path.suffix)
        with _open_raw(self.path) as file:
            if compression == "zip":
                with zipfile.ZipFile(file) as archive, _open_only_member(archive, self.name) as member:
                    yield member
            elif compression:
                from fsspec.compression import compr

                with compr[compression](file, mode="rb") as decompressed:
                    yield decompressed
            else:
                yield file

    def read_chunks(self, size: int) -> Iterator[str]:
        """Yield the raw text in chunks, each of which ends with an LF or after `size` characters."""
        _check_encoding(self.encoding)
        number = 1
        with self.open_bytes() as file:
            text = io.TextIOWrapper(file, self.encoding or "utf-8", newline="\n")
            try:
                while chunk := text.readline(size):
                    number += chunk[-1] == "\n"
                    yield chunk
            except UnicodeError as error:
                # Text is decoded in blocks, so the bad byte may be some lines past the last one read.
                lines_ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                raise TransformerError(
                    f"{self.name}, line {number + lines_ahead}: not valid {codecs.lookup(text.encoding).name}. "
                    "Name the file's encoding, as in --encoding gbk or --encoding utf-16."
                ) from error

    def nonblank_lines(self) -> Iterator[str]:
        """Yield the stripped lines that have text, for detecting a format. Very long lines come in several parts."""
        return filter(None, (chunk.removeprefix(BOM).strip() for chunk in self.read_chunks(MAX_LINE_CHARACTERS)))

    def opening(self) -> str:
        """Return the start of the first line with text, or "" for a stream, which can be read only once."""
        return "" if is_stream(self.path) else next(self.nonblank_lines(), "")

    def _split_lines(self) -> Iterator[str]:
        """Only LF and CRLF end a line, as in `wc -l`. Corpora have stray CRs, which must not shift their alignment."""
        number, line = 0, ""
        for number, raw_line in enumerate(self.read_chunks(MAX_LINE_CHARACTERS + len(BOM + "\r\n")), 1):
            line = raw_line.rstrip("\r\n").removeprefix(BOM) if number == 1 else raw_line.rstrip("\r\n")
            if number == 1 and "\r" in line and not raw_line.endswith("\n"):
                raise cr_only_error(self.name)
            if len(line) > MAX_LINE_CHARACTERS:
                raise too_long_error(f"{self.name}, line {number}")
            yield line
        if number == 1 and "\r" in line:  # An editor may have added a final LF to a file of CR lines.
            raise cr_only_error(self.name)

    def lines(self) -> Iterator[str]:
        """Yield the lines without their line endings. A markup document is refused."""
        return refuse_markup(self._split_lines(), self.name, self.suffix)


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    return InputFile(path, encoding).lines()


def display_name(path: str) -> str:
    """Return the name to print or to store. It never has a URL's query or password."""
    return "standard input" if path == STDIN else escape(without_secrets(path))


def is_stream(path: str) -> bool:
    """Whether the path can be read only once, like a pipe."""
    return path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def fingerprint(path: str) -> str:
    """Return the SHA-256 of the file as it is stored, before any decompression."""
    with _open_raw(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def canonical_encoding(encoding: str | None) -> str:
    """Return one name for all the spellings of an encoding. It is "" for UTF-8, the default."""
    _check_encoding(encoding)
    name = codecs.lookup(encoding or "utf-8").name
    return "" if name in ("utf-8", "utf-8-sig") else name


def _check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError as error:
        raise TransformerError(f"--encoding {escape(str(encoding))} is not a known text encoding.") from error


def check_text(text: object, where: str) -> str:
    """Check text from a record or a Python caller as a file's line is checked. `where` begins any error message."""
    if not isinstance(text, str):
        raise TransformerError(f"{where} is {type(text).__name__}, not text.")
    if len(text) > MAX_LINE_CHARACTERS:
        raise too_long_error(where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TransformerError(f"{where}: holds half of a surrogate pair, which is not text.") from error
    return text


def too_long_error(where: str) -> TransformerError:
    return TransformerError(f"{where}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")


def cr_only_error(name: str) -> TransformerError:
    return TransformerError(f"{name}: its lines end in CR alone. Save it with LF or CRLF.")


def refuse_markup(lines: Iterator[str], name: str, suffix: str) -> Iterator[str]:
    """Yield the lines, but refuse an SGML, XML or HTML document, whose tags would be translated or scored as words.

    Only the first line with text is examined, so a stream never has to wait for a later line.
    """
    for line in lines:
        opening = LEADING_COMMENTS.sub("", line).strip()
        if opening and (kind := _markup_kind(opening, suffix)):
            advice = " TMX and XLIFF are read if they are named .tmx and .xlf." if kind == "XML" else ""
            raise TransformerError(
                f"{name}: is an {kind} document, and its tags would be read as text. "
                f"Save its sentences as plain text, one on each line.{advice}"
            )
        yield line
        if opening:
            break
    yield from lines


def _markup_kind(opening: str, suffix: str) -> str | None:
    patterns = [MARKUP_BY_SUFFIX[suffix]] if suffix in MARKUP_BY_SUFFIX else []
    patterns += MARKUP_PATTERNS.items()
    return next((kind for kind, pattern in patterns if re.match(pattern, opening, re.IGNORECASE)), None)


@contextlib.contextmanager
def _open_raw(path: str) -> Iterator[Any]:
    """Open the bytes as they are stored. Errors in reading or decompressing them become TransformerErrors."""
    name = display_name(path)
    try:
        with _open_path(path) as file:
            yield file
    except FileNotFoundError as error:
        raise TransformerError(f"{name}: no such file.") from error
    except IsADirectoryError as error:
        raise TransformerError(f"{name}: is a folder, not a file.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise TransformerError(f"{name}: can't be read: {error_excerpt(error)}") from error


def _open_path(path: str) -> IO[bytes]:
    if path == STDIN:
        # sys.stdin is avoided, since Python aborts at exit if a thread is still waiting on that object.
        return open(0, "rb", closefd=False)
    return _open_remote(path) if "://" in path else open(os.path.expanduser(path), "rb")


def _only_member(archive: zipfile.ZipFile, name: str) -> str:
    # macOS adds a folder of file attributes to the archives that it makes.
    members = [
        member for member in archive.namelist() if not member.endswith("/") and not member.startswith("__MACOSX/")
    ]
    if len(members) != 1:
        raise TransformerError(f"{name}: holds {len(members)} files ({excerpts(members)}). Unpack it and name one.")
    if archive.getinfo(members[0]).flag_bits & 1:
        raise TransformerError(f"{name}: is protected by a password. Unpack it first.")
    return members[0]


def _open_only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(_only_member(archive, name))
    except NotImplementedError as error:
        raise TransformerError(
            f"{name}: is compressed by a method that can't be read, such as Deflate64. Unpack it first."
        ) from error


def _open_remote(url: str) -> IO[bytes]:
    import fsspec

    with _remote_errors(url):
        filesystem, name = fsspec.url_to_fs(url)
        return io.BufferedReader(_RemoteFile(filesystem.open(name, "rb"), url))


class _RemoteFile(io.RawIOBase):
    """Catches the errors of each remote read, which the caller would otherwise mistake for a damaged file."""

    def __init__(self, file: IO[bytes], url: str) -> None:
        self._file, self._url = file, url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _remote_errors(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _remote_errors(self._url):
            self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def _remote_errors(url: str) -> Iterator[None]:
    """Turn the failures of fsspec's many backends into an OSError or a short TransformerError."""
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
            problem = f"can't be read: {error_excerpt(cause)}"
        raise TransformerError(f"{display_name(url)}: {problem}") from error

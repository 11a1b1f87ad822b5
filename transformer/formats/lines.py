"""Plain lines of text, from a file, a URL or standard input, compressed or not."""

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
from transformer.terminal import error_excerpt, escaped, excerpts

MAX_LINE_CHARACTERS = 100_000
SERVER_SCRIPTS = ("", ".php", ".asp", ".aspx", ".jsp", ".cgi")
STDIN = "-"


# After a document's first tag comes another tag or the line's end. After a tag in a sentence come words.
REST_OF_TAG = r"(\s[^<>]*)?($|>\s*($|<)|<)"
# What a document is called, by the pattern of its first line. The first that fits is taken.
DOCUMENTS = {
    "SGML": rf"<(srcset|refset|tstset|mteval|doc){REST_OF_TAG}|<seg(\s[^<>]*)?>.*</seg>$",
    "HTML": rf"<(html|head|body|!doctype\s+html){REST_OF_TAG}",
    "XML": rf"<(\?xml|!doctype|dataset|tmx|xliff){REST_OF_TAG}",
}
# Under these suffixes, less is enough. An HTML file whose lines hold text among their tags is still lines.
BY_SUFFIX = {
    **dict.fromkeys((".sgm", ".sgml"), ("SGML", r"<[\w!?]")),
    ".xml": ("XML", r"<[\w!?]"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("HTML", r"(<[^<>]*>\s*)*<[^<>]*>?$")),
}
LEADING_COMMENTS = re.compile(r"^(\s*<!--.*?-->)*")


# Opens files, compressed or not, and reads their lines.


@dataclass(frozen=True)
class InputFile:
    """A path, a URL or standard input, and the encoding of its text."""

    path: str
    encoding: str | None = None

    @property
    def name(self) -> str:
        """What messages call it."""
        return display_name(self.path)

    @property
    def stored_name(self) -> PurePosixPath:
        """The name, in lower case, whose suffixes give the compression and the format."""
        whole = self.path.lower()
        if url := re.search(r"https?://[^/?#]*([^?#]*)", whole):
            name = PurePosixPath(url[1])
            if name.suffix not in SERVER_SCRIPTS:  # Only the query names the file in get.php?file=a.csv.
                return name
        return PurePosixPath(whole)

    @functools.cached_property
    def suffix(self) -> str:
        """The suffix under any compression: ".tsv" for PAIRS.TSV.GZ."""
        name = self.stored_name
        if name.suffix == ".zip":
            with _open_stored(self.path) as file, zipfile.ZipFile(file) as archive:
                return PurePosixPath(_only_entry(archive, self.name).lower()).suffix
        return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        compression = COMPRESSIONS.get(self.stored_name.suffix)
        with _open_stored(self.path) as file:
            if compression == "zip":
                with zipfile.ZipFile(file) as archive, _open_only_entry(archive, self.name) as entry:
                    yield entry
            elif compression:
                from fsspec.compression import compr

                with compr[compression](file, mode="rb") as expanded:
                    yield expanded
            else:
                yield file

    def pieces(self, size: int) -> Iterator[str]:
        """The text in pieces, each of which ends at an LF or after `size` characters."""
        check_encoding(self.encoding)
        number = 1
        with self.open_bytes() as file:
            text = io.TextIOWrapper(file, self.encoding or "utf-8", newline="\n")
            try:
                while piece := text.readline(size):
                    number += piece[-1] == "\n"
                    yield piece
            except UnicodeError as error:
                # Text is decoded in blocks, so the fault may lie some lines past the last one read.
                ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                raise TransformerError(
                    f"{self.name}, line {number + ahead}: not valid {codecs.lookup(text.encoding).name}. "
                    "Name the file's encoding, as in --encoding gbk or --encoding utf-16."
                ) from error

    def opening(self) -> str:
        """The start of its first line with text. A stream shows nothing, since looking would use it up."""
        if is_stream(self.path):
            return ""
        starts = (piece.removeprefix("\ufeff").strip() for piece in self.pieces(MAX_LINE_CHARACTERS))
        return next(filter(None, starts), "")

    def _split_lines(self) -> Iterator[str]:
        """Only LF and CRLF end a line, as in `wc -l`. Corpora have stray CRs, which must not shift their alignment."""
        cr_only = TransformerError(f"{self.name}: its lines end in CR alone. Save it with LF or CRLF.")
        number, line = 0, ""
        for number, whole in enumerate(self.pieces(MAX_LINE_CHARACTERS + len("\ufeff\r\n")), 1):
            line = whole.rstrip("\r\n").removeprefix("\ufeff") if number == 1 else whole.rstrip("\r\n")
            if number == 1 and "\r" in line and not whole.endswith("\n"):
                raise cr_only
            if len(line) > MAX_LINE_CHARACTERS:
                raise too_long(f"{self.name}, line {number}")
            yield line
        if number == 1 and "\r" in line:  # Editors add a last LF to such a file.
            raise cr_only

    def lines(self) -> Iterator[str]:
        """The lines, without their ends. A markup document is refused."""
        return refuse_markup(self._split_lines(), self.name, self.suffix)


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    """The lines, without their ends. Only LF ends a line."""
    return InputFile(path, encoding).lines()


def display_name(path: str) -> str:
    return "standard input" if path == STDIN else escaped(path)


def is_stream(path: str) -> bool:
    """Whether the path can be read only once, like a pipe."""
    return path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def fingerprint(path: str) -> str:
    with _open_stored(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError as error:
        raise TransformerError(f"--encoding {escaped(str(encoding))} is not a known text encoding.") from error


def canonical_encoding(encoding: str | None) -> str:
    """One name for all the spellings of an encoding. UTF-8, the default, has the empty name."""
    check_encoding(encoding)
    name = codecs.lookup(encoding or "utf-8").name
    return "" if name in ("utf-8", "utf-8-sig") else name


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
    name = display_name(path)
    try:
        with _opener(path) as file:
            yield file
    except FileNotFoundError as error:
        raise TransformerError(f"{name}: no such file.") from error
    except IsADirectoryError as error:
        raise TransformerError(f"{name}: is a folder, not a file.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise TransformerError(f"{name}: can't be read: {error_excerpt(error)}") from error


def _opener(path: str) -> IO[bytes]:
    if path == STDIN:
        # Not sys.stdin: Python aborts at exit if a thread is still waiting on that object.
        return open(0, "rb", closefd=False)
    return open_remote(path) if "://" in path else open(os.path.expanduser(path), "rb")


def _only_entry(archive: zipfile.ZipFile, name: str) -> str:
    # macOS adds a folder of file attributes to the archives that it makes.
    entries = [entry for entry in archive.namelist() if not entry.endswith("/") and not entry.startswith("__MACOSX/")]
    if len(entries) != 1:
        raise TransformerError(f"{name}: holds {len(entries)} files ({excerpts(entries)}). Unpack it and name one.")
    if archive.getinfo(entries[0]).flag_bits & 1:
        raise TransformerError(f"{name}: is protected by a password. Unpack it first.")
    return entries[0]


def _open_only_entry(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(_only_entry(archive, name))
    except NotImplementedError as error:
        raise TransformerError(
            f"{name}: is compressed by a method that can't be read, such as Deflate64. Unpack it first."
        ) from error


# Tells a file whose lines end in CR from a line that happens to hold a CR.


# Refuses SGML, XML and HTML documents, whose tags would be translated or scored as if they were words.


def refuse_markup(lines: Iterator[str], name: str, suffix: str) -> Iterator[str]:
    """The same lines, unless the first one with text begins a document. It never waits for a later line."""
    for line in lines:
        opening = LEADING_COMMENTS.sub("", line).strip()
        if opening and (kind := _kind_of_document(opening, suffix)):
            advice = " TMX and XLIFF are read if they are named .tmx and .xlf." if kind == "XML" else ""
            raise TransformerError(
                f"{name}: is an {kind} document, and its tags would be taken for text. "
                f"Save its sentences as plain text, one on each line.{advice}"
            )
        yield line
        if opening:
            break
    yield from lines


def _kind_of_document(opening: str, suffix: str) -> str | None:
    patterns = [BY_SUFFIX[suffix]] if suffix in BY_SUFFIX else []
    patterns += DOCUMENTS.items()
    return next((kind for kind, pattern in patterns if re.match(pattern, opening, re.IGNORECASE)), None)


# Opens URLs through fsspec, and turns the failures of its many back ends into plain errors.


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
            problem = f"can't be read: {error_excerpt(cause)}"
        raise TransformerError(f"{escaped(url)}: {problem}") from error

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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import webencodings

from transformer.errors import TransformerError
from transformer.files import COMPRESSIONS
from transformer.terminal import error_excerpt, escape, excerpts, without_secrets

STDIN = "-"
BOM = "\ufeff"
MAX_LINE_CHARACTERS = 100_000
MAX_PLAIN_TEXT_CHARACTERS = 2_000_000  # For pre-training, a line or a field often holds a whole document.
# These limit the formats that are held in memory, since a small compressed file may hold gigabytes.
MAX_DOCUMENT_CHARACTERS, MAX_DOCUMENT_LINES = 32_000_000, 1_000_000
BLOCK_BYTES = 16_384
SERVER_SCRIPTS = ("", ".php", ".asp", ".aspx", ".jsp", ".cgi")

# A document's first tag is followed by another tag or the end of the line. A tag in a sentence is followed by words.
REST_OF_TAG = r"(\s[^<>]*)?($|>\s*($|<)|<)"
# A document is recognised by its first line. HTML is not here, since an interface's strings may begin with <html>.
MARKUP_PATTERNS = {
    "SGML": rf"<(srcset|refset|tstset|mteval|doc){REST_OF_TAG}|<seg(\s[^<>]*)?>.*</seg>$",
    "XML": rf"<(\?xml|!doctype(?!\s+html)|dataset|tmx|xliff){REST_OF_TAG}",
}
HTML_ROOT = rf"<(html|head|body|!doctype\s+html){REST_OF_TAG}"
# These suffixes allow a looser match. An HTML file whose first line has text among its tags is still read as lines.
MARKUP_BY_SUFFIX = {
    **dict.fromkeys((".sgm", ".sgml"), ("SGML", r"<[\w!?]")),
    ".xml": ("XML", r"<[\w!?]"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("HTML", rf"{HTML_ROOT}|(<[^<>]*>\s*)*<[^<>]*>?$")),
    **dict.fromkeys((".csv", ".tsv"), ("HTML", r"<!doctype\s+html[^<>]*>$")),  # A download may be an error page.
}
LEADING_COMMENTS = re.compile(r"^(\s*<!--.*?-->)*")


@dataclass
class InputFile:
    """A path, a URL or standard input, and the encoding of its text. Without an encoding, a BOM may name UTF-16."""

    path: str
    encoding: str | None = None
    is_utf8: bool = True  # It is known once reading has begun.
    line_limit: int = MAX_LINE_CHARACTERS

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

    def read_chunks(self, size: int = BLOCK_BYTES) -> Iterator[str]:
        """Yield the text as it arrives, up to `size` bytes at a time. UTF-8 keeps its BOM, to be written back."""
        name = canonical_encoding(self.encoding)
        decoder: Any = (
            codecs.getincrementaldecoder(name)() if name else webencodings.IncrementalDecoder("utf-8", "strict")
        )
        number = 1
        with self.open_bytes() as file:
            read = functools.partial(file.read1, size)  # type: ignore[attr-defined]
            try:
                # A stream's first line may be shorter than a BOM, and is answered without waiting for more.
                chunk = decoder.decode(first := read(), first.endswith(b"\n") and first.isascii() and not name)
                if first.startswith(codecs.BOM_UTF32_LE) and not name:
                    raise UnicodeError("UTF-32's BOM begins like UTF-16's.")
                self.is_utf8 = not name and not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                yield BOM + chunk if self.is_utf8 and first.startswith(codecs.BOM_UTF8) else chunk
                for block in iter(read, b"") if first else ():
                    number += chunk.count("\n")
                    yield (chunk := decoder.decode(block))
                number += chunk.count("\n")
                yield decoder.decode(b"", True)
            except UnicodeError as error:
                lines_ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                raise TransformerError(
                    f"{self.name}, line {number + lines_ahead}: not valid {name or 'utf-8'}. "
                    "Name the file's encoding, as in --encoding gbk or --encoding cp1252."
                ) from error

    def raw_lines(self) -> Iterator[str]:
        """Yield the lines with their line endings. A line that is over the limit comes in several parts."""
        rest = ""
        for chunk in self.read_chunks():
            complete, newline, rest = (rest + chunk).rpartition("\n")
            yield from io.StringIO(complete + newline, newline="\n")
            if len(rest) > self.line_limit + len(BOM + "\r"):
                yield rest
                rest = ""
        if rest:
            yield rest

    def read_text(self, max_characters: int = MAX_DOCUMENT_CHARACTERS) -> str:
        """Return the whole text, for a format that is held in memory."""
        chunks, characters, lines = [], 0, 0
        for chunk in self.read_chunks():
            chunks.append(chunk)
            characters, lines = characters + len(chunk), lines + chunk.count("\n")
            if characters > max_characters or lines > MAX_DOCUMENT_LINES:
                limit = (
                    f"{max_characters:,} characters" if characters > max_characters else f"{MAX_DOCUMENT_LINES:,} lines"
                )
                raise TransformerError(f"{self.name}: larger than this format's limit of {limit}. Split it.")
        return "".join(chunks)

    def nonblank_lines(self) -> Iterator[str]:
        """Yield the stripped lines that have text, for detecting a format. Very long lines come in several parts."""
        return filter(None, (line.removeprefix(BOM).strip() for line in self.raw_lines()))

    def opening(self) -> str:
        """Return the start of the first line with text, or "" for a stream, which can be read only once."""
        return "" if is_stream(self.path) else next(self.nonblank_lines(), "")

    def _split_lines(self) -> Iterator[str]:
        """Only LF and CRLF end a line, as in `wc -l`. Corpora have stray CRs, which must not shift their alignment."""
        number, line = 0, ""
        for number, raw_line in enumerate(self.raw_lines(), 1):
            line = raw_line.rstrip("\r\n").removeprefix(BOM) if number == 1 else raw_line.rstrip("\r\n")
            if number == 1 and "\r" in line and not raw_line.endswith("\n"):
                raise cr_only_error(self.name)
            if len(line) > self.line_limit:
                raise too_long_error(f"{self.name}, line {number}", self.line_limit)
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


def describe_files(paths: Sequence[str]) -> str:
    if len(paths) <= 2:
        return " and ".join(map(display_name, paths))
    return f"{display_name(paths[0])} and {len(paths) - 1:,} more files"


def is_stream(path: str) -> bool:
    """Whether the path can be read only once, like a pipe."""
    return path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def fingerprint(path: str) -> str:
    """Return the SHA-256 of the file as it is stored, before any decompression."""
    with _open_raw(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def canonical_encoding(encoding: str | None) -> str:
    """Return one name for all the spellings of an encoding. It is "" for UTF-8, the default."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError as error:
        raise TransformerError(f"--encoding {escape(str(encoding))} is not a known text encoding.") from error
    name = codecs.lookup(encoding or "utf-8").name
    return "" if name in ("utf-8", "utf-8-sig") else name


def check_texts(texts: Sequence[Any], what: str, first_number: int = 1) -> None:
    """`check_text` for each text, after one quick test of them all."""
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        if max(map(len, map(str.encode, texts)), default=0) <= MAX_LINE_CHARACTERS:
            return
    for number, text in enumerate(texts, first_number):
        check_text(text, f"{what} {number}")


def check_text(text: object, where: str, limit: int = MAX_LINE_CHARACTERS) -> str:
    """Check text from a record or a Python caller as a file's line is checked. `where` begins any error message."""
    if not isinstance(text, str):
        raise TransformerError(f"{where} is {type(text).__name__}, not text.")
    if len(text) > limit:
        raise too_long_error(where, limit)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TransformerError(f"{where}: holds half of a surrogate pair, which is not text.") from error
    return text


def too_long_error(where: str, limit: int = MAX_LINE_CHARACTERS) -> TransformerError:
    return TransformerError(f"{where}: longer than the limit of {limit:,} characters.")


def cr_only_error(name: str) -> TransformerError:
    return TransformerError(f"{name}: its lines end in CR alone. Save it with LF or CRLF.")


def refuse_markup(lines: Iterator[str], name: str, suffix: str) -> Iterator[str]:
    """Yield the lines, but refuse an SGML, XML or HTML document, whose tags would be translated or scored as words.

    Only the first line with text is examined, so a stream never has to wait for a later line.
    """
    for line in lines:
        opening = LEADING_COMMENTS.sub("", line).strip()
        if opening == "[Script Info]":
            raise TransformerError(f"{name}: ASS and SSA subtitles can't be read. Save them as SRT or WebVTT.")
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

    with remote_errors(url):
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
        with remote_errors(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with remote_errors(self._url):
            self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def remote_errors(url: str) -> Iterator[None]:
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

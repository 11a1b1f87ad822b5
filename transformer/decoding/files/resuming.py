"""Opens an output file so that an interrupted decode can be continued."""

import contextlib
import os
from pathlib import Path
from typing import IO

from transformer.data.lines import COMPRESSIONS
from transformer.decoding.files.record import Record, record_path, write_record
from transformer.errors import TransformerError


def check_output(output: Path, input_path: str) -> None:
    if output.suffix.lower() in COMPRESSIONS:
        raise TransformerError(f"{output}: output is plain text. Pipe it through a compressor instead.")
    if output.is_dir() or not output.parent.is_dir():
        raise TransformerError(f"{output}: --output must be a file in a folder that exists.")
    with contextlib.suppress(OSError):
        # Standard input may have been redirected from the same file.
        read = os.fstat(0) if input_path == "-" else os.stat(os.path.expanduser(input_path))
        if output.is_file() and os.path.samestat(read, output.stat()):
            raise TransformerError(f"{output}: is also the input, which the output would overwrite.")


def is_begun(output: Path) -> bool:
    return output.exists() and output.stat().st_size > 0


def start_output(output: Path, record: Record | None) -> IO[bytes]:
    """An empty file. There is no `record` if the input can't be read again."""
    file = output.open("wb")
    if output.is_file() and not output.is_symlink():
        record_path(output).unlink(missing_ok=True)
        if record:
            write_record(output, record)
    return file


def reopen_output(output: Path, window: int) -> tuple[IO[bytes], int]:
    """The file, and how many lines it already holds.

    It is cut back to whole windows, since a line's rounding may depend on the lines that are decoded with it.
    """
    file = output.open("r+b")
    lines = size = 0
    for count, line in enumerate(file, 1):
        if count % window == 0 and line.endswith(b"\n"):
            lines, size = count, file.tell()
    file.seek(size)
    file.truncate()
    return file, lines

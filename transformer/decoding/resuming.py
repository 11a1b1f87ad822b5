"""Opens an output file so that an interrupted decode can be continued."""

import contextlib
import json
import os
from pathlib import Path
from typing import IO, Any

from transformer.data.lines import COMPRESSIONS
from transformer.errors import TransformerError
from transformer.storage.files import write_json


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


def open_output(output: Path, job: dict[str, Any] | None, resume: bool, window: int) -> tuple[IO[bytes], int]:
    """The file, and how many lines it already holds.

    `job` is all that decides the output, or None if the input can't be read again. A resumed file is cut
    back to whole windows, since a line's rounding may depend on the lines that are decoded with it.
    """
    record = output.with_name(f".{output.name}.resume.json")
    file: IO[bytes]
    if resume and output.exists() and output.stat().st_size:
        _check_same_job(output, record, job or {})
        file = output.open("r+b")
        lines = size = 0
        for count, line in enumerate(file, 1):
            if count % window == 0 and line.endswith(b"\n"):
                lines, size = count, file.tell()
        file.seek(size)
        file.truncate()
        return file, lines
    file = output.open("wb")
    if output.is_file() and not output.is_symlink():
        record.unlink(missing_ok=True)
        if job:
            write_json(record, job)
    return file, 0


def _check_same_job(output: Path, record: Path, job: dict[str, Any]) -> None:
    try:
        before = json.loads(record.read_bytes())
    except (OSError, ValueError) as error:
        raise TransformerError(
            f"{output}: can't be resumed without {record.name}, which says how it was made."
        ) from error
    now = json.loads(json.dumps(job))
    changed = [name.replace("_", " ") for name in before if before[name] != now.get(name)]
    if changed:
        raise TransformerError(
            f"{output}: can't be resumed, since these have changed: {', '.join(changed)}. "
            "Restore them, or leave out --resume to start again."
        )

"""Writing a small file so that a crash leaves either the old contents or the new."""

import os
from pathlib import Path
from typing import Any

import msgspec

from transformer.errors import naming


def write_atomically(path: Path, contents: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    with naming(path):
        try:
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")

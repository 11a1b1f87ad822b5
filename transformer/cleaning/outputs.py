"""The two files of TSV that cleaning writes."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from transformer.atomic import replacing
from transformer.data.formats.suffixes import READERS, SPREADSHEETS
from transformer.data.lines import is_stream
from transformer.decoding.files.output import STDOUT, check_output
from transformer.errors import TransformerError, naming

BREAKS = re.compile(r"[\t\r\n]+")


class TsvOutput:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.mended = 0  # Rows in which a tab or a line break became a space.

    def write(self, rows: Sequence[Sequence[str]]) -> None:
        if not rows:
            return
        text = _as_tsv(rows)
        if "\r" in text or text.count("\t") + text.count("\n") > len(rows) * len(rows[0]):
            self.mended += sum(any(map(BREAKS.search, row)) for row in rows)
            text = _as_tsv([[BREAKS.sub(" ", cell) for cell in row] for row in rows])
        with naming(self._name):
            self._file.write(text.encode())
            self._file.flush()  # So that a full disk is found before either file takes its place.


def check_outputs(outputs: dict[str, str], inputs: Sequence[str]) -> None:
    """`outputs` are by their flags."""
    for flag, name in outputs.items():
        path = Path(name)
        if name in (STDOUT, "/dev/stdout"):
            raise TransformerError(f"{flag} must name a file, since standard output is for the report.")
        if path.is_dir() or not path.parent.is_dir():
            raise TransformerError(f"{name}: {flag} must be a file in a folder that exists.")
        if path.suffix.lower() in {*READERS, *SPREADSHEETS} - {".tsv"}:
            raise TransformerError(f"{name}: {flag} is written as TSV, and would be misread. Name it .tsv.")
        for read in inputs:
            check_output(name, read)
            check_output(os.path.realpath(name) + ".partial", read)
    files = [os.path.realpath(name) for name in outputs.values() if not is_stream(name)]
    if len({*files, *(name + ".partial" for name in files)}) < 2 * len(files):
        raise TransformerError(f"{' and '.join(outputs)} must be different files.")


@contextlib.contextmanager
def tsv_output(name: str) -> Iterator[TsvOutput]:
    """A file keeps its old contents until the new are whole. A pipe or a device is written as it is."""
    if is_stream(name):
        with naming(name), open(name, "wb") as stream:
            yield TsvOutput(stream, name)
        return
    with replacing(Path(name).resolve()) as file:
        with contextlib.suppress(OSError):
            shutil.copymode(name, file.name)
        yield TsvOutput(file, name)


def _as_tsv(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map("\t".join, rows)) + "\n"

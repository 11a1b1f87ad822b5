"""For a format that is valid only when it is whole: the entries go to a hidden draft, and the output is made last."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from transformer.atomic import replacing
from transformer.data.lines import fingerprint, is_stream
from transformer.decoding.files.output import STDOUT
from transformer.decoding.files.record import Record, record_path, write_record
from transformer.decoding.files.resuming import is_begun
from transformer.errors import TransformerError


def can_be_replaced(output: str) -> bool:
    return output not in (STDOUT, "/dev/stdout") and not is_stream(output)


class Draft:
    """It can be resumed like any output, and its lock keeps a second command away."""

    def __init__(self, output: str) -> None:
        self._output = Path(output).resolve()
        self.path = self._output.with_name(f".{self._output.name}.draft")

    def was_finished(self) -> bool:
        return not self.path.exists() and is_begun(self._output)

    def check_finished(self, record: Record) -> None:
        if record.get("whole") != fingerprint(str(self._output)):
            raise TransformerError(
                f"{self._output}: can't be resumed, since it is not as this decode wrote it. "
                "Leave out --resume to start again."
            )

    def finish(self, assemble: Callable[[IO[bytes], IO[bytes]], None], record: Record | None) -> None:
        """A `record` is left beside the output, by which --resume will know that nothing remains to be done."""
        with self.path.open("rb") as written, replacing(self._output) as output:
            assemble(written, output)
            with contextlib.suppress(OSError):
                shutil.copymode(self._output, output.name)
        if record:
            write_record(self._output, record | {"whole": fingerprint(str(self._output))})
        else:
            record_path(self._output).unlink(missing_ok=True)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        record_path(self.path).unlink(missing_ok=True)

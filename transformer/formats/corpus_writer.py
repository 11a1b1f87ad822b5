"""Writes some of a corpus's rows, with all their fields, in the format that the output's suffix names."""

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from transformer.errors import TransformerError, os_errors_for
from transformer.files import atomic_writer
from transformer.formats.base import Format
from transformer.formats.delimited import TABS_AND_NEWLINES, Csv, Tsv
from transformer.formats.detect import FORMATS, UNSUPPORTED
from transformer.formats.json import JsonLines, to_json
from transformer.formats.lines import InputFile, is_stream
from transformer.formats.parquet import Parquet, column_names, copy_rows, have_one_schema
from transformer.formats.writers import (
    TABLE_FORMATS,
    Fields,
    check_writable,
    compressing,
    flatten,
    output_suffix,
    spooled_records,
    write_table,
)

CorpusRow = tuple[int, tuple[str, ...], Fields]  # It is the row's index in the input, its pair and all its fields.
SIDES = ("source", "target")


def corpus_format(name: str) -> type[Format]:
    """A suffix that names no format gives TSV, which is how such a file is read."""
    suffix = output_suffix(name)
    if suffix not in TABLE_FORMATS and (suffix in FORMATS or suffix in UNSUPPORTED):
        raise TransformerError(
            f"{name}: pairs can't be written as {suffix}. Name it one of {', '.join(TABLE_FORMATS)}."
        )
    check_writable(kind := TABLE_FORMATS.get(suffix, Tsv), name)
    return kind


class CorpusWriter:
    """JSON Lines, and TSV without a header, are written at once. Other formats collect their rows in `spool` first."""

    def __init__(
        self,
        name: str,
        file: IO[bytes],
        spool: IO[bytes],
        sources: Sequence[InputFile],
        names: Sequence[str] | None,
        pair_goes_first: bool,
        has_reasons: bool,
    ) -> None:
        self._name, self._file, self._spool, self._sources, self._names = name, file, spool, sources, names
        self._kind, self._has_reasons = corpus_format(name), has_reasons
        source_kinds = {FORMATS.get(source.suffix, Tsv) for source in sources}
        source_kind = source_kinds.pop() if len(source_kinds) == 1 else None
        # Training takes TSV's first two columns for the pair, unless the table has the layout that it was read with.
        keeps_layout = self._kind is not Tsv or (source_kind is Tsv and bool(names or not pair_goes_first))
        self._first = () if keeps_layout else names or SIDES
        self._had_header = bool(names) and source_kind in (Csv, Tsv)
        self._copies_rows = self._kind is source_kind is Parquet and have_one_schema(sources)
        self._is_plain_tsv = self._kind is Tsv and not names
        self._direct = self._is_plain_tsv or self._kind is JsonLines
        self._stack = contextlib.ExitStack()
        self._output = self._stack.enter_context(compressing(file, name))
        self._reason_name, self._widest = "reason", 0
        self.altered_rows = 0  # This counts the rows in which a tab or a line break became a space.

    def write(self, rows: Sequence[tuple[CorpusRow, str]]) -> None:
        """Each row comes with the reason why it was rejected, if it was."""
        if self._is_plain_tsv:
            lines = [self._tsv_line(pair, record, reason) for (_, pair, record), reason in rows]
        elif self._copies_rows:
            lines = [to_json([index, [reason] * self._has_reasons]) for (index, _, _), reason in rows]
        else:
            lines = [to_json(self._record(pair, record, reason)) for (_, pair, record), reason in rows]
        with os_errors_for(self._name if self._direct else tempfile.gettempdir()):
            (self._output if self._direct else self._spool).write("\n".join([*lines, ""]).encode())

    def finish(self) -> None:
        with os_errors_for(self._name):
            if self._copies_rows:
                self._spool.seek(0)
                columns = column_names(self._sources[0])
                added = {self._unused_reason_name(columns): "string"} if self._has_reasons else {}
                copy_rows(self._sources, self._output, map(json.loads, self._spool), added)
            elif not self._direct:
                records, last = functools.partial(spooled_records, self._spool), [self._reason_name] * self._has_reasons
                header = self._kind is not Tsv or self._had_header or self._widest > len(SIDES)
                write_table(self._kind, records, self._output, self._name, self._first, last, header)
            self.close()
            self._file.flush()

    def close(self) -> None:
        self._stack.close()

    def _unused_reason_name(self, names: Sequence[str] | Fields) -> str:
        while self._reason_name in names:
            self._reason_name = "rejection_" + self._reason_name
        return self._reason_name

    def _record(self, pair: tuple[str, ...], record: Fields, reason: str) -> Fields:
        if self._kind is Tsv:
            record = flatten(record)
            self._widest = max(self._widest, len(record))
            self.altered_rows += any(
                TABS_AND_NEWLINES.search(each) for each in record.values() if isinstance(each, str)
            )
        if self._names and issubclass(self._kind, Csv) and "assistant" in self._names:
            record = record | dict(zip(self._names, pair, strict=True))  # A cell can't hold a chat's list of messages.
        return record | {self._unused_reason_name(record): reason} if self._has_reasons else record

    def _tsv_line(self, pair: tuple[str, ...], record: Fields, reason: str) -> str:
        others = (value for name, value in record.items() if name not in SIDES)
        cells = list(map(str, itertools.chain(pair, others) if self._first else record.values()))
        line = "\t".join(cells := cells + [reason] * self._has_reasons)
        if line.count("\t") < len(cells) and "\n" not in line and "\r" not in line:
            return line
        self.altered_rows += 1
        return Tsv.join_cells(cells)


@contextlib.contextmanager
def open_corpus_writer(
    name: str, sources: Sequence[InputFile], names: Sequence[str] | None, pair_goes_first: bool, has_reasons: bool
) -> Iterator[CorpusWriter]:
    """A file is replaced atomically, and a pipe or a device is written directly.

    `sources` are the files of pairs, and `names` are the columns that were read from them.
    """
    with (
        tempfile.TemporaryFile() as spool,
        os_errors_for(name),
        open(name, "wb") if is_stream(name) else atomic_writer(Path(name).resolve()) as file,
        contextlib.closing(CorpusWriter(name, file, spool, sources, names, pair_goes_first, has_reasons)) as writer,
    ):
        yield writer

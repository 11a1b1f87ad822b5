"""Reads a test set: sources or existing output, the references, and another system's output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from transformer.errors import TransformerError
from transformer.formats.base import Table, text_fields
from transformer.formats.columns import ReadOptions
from transformer.formats.detect import is_table, read_column, read_options, read_pairs, read_sources, zip_aligned
from transformer.formats.lines import InputFile, display_name, is_stream
from transformer.formats.names import role
from transformer.terminal import excerpts

SUBTITLE_TIMES = re.compile(r"\s*[\d:.,]+ --> [\d:.,]+")
WRAPPED_IN_TAGS = re.compile(r"\s*<[A-Za-z].*>\s*")
ADDED_COLUMN = re.compile(r"translation(_\d+)?")  # Decoding adds it to a table, beside `flags` with the same number.


class EvaluationSet(NamedTuple):
    lines: list[str]  # These are sources to decode, or output that is already decoded.
    references: list[list[str | None]]  # There is a list for each reference, with None where it lacks the line.
    baseline: list[str] | None
    notes: list[str]


class _Fields(NamedTuple):
    own: list[str]
    added: str | None  # The column of output, if decoding wrote the table.


@dataclass(frozen=True)
class EvaluationFiles:
    """Without `references`, `path` is a file of pairs. The last of `columns` is the target, after any source."""

    path: str
    references: Sequence[str] = ()
    baseline: str | None = None
    holds_output: bool = False  # Whether `path` holds output and not sources.
    columns: Sequence[str] | None = None
    encoding: str | None = None
    source_template: str | None = None
    stored_template: str | None = None
    languages: tuple[str | None, str | None] = (None, None)

    @property
    def paths(self) -> list[str]:
        return [self.path, *self.references, *filter(None, [self.baseline])]

    def read(self, task: str | None = None) -> EvaluationSet:
        """Read the lines that have a reference. The task may decide which of two fields is the source."""
        if self.references:
            first = self._output(self.path) if self.holds_output else self._sources(task)
            tables = [first, *(self._targets(name, task) for name in self.references)]
            sides = [(text for (text,) in table.rows) for table in tables]
            rows = list(zip_aligned([self.path, *self.references], sides))
        else:
            settings = self.columns, self.encoding, self.source_template, task
            tables = [
                read_pairs([self.path], *settings, stored_template=self.stored_template, languages=self.languages)
            ]
            rows = list(tables[0].rows)
        kept = [index for index, row in enumerate(rows) if any(map(str.strip, row[1:]))]
        baseline = None
        if self.baseline:
            tables.append(self._output(self.baseline))
            sides = [("".join(row) for row in rows), (text for (text,) in tables[-1].rows)]
            outputs = [output for _, output in zip_aligned([self.path, self.baseline], sides)]
            baseline = [outputs[index] for index in kept]
        notes = [
            note for name, table in zip(self.paths, tables, strict=True) for note in table.notes(display_name(name))
        ]
        if self.columns and self.references and not any(map(is_table, self.paths)):
            notes.append("Warning: --columns is not used, since all the files are plain lines.")
        if not kept:
            raise TransformerError(f"{display_name(self.path)}: has no lines with a reference to evaluate.")
        if unreferenced := sum(1 for row in rows if row[0].strip() and not any(map(str.strip, row[1:]))):
            notes.append(f"Warning: left out {unreferenced:,} of {len(rows):,} lines, whose references are all blank.")
        lines, *references = zip(*(rows[index] for index in kept), strict=True)
        for name, texts in zip(self.references or [self.path], references, strict=True):
            notes += _check_for_markup(display_name(name), texts)
        present = [[text if text.strip() else None for text in each] for each in references]
        return EvaluationSet(list(lines), present, baseline, notes)

    @property
    def _first_column(self) -> str | None:
        """A single column is the references', unless they are plain lines."""
        if not self.columns or (len(self.columns) == 1 and any(map(is_table, self.references))):
            return None
        return self.columns[0]

    def _sources(self, task: str | None) -> Table:
        columns = [self._first_column] if self._first_column and is_table(self.path) else None
        options = replace(read_options(self.source_template, task, self.stored_template), languages=self.languages)
        return read_sources(InputFile(self.path, self.encoding), columns, 1, options)

    def _targets(self, name: str, task: str | None) -> Table:
        if not is_table(name):
            return read_column(name, None, self.encoding)
        if self.columns:
            return read_column(name, self.columns[-1], self.encoding)
        fields = self._fields(name).own
        if len(candidates := [field for field in fields if role(field) < -1] or fields) == 1:
            return read_column(name, candidates[0], self.encoding)
        template = self.source_template or self.stored_template
        pairs = read_pairs([name], None, self.encoding, task=task, stored_template=template, languages=self.languages)
        return replace(pairs, rows=(row[1:] for row in pairs.rows))

    def _output(self, name: str) -> Table:
        """A table of output usually has the sources and the references too, which must not be scored in its place."""
        if not is_table(name):
            return read_column(name, None, self.encoding)
        own, added = self._fields(name)
        if column := (self._first_column if self.holds_output else None) or added:
            return read_column(name, column, self.encoding)
        if not self.holds_output:
            return self._targets(name, None)
        if len(own) != 1:
            raise TransformerError(
                f"{display_name(name)}: which column holds the output? "
                f"Give it and the reference's column with --columns{f', from {excerpts(own)}' if own else ''}."
            )
        return read_column(name, own[0], self.encoding)

    def _fields(self, name: str) -> _Fields:
        """The text fields of a table's first record. A stream and a catalogue have none to look at."""
        if is_stream(name):
            return _Fields([], None)
        table = read_sources(InputFile(name, self.encoding), ["1"], 1, ReadOptions(whole_records=True))
        record = next((record for _, record in table.with_records() if record), {}) if table.record else {}
        added = [key for key in record if (match := ADDED_COLUMN.fullmatch(key)) and f"flags{match[1] or ''}" in record]
        return _Fields([key for key in text_fields(record) if key not in added[-1:]], added[-1] if added else None)


def _check_for_markup(name: str, references: Sequence[str]) -> list[str]:
    """Markup that every output shares with its reference would raise BLEU, however bad the text is."""
    if sum(1 for text in references if SUBTITLE_TIMES.match(text)) > len(references) / 10:
        raise TransformerError(f"{name}: holds subtitles, whose times would be scored too. Give their text alone.")
    if sum(1 for text in references if WRAPPED_IN_TAGS.fullmatch(text)) > len(references) / 2:
        return [f"Warning: {name}: most lines are wrapped in tags, which count as text and make the scores too high."]
    return []

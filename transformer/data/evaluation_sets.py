"""Reads a test set: sources or existing output, the references, and another system's output."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from transformer.data.layout import DataFiles, find_side, find_split
from transformer.errors import TransformerError
from transformer.formats.base import Table, text_fields
from transformer.formats.columns import ReadOptions
from transformer.formats.detect import is_table, read_column, read_options, read_pairs, read_sources, zip_aligned
from transformer.formats.lines import InputFile, describe_files, display_name, is_stream
from transformer.formats.names import role
from transformer.formats.shards import Shard, read_shards
from transformer.terminal import excerpts

SUBTITLE_TIMES = re.compile(r"\s*[\d:.,]+ --> [\d:.,]+")
WRAPPED_IN_TAGS = re.compile(r"\s*<[A-Za-z].*>\s*")
SHARD_NUMBER = re.compile(r"\d-of-\d")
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
    """Without `references`, `inputs` hold pairs. The last of `columns` is the target, after any source.

    `inputs` together name one test set. Each reference, and the baseline, is one file, folder or pattern.
    """

    inputs: Sequence[str]
    references: Sequence[str] = ()
    baseline: str | None = None
    holds_output: bool = False  # Whether `inputs` hold output and not sources.
    columns: Sequence[str] | None = None
    encoding: str | None = None
    source_template: str | None = None
    stored_template: str | None = None
    languages: tuple[str | None, str | None] = (None, None)

    @property
    def paths(self) -> list[str]:
        return [*self.inputs, *self.references, *filter(None, [self.baseline])]

    def read(self, task: str | None = None) -> EvaluationSet:
        """Read the lines that have a reference. The task may decide which of two fields is the source."""
        name = describe_files(self.inputs)
        if self.references:
            self._refuse_shards_as_references()
            found = [self._one_side(self.inputs, 1 if self.holds_output else 0)]
            found += [self._one_side([each], 1) for each in self.references]
            column = self._first_column(found[1:])
            read_first = self._output if self.holds_output else functools.partial(self._sources, task=task)
            tables = [_joined(found[0], functools.partial(read_first, column=column))]
            tables += [_joined(each, functools.partial(self._targets, task=task)) for each in found[1:]]
            sides = [(text for (text,) in table.rows) for table in tables]
            rows = list(zip_aligned([name, *self.references], sides))
        else:
            has_fields = self.source_template is not None
            found, column = [find_split(self.inputs, "test", self.encoding, self.languages, has_fields)], None
            tables = [read_shards(found[0].shards, functools.partial(self._pairs, task=task))]
            rows = list(tables[0].rows)
        kept = [index for index, row in enumerate(rows) if any(map(str.strip, row[1:]))]
        baseline, names = None, [name, *map(display_name, self.references)]
        if self.baseline:
            found.append(self._one_side([self.baseline], 1))
            names.append(display_name(self.baseline))
            tables.append(_joined(found[-1], functools.partial(self._output, column=column)))
            sides = [("".join(row) for row in rows), (text for (text,) in tables[-1].rows)]
            outputs = [output for _, output in zip_aligned([name, self.baseline], sides)]
            baseline = [outputs[index] for index in kept]
        notes = [f"{each}: {line}" for each, data in zip(names, found, strict=True) for line in data.describe()]
        notes += [note for each, table in zip(names, tables, strict=True) for note in table.notes(each)]
        is_aligned = bool(self.references) or len(found[0].shards[0]) == 2
        if self.columns and is_aligned and not any(is_table(file) for data in found for file in data.files):
            notes.append("Warning: --columns is not used, since all the files are plain lines.")
        if not kept:
            raise TransformerError(f"{name}: has no lines with a reference to evaluate.")
        if unreferenced := sum(1 for row in rows if row[0].strip() and not any(map(str.strip, row[1:]))):
            notes.append(f"Warning: left out {unreferenced:,} of {len(rows):,} lines, whose references are all blank.")
        lines, *references = zip(*(rows[index] for index in kept), strict=True)
        for each, texts in zip(self.references or [name], references, strict=True):
            notes += _check_for_markup(display_name(each), texts)
        present = [[text if text.strip() else None for text in each] for each in references]
        return EvaluationSet(list(lines), present, baseline, notes)

    def _one_side(self, paths: Sequence[str], side: int) -> DataFiles:
        return find_side(paths, side, self.encoding, self.languages)

    def _refuse_shards_as_references(self) -> None:
        """A shell expands a pattern into several arguments, which would be taken for several references."""
        if len(self.references) > 1 and all(map(SHARD_NUMBER.search, self.references)):
            raise TransformerError(
                "Each argument of --reference is a whole translation of the test set, but these are shards of one. "
                "Give their folder, or a pattern in quotes."
            )

    def _first_column(self, references: Sequence[DataFiles]) -> str | None:
        """A single column is the references', unless they are plain lines."""
        if not self.columns or (len(self.columns) == 1 and any(is_table(each.files[0]) for each in references)):
            return None
        return self.columns[0]

    def _pairs(self, shard: Shard, columns: Sequence[str] | None, task: str | None) -> Table:
        settings = columns or self.columns, self.encoding, self.source_template, task
        return read_pairs(shard, *settings, stored_template=self.stored_template, languages=self.languages)

    def _sources(self, name: str, column: str | None, task: str | None) -> Table:
        columns = [column] if column and is_table(name) else None
        options = replace(read_options(self.source_template, task, self.stored_template), languages=self.languages)
        return read_sources(InputFile(name, self.encoding), columns, 1, options)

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
        return replace(pairs, names=pairs.names and pairs.names[1:], rows=(row[1:] for row in pairs.rows))

    def _output(self, name: str, column: str | None) -> Table:
        """A table of output usually has the sources and the references too, which must not be scored in its place."""
        if not is_table(name):
            return read_column(name, None, self.encoding)
        own, added = self._fields(name)
        if column := (column if self.holds_output else None) or added:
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


def _joined(data: DataFiles, read: Callable[[str], Table]) -> Table:
    return read_shards(data.shards, lambda shard, _: read(shard[0]))


def _check_for_markup(name: str, references: Sequence[str]) -> list[str]:
    """Markup that every output shares with its reference would raise BLEU, however bad the text is."""
    if sum(1 for text in references if SUBTITLE_TIMES.match(text)) > len(references) / 10:
        raise TransformerError(f"{name}: holds subtitles, whose times would be scored too. Give their text alone.")
    if sum(1 for text in references if WRAPPED_IN_TAGS.fullmatch(text)) > len(references) / 2:
        return [f"Warning: {name}: most lines are wrapped in tags, which count as text and make the scores too high."]
    return []

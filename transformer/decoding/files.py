"""Decodes a file or a stream of any length.

The input is read as *rows*. For plain output, a row is a line or a record, and gives one line. If the output has a
format of its own, a row is an entry of that format, such as a table's row or a message, which writes its own part.
"""

import contextlib
import functools
import io
import itertools
import json
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.results import Translation, one_line
from transformer.decoding.resume import (
    KEEP_FORMAT,
    Draft,
    Record,
    ResumableOutput,
    can_be_replaced,
    check_unchanged,
    has_content,
    make_record,
    precision_to_load,
    read_record,
)
from transformer.errors import TransformerError, os_errors_for
from transformer.files import STDOUT, open_output
from transformer.formats.base import Entry, Format, Table
from transformer.formats.columns import ReadOptions
from transformer.formats.detect import FORMATS, InputRows, detect_format, input_format, read_options, read_sources
from transformer.formats.json import JsonLines
from transformer.formats.lines import STDIN, InputFile, canonical_encoding, display_name, fingerprint, is_stream
from transformer.formats.names import prompt_languages
from transformer.formats.writers import check_destination, compressing, is_compressed, output_suffix
from transformer.iterators import chunked, chunked_with_timeout
from transformer.settings import File
from transformer.terminal import excerpt, note, progress

if TYPE_CHECKING:
    from transformer.decoding.pipeline import Pipeline
    from transformer.decoding.translator import Runs, Translator

# If a stream pauses for this long, its lines are decoded without waiting for a full window.
PAUSE_SECONDS = 0.02
MAX_LINE_NUMBERS = 5  # The summary lists this many lines for each flag.


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Input and output"""

    input: File = STDIN
    """Lines of text, a table or a document, or a folder or a quoted pattern of them. - is standard input."""
    output: File = STDOUT
    """A file, whose suffix chooses its format and its compression, or a folder. - is standard output."""
    columns: tuple[Annotated[str, "COLUMN"], ...] | None = None
    """The columns to translate in a table, such as CSV or JSON Lines. The default is its one column of text."""
    source_template: Annotated[str, "TEMPLATE"] | None = None
    """Build each source from a record's fields, as in '{instruction}\\n\\n{input}'. The default is the run's."""
    format: Literal["text", "jsonl"] | None = None
    """text writes one line for each record. jsonl gives each one's text, score, token counts and flags."""
    keep_format: bool | None = None
    """Write the input's own format, whatever the output's name. --no-keep-format always writes plain lines."""
    resume: bool = False
    """Continue an interrupted output file. An output folder is always continued."""
    shard: Annotated[str, "I/N|auto"] | None = None
    """Decode only the Ith of N parts of --input, counting from 1. auto takes I and N from Slurm."""
    ray: Annotated[str, "local|ADDRESS"] | None = None
    """Decode into a folder with one Ray worker for each GPU, or for each node if there are no GPUs."""


class FlagCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, line_number: int, flags: Iterable[str]) -> None:
        for flag in flags:
            self._counts[flag] += 1
            if self._counts[flag] <= MAX_LINE_NUMBERS:
                self._first_lines[flag].append(line_number)

    def __str__(self) -> str:
        flags = [
            f"{flag} on {count:,} (line {', '.join(map(str, self._first_lines[flag]))}"
            + (", …)" if count > MAX_LINE_NUMBERS else ")")
            for flag, count in self._counts.items()
        ]
        return f"Flags: {'; '.join(flags) or 'none'}."


class Summary:
    """The closing line of a decode: its counts, speed and flags."""

    def __init__(self, backend_description: str) -> None:
        self._backend_description = backend_description
        self._lines = self._input_tokens = self._output_tokens = 0
        self._started = time.perf_counter()
        self._flags = FlagCounts()

    def add(self, line_number: int, translation: Translation) -> None:
        self._lines += 1
        self._input_tokens += translation.input_tokens
        self._output_tokens += translation.output_tokens
        self._flags.add(line_number, translation.flags)

    def speed(self) -> str:
        return f"{self._output_tokens / (time.perf_counter() - self._started):,.0f} tokens/s"

    def __str__(self) -> str:
        return (
            f"{self._lines:,} line{'s' * (self._lines != 1)}, {self._input_tokens:,} input tokens, "
            f"{self._output_tokens:,} output tokens, {self.speed()} in {self._backend_description}. {self._flags}"
        )


class NumberedEntry(NamedTuple):
    entry: Entry
    lines: list[str]  # These are the entry's texts that are not blank.
    lines_before: int  # It counts from the start of the file, so that a shard or a resumed decode samples the same.


class DecodedRow(NamedTuple):
    line_number: int
    translation: Translation | None  # It is None for a row with nothing to translate, such as a header.
    output: bytes


class _EntryTable(NamedTuple):
    rows: Iterator[NumberedEntry]
    notes: Callable[[str], list[str]]


class _Input(NamedTuple):
    format: Format | None  # It is None if the output is one line for each row.
    rows: InputRows[Any]
    settings: dict[str, Any] | None  # They go in the resume record. A stream or standard output has no record.
    start: int  # The number of rows before this shard.
    total: int | None  # The number of rows in this shard. It is unknown for a stream.


class _Destination(NamedTuple):
    path: Path  # Rows are written here, which is the draft if there is one.
    draft: Draft | None
    previous: Record | None  # The record of the decode that is being resumed.
    is_finished: bool  # Whether that decode has already turned its draft into the output.


def decode_file(
    files: FileOptions,
    encoding: str | None,
    options: dict[str, Any],
    precision: str,
    load: Callable[[str], "Translator"],
    stored_template: str | None = None,
) -> None:
    """An input file is read to its end before the model is loaded, so that its errors are reported at once."""
    if files.output != STDOUT:
        check_destination(files.output, files.input)
    reading = reading_options(files, options, stored_template)
    files = _resolve_format(files, encoding, reading)
    check_options(files, options)
    if (files.resume or files.shard) and is_stream(files.input):
        raise TransformerError("--resume and --shard need a file for --input.")
    if files.resume and files.output == STDOUT:
        raise TransformerError("--resume needs a file for --output.")
    source = _open_input(files, encoding, reading)
    destination = _find_destination(files, source.format)
    draft, previous = destination.draft, destination.previous

    model = load(precision_to_load(precision, previous))
    task = model.resolve_options(options).task
    if source.format and source.format.depends_on_task and task != (reading.task or "translate"):
        source = _open_input(files, encoding, replace(reading, task=task))
    pipeline = model.pipeline(source.format.options(options) if source.format else options)
    record = make_record(source.settings, model, pipeline.options) if source.settings else None
    if previous and record:
        check_unchanged(Path(files.output), previous, record)
    if draft and previous and destination.is_finished:
        draft.check_finished(previous)
        return note(f"{files.output}: is already complete.")

    if source.format:
        source.format.target_language = pipeline.options.target_language
    model.device_model.free_stored_params()
    summary = _write_output(files, source, destination, model, pipeline, record)
    note("\n".join([*source.rows.warnings(), str(summary)]))


def reading_options(files: FileOptions, options: dict[str, Any], stored_template: str | None) -> ReadOptions:
    from transformer.data.tasks import task_of_prefix  # It is imported late, so that --help is quick.

    task = options.get("task") or task_of_prefix(options.get("prefix") or "")
    reading = read_options(files.source_template, task, stored_template)
    source_language, _ = prompt_languages(options)
    return replace(reading, languages=(source_language, None), joins_sentences=options.get("split_sentences", True))


def _resolve_format(files: FileOptions, encoding: str | None, reading: ReadOptions) -> FileOptions:
    """Return the options with `format` set if the output is one line for each row, and None if it has entries."""
    suffix = output_suffix(files.output)
    if files.keep_format is False:
        return replace(files, format=files.format or "text")
    if files.format == "jsonl" and suffix in FORMATS and suffix not in (*JsonLines.suffixes, ".json"):
        raise TransformerError(f"{files.output}: --format jsonl writes JSON Lines. End the name in .jsonl.")
    if files.format or files.keep_format:
        return files
    # Plain lines have no other fields to keep, so their JSON has the details of each output.
    if suffix in JsonLines.suffixes and not input_format(InputFile(files.input, encoding), files.columns, reading):
        return replace(files, format="jsonl")
    keep_format = len(files.columns or ()) > 1 and suffix != ".txt"  # A line has no room for several translations.
    has_entries = detect_format(files.input, files.columns, encoding, files.output, reading, keep_format)
    return replace(files, format=None if has_entries else "text")


def check_options(files: FileOptions, options: dict[str, Any]) -> None:
    if files.format and files.keep_format:
        raise TransformerError(
            f"--format {files.format} can't go with --keep-format, which writes the input's own format."
        )
    if files.keep_format and options.get("n_best", 1) > 1:
        raise TransformerError("--n-best can't go with --keep-format, which has room for one translation.")
    if options.get("n_best", 1) > 1 and files.format != "jsonl":
        raise TransformerError("--n-best needs --format jsonl: other outputs have room for one translation.")
    if files.columns is not None and len(set(map(str.casefold, files.columns))) < max(len(files.columns), 1):
        raise TransformerError("--columns takes one column, or several different ones.")
    if files.format and len(files.columns or ()) > 1 and not files.source_template:
        raise TransformerError(
            "Several --columns need a table as --output, such as a .csv or .jsonl file, and no --format."
        )


def _open_input(files: FileOptions, encoding: str | None, reading: ReadOptions) -> _Input:
    file_format = None if files.format else detect_format(files.input, files.columns, encoding, files.output, reading)
    tables: list[Table] = []

    def read_table() -> Table:
        tables.append(read_sources(InputFile(files.input, encoding), files.columns, 1, reading))
        return tables[-1]

    rows: InputRows[Any]
    if file_format:
        _check_format(files, file_format)
        rows = read_entries(file_format)
    else:
        rows = InputRows([files.input], read_table)
    table = file_format.first_table if file_format else next(iter(tables), None)
    if table and (table.names or table.record) and not (files.columns or files.source_template):
        column = f"its column {excerpt(table.names[0])}" if table.names else "its first column of text"
        note(f"{display_name(files.input)}: reading {column}. --columns chooses another.")
    if rows.count is None:
        return _Input(file_format, rows, settings=None, start=0, total=None)
    settings = None if files.output == STDOUT else _input_settings(files, encoding)
    return _Input(file_format, rows, settings, *_shard_range(files.shard, rows.count))


def _check_format(files: FileOptions, file_format: Format) -> None:
    if files.shard and not file_format.shardable:
        raise TransformerError(f"--shard can't split {file_format.name}, which is written whole.")
    if not file_format.is_text and not can_be_replaced(files.output):
        raise TransformerError(f"Writing {file_format.name} needs a file for --output.")


def _input_settings(files: FileOptions, encoding: str | None) -> dict[str, Any]:
    return {
        "input": fingerprint(files.input),
        "encoding": canonical_encoding(encoding),
        "columns": files.columns,
        "source_template": files.source_template,
        "format": files.format or KEEP_FORMAT,
        "shard": files.shard,
    }


def parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "1/1")
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= index <= count:
        raise TransformerError(f"--shard can't be {shard}. Give auto, or I/N with I from 1 to N, as in 2/8.")
    return index, count


def _shard_range(shard: str | None, rows: int) -> tuple[int, int]:
    """The number of rows before the shard, and the number in it."""
    index, count = parse_shard(shard)
    start = rows * (index - 1) // count
    return start, rows * index // count - start


def _find_destination(files: FileOptions, file_format: Format | None) -> _Destination:
    # Shards are joined by other programs, which can't tell a partial one from a whole one.
    is_written_whole = files.shard or is_compressed(files.output) or (file_format and not file_format.appendable)
    draft = Draft(files.output) if is_written_whole and can_be_replaced(files.output) else None
    is_finished = bool(files.resume and draft and draft.was_finished())
    path = draft.path if draft and not is_finished else Path(files.output)
    previous = read_record(path) if files.resume and has_content(path) else None
    return _Destination(path, draft, previous, is_finished)


def _write_output(
    files: FileOptions,
    source: _Input,
    destination: _Destination,
    model: "Translator",
    pipeline: "Pipeline",
    record: Record | None,
) -> Summary:
    """Decode the rows that the output doesn't have yet."""
    path, draft, window = destination.path, destination.draft, WINDOW_LINES * model.window_multiple
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_output(str(path) if draft else files.output))
        output = ResumableOutput(file, path, record, WINDOW_LINES, window, destination.previous)
        if output.rows:
            note(f"Resuming after {'entry' if source.format else 'line'} {output.rows:,}.")
        windows = _read_windows(source, output.rows, window)
        show_progress = lambda *_: None  # noqa: E731
        if source.total is not None and not file.is_terminal:  # On a terminal, a bar would mix with the output.
            show_progress = stack.enter_context(progress("Decoding", source.total, output.rows))
        summary = Summary(model.backend_description)
        if source.format:
            decoded = decode_entries(model, pipeline, windows)
        else:
            decoded = _decode_lines(model, pipeline, windows, files.format)
        assemble = functools.partial(_assemble, files, source, record)
        if not draft and (is_compressed(files.output) or (source.format and source.format.assembles)):
            decoded = _assembled_at_the_end(decoded, assemble)
        for row in decoded:
            output.write(row.output)
            if row.translation:
                summary.add(row.line_number, row.translation)
            show_progress(output.rows, summary.speed())
        if draft:
            file.verify()
            draft.finish(assemble, record if files.resume else None)
            file.on_complete = draft.remove
    return summary


def _read_windows(source: _Input, done: int, size: int) -> Iterator[list[Any]]:
    """The shard's rows after the first `done`. A row is a NumberedEntry, or a line with its index."""
    rows = source.rows.between(source.start + done, None if source.total is None else source.start + source.total)
    rows = rows if source.format else enumerate(rows, source.start + done)
    return chunked_with_timeout(rows, size, PAUSE_SECONDS, ahead=size) if source.total is None else chunked(rows, size)


def _decode_lines(
    model: "Translator",
    pipeline: "Pipeline",
    windows: Iterator[list[tuple[int, tuple[str]]]],
    output_format: str | None,
) -> Iterator[DecodedRow]:
    def lines_of(window: list[tuple[int, tuple[str]]]) -> tuple[int, "Runs"]:
        return window[0][0], [(pipeline, [text for _, (text,) in window])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for number, translation in enumerate(translations, window[0][0] + 1):
            yield DecodedRow(number, translation, format_line(translation, output_format))


def format_line(translation: Translation, output_format: str | None) -> bytes:
    if output_format != "jsonl":
        line = one_line(translation.text.strip("\r\n"))
    else:
        present = {name: value for name, value in vars(translation).items() if value is not None}
        fields = {name: value for name, value in present.items() if name != "n_best" or value}
        line = json.dumps(fields, ensure_ascii=False, default=vars)
    return line.encode() + b"\n"


def read_entries(file_format: Format) -> InputRows[NumberedEntry]:
    def read() -> _EntryTable:
        return _EntryTable(_number_entries(file_format.entries()), lambda _: file_format.notes())

    return InputRows([file_format.file.path], read, contents=lambda row: row.entry.original)


def _number_entries(entries: Iterator[Entry]) -> Iterator[NumberedEntry]:
    lines_before = 0
    for entry in entries:
        lines = list(filter(str.strip, entry.texts))
        yield NumberedEntry(entry, lines, lines_before)
        lines_before += len(lines)


def decode_entries(
    model: "Translator", pipeline: "Pipeline", windows: Iterator[list[NumberedEntry]]
) -> Iterator[DecodedRow]:
    def lines_of(window: list[NumberedEntry]) -> tuple[int, "Runs"]:
        return window[0].lines_before, [(pipeline, [line for row in window for line in row.lines])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for row in window:
            yield format_entry(row.entry, list(itertools.islice(translations, len(row.lines))))
        next(translations, None)  # This ends the engine's request.


def format_entry(entry: Entry, translations: list[Translation]) -> DecodedRow:
    remaining = iter(translations)
    texts = [next(remaining).text if text.strip() else text for text in entry.texts]
    flags = list(dict.fromkeys(flag for each in translations for flag in each.flags))
    output = entry.write(texts, flags).encode()
    combined = replace(
        translations[0] if translations else Translation(),
        input_tokens=sum(each.input_tokens for each in translations),
        output_tokens=sum(each.output_tokens for each in translations),
        flags=flags,
    )
    return DecodedRow(entry.line, combined if entry.texts else None, output)


def _assemble(files: FileOptions, source: _Input, record: Record | None, written: IO[bytes], output: IO[bytes]) -> None:
    with compressing(output, files.output) as file:
        if source.format:
            source.format.assemble(written, file, source.start)
        else:
            shutil.copyfileobj(written, file)
    if record and fingerprint(files.input) != record["input"]:
        raise TransformerError(
            f"{display_name(files.input)}: changed while it was being read, so no output was written."
        )


def _assembled_at_the_end(
    rows: Iterator[DecodedRow], assemble: Callable[[IO[bytes], IO[bytes]], None]
) -> Iterator[DecodedRow]:
    """A pipe has no draft beside it, so a temporary file collects the rows, and one last row holds the whole output."""
    with os_errors_for(tempfile.gettempdir()), tempfile.TemporaryFile() as written:
        for row in rows:
            written.write(row.output)
            yield row._replace(output=b"")
        written.seek(0)
        assemble(written, output := io.BytesIO())
    yield DecodedRow(0, None, output.getvalue())

"""Decodes a file or a stream of any length.

The input is read as *rows*. By default a row is a line, and gives one line of output. With --keep-format, a row is an
entry of the input's format, such as a subtitle, which is written back with its lines translated.
"""

import contextlib
import functools
import itertools
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.results import Translation
from transformer.decoding.resume import (
    KEEP_FORMAT,
    Draft,
    Record,
    ResumableOutput,
    can_be_replaced,
    check_unchanged,
    has_content,
    make_record,
    read_record,
)
from transformer.errors import TransformerError
from transformer.files import STDOUT, check_output, open_output
from transformer.formats.base import Entry, Format
from transformer.formats.detect import InputRows, check_suffix, detect_format, is_table, read_column, suggests_a_format
from transformer.formats.lines import STDIN, canonical_encoding, fingerprint, is_stream
from transformer.iterators import chunked, chunked_with_timeout
from transformer.settings import File
from transformer.terminal import note, progress

if TYPE_CHECKING:
    from transformer.decoding.pipeline import Pipeline
    from transformer.decoding.translator import Runs, Translator

# Each line of an entry's text is translated separately. The white space around it is left as it is.
LINE = re.compile(r"\S(?:[^\n]*\S)?")
# If a stream pauses for this long, its lines are decoded without waiting for a full window.
PAUSE_SECONDS = 0.02
MAX_LINE_NUMBERS = 5  # The summary lists this many lines for each flag.


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Input and output"""

    input: File = STDIN
    """Lines of text, or a table (see --columns). - is standard input."""
    output: File = STDOUT
    """The output file. - is standard output."""
    columns: Annotated[str, "COLUMN"] | None = None
    """The column to translate in a table, such as TSV, CSV or JSON Lines. The default is the first."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl gives each line's text, score, token counts and flags."""
    keep_format: bool = False
    """Write the input's own format: a table with two more columns, or translated gettext, JSON strings or subtitles."""
    resume: bool = False
    """Continue an interrupted --output."""
    shard: Annotated[str, "I/N"] | None = None
    """Decode only the Ith of N consecutive parts of --input, counting from 1."""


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
        advice = " --protect keeps placeholders, tags and addresses." * ("lost_span" in self._counts)
        return f"Flags: {'; '.join(flags) or 'none'}.{advice}"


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
    lines: list[str]
    lines_before: int  # It counts from the start of the file, so that a shard or a resumed decode samples the same.


class DecodedRow(NamedTuple):
    line_number: int
    translation: Translation | None  # It is None for a row with nothing to translate, such as a header.
    output: bytes


class _EntryTable(NamedTuple):
    rows: Iterator[NumberedEntry]
    notes: Callable[[str], list[str]]


class _Input(NamedTuple):
    format: Format | None  # It is None without --keep-format.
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
) -> None:
    """An input file is read to its end before the model is loaded, so that its errors are reported at once."""
    _check_options(files, options)
    source = _open_input(files, encoding)
    _print_hints(files, source.format)
    destination = _find_destination(files, source.format)
    draft, previous = destination.draft, destination.previous

    # A resumed decode keeps its precision, since auto may choose another on this machine, or in this release.
    model = load(previous["precision"] if previous and precision == "auto" else precision)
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
    if draft:
        draft.remove()
    note("\n".join([*source.rows.warnings(), str(summary)]))


def _check_options(files: FileOptions, options: dict[str, Any]) -> None:
    if files.keep_format and files.format == "jsonl":
        raise TransformerError("--format jsonl can't go with --keep-format, which writes the input's own format.")
    if files.keep_format and options.get("n_best", 1) > 1:
        raise TransformerError("--n-best can't go with --keep-format, which has room for one translation.")
    if options.get("n_best", 1) > 1 and files.format != "jsonl":
        raise TransformerError("--n-best needs --format jsonl: text output has one line for each input line.")
    if (files.resume or files.shard) and is_stream(files.input):
        raise TransformerError("--resume and --shard need a file for --input.")
    check_output(files.output, files.input)
    if files.resume and files.output == STDOUT:
        raise TransformerError("--resume needs a file for --output.")


def _open_input(files: FileOptions, encoding: str | None) -> _Input:
    input_format = _writable_format(files, encoding) if files.keep_format else None
    rows: InputRows[Any]
    if input_format:
        rows = read_entries(input_format)
    else:
        rows = InputRows([files.input], lambda: read_column(files.input, files.columns, encoding))
    if rows.count is None:
        return _Input(input_format, rows, settings=None, start=0, total=None)
    settings = None if files.output == STDOUT else _input_settings(files, encoding)
    return _Input(input_format, rows, settings, *_shard_range(files.shard, rows.count))


def _writable_format(files: FileOptions, encoding: str | None) -> Format:
    input_format = detect_format(files.input, files.columns, encoding)
    check_suffix(input_format, files.output)
    if files.shard and not input_format.shardable:
        raise TransformerError(f"--shard can't go with --keep-format for {input_format.name}, which is written whole.")
    if not input_format.is_text and not can_be_replaced(files.output):
        raise TransformerError(f"--keep-format needs a file for --output, to write {input_format.name}.")
    return input_format


def _input_settings(files: FileOptions, encoding: str | None) -> dict[str, Any]:
    return {
        "input": fingerprint(files.input),
        "encoding": canonical_encoding(encoding),
        "columns": files.columns,
        "format": KEEP_FORMAT if files.keep_format else files.format,
        "shard": files.shard,
    }


def _shard_range(shard: str | None, rows: int) -> tuple[int, int]:
    """The number of rows before the shard, and the number in it."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "1/1")
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= index <= count:
        raise TransformerError(f"--shard can't be {shard}. Give I/N, with I from 1 to N, as in 2/8.")
    start = rows * (index - 1) // count
    return start, rows * index // count - start


def _print_hints(files: FileOptions, input_format: Format | None) -> None:
    if not files.columns and (input_format.has_columns if input_format else is_table(files.input)):
        note(f"{files.input}: translating its first column. --columns chooses another.")
    if not input_format and suggests_a_format(files.output, files.format):
        note(f"{files.output}: will hold one line for each translation. --keep-format writes the input's own format.")


def _find_destination(files: FileOptions, input_format: Format | None) -> _Destination:
    draft = (
        Draft(files.output) if input_format and not input_format.appendable and can_be_replaced(files.output) else None
    )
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
        for row in decoded:
            output.write(row.output)
            if row.translation:
                summary.add(row.line_number, row.translation)
            show_progress(output.rows, summary.speed())
        if source.format and draft and record:
            file.verify()
            assemble = functools.partial(_assemble, source.format, source.start, record)
            draft.finish(assemble, record if files.resume else None)
    return summary


def _read_windows(source: _Input, done: int, size: int) -> Iterator[list[Any]]:
    """The shard's rows after the first `done`. A row is a NumberedEntry, or a line with its index."""
    rows = source.rows.between(source.start + done, None if source.total is None else source.start + source.total)
    rows = rows if source.format else enumerate(rows, source.start + done)
    return chunked_with_timeout(rows, size, PAUSE_SECONDS, ahead=size) if source.total is None else chunked(rows, size)


def _decode_lines(
    model: "Translator", pipeline: "Pipeline", windows: Iterator[list[tuple[int, tuple[str]]]], output_format: str
) -> Iterator[DecodedRow]:
    def lines_of(window: list[tuple[int, tuple[str]]]) -> tuple[int, "Runs"]:
        return window[0][0], [(pipeline, [text for _, (text,) in window])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for number, translation in enumerate(translations, window[0][0] + 1):
            yield DecodedRow(number, translation, _format_line(translation, output_format))


def _format_line(translation: Translation, output_format: str) -> bytes:
    line = translation.text
    if output_format == "jsonl":
        present = {name: value for name, value in vars(translation).items() if value is not None}
        fields = {name: value for name, value in present.items() if name != "n_best" or value}
        line = json.dumps(fields, ensure_ascii=False, default=vars)
    return line.encode() + b"\n"


def read_entries(input_format: Format) -> InputRows[NumberedEntry]:
    def read() -> _EntryTable:
        return _EntryTable(_number_entries(input_format.entries()), lambda _: input_format.notes())

    return InputRows([input_format.file.path], read, contents=lambda row: row.entry.original)


def _number_entries(entries: Iterator[Entry]) -> Iterator[NumberedEntry]:
    lines_before = 0
    for entry in entries:
        lines = [line for text in entry.texts for line in LINE.findall(text)]
        yield NumberedEntry(entry, lines, lines_before)
        lines_before += len(lines)


def decode_entries(
    model: "Translator", pipeline: "Pipeline", windows: Iterator[list[NumberedEntry]]
) -> Iterator[DecodedRow]:
    def lines_of(window: list[NumberedEntry]) -> tuple[int, "Runs"]:
        return window[0].lines_before, [(pipeline, [line for row in window for line in row.lines])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for row in window:
            yield _format_entry(row.entry, list(itertools.islice(translations, len(row.lines))))
        next(translations, None)  # This ends the engine's request.


def _format_entry(entry: Entry, translations: list[Translation]) -> DecodedRow:
    remaining = iter(translations)
    # A line of invisible characters has an empty translation, and is left as it is.
    texts = [LINE.sub(lambda line: next(remaining).text.strip() or line[0], text) for text in entry.texts]
    flags = list(dict.fromkeys(flag for each in translations for flag in each.flags))
    output = entry.write(texts, flags).encode()
    combined = replace(
        translations[0] if translations else Translation(),
        input_tokens=sum(each.input_tokens for each in translations),
        output_tokens=sum(each.output_tokens for each in translations),
        flags=flags,
    )
    return DecodedRow(entry.line, combined if entry.texts else None, output)


def _assemble(input_format: Format, start: int, record: Record, draft: IO[bytes], output: IO[bytes]) -> None:
    input_format.assemble(draft, output, start)
    if fingerprint(input_format.file.path) != record["input"]:
        raise TransformerError(f"{input_format.file.name}: changed while it was being read, so no output was written.")

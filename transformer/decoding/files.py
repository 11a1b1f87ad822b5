"""Decodes a file or a stream of any length."""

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
    KEPT,
    Draft,
    Record,
    ResumableOutput,
    can_be_replaced,
    check_same,
    is_begun,
    make_record,
    read_record,
)
from transformer.errors import TransformerError
from transformer.files import STDOUT, check_output, open_output
from transformer.formats.base import Entry, Format
from transformer.formats.detect import InputRows, check_suffix, format_of, is_table, read_column, suggests_a_format
from transformer.formats.lines import STDIN, canonical_encoding, fingerprint, is_stream
from transformer.settings import File
from transformer.streams import chunked, chunked_with_timeout
from transformer.terminal import note, progress

if TYPE_CHECKING:
    from transformer.decoding.pipeline import Pipeline
    from transformer.decoding.translator import Runs, Translator


LINES_NAMED = 5

# Each line of a text is translated by itself. The white space around it stays as it is.
LINE = re.compile(r"\S(?:[^\n]*\S)?")

# A stream that pauses for this long has its lines answered without waiting for a whole window.
PAUSE_SECONDS = 0.02


# The closing line of a decode: counts, speed and flags.


class FlagCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, line_number: int, flags: Iterable[str]) -> None:
        for flag in flags:
            self._counts[flag] += 1
            if self._counts[flag] <= LINES_NAMED:
                self._first_lines[flag].append(line_number)

    def __str__(self) -> str:
        flags = [
            f"{flag} on {count:,} (line {', '.join(map(str, self._first_lines[flag]))}"
            + (", …)" if count > LINES_NAMED else ")")
            for flag, count in self._counts.items()
        ]
        advice = " --protect keeps placeholders, tags and addresses." * ("lost_span" in self._counts)
        return f"Flags: {'; '.join(flags) or 'none'}.{advice}"


class Summary:
    def __init__(self, arithmetic: str) -> None:
        self._arithmetic = arithmetic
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
            f"{self._output_tokens:,} output tokens, {self.speed()} in {self._arithmetic}. {self._flags}"
        )


# Entries become the model's lines, and its translations become the entries' output.


class Numbered(NamedTuple):
    entry: Entry
    lines: list[str]
    lines_before: int  # In the whole file, so that a shard or a resumed decode samples the same.


class Answer(NamedTuple):
    line: int
    translation: Translation | None  # For the summary. A header has none.
    output: bytes


class _Reading(NamedTuple):
    rows: Iterator[Numbered]
    remarks: Callable[[str], list[str]]


# Decodes a file or a stream of any length, with one line out for each line in.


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


def decode_file(
    files: FileOptions,
    encoding: str | None,
    options: dict[str, Any],
    precision: str,
    load: Callable[[str], "Translator"],
) -> None:
    """A file is read through before the model is loaded, so that its faults are found at once."""
    _check(files, options)
    kept = _kept_format(files, encoding) if files.keep_format else None
    rows: InputRows[Any] = (
        entries_of(kept)
        if kept
        else InputRows([files.input], lambda: read_column(files.input, files.columns, encoding))
    )
    reading = None if rows.count is None or files.output == STDOUT else _reading(files, encoding)
    first, total = (0, None) if rows.count is None else _part(files.shard, rows.count)
    _advise(files, kept)

    draft = Draft(files.output) if kept and not kept.grows and can_be_replaced(files.output) else None
    is_whole = bool(files.resume and draft and draft.was_finished())
    path = draft.path if draft and not is_whole else Path(files.output)
    before = read_record(path) if files.resume and is_begun(path) else None
    # What auto means may differ on this machine, or in this release.
    model = load(before["precision"] if before and precision == "auto" else precision)
    pipeline = model.pipeline(kept.options(options) if kept else options)
    record = make_record(reading, model, pipeline.options) if reading else None
    if before and record:
        check_same(Path(files.output), before, record)
    if draft and before and is_whole:
        draft.check_finished(before)
        return note(f"{files.output}: is whole already.")
    if kept:
        kept.target_language = pipeline.options.target_language
    model.device_model.free_stored_params()
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(open_output(str(path) if draft else files.output))
        window = WINDOW_LINES * model.window_multiple
        output = ResumableOutput(opened, path, record, WINDOW_LINES, window, before)
        if done := output.lines:
            note(f"Resuming after {'entry' if kept else 'line'} {done:,}.")
        show = lambda *_: None  # noqa: E731
        lines = rows.between(first + done, None if total is None else first + total)
        lines = lines if kept else enumerate(lines, first + done)
        windows: Iterator[list[Any]]
        if total is None:
            windows = chunked_with_timeout(lines, window, PAUSE_SECONDS, ahead=window)
        else:
            windows = chunked(lines, window)
            if not opened.is_terminal:  # A bar would be drawn through the answers.
                show = stack.enter_context(progress("Decoding", total, done))
        summary = Summary(model.backend_description)
        answers = (
            entry_answers(model, pipeline, windows) if kept else _line_answers(model, pipeline, windows, files.format)
        )
        for answer in answers:
            output.write(answer.output)
            if answer.translation:
                summary.add(answer.line, answer.translation)
            show(output.lines, summary.speed())
        if kept and draft and record:
            opened.confirm()
            draft.finish(functools.partial(_assemble, kept, first, record), record if files.resume else None)
    if draft:
        draft.remove()
    note("\n".join([*rows.warnings(), str(summary)]))


def _line_answers(
    model: "Translator", pipeline: "Pipeline", windows: Iterator[list[tuple[int, tuple[str]]]], form: str
) -> Iterator[Answer]:
    def lines_of(window: list[tuple[int, tuple[str]]]) -> tuple[int, "Runs"]:
        return window[0][0], [(pipeline, [text for _, (text,) in window])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for number, translation in enumerate(translations, window[0][0] + 1):
            yield Answer(number, translation, _line(translation, form))


def entry_answers(model: "Translator", pipeline: "Pipeline", windows: Iterator[list[Numbered]]) -> Iterator[Answer]:
    def lines_of(window: list[Numbered]) -> tuple[int, "Runs"]:
        return window[0].lines_before, [(pipeline, [line for row in window for line in row.lines])]

    for window, translations in model.decode_windows(windows, lines_of, read_ahead=True):
        for row in window:
            yield _answer(row.entry, list(itertools.islice(translations, len(row.lines))))
        next(translations, None)  # This ends the engine's request.


def _line(translation: Translation, form: str) -> bytes:
    line = translation.text
    if form == "jsonl":
        asked = {name: value for name, value in vars(translation).items() if value is not None}
        fields = {name: value for name, value in asked.items() if name != "n_best" or value}
        line = json.dumps(fields, ensure_ascii=False, default=vars)
    return line.encode() + b"\n"


def entries_of(kept: Format) -> InputRows[Numbered]:
    def read() -> _Reading:
        return _Reading(_numbered(kept.entries()), lambda _: kept.remarks())

    return InputRows([kept.file.path], read, contents=lambda row: row.entry.original)


def _numbered(entries: Iterator[Entry]) -> Iterator[Numbered]:
    before = 0
    for entry in entries:
        lines = [line for text in entry.texts for line in LINE.findall(text)]
        yield Numbered(entry, lines, before)
        before += len(lines)


def _answer(entry: Entry, found: list[Translation]) -> Answer:
    remaining = iter(found)
    # A line of invisible characters gives no text.
    texts = [LINE.sub(lambda line: next(remaining).text.strip() or line[0], text) for text in entry.texts]
    flags = list(dict.fromkeys(flag for each in found for flag in each.flags))
    output = entry.write(texts, flags).encode()
    whole = replace(
        found[0] if found else Translation(),
        input_tokens=sum(each.input_tokens for each in found),
        output_tokens=sum(each.output_tokens for each in found),
        flags=flags,
    )
    return Answer(entry.line, whole if entry.texts else None, output)


def _assemble(kept: Format, first: int, record: Record, written: IO[bytes], output: IO[bytes]) -> None:
    kept.assemble(written, output, first)
    if fingerprint(kept.file.path) != record["input"]:
        raise TransformerError(f"{kept.file.name}: changed while it was being read, so no output was written.")


def _kept_format(files: FileOptions, encoding: str | None) -> Format:
    kept = format_of(files.input, files.columns, encoding)
    check_suffix(kept, files.output)
    if files.shard and not kept.has_shards:
        raise TransformerError(f"--shard can't go with --keep-format for {kept.name}, which is written whole.")
    if not kept.is_text and not can_be_replaced(files.output):
        raise TransformerError(f"--keep-format needs a file for --output, to write {kept.name}.")
    return kept


def _advise(files: FileOptions, kept: Format | None) -> None:
    if not files.columns and (kept.has_columns if kept else is_table(files.input)):
        note(f"{files.input}: translating its first column. --columns chooses another.")
    if not kept and suggests_a_format(files.output, files.format):
        note(f"{files.output}: will hold one line for each translation. --keep-format writes the input's own format.")


def _check(files: FileOptions, options: dict[str, Any]) -> None:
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


def _part(shard: str | None, lines: int) -> tuple[int, int]:
    """The number of lines before the shard, and in it."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "1/1")
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= index <= count:
        raise TransformerError(f"--shard can't be {shard}. Give I/N, with I from 1 to N, as in 2/8.")
    first = lines * (index - 1) // count
    return first, lines * index // count - first


def _reading(files: FileOptions, encoding: str | None) -> dict[str, Any]:
    return {
        "input": fingerprint(files.input),
        "encoding": canonical_encoding(encoding),
        "columns": files.columns,
        "format": KEPT if files.keep_format else files.format,
        "shard": files.shard,
    }

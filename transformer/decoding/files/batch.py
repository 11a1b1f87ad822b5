"""Decodes a file or a stream of any length, with one line out for each line in."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from transformer.data.lines import STDIN, canonical_encoding, fingerprint, is_stream
from transformer.data.readers import is_table, read_column
from transformer.data.rereading import InputRows
from transformer.data.streams import chunked, chunks_as_they_come, prefetched
from transformer.decoding.files.draft import Draft, can_be_replaced
from transformer.decoding.files.kept.choosing import check_suffix, format_of, suggests_a_format
from transformer.decoding.files.kept.entries import Format
from transformer.decoding.files.kept.translating import Answer, answers, entries_of
from transformer.decoding.files.output import STDOUT, check_output, open_output
from transformer.decoding.files.record import KEPT, Record, check_same, make_record, read_record
from transformer.decoding.files.resuming import ResumableOutput, is_begun
from transformer.decoding.files.summary import Summary
from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.results import Translation
from transformer.errors import TransformerError
from transformer.terminal import note, progress

if TYPE_CHECKING:
    from transformer.decoding.ready import ReadyModel
    from transformer.decoding.request import Line, Request

# A stream that pauses for this long has its lines answered without waiting for a whole window.
PAUSE_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Files:
    input: str = STDIN
    """Lines of text, or a table (see --columns); - is standard input."""
    output: str = STDOUT
    """A file; - is standard output."""
    columns: str | None = None
    """The column of a table, such as TSV, CSV or JSON Lines, to translate; by default, the first."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl gives each line's text, score, token counts and flags."""
    keep_format: bool = False
    """Write the input's own format: a table with two more columns, or gettext, JSON strings or subtitles translated."""
    resume: bool = False
    """Go on with an interrupted --output."""
    shard: str | None = None
    """I/N: decode only the Ith of N consecutive parts of --input, counting from 1."""


def decode_file(
    files: Files, encoding: str | None, options: dict[str, Any], precision: str, load: Callable[[str], "ReadyModel"]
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
    request = model.request(kept.options(options) if kept else options)
    record = make_record(reading, model, request.options) if reading else None
    if before and record:
        check_same(Path(files.output), before, record, model.unread())
    if draft and before and is_whole:
        draft.check_finished(before)
        return note(f"{files.output}: is whole already.")
    if kept:
        kept.target_language = request.options.target_language
    model.placed.forget_params()
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(open_output(str(path) if draft else files.output))
        window = WINDOW_LINES * model.window_multiple
        output = ResumableOutput(opened, path, record, WINDOW_LINES, window, before)
        if done := output.lines:
            note(f"Resuming after {'entry' if kept else 'line'} {done:,}.")
        show = lambda *_: None  # noqa: E731
        lines = rows.between(first + done, None if total is None else first + total)
        windows: Iterator[list[Any]]
        if total is None:
            windows = chunks_as_they_come(lines, window, PAUSE_SECONDS, ahead=window)
        else:
            windows = chunked(lines, window)
            if not opened.is_terminal:  # A bar would be drawn through the answers.
                show = stack.enter_context(progress("Decoding", total, done))
        summary = Summary(model.arithmetic)
        for answer in answers(request, windows) if kept else _lines(request, windows, first + done, files.format):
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


def _lines(request: "Request", windows: Iterator[list[tuple[str]]], lines_before: int, form: str) -> Iterator[Answer]:
    lines_read = lines_before

    def prepare(window: list[tuple[str]]) -> list["Line"]:
        nonlocal lines_read
        lines_read += len(window)
        return request.prepare([text for (text,) in window], lines_read - len(window))

    # The next window is read and tokenised while the devices work.
    translations = (each for window in prefetched(windows, prepare, ahead=1) for each in request.translate(window))
    for number, translation in enumerate(translations, lines_before + 1):
        yield Answer(number, translation, _line(translation, form))


def _line(translation: Translation, form: str) -> bytes:
    line = translation.text
    if form == "jsonl":
        asked = {name: value for name, value in vars(translation).items() if value is not None}
        fields = {name: value for name, value in asked.items() if name != "n_best" or value}
        line = json.dumps(fields, ensure_ascii=False, default=vars)
    return line.encode() + b"\n"


def _assemble(kept: Format, first: int, record: Record, written: IO[bytes], output: IO[bytes]) -> None:
    kept.assemble(written, output, first)
    if fingerprint(kept.file.path) != record["input"]:
        raise TransformerError(f"{kept.file.name}: changed while it was being read, so no output was written.")


def _kept_format(files: Files, encoding: str | None) -> Format:
    kept = format_of(files.input, files.columns, encoding)
    check_suffix(kept, files.output)
    if files.shard and not kept.has_shards:
        raise TransformerError(f"--shard can't go with --keep-format for {kept.name}, which is written whole.")
    if not kept.is_text and not can_be_replaced(files.output):
        raise TransformerError(f"--keep-format needs a file for --output, to write {kept.name}.")
    return kept


def _advise(files: Files, kept: Format | None) -> None:
    if not files.columns and (kept.has_columns if kept else is_table(files.input)):
        note(f"{files.input}: translating its first column. --columns chooses another.")
    if not kept and suggests_a_format(files.output, files.format):
        note(f"{files.output}: will hold one line for each translation. --keep-format writes the input's own format.")


def _check(files: Files, options: dict[str, Any]) -> None:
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


def _reading(files: Files, encoding: str | None) -> dict[str, Any]:
    return {
        "input": fingerprint(files.input),
        "encoding": canonical_encoding(encoding),
        "columns": files.columns,
        "format": KEPT if files.keep_format else files.format,
        "shard": files.shard,
    }

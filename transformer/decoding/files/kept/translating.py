"""Entries become the model's lines, and its translations become the entries' output."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from transformer.data.rereading import InputRows
from transformer.data.streams import prefetched
from transformer.decoding.files.kept.entries import Entry, Format
from transformer.decoding.results import Translation

if TYPE_CHECKING:
    from transformer.decoding.request import Line, Request

# Each line of a text is translated by itself. The white space around it stays as it is.
LINE = re.compile(r"\S(?:[^\n]*\S)?")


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


def entries_of(kept: Format) -> InputRows[Numbered]:
    def read() -> _Reading:
        return _Reading(_numbered(kept.entries()), lambda _: kept.remarks())

    return InputRows([kept.file.path], read, contents=lambda row: row.entry.original)


def answers(request: "Request", windows: Iterator[list[Numbered]]) -> Iterator[Answer]:
    def prepare(window: list[Numbered]) -> tuple[list[Numbered], list["Line"]]:
        return window, request.prepare([line for row in window for line in row.lines], window[0].lines_before)

    for window, lines in prefetched(windows, prepare, ahead=1):
        translations = request.translate(lines)
        for row in window:
            yield _answer(row.entry, list(itertools.islice(translations, len(row.lines))))
        next(translations, None)  # Lets the request end its search.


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

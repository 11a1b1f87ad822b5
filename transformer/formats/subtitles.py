"""SRT and WebVTT subtitles.

They are read as plain lines, except by `--keep-format`, which replaces the text below each cue's timing line. No
subtitle library is used, since those renumber the cues or drop WebVTT's settings and notes.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.base import (
    FLAGS_LABEL,
    Edit,
    Entry,
    Format,
    RecordingFile,
    bom_to_add,
    entries_from_edits,
    line_ending,
)
from transformer.formats.lines import InputFile, check_text
from transformer.text.languages import HAN_OR_KANA, join_sentences

TIME = r"(\d+:)?\d+:\d+([,.]\d+)?"
TIMING = re.compile(rf"\s*{TIME}\s*-->\s*{TIME}")
LOOKS_LIKE_TIMING = re.compile(rf"\s*{TIME}\s*([-–—]+\s*>|[-–—]*\s*\d+:\d+:\d+[,.]\d)|.*-->\s*{TIME}")
INLINE_TIMESTAMP = r"<\d+:[\d:.]+>"

TAG = r"</?\w[^<>]*>|\{\\[^{}]*\}"  # Examples are <i>, <v Anna>, <00:01.000> and {\an8}.
MARKS = rf"(?:{TAG}|[\s♪♫])"
SPEAKER = r"[-‐–—](?!\d)|>>|&gt;&gt;"
TURN_PREFIX = re.compile(rf"(?:{MARKS}|{SPEAKER})*+")
# A turn begins with a dash, a voice tag, a name in capitals, a song or a [sound].
NEW_TURN = re.compile(rf"(?:{TAG}|\s)*?(?:{SPEAKER}|<v[ .]|[A-Z][A-Z .]+:|[♪♫\[])")
ENDS_TURN = re.compile(rf"[\]♪♫](?:{TAG}|\s)*$")
# This matches a style that is closed at the end of a line and opened again on the next, as in <i>a</i> <i>b</i>.
REPEATED_STYLE = re.compile(r"(<(\w+)[^<>]*>)([^<>]*)</\2>\s*\n\s*\1")
UNSPACED_WIDTH = 20  # Chinese and Japanese text with no punctuation is wrapped only if it is longer than this.


class Turn(NamedTuple):
    """What one speaker says in a cue. It is translated as one text, however it was wrapped."""

    prefix: str
    text: str
    suffix: str
    line_count: int  # The translation is wrapped to as many lines as the source had.

    def lines(self, translation: str) -> list[str]:
        return (self.prefix + "\n".join(_wrap(translation, self.line_count)) + self.suffix).split("\n")


def _split_turns(lines: list[str]) -> list[Turn]:
    groups: list[list[str]] = []
    for line in lines:
        above = groups[-1][-1] if groups else ""
        if not above.strip() or not line.strip() or NEW_TURN.match(line) or ENDS_TURN.search(above):
            groups.append([])
        groups[-1].append(line)
    return [_parse_turn(group) for group in groups]


def _parse_turn(lines: list[str]) -> Turn:
    """Split off the dashes and tags that surround the words, so that the model doesn't see them."""
    text, merged = "\n".join(lines), 1
    while merged:
        text, merged = REPEATED_STYLE.subn(r"\1\3\n", text)
    start = match.end() if (match := TURN_PREFIX.match(text)) else 0
    marks = re.finditer(f"{MARKS}++", text[start:])
    end = start + next((match.start() for match in marks if start + match.end() == len(text)), len(text) - start)
    # A tag stays in the text if its opening or closing partner is there.
    opened = (tag.start() for tag in re.finditer(r"<(\w+)", text[:start]) if f"</{tag[1]}>" in text[start:end])
    start = min(opened, default=start)
    closed = (tag.end() for tag in re.finditer(r"</(\w+)>", text[end:]) if f"<{tag[1]}" in text[start:end])
    end += max(closed, default=0)
    wrapped = text[start:end].split("\n")
    return Turn(text[:start], join_sentences(wrapped), text[end:], len(wrapped))


def _wrap(text: str, line_count: int) -> list[str]:
    """Wrap into lines of about the same length. Tags count as zero width, and are never split."""
    if line_count == 1:
        return [text]
    masked = re.sub(TAG, lambda tag: "\0" * len(tag[0]), text)
    cuts = [match.end() for match in re.finditer(r"(?<=\S) +(?=[^\s?!:;»])|[，、。？！；](?=\w)", masked)]
    if not cuts and len(text) > UNSPACED_WIDTH:
        cuts = [match.end() for match in re.finditer(f"[{HAN_OR_KANA}](?=[{HAN_OR_KANA}])", masked)]
    if not cuts:
        return [text]
    width = (len(text) - masked.count("\0")) / line_count
    cut = min(cuts, key=lambda index: abs(index - masked.count("\0", 0, index) - width))
    return [text[:cut].rstrip(), *_wrap(text[cut:], line_count - 1)]


class Srt(Format):
    name, suffixes, has_columns = "SRT", (".srt",), False

    def __init__(self, file: InputFile, column: str | None) -> None:
        if column:
            raise TransformerError(f"{file.name}: subtitles have no columns. Leave out --columns.")
        super().__init__(file, None)

    def entries(self) -> Iterator[Entry]:
        file = RecordingFile(self.file.path, self.file.encoding)
        lines = list(file.lines())
        raw_lines = list(file.raw_lines)
        if raw_lines:
            raw_lines[0] = bom_to_add(file, raw_lines[0]) + raw_lines[0]
        document = "".join(raw_lines)
        line_starts = [0, *itertools.accumulate(map(len, raw_lines))]
        return entries_from_edits(document, self._edits(document, lines, line_starts))

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Protect the tags and timestamps inside a cue's text, since they are part of the format."""
        if overrides.get("protect") is False:
            return overrides
        return overrides | {"protect_pattern": (*overrides.get("protect_pattern", ()), INLINE_TIMESTAMP)}

    def _edits(self, document: str, lines: list[str], line_starts: list[int]) -> Iterator[Edit]:
        newline = line_ending(document)
        for timing, next_timing in itertools.pairwise([*self._timing_lines(lines), len(lines)]):
            stop = self._end_of_text(lines, timing + 1, next_timing)
            while not lines[stop - 1].strip():
                stop -= 1
            if turns := _split_turns(lines[timing + 1 : stop]):
                first = self._first_line(lines, timing)
                texts = [check_text(turn.text, f"{self.file.name}, line {timing + 2}") for turn in turns]
                head = document[line_starts[first] : line_starts[timing + 1]]
                write = functools.partial(self._write_cue, head, turns, newline)
                yield Edit(line_starts[first], line_starts[stop - 1] + len(lines[stop - 1]), texts, write)

    def _timing_lines(self, lines: list[str]) -> list[int]:
        for number, line in enumerate(lines, 1):
            if LOOKS_LIKE_TIMING.match(line) and not TIMING.match(line):
                raise TransformerError(f"{self.file.name}, line {number}: not valid {self.name}. Check its times.")
        self._check_start(lines)
        return [index for index, line in enumerate(lines) if TIMING.match(line)]

    def _check_start(self, lines: list[str]) -> None:
        """Refuse text above the first cue, since it would be left untranslated."""
        for number, line in enumerate(itertools.takewhile(lambda line: not TIMING.match(line), lines), 1):
            if line.strip() and not line.strip().isdecimal():
                raise TransformerError(
                    f"{self.file.name}, line {number}: not valid SRT. A cue's times must come first."
                )

    def _first_line(self, lines: list[str], timing: int) -> int:
        return timing

    def _end_of_text(self, lines: list[str], start: int, next_timing: int) -> int:
        """Find the next cue's number or timing, as players do. A blank line may be missing, or lie inside the text."""
        return next_timing - (start < next_timing < len(lines) and lines[next_timing - 1].strip().isdecimal())

    def _write_cue(self, head: str, turns: list[Turn], newline: str, translations: list[str], flags: list[str]) -> str:
        # An arrow would make the line look like a timing line.
        translations = [re.sub("-{2,}>", "→", text) for text in translations]
        return head + newline.join(
            line for turn, text in zip(turns, translations, strict=True) for line in turn.lines(text)
        )


class WebVtt(Srt):
    name, suffixes = "WebVTT", (".vtt",)

    def _check_start(self, lines: list[str]) -> None:
        if not lines or not lines[0].startswith("WEBVTT"):
            raise TransformerError(f"{self.file.name}: not valid WebVTT. Its first line must be WEBVTT.")

    def _first_line(self, lines: list[str], timing: int) -> int:
        """Return the index of the cue's identifier if it has one, and otherwise of its timing line."""
        return timing - (timing >= 2 and bool(lines[timing - 1].strip()) and not lines[timing - 2])

    def _end_of_text(self, lines: list[str], start: int, next_timing: int) -> int:
        # YouTube's cues begin with a line that holds one space.
        start += start < next_timing and lines[start].isspace()
        return next((index for index in range(start, next_timing) if not lines[index].strip()), next_timing)

    def _write_cue(self, head: str, turns: list[Turn], newline: str, translations: list[str], flags: list[str]) -> str:
        note = f"NOTE {FLAGS_LABEL} {' '.join(flags)}{newline}{newline}" if flags else ""
        escaped = [_escape_webvtt(text, turn.text) for turn, text in zip(turns, translations, strict=True)]
        return note + super()._write_cue(head, turns, newline, escaped, flags)


def _escape_webvtt(translation: str, source: str) -> str:
    """Escape & and any stray <, which a player would read as the start of a tag, hiding what follows."""
    tags = "|".join(re.escape(tag[1:]) for tag in re.findall(TAG, source))
    return re.sub(f"<(?!{tags})" if tags else "<", "&lt;", re.sub(r"&(?!#?\w+;)", "&amp;", translation))

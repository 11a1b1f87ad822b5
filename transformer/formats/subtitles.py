"""SRT and WebVTT subtitles.

Writing back replaces the text below each cue's timing line. An entry is a sentence, which may be part of a cue or span
several, so the file is put together at the end. No subtitle library is used, since those renumber the cues or drop
WebVTT's settings and notes.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.base import FLAGS_LABEL, Entry, Format, bom_to_add, line_ending
from transformer.formats.cues import INLINE_TIMESTAMP, TAG, Cue, Sentence, find_sentences
from transformer.formats.json import to_json
from transformer.formats.lines import BOM, cr_only_error

TIME = r"(?:\d{1,9}:)?\d{1,9}:\d{1,9}(?:[,.]\d+)?"
TIMING = re.compile(rf"\s*+({TIME})\s*-->\s*({TIME})")
LOOKS_LIKE_TIMING = re.compile(rf"\s*+{TIME}\s*([-–—]+\s*>|[-–—]*\s*\d+:\d+:\d+[,.]\d)|.*-->\s*{TIME}")
MAX_CUE_LINES, MAX_CUE_CHARACTERS = 100, 5000
WEBVTT_BLOCK = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")


class _Parsed(NamedTuple):
    raw_lines: list[str]
    cues: list[Cue]
    sentences: list[Sentence]


class Srt(Format):
    name, suffixes, assembles, depends_on_task = "SRT", (".srt",), True, True

    def entries(self) -> Iterator[Entry]:
        self._refuse_columns()
        if self.read_options.task == "summarize":
            raise TransformerError(
                f"{self.file.name}: a summary doesn't fit into cues. Save their text as one record, or give "
                "--task generate to decode each cue by itself."
            )
        parsed = self._parse()
        for sentence in parsed.sentences:
            yield Entry(sentence.turns[0].cue.line + 1, sentence.text, [sentence.text], _write_result)
        yield Entry(len(parsed.raw_lines), "".join(parsed.raw_lines), (), lambda *_: "")

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Protect the tags and timestamps inside a cue's text, since they are part of the format."""
        if overrides.get("protect") is False or self.read_options.task == "generate":
            return overrides
        return overrides | {"protect_pattern": (*overrides.get("protect_pattern", ()), INLINE_TIMESTAMP)}

    def assemble(self, written: IO[bytes], output: IO[bytes], first: int) -> None:
        raw_lines, cues, sentences = self._parse()
        flags: defaultdict[int, list[str]] = defaultdict(list)
        for sentence, (translation, its_flags) in zip(sentences, map(json.loads, written), strict=False):
            # A blank line would end the cue, and an arrow would make the line look like a timing line.
            text = re.sub("-{2,}>", "→", re.sub(r"\s*[\r\n]\s*", " ", translation.strip()))
            sentence.share_out(self._escape(text, sentence.text) if text else sentence.text)
            flags[sentence.turns[0].cue.line] += its_flags
        edited, newline, previous_stop = list(raw_lines), line_ending("".join(raw_lines[:1])), 1
        for cue in cues:
            start, stop = cue.line, cue.line + len(cue.lines)
            ending = raw_lines[stop - 1][len(cue.lines[-1]) :]
            text = newline.join(line for turn in cue.turns for line in turn.lines())
            edited[start:stop] = [text + ending, *[""] * (len(cue.lines) - 1)]
            if flags[cue.line]:
                self._add_note(edited, range(previous_stop, start - 1), flags[cue.line], newline)
            previous_stop = stop
        document = "".join(edited)
        output.write((bom_to_add(self.file, document) + document).encode())

    def _parse(self) -> _Parsed:
        raw_lines = re.findall(r"[^\n]*\n|[^\n]+", self.file.read_text())
        lines = [line.rstrip("\r\n") for line in raw_lines]
        lines[:1] = [line.removeprefix(BOM) for line in lines[:1]]
        if len(lines) == 1 and "\r" in lines[0]:
            raise cr_only_error(self.file.name)
        cues = []
        for timing, next_timing in itertools.pairwise([*self._timing_lines(lines), len(lines)]):
            stop = self._end_of_text(lines, timing + 1, next_timing)
            while not lines[stop - 1].strip():
                stop -= 1
            text = lines[timing + 1 : stop]
            if len(text) > MAX_CUE_LINES or sum(map(len, text)) > MAX_CUE_CHARACTERS:
                raise TransformerError(
                    f"{self.file.name}, line {timing + 1}: its cue has more than {MAX_CUE_LINES} lines or "
                    f"{MAX_CUE_CHARACTERS:,} characters. Are the times of the next cues missing?"
                )
            if text and (times := TIMING.match(lines[timing])):
                cues.append(Cue(timing + 1, _seconds(times[1]), _seconds(times[2]), text))
        join = self.read_options.joins_sentences and self.read_options.task != "generate"
        return _Parsed(raw_lines, cues, find_sentences(cues, join))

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

    def _end_of_text(self, lines: list[str], start: int, next_timing: int) -> int:
        """Find the next cue's number or timing, as players do. A blank line may be missing, or lie inside the text."""
        return next_timing - (start < next_timing < len(lines) and lines[next_timing - 1].strip().isdecimal())

    def _escape(self, translation: str, source: str) -> str:
        return translation

    def _add_note(self, edited: list[str], above: range, flags: list[str], newline: str) -> None:
        """`above` is the lines between the previous text and the cue's times. SRT has no comments."""


class WebVtt(Srt):
    name, suffixes = "WebVTT", (".vtt",)

    def _check_start(self, lines: list[str]) -> None:
        if not lines or not lines[0].startswith("WEBVTT"):
            raise TransformerError(f"{self.file.name}: not valid WebVTT. Its first line must be WEBVTT.")

    def _end_of_text(self, lines: list[str], start: int, next_timing: int) -> int:
        """An empty line ends a cue. A line of spaces, as automatic captions have, does only if a block follows it."""
        for index in range(start, next_timing):
            has_identifier = start < index == next_timing - 2 < len(lines) - 2
            if not lines[index] or (
                lines[index].isspace() and (has_identifier or WEBVTT_BLOCK.match("".join(lines[index + 1 : index + 2])))
            ):
                return index
        return next_timing

    def _escape(self, translation: str, source: str) -> str:
        """Escape & and any stray <, which a player would read as the start of a tag, hiding what follows."""
        tags = "|".join(re.escape(tag[1:]) for tag in re.findall(TAG, source))
        return re.sub(f"<(?!{tags})" if tags else "<", "&lt;", re.sub(r"&(?!#?\w+;)", "&amp;", translation))

    def _add_note(self, edited: list[str], above: range, flags: list[str], newline: str) -> None:
        """A note goes above the cue's identifier, if it has one, and needs an empty line on both sides."""
        has_identifier = len(above) > 1 and bool(edited[above[-1]].strip()) and not edited[above[-2]].strip()
        first = above.stop - has_identifier
        gap = "" if first - 1 in above and not edited[first - 1].strip("\r\n") else newline
        edited[first] = f"{gap}NOTE {FLAGS_LABEL} {' '.join(dict.fromkeys(flags))}{newline}{newline}{edited[first]}"


def _write_result(translations: list[str], flags: list[str]) -> str:
    return to_json([translations[0], flags]) + "\n"


def _seconds(time: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(time.replace(",", ".").split(":"))))

"""SRT and WebVTT."""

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
    RecordedFile,
    entries_from_edits,
    line_end,
    new_bom,
)
from transformer.formats.lines import InputFile, check_text
from transformer.text.languages import HAN_OR_KANA, join_sentences

TAG = r"</?\w[^<>]*>|\{\\[^{}]*\}"  # As in <i>, <v Anna>, <00:01.000> and {\an8}.
MARKS = rf"(?:{TAG}|[\s♪♫])"
SPEAKER = r"[-‐–—](?!\d)|>>|&gt;&gt;"
BEFORE = re.compile(rf"(?:{MARKS}|{SPEAKER})*+")
# A dash, a voice, a name in capitals, a song or a sound.
NEW_TURN = re.compile(rf"(?:{TAG}|\s)*?(?:{SPEAKER}|<v[ .]|[A-Z][A-Z .]+:|[♪♫\[])")
ENDS_TURN = re.compile(rf"[\]♪♫](?:{TAG}|\s)*$")
# Lines that are styled alike, one by one.
STYLE_GOES_ON = re.compile(r"(<(\w+)[^<>]*>)([^<>]*)</\2>\s*\n\s*\1")
UNSPACED_WIDTH = 20  # Chinese and Japanese lines are cut only if they have more characters.

TIME = r"(\d+:)?\d+:\d+([,.]\d+)?"
TIMES = re.compile(rf"\s*{TIME}\s*-->\s*{TIME}")
TIME_IN_TEXT = r"<\d+:[\d:.]+>"
MEANT_AS_TIMES = re.compile(rf"\s*{TIME}\s*([-–—]+\s*>|[-–—]*\s*\d+:\d+:\d+[,.]\d)|.*-->\s*{TIME}")


# The text of a subtitle. A turn is what one speaker says in it, and is translated whole, however it was wrapped.


class CueText(NamedTuple):
    before: str
    text: str
    after: str
    height: int  # In lines.

    def lines(self, translation: str) -> list[str]:
        return (self.before + "\n".join(_wrapped(translation, self.height)) + self.after).split("\n")


def cue_texts(lines: list[str]) -> list[CueText]:
    groups: list[list[str]] = []
    for line in lines:
        above = groups[-1][-1] if groups else ""
        if not above.strip() or not line.strip() or NEW_TURN.match(line) or ENDS_TURN.search(above):
            groups.append([])
        groups[-1].append(line)
    return [_turn(group) for group in groups]


def _turn(lines: list[str]) -> CueText:
    """The model isn't shown the dashes and the tags that stand around all the words."""
    whole, merged = "\n".join(lines), 1
    while merged:
        whole, merged = STYLE_GOES_ON.subn(r"\1\3\n", whole)
    start = found.end() if (found := BEFORE.match(whole)) else 0
    marks = re.finditer(f"{MARKS}++", whole[start:])
    end = start + next((found.start() for found in marks if start + found.end() == len(whole)), len(whole) - start)
    # A tag whose partner is among the words stays with them.
    opened = (tag.start() for tag in re.finditer(r"<(\w+)", whole[:start]) if f"</{tag[1]}>" in whole[start:end])
    start = min(opened, default=start)
    closed = (tag.end() for tag in re.finditer(r"</(\w+)>", whole[end:]) if f"<{tag[1]}" in whole[start:end])
    end += max(closed, default=0)
    wrapped = whole[start:end].split("\n")
    return CueText(whole[:start], join_sentences(wrapped), whole[end:], len(wrapped))


def _wrapped(text: str, height: int) -> list[str]:
    """Into lines of about the same length. Tags take no room, and are never cut."""
    if height == 1:
        return [text]
    hidden = re.sub(TAG, lambda tag: "\0" * len(tag[0]), text)
    cuts = [found.end() for found in re.finditer(r"(?<=\S) +(?=[^\s?!:;»])|[，、。？！；](?=\w)", hidden)]
    if not cuts and len(text) > UNSPACED_WIDTH:
        cuts = [found.end() for found in re.finditer(f"[{HAN_OR_KANA}](?=[{HAN_OR_KANA}])", hidden)]
    if not cuts:
        return [text]
    width = (len(text) - hidden.count("\0")) / height
    cut = min(cuts, key=lambda place: abs(place - hidden.count("\0", 0, place) - width))
    return [text[:cut].rstrip(), *_wrapped(text[cut:], height - 1)]


# SRT and WebVTT: only the text below each line of times is replaced.
# Libraries for subtitles number the cues anew, or drop WebVTT's settings and notes, so none is used.


class Srt(Format):
    name, suffixes, has_columns = "SRT", (".srt",), False

    def __init__(self, file: InputFile, column: str | None) -> None:
        if column:
            raise TransformerError(f"{file.name}: subtitles have no columns. Leave out --columns.")
        super().__init__(file, None)

    def entries(self) -> Iterator[Entry]:
        file = RecordedFile(self.file.path, self.file.encoding)
        lines = list(file.lines())
        originals = list(file.originals)
        if originals:
            originals[0] = new_bom(file, originals[0]) + originals[0]
        whole = "".join(originals)
        return entries_from_edits(whole, self._edits(whole, lines, [0, *itertools.accumulate(map(len, originals))]))

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The tags and times among a cue's words are part of the format."""
        if given.get("protect") is False:
            return given
        return given | {"protect_pattern": (*given.get("protect_pattern", ()), TIME_IN_TEXT)}

    def _edits(self, whole: str, lines: list[str], starts: list[int]) -> Iterator[Edit]:
        end = line_end(whole)
        for times, following in itertools.pairwise([*self._lines_of_times(lines), len(lines)]):
            stop = self._end_of_text(lines, times + 1, following)
            while not lines[stop - 1].strip():
                stop -= 1
            if turns := cue_texts(lines[times + 1 : stop]):
                first = self._first_line(lines, times)
                texts = [check_text(turn.text, f"{self.file.name}, line {times + 2}") for turn in turns]
                write = functools.partial(self._cue, whole[starts[first] : starts[times + 1]], turns, end)
                yield Edit(starts[first], starts[stop - 1] + len(lines[stop - 1]), texts, write)

    def _lines_of_times(self, lines: list[str]) -> list[int]:
        for number, line in enumerate(lines, 1):
            if MEANT_AS_TIMES.match(line) and not TIMES.match(line):
                raise TransformerError(f"{self.file.name}, line {number}: not valid {self.name}. Check its times.")
        self._check(lines)
        return [place for place, line in enumerate(lines) if TIMES.match(line)]

    def _check(self, lines: list[str]) -> None:
        """Text above the first cue would stay in the source's language."""
        for number, line in enumerate(itertools.takewhile(lambda line: not TIMES.match(line), lines), 1):
            if line.strip() and not line.strip().isdecimal():
                raise TransformerError(
                    f"{self.file.name}, line {number}: not valid SRT. A cue's times must come first."
                )

    def _first_line(self, lines: list[str], times: int) -> int:
        return times

    def _end_of_text(self, lines: list[str], start: int, following: int) -> int:
        """Players go by the next cue's number and times, so a blank line may be missing, or lie within the text."""
        return following - (start < following < len(lines) and lines[following - 1].strip().isdecimal())

    def _cue(self, head: str, turns: list[CueText], end: str, translations: list[str], flags: list[str]) -> str:
        # An arrow would make a line of times.
        translations = [re.sub("-{2,}>", "→", text) for text in translations]
        return head + end.join(
            line for turn, text in zip(turns, translations, strict=True) for line in turn.lines(text)
        )


class WebVtt(Srt):
    name, suffixes = "WebVTT", (".vtt",)

    def _check(self, lines: list[str]) -> None:
        if not lines or not lines[0].startswith("WEBVTT"):
            raise TransformerError(f"{self.file.name}: not valid WebVTT. Its first line must be WEBVTT.")

    def _first_line(self, lines: list[str], times: int) -> int:
        """That of its identifier, if it has one."""
        return times - (times >= 2 and bool(lines[times - 1].strip()) and not lines[times - 2])

    def _end_of_text(self, lines: list[str], start: int, following: int) -> int:
        # YouTube's cues begin with a line that holds one space.
        start += start < following and lines[start].isspace()
        return next((place for place in range(start, following) if not lines[place].strip()), following)

    def _cue(self, head: str, turns: list[CueText], end: str, translations: list[str], flags: list[str]) -> str:
        note = f"NOTE {FLAGS_LABEL} {' '.join(flags)}{end}{end}" if flags else ""
        escaped = [_escaped(text, turn.text) for turn, text in zip(turns, translations, strict=True)]
        return note + super()._cue(head, turns, end, escaped, flags)


def _escaped(translation: str, source: str) -> str:
    """A player would take a stray < for the start of a tag, and hide what follows."""
    tags = "|".join(re.escape(tag[1:]) for tag in re.findall(TAG, source))
    return re.sub(f"<(?!{tags})" if tags else "<", "&lt;", re.sub(r"&(?!#?\w+;)", "&amp;", translation))

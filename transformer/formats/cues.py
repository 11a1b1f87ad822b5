"""The text of subtitle cues: who speaks in them, which lines repeat, and which sentences run over several cues."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer.formats.names import SENTENCE_END
from transformer.formats.wrapping import share_out
from transformer.text.languages import join_sentences
from transformer.text.sentences import split_sentences

INLINE_TIMESTAMP = r"<\d+:[\d:.]+>"
# Automatic captions time each word. Those times mean nothing for the words of a translation.
WORD_TIMING = re.compile(rf"{INLINE_TIMESTAMP}|</?c(?:\.[^<>]*)?>")
HAS_WORD_TIMING = re.compile(rf"{INLINE_TIMESTAMP}(?:<c[.>]|[^<>]*{INLINE_TIMESTAMP})")

TAG = r"</?\w[^<>]*>|\{\\[^{}]*\}"  # Examples are <i>, <v Anna>, <00:01.000> and {\an8}.
ELEMENT = rf"<(\w+)[^<>]*>.*?</\1>|{TAG}"
MARKS = rf"(?:{TAG}|[\s♪♫])"
SPEAKER = r"[-‐–—](?!\d)|>>|&gt;&gt;"
TURN_PREFIX = re.compile(rf"(?:{MARKS}|{SPEAKER})*+")
# A turn begins with a dash, a voice tag, a name in capitals, a song or a [sound].
NEW_TURN = re.compile(rf"(?:{TAG}|\s)*?(?:{SPEAKER}|<v[ .]|[A-Z][A-Z .]+:|[♪♫\[])")
ENDS_TURN = re.compile(rf"[\]♪♫](?:{TAG}|\s)*$")
# This matches a style that is closed at the end of a line and opened again on the next, as in <i>a</i> <i>b</i>.
REPEATED_STYLE = re.compile(r"(<(\w+)[^<>]*>)([^<>]*)</\2>\s*\n\s*\1")
ELLIPSES = ("...", "…")

MAX_PAUSE_SECONDS, MAX_OVERLAP_SECONDS = 3.0, 0.5  # A sentence doesn't continue after more than these.
MAX_SENTENCE_CHARACTERS = 400
MIN_ROLLING_SHARE = 0.3  # Captions roll if this share of the cues begin with a line of the cue before.
MIN_MARKED_SHARE = 0.1  # A file marks its sentences if this share of its turns begin or end one.


@dataclass
class Cue:
    line: int
    start: float
    end: float
    lines: list[str]
    turns: list["Turn"] = field(default_factory=list)


@dataclass
class Turn:
    """What one speaker says in a cue, however it was wrapped. Rolling captions show one turn in several cues."""

    prefix: str
    text: str
    suffix: str
    line_count: int  # The translation is wrapped to as many lines as the source had.
    cue: Cue  # This is the first cue that shows it.
    end: float
    translations: list[str] = field(default_factory=list)  # It has one for each sentence that the turn has a part of.

    def lines(self) -> list[str]:
        wrapped = share_out(join_sentences(self.translations), [1] * self.line_count, TAG)
        return (self.prefix + "\n".join(wrapped) + self.suffix).split("\n")


class Sentence(NamedTuple):
    """The text that is translated at once: a whole turn, or a sentence with its parts in several turns."""

    turns: list[Turn]
    parts: list[str]

    @property
    def text(self) -> str:
        return join_sentences(self.parts)

    def share_out(self, translation: str) -> None:
        shares = share_out(translation, [len(re.sub(TAG, "", part)) for part in self.parts], ELEMENT, unspaced_width=0)
        # If there are more cues than words, the last word stays on the screen.
        for turn, share in itertools.zip_longest(self.turns, shares, fillvalue=shares[-1]):
            turn.translations.append(share)  # type: ignore[union-attr]


def find_sentences(cues: Sequence[Cue], join: bool) -> list[Sentence]:
    """Give the cues their turns, and return what is to be translated. `join` joins a sentence over its cues."""
    turns = [turn for turn in _assign_turns(cues) if turn.text]
    enough = MIN_MARKED_SHARE * len(turns)
    punctuated = sum(bool(SENTENCE_END.search(turn.text)) for turn in turns) >= enough
    capitalized = sum(turn.text[:2].istitle() and turn.text[:2].isalpha() for turn in turns) >= enough
    continues = [join and _continues(*pair, punctuated, capitalized) for pair in itertools.pairwise(turns)]
    sentences: list[Sentence] = []
    for turn, after, before in zip(turns, [False, *continues], [*continues, False], strict=False):
        _move_ellipses(turn, after, before)
        parts = split_sentences(turn.text, "en") if (after or before) and "<" not in turn.text else [turn.text]
        if after and parts and sum(map(len, sentences[-1].parts)) + len(parts[0]) <= MAX_SENTENCE_CHARACTERS:
            sentences[-1].turns.append(turn)
            sentences[-1].parts.append(parts.pop(0))
        sentences += [Sentence([turn], [part]) for part in parts]
    return sentences


def _continues(first: Turn, second: Turn, punctuated: bool, capitalized: bool) -> bool:
    """Without capitals or full stops, as in automatic captions and songs, nothing shows where a sentence ends."""
    before, after = re.sub(TAG, "", first.text).strip(), re.sub(TAG, "", second.text).lstrip(" .…")
    same_style = re.findall(TAG, first.prefix) == re.findall(TAG, second.prefix)
    starts_turn = NEW_TURN.match(re.sub(TAG, "", second.prefix) + after) or ENDS_TURN.search(before + first.suffix)
    if not (before and after and same_style) or starts_turn:
        return False
    if not -MAX_OVERLAP_SECONDS <= second.cue.start - first.end <= MAX_PAUSE_SECONDS or first.cue is second.cue:
        return False
    if SENTENCE_END.search(before):
        return before.endswith(ELLIPSES) and after[0].islower()
    if before.endswith(tuple(",，、،")) or after[0].islower():
        return punctuated or capitalized
    # The next word may be a name. A last word with a capital is more likely the end of a title.
    return punctuated and not before.split()[-1][0].isupper() and not before.endswith((")", "）", "-", "—"))


def _move_ellipses(turn: Turn, after: bool, before: bool) -> None:
    """The dots that show a sentence going on stay in their cues, and the model doesn't see them."""
    for dots in ELLIPSES:
        if after and turn.text.startswith(dots):
            turn.prefix, turn.text = turn.prefix + dots, turn.text.removeprefix(dots)
        if before and turn.text.endswith(dots):
            turn.text, turn.suffix = turn.text.removesuffix(dots), dots + turn.suffix


def _assign_turns(cues: Sequence[Cue]) -> list[Turn]:
    """Return each turn once."""
    shown = [[text for line in cue.lines if (text := WORD_TIMING.sub("", line).strip())] for cue in cues]
    repeats = [0, *itertools.starmap(_repeated_lines, itertools.pairwise(shown))]
    is_rolling = sum(map(bool, repeats)) >= MIN_ROLLING_SHARE * len(cues) and any(
        0 < count < len(lines) for count, lines in zip(repeats, shown, strict=False)
    )
    turns: list[Turn] = []
    previous: list[Turn] = []
    for cue, count in zip(cues, repeats, strict=False):
        lines = [WORD_TIMING.sub("", line) if HAS_WORD_TIMING.search(line) else line for line in cue.lines]
        repeated = previous[len(previous) - count :] if is_rolling else []
        for group in [[line] for line in lines] if is_rolling else _group_by_speaker(lines):
            if repeated and group[0].strip():
                turn = repeated.pop(0)
                turn.end = cue.end
            else:
                turns.append(turn := _parse_turn(group, cue))
            cue.turns.append(turn)
        previous = [turn for turn in cue.turns if (turn.prefix + turn.text).strip()]
    return turns


def _repeated_lines(previous: list[str], lines: list[str]) -> int:
    return next((count for count in range(len(lines), 0, -1) if previous[-count:] == lines[:count]), 0)


def _group_by_speaker(lines: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for line in lines:
        above = groups[-1][-1] if groups else ""
        if not above.strip() or not line.strip() or NEW_TURN.match(line) or ENDS_TURN.search(above):
            groups.append([])
        groups[-1].append(line)
    return groups


def _parse_turn(lines: list[str], cue: Cue) -> Turn:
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
    return Turn(text[:start], join_sentences(wrapped), text[end:], len(wrapped), cue, cue.end)

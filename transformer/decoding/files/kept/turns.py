"""The text of a subtitle. A turn is what one speaker says in it, and is translated whole, however it was wrapped."""

import re
from typing import NamedTuple

from transformer.text.scripts import HAN_OR_KANA, join_sentences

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


class Turn(NamedTuple):
    before: str
    text: str
    after: str
    height: int  # In lines.

    def lines(self, translation: str) -> list[str]:
        return (self.before + "\n".join(_wrapped(translation, self.height)) + self.after).split("\n")


def turns_of(lines: list[str]) -> list[Turn]:
    groups: list[list[str]] = []
    for line in lines:
        above = groups[-1][-1] if groups else ""
        if not above.strip() or not line.strip() or NEW_TURN.match(line) or ENDS_TURN.search(above):
            groups.append([])
        groups[-1].append(line)
    return [_turn(group) for group in groups]


def _turn(lines: list[str]) -> Turn:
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
    return Turn(whole[:start], join_sentences(wrapped), whole[end:], len(wrapped))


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

"""Shares a translation out over the lines or cues that its source was spread over."""

import bisect
import itertools
import re
from collections.abc import Sequence

from transformer.text.languages import HAN_OR_KANA

CUT = re.compile(r"(?<=\S) +(?=[^\s?!:;»])|[，、。？！；](?=\w)")
CUT_BETWEEN_CHARACTERS = re.compile(f"[{HAN_OR_KANA}](?=[{HAN_OR_KANA}])")
UNSPACED_WIDTH = 20  # Chinese and Japanese text with no punctuation is wrapped only if it is longer than this.
PAUSES = tuple(",;:.?!，、。？！；")
PAUSE_BONUS = 6  # A cut at punctuation may be this much further from the ideal place.


def share_out(
    text: str, weights: Sequence[int], tags: str, cut: re.Pattern[str] = CUT, unspaced_width: int = UNSPACED_WIDTH
) -> list[str]:
    """Cut the text into parts whose lengths follow `weights`. A text with too few words gives fewer parts.

    Matches of the pattern `tags` are never cut.
    """
    if len(weights) == 1:
        return [text]
    masked = re.sub(tags, lambda tag: "\0" * len(tag[0]), text)
    cuts = [match.end() for match in cut.finditer(masked)]
    if len(cuts) < len(weights) - 1 and len(text) > unspaced_width:
        cuts = sorted(cuts + [match.end() for match in CUT_BETWEEN_CHARACTERS.finditer(masked)])
    # Tags take no room on a screen.
    widths = list(itertools.accumulate((character != "\0" for character in masked), initial=0))
    places, weights = [widths[each] for each in cuts], weights[: len(cuts) + 1]
    chosen, first, total = [0], 0, sum(weights) or 1
    for index, weight in enumerate(itertools.accumulate(weights[:-1])):
        ideal, last = widths[-1] * weight / total, len(cuts) - (len(weights) - 1 - index)
        nearest = min(max(bisect.bisect(places, ideal), first), last)

        def distance(each: int, ideal: float = ideal) -> float:
            return abs(places[each] - ideal) - PAUSE_BONUS * masked[: cuts[each]][-4:].rstrip(" \0").endswith(PAUSES)

        first = 1 + min(range(max(nearest - PAUSE_BONUS, first), min(nearest + PAUSE_BONUS, last) + 1), key=distance)
        chosen.append(cuts[first - 1])
    return [text[start:end].rstrip(" ") for start, end in itertools.pairwise([*chosen, len(text)])]

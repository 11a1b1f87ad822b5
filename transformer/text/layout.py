"""Finds the blocks of a text with several lines, and shares a block's translation out over its lines.

A block is a paragraph, a list item, a heading or a cell. Its lines are joined, since a sentence that is translated in
pieces can change its meaning. Everything between the blocks is copied: line breaks, indentation and list markers.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformer.text.languages import HAN_OR_KANA, ends_unspaced
from transformer.text.normalize import has_words
from transformer.text.placeholders import BLANK, Placeholder, blank_out, find_placeholders
from transformer.text.sentences import TERMINATORS, sentence_starts

LINE_BREAKS = "\n\r\v\f\u2028\u2029"
# A line that was wrapped is nearly as long as the longest. This share allows for text that was wrapped by hand.
MIN_FILL = 0.75
MIN_WRAPPED_WORDS = 3  # Shorter lines without any full stop are a list.
CHARACTERS_PER_WORD = 2  # This is for Chinese and Japanese.

_LINE = re.compile(f"[^{LINE_BREAKS}]+")
_CELL = re.compile(r"\S+(?:[^\S\t]{1,2}\S+)*")  # A tab or a wide gap separates columns.
# A quotation or a comment has its mark on every line, and a list item only on its first.
_QUOTE, _BULLET, _NUMBER = r"(?:>+|#+|//+)", r"(?:[-*+•·–—]|\[[ xX]\])", r"(?:\(?(?:\d{1,3}|[a-z])\)|\d{1,3}\.)"
_MARKERS = {
    numbered: re.compile(rf"\s*(?P<quote>(?:{_QUOTE}\s+)*)(?P<item>(?:(?:{_BULLET}{f'|{_NUMBER}' * numbered})\s+)*)")
    for numbered in (False, True)
}
_ENDS_SENTENCE = re.compile(rf"[{TERMINATORS}…]\W{{0,4}}$")
_CONTINUES = re.compile(rf"[\w{BLANK}\"'“‘„«(\[$€£¥]")
_FIELD = re.compile(r"[\w-]+(?: [\w-]+)? ?[:=] ")
# No sentence or heading ends with one of these.
_OPEN_END = re.compile(r"\b(?:the|an?|of|to|and|or|but|that|by|at|from|with|for|than|as|is|are|was|were|my|your)$")
_UNSPACED = re.compile(f"[{HAN_OR_KANA}]")
_CUT = re.compile(rf" +(?![-*+#>] )|(?<=[{HAN_OR_KANA}，。、；：？！])(?=[{HAN_OR_KANA}])")


class Block(NamedTuple):
    """A text that is translated as a whole. `gaps[n]` came after `lines[n]`."""

    lines: list[str]
    gaps: list[str]

    @property
    def text(self) -> str:
        pairs = itertools.pairwise(self.lines)
        return "".join(line + " " * _needs_space(line, following) for line, following in pairs) + self.lines[-1]

    def wrap(self, translation: str) -> str:
        """Break the translation into lines like the block's. One with too few words gets fewer lines."""
        *lines, last = share_out(translation, list(map(len, self.lines)))
        return "".join(line + gap for line, gap in zip(lines, self.gaps, strict=False)) + last


class _Cell(NamedTuple):
    start: int
    end: int
    text: str  # Its placeholders are blanked out.
    line: int  # Blank lines count, so that cells in different paragraphs are never on neighbouring lines.
    quote: str
    may_continue: bool  # Whether it is alone on its line, with no list marker.

    @property
    def ends_sentence(self) -> bool:
        return _ENDS_SENTENCE.search(self.text.rstrip(BLANK)[-5:]) is not None


def find_blocks(
    text: str, spans: Sequence[Placeholder], language: str, is_word: Callable[[str], bool]
) -> list[str | Block]:
    """Split the text into blocks, and strings to copy. Nothing is split inside one of the `spans`."""
    cells = _find_cells(blank_out(text, spans))
    break_edges = {edge for span in spans if span.kind == "break" for edge in (span.start, span.end)}
    runs: list[list[_Cell]] = []
    for cell in cells:
        if runs and _are_neighbours(runs[-1][-1], cell) and break_edges.isdisjoint((runs[-1][-1].end, cell.start)):
            runs[-1].append(cell)
        else:
            runs.append([cell])
    parts: list[str | Block] = []
    end = 0
    for run in runs:
        width = max(len(cell.text) for cell in run)
        is_prose = any(cell.ends_sentence for cell in run)
        for previous, cell in zip([None, *run], run, strict=False):
            gap, line = text[end : cell.start], text[cell.start : cell.end]
            block = parts[-1] if previous and _is_wrapped(previous, cell, width, is_prose, language, is_word) else None
            if isinstance(block, Block):
                block.lines.append(line)
                block.gaps.append(gap)
            else:
                parts += [gap, Block([line], [])]
            end = cell.end
    return [part for part in (*parts, text[end:]) if part]


def _find_cells(text: str) -> list[_Cell]:
    cells, number, end = [], 0, 0
    lines = list(_LINE.finditer(text))
    for line in lines:
        number, end = number + len(text[end : line.start()].replace("\r\n", "\n")), line.end()
        # On a line of its own, "3." may well be a German ordinal.
        markers = _MARKERS[len(lines) > 1].match(text, *line.span())
        assert markers
        found = list(_CELL.finditer(text, markers.end(), line.end()))
        may_continue = len(found) == 1 and not markers["item"]
        cells += [_Cell(*cell.span(), cell[0], number, markers["quote"].strip(), may_continue) for cell in found]
    return cells


def _are_neighbours(cell: _Cell, following: _Cell) -> bool:
    """Whether only their wording can tell that the two lines aren't one wrapped line."""
    is_next = following.may_continue and (following.line, following.quote) == (cell.line + 1, cell.quote)
    has_text = has_words(cell.text) and (has_words(following.text) or following.ends_sentence)
    return is_next and has_text and bool(_CONTINUES.match(following.text)) and not cell.text.endswith((":", "：", "|"))


def _is_wrapped(
    cell: _Cell, following: _Cell, width: int, is_prose: bool, language: str, is_word: Callable[[str], bool]
) -> bool:
    """Whether the sentence on this line goes on in the next. `is_prose` says that the paragraph has a full stop."""
    line, after = cell.text, following.text
    if cell.ends_sentence:  # It may be an abbreviation.
        return line[-1] == "." and len(line) + 1 not in sentence_starts(f"{line} {after.replace(BLANK, 'X')}", language)
    if _FIELD.match(after) and _FIELD.match(line):
        return False
    if _OPEN_END.search(line[-8:]):
        return True
    first_word = re.split(r"[^\w']", after.lstrip("\"'“‘„«(["), maxsplit=1)[0]
    words = len(line.split()) + len(_UNSPACED.findall(line)) // CHARACTERS_PER_WORD
    if first_word[:1].islower() or line.endswith(("，", "、")):
        return is_prose or words >= MIN_WRAPPED_WORDS
    # A common word has a capital only at the start of a sentence. A name or a number says nothing.
    begins_sentence = first_word.istitle() and first_word.partition("'")[0] != "I" and is_word(first_word.lower())
    is_full = len(line) + len(after.split()[0]) >= MIN_FILL * width
    return is_prose and is_full and words >= MIN_WRAPPED_WORDS and not begins_sentence


def _needs_space(line: str, following: str) -> bool:
    is_hyphenated = line.endswith("-") and line[-2:-1].isalpha()
    return not is_hyphenated and not (ends_unspaced(line) and _UNSPACED.match(following))


def share_out(text: str, weights: Sequence[int]) -> list[str]:
    """Cut the text between words, into parts whose lengths follow the weights. There are fewer if words run out."""
    if len(weights) == 1:
        return [text]
    cuts = [cut.span() for cut in _CUT.finditer(blank_out(text, find_placeholders(text)))]
    parts, start, first, total = [], 0, 0, sum(weights)
    count = min(len(weights) - 1, len(cuts))
    for index, weight in enumerate(itertools.accumulate(weights[:count])):
        wanted, last = len(text) * weight / total, len(cuts) - count + index  # Each later part needs a cut too.
        later = bisect.bisect(cuts, (wanted, 0), first, last)
        best = min({max(later - 1, first), later}, key=lambda each: abs(cuts[each][0] - wanted))
        parts.append(text[start : cuts[best][0]])
        start, first = cuts[best][1], best + 1
    return [*parts, text[start:]]

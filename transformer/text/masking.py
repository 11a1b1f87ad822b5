"""Replaces a text's placeholders with mask tokens before decoding. `unmasking.py` restores them.

`mask` turns "Hello, {name}!" into "Hello, XY!". A span is a placeholder in a text.
"""

import itertools
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import regex

from transformer.text.languages import LETTER, joins_words
from transformer.text.normalize import has_words
from transformer.text.placeholders import (
    NO_MASK_TOKEN,
    Kind,
    MaskToken,
    MaskTokens,
    Placeholder,
)

# These count as opening tags even if they are never closed. Other unclosed tags, such as <img>, count as words.
STYLE_TAGS = frozenset(["a", "b", "i", "u", "s", "em", "strong", "span", "font", "small", "sub", "sup"])
# No model places more spans than this in one sentence, and the work for them grows with their square.
MAX_SPANS = 48
_TO_ASCII_BRACKETS = str.maketrans("【】〔〕", "[][]")
_WORD = regex.compile(r"\p{L}{3}")  # One or two letters next to a span are a unit or a suffix, as in %dpx.
_TAG = regex.compile(r"<[^<>]*+>")
_FIRST_LETTERS, _LAST_LETTERS = regex.compile(f"{LETTER}*"), regex.compile(f"{LETTER}*", regex.REVERSE)


class MaskedSpan(NamedTuple):
    """A span that was removed from a text. `after` and `inside` refer to the text's other spans by index."""

    text: str
    kind: Kind
    mask_token: MaskToken  # This is NO_MASK_TOKEN if none was available.
    position: float  # The fraction of the text, not counting spans, that came before it.
    spaces: tuple[bool, bool]  # Whether there was white space before it, and after it.
    in_a_word: bool  # Whether it had letters on both sides.
    after: frozenset[int]  # The spans that must come before it.
    inside: frozenset[int]  # The tags that are open at this span. For a closing tag, the last is its opening tag.


class MaskedText(NamedTuple):
    """A text with mask tokens, which is translated as one unit."""

    text: str
    spans: tuple[MaskedSpan, ...] = ()
    source: str = ""  # The text before it was masked.


class _SplitText(NamedTuple):
    """A text split at its spans. `texts[n]` comes before `spans[n]`, and one more text follows the last span."""

    texts: list[str]
    spans: list[Placeholder]

    def __str__(self) -> str:
        return self.between(-1, len(self.spans))

    def between(self, first: int, last: int) -> str:
        """Return everything between these two spans."""
        ends = (self.spans[index].text + self.texts[index + 1] for index in range(first + 1, last))
        return self.texts[first + 1] + "".join(ends)

    def merge(self, first: int, last: int) -> None:
        """Merge these two spans, and everything between them, into one span of kind "word"."""
        text = self.spans[first].text + self.between(first, last) + self.spans[last].text
        in_order = any(span.in_order for span in self.spans[first : last + 1])
        self.spans[first : last + 1] = [Placeholder(0, 0, text, in_order=in_order)]
        del self.texts[first + 1 : last + 1]


class SentenceGap(str):
    """The white space between two sentences. Whether the translation needs any depends on its script."""


def mask(
    text: str, spans: Sequence[Placeholder], mask_tokens: MaskTokens, closed_tags: Collection[str] = ()
) -> list[str | MaskedText]:
    """Split the text into parts, in order: masked texts to translate, and plain strings to copy.

    `closed_tags` names the tags that are closed later, if the text is part of a longer one.
    """
    closed = STYLE_TAGS.union(closed_tags, (span.name for span in spans if span.kind == "closes"))
    parts: list[str | MaskedText] = []
    texts, inner, start = [], [], 0
    for span in (*spans, Placeholder(len(text), len(text), "", "break")):
        texts.append(text[start : span.start])
        start = span.end
        if span.kind not in ("break", "gap"):
            inner.append(span._replace(kind="word") if span.kind == "opens" and span.name not in closed else span)
            continue
        parts += _mask_segment(_SplitText(texts, inner), mask_tokens)
        parts.append(SentenceGap(span.text) if span.kind == "gap" else span.text)
        texts, inner = [], []
    return [part for part in parts if part or isinstance(part, SentenceGap)]


def hides_a_word(text: str, spans: Sequence[Placeholder]) -> bool:
    """Whether a word stays untranslated because it touches a placeholder, as in "file%s"."""
    edges = [0, *(edge for span in spans for edge in span[:2]), len(text)]
    texts = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return any(
        span.kind == "word" and not _is_markup(span) and any(map(_WORD.search, _adjacent_letters(before, after)))
        for span, before, after in zip(spans, texts, texts[1:], strict=False)
    )


def _mask_segment(split: _SplitText, mask_tokens: MaskTokens) -> list[str | MaskedText]:
    """Mask the text between two breaks."""
    if cuts := _forced_cuts(split):
        parts: list[str | MaskedText] = []
        for first, last in itertools.pairwise([-1, *cuts, len(split.spans)]):
            between = _SplitText(split.texts[first + 1 : last + 1], split.spans[first + 1 : last])
            parts += [*_mask_segment(between, mask_tokens), *(span.text for span in split.spans[last : last + 1])]
        return parts
    if not _is_well_nested(split.spans):
        # The tags can't be paired, so the only safe choice is to keep every span in its order.
        tags = "opens", "closes"
        split.spans[:] = [
            span._replace(kind="mark" if span.kind in tags else span.kind, in_order=True) for span in split.spans
        ]
    _merge_wordless_tags(split)
    _extend_to_words(split)
    if not any(map(has_words, split.texts)):
        return [str(split)]
    before, after = _strip_outer_spans(split)
    return [before, _insert_mask_tokens(split, mask_tokens), after]


def _forced_cuts(split: _SplitText) -> list[int]:
    """Return the spans that must act as breaks."""
    texts, spans = split
    if len(spans) > MAX_SPANS:
        tags = [index for index, span in enumerate(spans) if span.kind in ("opens", "closes")]
        return tags or list(range(MAX_SPANS, len(spans), MAX_SPANS + 1))
    # A tag at the edge may have its partner in another sentence. Without it, the other tags can still be paired.
    depths = list(itertools.accumulate({"opens": 1, "closes": -1}.get(span.kind, 0) for span in spans))
    if spans and spans[0].kind == "opens" and not texts[0].strip() and min(depths) > 0:
        return [0]
    if spans and spans[-1].kind == "closes" and not texts[-1].strip() and depths[-1] < min([0, *depths[:-1]]):
        return [len(spans) - 1]
    return []


def _is_well_nested(spans: Sequence[Placeholder]) -> bool:
    names: list[str] = []
    for span in spans:
        if span.kind == "opens":
            names.append(span.name)
        elif span.kind == "closes" and (not names or names.pop() != span.name):
            return False
    return not names


def _pair_tags(spans: Sequence[Placeholder]) -> dict[int, int]:
    """Map the index of each opening tag to that of its closing tag, inner pairs first."""
    pairs, opened = {}, []
    for index, span in enumerate(spans):
        if span.kind == "opens":
            opened.append(index)
        elif span.kind == "closes":
            pairs[opened.pop()] = index
    return pairs


def _merge_wordless_tags(split: _SplitText) -> None:
    """Merge each pair of tags that has no words to translate, such as <b>%s</b>, into one span."""
    opened, index = [], 0
    while index < len(split.spans):
        if split.spans[index].kind == "opens":
            opened.append(index)
        elif split.spans[index].kind == "closes":
            first = opened.pop()
            if not any(map(has_words, split.texts[first + 1 : index + 1])):
                split.merge(first, index)
                index = first
        index += 1


def _extend_to_words(split: _SplitText) -> None:
    """A mask token must be a whole word, so extend spans over adjacent letters (%dpx) and close neighbours (%H:%M)."""
    texts, spans = split
    for index in reversed(range(len(spans))):
        if spans[index].kind != "word":
            continue
        before, after = _adjacent_letters(texts[index], texts[index + 1])
        # Letters are a word of their own in Password<sup>*</sup> and in <img/>Go, but a unit in <b>%d</b>px.
        is_word = _WORD.search if _TAG.sub("", spans[index].text) else bool
        if _is_markup(spans[index]) and any(map(is_word, (before, after))):
            spans[index] = spans[index]._replace(kind="mark")
            continue
        texts[index], texts[index + 1] = texts[index].removesuffix(before), texts[index + 1].removeprefix(after)
        spans[index] = spans[index]._replace(text=before + spans[index].text + after)
        gap = texts[index + 1]
        is_tight = gap.isascii() and not has_words(gap) and not any(map(str.isspace, gap))
        if index + 1 < len(spans) and spans[index + 1].kind == "word" and is_tight:
            split.merge(index, index + 1)


def _adjacent_letters(before: str, after: str) -> tuple[str, str]:
    return _LAST_LETTERS.match(before)[0], _FIRST_LETTERS.match(after)[0]


def _is_markup(span: Placeholder) -> bool:
    return span.text.startswith("<")


def _strip_outer_spans(split: _SplitText) -> tuple[str, str]:
    """Remove and return the marks at the text's ends and the tags around all of it. They need no mask tokens."""
    (texts, spans), before, after = split, "", ""
    while spans:
        at_start, at_end = not texts[0].strip(), not texts[-1].strip()
        wrapped = at_start and at_end and _pair_tags(spans).get(0) == len(spans) - 1
        takes_first = wrapped or (at_start and spans[0].kind == "mark")
        takes_last = wrapped or (at_end and spans[-1].kind == "mark" and not takes_first)
        if not (takes_first or takes_last):
            break
        if takes_first:
            before += texts.pop(0) + spans.pop(0).text
        if takes_last:
            after = spans.pop().text + texts.pop() + after
    before += texts[0].removesuffix(texts[0].lstrip())
    texts[0] = texts[0].lstrip()
    after = texts[-1].removeprefix(texts[-1].rstrip()) + after
    texts[-1] = texts[-1].rstrip()
    return before, after


def _insert_mask_tokens(split: _SplitText, available: MaskTokens) -> MaskedText:
    texts, spans = split
    mask_tokens, total = _assign_mask_tokens(split, available), sum(map(len, texts))
    positions = (length / total for length in itertools.accumulate(map(len, texts)))
    masked_spans, masked = [], texts[0]
    for span, mask_token, position, before, after, order in zip(
        spans, mask_tokens, positions, texts, texts[1:], _order_constraints(spans), strict=False
    ):
        spaces = before[-1:].isspace(), after[:1].isspace()
        masked_spans.append(
            MaskedSpan(span.text, span.kind, mask_token, position, spaces, joins_words(before, after), *order)
        )
        # The model must see a mask token of several letters as a separate word.
        needs_spaces = span.kind != "word" and len(mask_token.shown) != 1
        masked += " " * (needs_spaces and not masked[-1:].isspace()) + mask_token.shown
        masked += " " * (needs_spaces and after[:1].isalnum()) + after
    return MaskedText(masked.strip(), tuple(masked_spans), str(split))


def _assign_mask_tokens(split: _SplitText, available: MaskTokens) -> list[MaskToken]:
    # Models often write a full-width bracket or letter as ASCII, which could be mistaken for a mask token.
    unused = available.unused_in(unicodedata.normalize("NFKC", " ".join(split.texts)).translate(_TO_ASCII_BRACKETS))
    words = iter(unused.words)
    assigned = {
        index: NO_MASK_TOKEN for index, span in enumerate(split.spans) if span.kind != "word" and not available.brackets
    }
    for indices, pair in zip(sorted(_pair_tags(split.spans).items()), unused.brackets, strict=False):
        assigned |= zip(indices, pair, strict=True)
    return [assigned.get(index) or next(words, NO_MASK_TOKEN) for index in range(len(split.spans))]


def _order_constraints(spans: Sequence[Placeholder]) -> Iterator[tuple[frozenset[int], frozenset[int]]]:
    """For each span, yield the spans that must come before it, and the tags that it must be inside."""
    pairs = _pair_tags(spans)
    opened: list[int] = []
    last_in_order: list[int] = []
    for index, span in enumerate(spans):
        after: list[int] = []
        inside = frozenset(opened)
        if span.kind == "closes":
            after += range(opened.pop(), index)
        elif span.kind == "opens":
            opened.append(index)
        # A tag inherits the order of its contents. Opened too early, it would block the spans that come before them.
        if any(each.in_order for each in spans[index : pairs.get(index, index) + 1]):
            after, last_in_order = after + last_in_order, [index]
        yield frozenset(after), inside

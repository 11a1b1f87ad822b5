"""Masks a text's placeholders before decoding, and restores them in its translation."""

import bisect
import itertools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

from transformer.text.languages import LETTER, UNSPACED, run_together
from transformer.text.normalize import has_words
from transformer.text.placeholders import NONE, Kind, MaskToken, MaskTokens, Placeholder, find_placeholders, span_counts

# Other tags that are never closed, such as <img> and <file>, stand for a word.
STYLES = frozenset(["a", "b", "i", "u", "s", "em", "strong", "span", "font", "small", "sub", "sup"])
_LIKE_BRACKETS = str.maketrans("【】〔〕", "[][]")
_WORD = regex.compile(r"\p{L}{3}")  # Fewer letters that touch a span are a unit or an ending, as in %dpx.
_FIRST_LETTERS, _LAST_LETTERS = regex.compile(f"{LETTER}*"), regex.compile(f"{LETTER}*", regex.REVERSE)

_MARKUP = regex.compile(r"[`<>${}%@&\\]")
_BETWEEN_WORDS = regex.compile(rf"^|(?<=\s)|(?=[{UNSPACED}])|(?<=\S)(?=\p{{P}}*$)")
_AFTER_WORDS = regex.compile(rf"(?<=[^\s\p{{P}}])(?=\p{{P}}*(?:\s|$))|(?<=[{UNSPACED}])")


# Takes the spans out of a text, and leaves stand-ins that a model can copy.


class MaskedSpan(NamedTuple):
    """A span that was taken out. Others are named by their numbers in the text."""

    text: str
    kind: Kind
    mask_token: MaskToken  # NONE if none was left.
    place: float  # The share of the other text that came before it.
    spaces: tuple[bool, bool]  # Whether there was white space before it, and after it.
    in_a_word: bool  # Whether it had letters on both sides.
    after: frozenset[int]  # These must come before it.
    inside: frozenset[int]  # The tags that are open where it stands. For a closing tag, the last is its own.


class MaskedText(NamedTuple):
    """A text to translate in one go."""

    text: str
    held: tuple[MaskedSpan, ...] = ()
    source: str = ""  # With its spans.


def mask(text: str, spans: Sequence[Placeholder], supply: MaskTokens) -> list[str | MaskedText]:
    """The text's parts, in order. A plain string is to be copied."""
    closed = STYLES.union(span.name for span in spans if span.kind == "closes")
    parts: list[str | MaskedText] = []
    texts, inner, start = [], [], 0
    for span in (*spans, Placeholder(len(text), len(text), "", "break")):
        texts.append(text[start : span.start])
        start = span.end
        if span.kind != "break":
            inner.append(span._replace(kind="word") if span.kind == "opens" and span.name not in closed else span)
            continue
        parts += [*_parts(_Cut(texts, inner), supply), span.text]
        texts, inner = [], []
    return [part for part in parts if part]


def hides_a_word(text: str, spans: Sequence[Placeholder]) -> bool:
    """Whether one is kept untranslated because it touches a placeholder, as in "file%s"."""
    edges = [0, *(edge for span in spans for edge in span[:2]), len(text)]
    texts = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return any(
        span.kind == "word" and not _is_markup(span) and any(map(_WORD.search, _touching(before, after)))
        for span, before, after in zip(spans, texts, texts[1:], strict=False)
    )


class _Cut(NamedTuple):
    """A text cut at its spans. `texts[n]` stands before `spans[n]`, and one more text after the last."""

    texts: list[str]
    spans: list[Placeholder]

    def __str__(self) -> str:
        return self.between(-1, len(self.spans))

    def between(self, first: int, last: int) -> str:
        """All that stands between these two spans."""
        ends = (self.spans[place].text + self.texts[place + 1] for place in range(first + 1, last))
        return self.texts[first + 1] + "".join(ends)

    def join(self, first: int, last: int) -> None:
        """Make one word of these two spans and all between them."""
        text = self.spans[first].text + self.between(first, last) + self.spans[last].text
        in_order = any(span.in_order for span in self.spans[first : last + 1])
        self.spans[first : last + 1] = [Placeholder(0, 0, text, in_order=in_order)]
        del self.texts[first + 1 : last + 1]


def _parts(cut: _Cut, supply: MaskTokens) -> list[str | MaskedText]:
    if not _nests(cut.spans):
        # Nothing may then pass a tag, so all keep their order.
        tags = "opens", "closes"
        cut.spans[:] = [
            span._replace(kind="mark" if span.kind in tags else span.kind, in_order=True) for span in cut.spans
        ]
    _join_wordless_tags(cut)
    _grow_words(cut)
    if not any(map(has_words, cut.texts)):
        return [str(cut)]
    before, after = _take_frame(cut)
    return [before, _masked(cut, supply), after]


def _nests(spans: Sequence[Placeholder]) -> bool:
    names: list[str] = []
    for span in spans:
        if span.kind == "opens":
            names.append(span.name)
        elif span.kind == "closes" and (not names or names.pop() != span.name):
            return False
    return not names


def _partners(spans: Sequence[Placeholder]) -> dict[int, int]:
    """Each opening tag's closing one, the inner ones first."""
    partners, opened = {}, []
    for place, span in enumerate(spans):
        if span.kind == "opens":
            opened.append(place)
        elif span.kind == "closes":
            partners[opened.pop()] = place
    return partners


def _join_wordless_tags(cut: _Cut) -> None:
    """As in <b>%s</b>."""
    opened, place = [], 0
    while place < len(cut.spans):
        if cut.spans[place].kind == "opens":
            opened.append(place)
        elif cut.spans[place].kind == "closes":
            first = opened.pop()
            if not any(map(has_words, cut.texts[first + 1 : place + 1])):
                cut.join(first, place)
                place = first
        place += 1


def _grow_words(cut: _Cut) -> None:
    """A stand-in is a whole word, so it takes in the letters that touch it, as in %dpx, and the like of %H:%M."""
    texts, spans = cut
    for place in reversed(range(len(spans))):
        if spans[place].kind != "word":
            continue
        before, after = _touching(texts[place], texts[place + 1])
        if _is_markup(spans[place]) and any(map(_WORD.search, (before, after))):  # As in Password<sup>*</sup>.
            spans[place] = spans[place]._replace(kind="mark")
            continue
        texts[place], texts[place + 1] = texts[place].removesuffix(before), texts[place + 1].removeprefix(after)
        spans[place] = spans[place]._replace(text=before + spans[place].text + after)
        gap = texts[place + 1]
        is_tight = gap.isascii() and not has_words(gap) and not any(map(str.isspace, gap))
        if place + 1 < len(spans) and spans[place + 1].kind == "word" and is_tight:
            cut.join(place, place + 1)


def _touching(before: str, after: str) -> tuple[str, str]:
    return _LAST_LETTERS.match(before)[0], _FIRST_LETTERS.match(after)[0]


def _is_markup(span: Placeholder) -> bool:
    return span.text.startswith("<")


def _take_frame(cut: _Cut) -> tuple[str, str]:
    """Remove the marks at the text's ends, and the tags around all of it. They need no stand-ins."""
    (texts, spans), before, after = cut, "", ""
    while spans:
        at_start, at_end = not texts[0].strip(), not texts[-1].strip()
        wrapped = at_start and at_end and _partners(spans).get(0) == len(spans) - 1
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


def _masked(cut: _Cut, supply: MaskTokens) -> MaskedText:
    texts, spans = cut
    mask_tokens, total = _stand_ins(cut, supply), sum(map(len, texts))
    places = (length / total for length in itertools.accumulate(map(len, texts)))
    held, masked = [], texts[0]
    for span, mask_token, place, before, after, rule in zip(
        spans, mask_tokens, places, texts, texts[1:], _rules(spans), strict=False
    ):
        spaces = before[-1:].isspace(), after[:1].isspace()
        held.append(MaskedSpan(span.text, span.kind, mask_token, place, spaces, run_together(before, after), *rule))
        # The model must see a word where the stand-in is one.
        apart = span.kind != "word" and len(mask_token.shown) != 1
        masked += " " * (apart and not masked[-1:].isspace()) + mask_token.shown
        masked += " " * (apart and after[:1].isalnum()) + after
    return MaskedText(masked.strip(), tuple(held), str(cut))


def _stand_ins(cut: _Cut, supply: MaskTokens) -> list[MaskToken]:
    # A model may well write the plain form of a wide bracket or letter.
    free = supply.unused_in(unicodedata.normalize("NFKC", " ".join(cut.texts)).translate(_LIKE_BRACKETS))
    words = iter(free.words)
    chosen = {place: NONE for place, span in enumerate(cut.spans) if span.kind != "word" and not supply.brackets}
    for places, pair in zip(sorted(_partners(cut.spans).items()), free.brackets, strict=False):
        chosen |= zip(places, pair, strict=True)
    return [chosen.get(place) or next(words, NONE) for place in range(len(cut.spans))]


def _rules(spans: Sequence[Placeholder]) -> Iterator[tuple[frozenset[int], frozenset[int]]]:
    """For each span, those that must come before it, and the tags that it stands inside."""
    partners = _partners(spans)
    opened: list[int] = []
    last_in_order: list[int] = []
    for place, span in enumerate(spans):
        after: list[int] = []
        inside = frozenset(opened)
        if span.kind == "closes":
            after += range(opened.pop(), place)
        elif span.kind == "opens":
            opened.append(place)
        # A tag that was opened too soon would shut out what must come before its contents.
        if any(each.in_order for each in spans[place : partners.get(place, place) + 1]):
            after, last_in_order = after + last_in_order, [place]
        yield frozenset(after), inside


# Puts a masked text's spans into its translation.


class Layout(NamedTuple):
    """A translation cut where its spans go. `texts[n]` stands before `held[n]`, and one more text after the last."""

    texts: list[str]
    held: list[MaskedSpan]
    is_guessed: bool = False


def unmask(
    parts: Sequence[str | MaskedText], outputs: Sequence[str], patterns: Sequence[regex.Pattern[str]] | None
) -> tuple[str, bool]:
    """A line from the outputs for its masked parts, and whether any span's place is only a guess.

    It has the source's spans and no others. If need be, the model's own text gives way. `patterns` is None if spans
    aren't being protected, and only terms were masked.
    """
    masked = [part for part in parts if isinstance(part, MaskedText)]
    layouts = [_laid_out(part, output) for part, output in zip(masked, outputs, strict=True)]

    def line(texts: Iterable[str]) -> str:
        remaining = iter(texts)
        return "".join(part if isinstance(part, str) else next(remaining) for part in parts)

    is_guessed = any(layout.is_guessed or _strays(layout) for layout in layouts)
    if patterns is None:
        return line(map(_written, layouts)), is_guessed

    def without_spans(text: str) -> str:
        for span in reversed(find_placeholders(text, patterns)):
            text = f"{text[: span.start]} {text[span.end :]}"
        return text

    source = line(part.source for part in masked)
    usual, wanted = span_counts(source), span_counts(source, patterns)
    for clean in (None, lambda text: without_spans(_MARKUP.sub(" ", text))):
        text = line(_written(layout, clean) for layout in layouts)
        # A user's pattern may rest on words of the source, so it needn't match again.
        if span_counts(text) == usual and not (patterns and span_counts(text, patterns) - wanted):
            return text, clean is not None or is_guessed
    return source, True


def _strays(layout: Layout) -> bool:
    """Whether a part of a word, such as the &apos; of a contraction, has no word to be part of."""
    return any(
        span.kind == "mark"
        and span.in_a_word
        and span.text[0] != "<"
        and not run_together(before.rstrip(), after.lstrip())
        for span, before, after in zip(layout.held, layout.texts, layout.texts[1:], strict=False)
    )


def _laid_out(masked: MaskedText, output: str) -> Layout:
    """By the stand-ins if they are all in order, and otherwise by the spans' places in the source."""
    texts, numbers = _cut(masked.held, output)
    if _follows_rules(masked.held, range(len(masked.held)), texts, numbers):
        return Layout(texts, [masked.held[number] for number in numbers])
    return _guessed(masked.held, " ".join(" ".join(texts).split()))


def has_mask_tokens(held: Sequence[MaskedSpan], wanted: Collection[int], output: str) -> bool:
    """Whether a sentence's output has those that it should, once each and by their rules."""
    return _follows_rules(held, wanted, *_cut(held, output))


def _written(layout: Layout, clean: Callable[[str], str] | None = None) -> str:
    """`clean` is for a model's text that would spoil a span. Spaces then keep the two apart."""
    texts = [clean(text) for text in layout.texts] if clean else list(layout.texts)
    for place, span in enumerate(layout.held):
        before, after = texts[place : place + 2]
        if clean and span.kind == "word":
            before, after = before.rstrip() + " ", " " + after.lstrip()
        if not after and [each.kind for each in layout.held[place : place + 2]] == ["word", "word"]:
            after = " "  # Or two values would run together.
        texts[place : place + 2] = _spaced(span, before, after)
    return (
        "".join(text + span.text for text, span in zip(texts, layout.held, strict=False)).lstrip() + texts[-1].rstrip()
    )


def _spaced(span: MaskedSpan, before: str, after: str) -> tuple[str, str]:
    """A tag clings to its words as it did in the source, whatever spaces its stand-in had."""
    had_space = before[-1:].isspace() or after[:1].isspace() or (run_together(before, after) and not span.in_a_word)
    space_before, space_after = span.spaces
    match span.kind:
        case "opens":
            return before.rstrip() + " " * (had_space and before != ""), " " * space_after + after.lstrip()
        case "closes":
            ends_a_word = (space_after and after[:1].isspace()) or (had_space and after.lstrip()[:1].isalnum())
            return before.rstrip() + " " * space_before, " " * ends_a_word + after.lstrip()
        case "mark":
            return before.rstrip() + " " * space_before, " " * space_after + after.lstrip()
    if not space_after and after[:3].rstrip() in (" .", " ,"):
        after = after[1:]
    # A space after a placeholder may be all that ends it, as after %1 or an address.
    return before + " " * run_together(before, "a"), " " * run_together("a", after) + after


def _cut(held: Sequence[MaskedSpan], output: str) -> tuple[list[str], list[int]]:
    numbers = {span.mask_token.written: number for number, span in enumerate(held) if span.mask_token != NONE}
    if not numbers:
        return [output], []
    # Not the Tom of Tomate, but that of Toms.
    forms = (
        regex.escape(form) + r"(?!\p{Ll}{2})" * form[-1].islower() for form in sorted(numbers, key=len, reverse=True)
    )
    pieces = regex.split(f"({'|'.join(forms)})", output)
    return pieces[::2], [numbers[mask_token] for mask_token in pieces[1::2]]


def _follows_rules(held: Sequence[MaskedSpan], wanted: Collection[int], texts: list[str], numbers: list[int]) -> bool:
    if sorted(numbers) != sorted(wanted):
        return False
    # Those of other sentences are taken to be where they should be.
    elsewhere = set(range(len(held))).difference(wanted)
    seen: set[int] = set()
    opened: set[int] = set()
    for place, number in enumerate(numbers):
        span = held[number]
        if not span.after - elsewhere <= seen or span.inside - elsewhere != opened:
            return False
        seen.add(number)
        if span.kind == "opens":
            opened.add(number)
        elif span.kind == "closes":
            opened.discard(max(span.inside))
            if place and numbers[place - 1] == max(span.inside) and not texts[place].strip():
                return False
    return True


def _guessed(held: Sequence[MaskedSpan], text: str) -> Layout:
    starts, ends = ([cut.start() for cut in cuts.finditer(text)] or [0] for cuts in (_BETWEEN_WORDS, _AFTER_WORDS))
    cuts = [0]
    for span in held:
        choices = ends if span.kind == "closes" else starts
        place = span.place * len(text)
        later = bisect.bisect(choices, place)
        cuts.append(max(min(choices[max(later - 1, 0) : later + 1], key=lambda cut: abs(cut - place)), cuts[-1]))
    return Layout([text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)], list(held), True)

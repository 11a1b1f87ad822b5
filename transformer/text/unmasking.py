"""Puts a text's placeholders back into its translation, in place of their mask tokens.

`unmask` turns "Hallo, XY!" into "Hallo, {name}!". If the model loses a mask token or breaks their order, positions are
guessed from the source.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex

from transformer.text.languages import UNSPACED, ends_unspaced, joins_words
from transformer.text.masking import MaskedSpan, MaskedText, SentenceGap
from transformer.text.placeholders import NO_MASK_TOKEN, count_placeholders, find_placeholders

_MARKUP = regex.compile(r"[`<>${}%@&\\]")
_SPACES = regex.compile(r"\s+")
_ANCHOR = "\ufffc"  # While positions are guessed, it stands for a mask token that stays where the model wrote it.
_COUNT = regex.compile(r"#|%(?:\(\w+\)|\d+\$)?l*[diu]|(?:\{+|%\(|:)(?:n|count|num\w*|total)(?:\}+|\)s)?")
_BETWEEN_WORDS = regex.compile(rf"^|(?<=\s)|(?=[{UNSPACED}])|(?<=\S)(?=\p{{P}}*$)")
_AFTER_WORDS = regex.compile(rf"(?<=[^\s\p{{P}}])(?=\p{{P}}*(?:\s|$))|(?<=[{UNSPACED}])")


class _Layout(NamedTuple):
    """A translation split where its spans go. `texts[n]` comes before `spans[n]`, and one more text follows."""

    texts: list[str]
    spans: list[MaskedSpan]
    is_guessed: bool = False


def unmask(
    parts: Sequence[str | MaskedText], outputs: Sequence[str], patterns: Sequence[regex.Pattern[str]] | None
) -> tuple[str, bool]:
    """Build a line from the outputs for its masked parts. Also return whether any span's position was guessed.

    The line has exactly the source's spans: markup that the model added is removed, and the source is returned if that
    isn't enough. `patterns` is None if the source has no placeholders, or if they aren't being protected.
    """
    masked = [part for part in parts if isinstance(part, MaskedText)]
    layouts = [_place_spans(part, output) for part, output in zip(masked, outputs, strict=True)]

    def join_parts(texts: Iterable[str]) -> str:
        remaining, joined, last = iter(texts), [], ""
        for part in parts:
            if isinstance(part, SentenceGap):
                joined.append("" if ends_unspaced(last) else part or " ")
            else:
                joined.append(part if isinstance(part, str) else next(remaining))
                last = last if joined[-1].startswith("<") else joined[-1]
        return "".join(joined)

    is_guessed = any(layout.is_guessed or _has_stray_mark(layout) for layout in layouts)
    if patterns is None:
        return join_parts(map(_render, layouts)), is_guessed

    def remove_spans(text: str) -> str:
        for span in reversed(find_placeholders(text, patterns)):
            text = f"{text[: span.start]} {text[span.end :]}"
        return text

    def has_same_spans(source: str, text: str) -> bool:
        # A user's pattern may depend on words of the source, so it needn't match the translation.
        added = patterns and count_placeholders(text, patterns) - count_placeholders(source, patterns)
        return not added and count_placeholders(text) == count_placeholders(source)

    def clean(text: str) -> str:
        return remove_spans(_MARKUP.sub(" ", text))

    source, texts = join_parts(part.source for part in masked), list(map(_render, layouts))
    if has_same_spans(source, text := join_parts(texts)):
        return text, is_guessed
    # Cleaning also removes the signs of prices and percentages, so it spares the sentences that did no harm.
    cleaned = [_render(layout, clean) for layout in layouts]
    mended = [
        next(text for text in (*choices, part.source) if has_same_spans(part.source, text))
        for part, *choices in zip(masked, texts, cleaned, strict=True)
    ]
    return next(
        text for text in (join_parts(mended), join_parts(cleaned), source) if has_same_spans(source, text)
    ), True


def has_mask_tokens(spans: Sequence[MaskedSpan], expected: Collection[int], output: str) -> bool:
    """Whether the output has the mask token of each `expected` span exactly once, in a valid order and nesting."""
    return _meets_constraints(spans, expected, *_split_at_mask_tokens(spans, output))


def _has_stray_mark(layout: _Layout) -> bool:
    """Whether a mark from inside a word, such as the &apos; of a contraction, is no longer inside one."""
    return any(
        span.kind == "mark"
        and span.in_a_word
        and span.text[0] != "<"
        and not joins_words(before.rstrip(), after.lstrip())
        for span, before, after in zip(layout.spans, layout.texts, layout.texts[1:], strict=False)
    )


def _place_spans(masked: MaskedText, output: str) -> _Layout:
    """Place the spans at their mask tokens if those are all valid. Otherwise, guess as few positions as possible."""
    spans, every = masked.spans, range(len(masked.spans))
    texts, indices = _split_at_mask_tokens(spans, output)
    if _meets_constraints(spans, every, texts, indices):
        return _Layout(texts, [spans[index] for index in indices])
    for kept in _trusted_spans(spans, indices):
        text, anchors = _with_anchors(texts, indices, kept)
        for positions in _likely_positions(spans, text, anchors):
            parts, order = _guess_layout(spans, positions, text, anchors)
            if _meets_constraints(spans, every, parts, order):
                return _Layout(parts, [spans[index] for index in order], True)
    parts, _ = _guess_layout(spans, [span.position for span in spans], *_with_anchors(texts, indices, ()))
    return _Layout(parts, list(spans), True)


def _render(layout: _Layout, clean: Callable[[str], str] | None = None) -> str:
    """Join the texts and the spans. `clean` removes model output that would damage a span, and spaces then pad it."""
    texts = [clean(text) for text in layout.texts] if clean else list(layout.texts)
    for index, span in enumerate(layout.spans):
        before, after = texts[index : index + 2]
        if clean and span.kind == "word":
            before, after = before.rstrip() + " ", " " + after.lstrip()
        if not after and [each.kind for each in layout.spans[index : index + 2]] == ["word", "word"]:
            after = " "  # Otherwise two values would merge.
        texts[index : index + 2] = _fix_spaces(span, before, after)
    return (
        "".join(text + span.text for text, span in zip(texts, layout.spans, strict=False)).lstrip() + texts[-1].rstrip()
    )


def _fix_spaces(span: MaskedSpan, before: str, after: str) -> tuple[str, str]:
    """Fix the spaces around a span. A tag is spaced as in the source, whatever spaces its mask token had."""
    had_space = before[-1:].isspace() or after[:1].isspace() or (joins_words(before, after) and not span.in_a_word)
    space_before, space_after = span.spaces
    match span.kind:
        case "opens":
            return before.rstrip() + " " * (had_space and before != ""), " " * space_after + after.lstrip()
        case "closes":
            ends_a_word = (space_after and after[:1].isspace()) or (had_space and after.lstrip()[:1].isalnum())
            return before.rstrip() + " " * space_before, " " * ends_a_word + after.lstrip()
        case "mark":
            space_after = space_after and after.lstrip()[:2].rstrip() not in (".", ",")
            return before.rstrip() + " " * space_before, " " * space_after + after.lstrip()
    if space_after and after[:1] == "-" and after[1:2].isalpha() and _COUNT.fullmatch(span.text):
        after = " " + after[1:]  # The model took a number for a name, and wrote a compound such as XY-Dateien.
    if not space_after and after[:3].rstrip() in (" .", " ,"):
        after = after[1:]
    # A space may be all that ends a placeholder, as after %1 or a URL.
    return before + " " * joins_words(before, "a"), " " * joins_words("a", after) + after


def _split_at_mask_tokens(spans: Sequence[MaskedSpan], output: str) -> tuple[list[str], list[int]]:
    """Split the output at its mask tokens. Return the texts between them, and the span index of each mask token."""
    indices = {span.mask_token.written: index for index, span in enumerate(spans) if span.mask_token != NO_MASK_TOKEN}
    if not indices:
        return [output], []
    # A name may gain a one-letter suffix: Tom matches in "Toms", but not in "Tomate".
    patterns = (
        regex.escape(written) + r"(?!\p{Ll}{2})" * written[-1].islower()
        for written in sorted(indices, key=len, reverse=True)
    )
    parts = regex.split(f"({'|'.join(patterns)})", output)
    return parts[::2], [indices[mask_token] for mask_token in parts[1::2]]


def _meets_constraints(
    spans: Sequence[MaskedSpan], expected: Collection[int], texts: list[str], indices: list[int]
) -> bool:
    if sorted(indices) != sorted(expected):
        return False
    # Spans in other sentences are assumed to be placed correctly.
    elsewhere = set(range(len(spans))).difference(expected)
    seen: set[int] = set()
    opened: set[int] = set()
    for position, index in enumerate(indices):
        span = spans[index]
        if not span.after - elsewhere <= seen or span.inside - elsewhere != opened:
            return False
        seen.add(index)
        if span.kind == "opens":
            opened.add(index)
        elif span.kind == "closes":
            opened.discard(max(span.inside))
            if position and indices[position - 1] == max(span.inside) and not texts[position].strip():
                return False
    return True


def _trusted_spans(spans: Sequence[MaskedSpan], indices: list[int]) -> list[set[int]]:
    """The spans that may stay where the model wrote them: all that it wrote once, or else only the words among them."""
    once = {index for index, count in Counter(indices).items() if count == 1}
    pairs = [{max(span.inside), index} for index, span in enumerate(spans) if span.kind == "closes"]
    once = once.difference(*(pair for pair in pairs if not pair <= once))
    words = {index for index in once if spans[index].kind == "word"}
    return [each for each in ([once] if once == words else [once, words]) if each]


def _with_anchors(texts: list[str], indices: list[int], kept: Collection[int]) -> tuple[str, dict[int, int]]:
    """Join the texts, with one character for each mask token that is `kept`. Also return those characters' offsets."""
    text, anchors = _SPACES.sub(" ", texts[0]).lstrip(), {}
    for index, after in zip(indices, (_SPACES.sub(" ", each) for each in texts[1:]), strict=True):
        if index in kept:
            anchors[index] = len(text)
            text += _ANCHOR + after
        else:
            text = text.rstrip()
            text += " " * bool(text and not ends_unspaced(text)) + after.lstrip()
    return text.rstrip(), anchors


def _likely_positions(spans: Sequence[MaskedSpan], text: str, anchors: Mapping[int, int]) -> Iterator[list[float]]:
    """Yield guesses at each span's relative position in the translation, best first."""
    in_source = [span.position for span in spans]
    if list(anchors) == sorted(anchors):  # The spans keep their places between the anchors.
        known = [0, *(in_source[index] for index in anchors), 1]
        moved = [0, *((offset + 0.5) / len(text) for offset in anchors.values()), 1]
        yield np.interp(in_source, known, moved).tolist()
    yield in_source
    # A pair of tags around one word is least likely to take in an anchor that belongs outside.
    yield [0 if span.kind == "closes" else span.position for span in spans]


def _guess_layout(
    spans: Sequence[MaskedSpan], positions: Sequence[float], text: str, anchors: Mapping[int, int]
) -> tuple[list[str], list[int]]:
    """Put each span that has no anchor at the word boundary nearest to its position. Return the texts and the order."""
    starts, ends = ([cut.start() for cut in cuts.finditer(text)] or [0] for cuts in (_BETWEEN_WORDS, _AFTER_WORDS))
    starts = sorted({*starts, *anchors.values()})
    ends = sorted({*ends, *(offset + 1 for offset in anchors.values())})
    cuts, last = dict[int, int](), 0
    for index, span in enumerate(spans):
        if index in anchors:
            continue
        choices = starts
        if span.kind == "opens":  # A pair of tags must have a word between them.
            choices = starts[: bisect.bisect_left(starts, ends[-1])] or starts
        elif span.kind == "closes":
            choices = ends[bisect.bisect(ends, cuts[max(span.inside)]) :] or ends
        offset = positions[index] * len(text)
        later = bisect.bisect(choices, offset)
        cuts[index] = last = max(min(choices[max(later - 1, 0) : later + 1], key=lambda cut: abs(cut - offset)), last)
    places = [(cut, cut, index) for index, cut in cuts.items()]
    places = sorted(places + [(offset, offset + 1, index) for index, offset in anchors.items()])
    edges = [0, *(edge for place in places for edge in place[:2]), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)], [each[2] for each in places]

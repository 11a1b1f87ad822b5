"""Puts a masked text's spans into its translation."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import regex

from transformer.text.masking import Held, Masked
from transformer.text.scripts import UNSPACED
from transformer.text.spans import find_spans, span_counts
from transformer.text.stand_ins import NONE
from transformer.text.words import run_together

_MARKUP = regex.compile(r"[`<>${}%@&\\]")
_BETWEEN_WORDS = regex.compile(rf"^|(?<=\s)|(?=[{UNSPACED}])|(?<=\S)(?=\p{{P}}*$)")
_AFTER_WORDS = regex.compile(rf"(?<=[^\s\p{{P}}])(?=\p{{P}}*(?:\s|$))|(?<=[{UNSPACED}])")


class Layout(NamedTuple):
    """A translation cut where its spans go. `texts[n]` stands before `held[n]`, and one more text after the last."""

    texts: list[str]
    held: list[Held]
    is_guessed: bool = False


def restored(
    parts: Sequence[str | Masked], outputs: Sequence[str], patterns: Sequence[regex.Pattern[str]] | None
) -> tuple[str, bool]:
    """A line from the outputs for its masked parts, and whether any span's place is only a guess.

    It has the source's spans and no others. If need be, the model's own text gives way. `patterns` is None if spans
    aren't being protected, and only terms were masked.
    """
    masked = [part for part in parts if isinstance(part, Masked)]
    layouts = [_laid_out(part, output) for part, output in zip(masked, outputs, strict=True)]

    def line(texts: Iterable[str]) -> str:
        remaining = iter(texts)
        return "".join(part if isinstance(part, str) else next(remaining) for part in parts)

    is_guessed = any(layout.is_guessed or _strays(layout) for layout in layouts)
    if patterns is None:
        return line(map(_written, layouts)), is_guessed

    def without_spans(text: str) -> str:
        for span in reversed(find_spans(text, patterns)):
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


def _laid_out(masked: Masked, output: str) -> Layout:
    """By the stand-ins if they are all in order, and otherwise by the spans' places in the source."""
    texts, numbers = _cut(masked.held, output)
    if _follows_rules(masked.held, range(len(masked.held)), texts, numbers):
        return Layout(texts, [masked.held[number] for number in numbers])
    return _guessed(masked.held, " ".join(" ".join(texts).split()))


def has_stand_ins(held: Sequence[Held], wanted: Collection[int], output: str) -> bool:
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


def _spaced(span: Held, before: str, after: str) -> tuple[str, str]:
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


def _cut(held: Sequence[Held], output: str) -> tuple[list[str], list[int]]:
    numbers = {span.stand_in.written: number for number, span in enumerate(held) if span.stand_in != NONE}
    if not numbers:
        return [output], []
    # Not the Tom of Tomate, but that of Toms.
    forms = (
        regex.escape(form) + r"(?!\p{Ll}{2})" * form[-1].islower() for form in sorted(numbers, key=len, reverse=True)
    )
    pieces = regex.split(f"({'|'.join(forms)})", output)
    return pieces[::2], [numbers[stand_in] for stand_in in pieces[1::2]]


def _follows_rules(held: Sequence[Held], wanted: Collection[int], texts: list[str], numbers: list[int]) -> bool:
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


def _guessed(held: Sequence[Held], text: str) -> Layout:
    starts, ends = ([cut.start() for cut in cuts.finditer(text)] or [0] for cuts in (_BETWEEN_WORDS, _AFTER_WORDS))
    cuts = [0]
    for span in held:
        choices = ends if span.kind == "closes" else starts
        place = span.place * len(text)
        later = bisect.bisect(choices, place)
        cuts.append(max(min(choices[max(later - 1, 0) : later + 1], key=lambda cut: abs(cut - place)), cuts[-1]))
    return Layout([text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)], list(held), True)

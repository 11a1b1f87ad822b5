"""Finds the placeholders, tags and addresses that a translation must keep, and defines their mask tokens."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import regex

from transformer.errors import TransformerError
from transformer.text.languages import LETTER
from transformer.text.normalize import has_words
from transformer.tokenizers.base import Tokenizer

# A word stands for some words of the sentence. A break parts two texts. A mark is any other span without a partner.
Kind = Literal["word", "opens", "closes", "break", "mark"]

_IN_ADDRESS = r"""[^\s<>"`\\()“”‘’«»\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]"""
_FORMAT = (
    r"(?:#@\w++@|[-+#0']*+(?:\*|\d++)?(?:\.(?:\*|\d++|(?=f)))?(?:\[\d++\])?"  # Apple has %#@name@, and Go %[1]d.
    r"(?:(?:hh|ll|[hlLqjzt])(?=[diouxXfeg]))?[A-Za-z@])"
)
_AFTER_NUMBER = r"(?<![%\d])\d+%"  # A per cent sign, unless the number is itself a placeholder's, as in %1%2.
_IN_MAIL = rf"(?:{LETTER}|[._+-])"
# A search that fails must end soon, or a line of openings takes quadratic time. So braces nest only so deep, and
# the search for an end stops at the next opening.
DEEPEST_BRACES = 16
_BRACES = r"\{(?:[^{}]++|" * (DEEPEST_BRACES - 1) + r"\{[^{}]*+\}" + r")*+\}" * (DEEPEST_BRACES - 1)
# At each place, the first of these that matches is taken.
_FORMS = {
    "code": r"(?<!`)(?:``(?!`)(?:[^`]++|`(?!`))++``|(?P<ticks>`++)[^`]++(?P=ticks))",
    "verbatim": r"(?i:<(?P<element>code|kbd|samp|pre|script|style)(?=[\s>])(?:(?!<(?P=element)).)*?</(?P=element)>)",
    "comment": r"<!--(?:(?!<!--).)*?-->|<!(?i:doctype)[^<>]*+>|<\d++:[\d:.]++>",  # Or a subtitle's time.
    "template": r"<%(?:(?!<%).)*?%>|<\?(?:(?!<\?).)*?\?>|\$t?\([\w.:]++\)|\$[A-Za-z_][A-Za-z_\d]*+\$?",
    "tag": r"""</?(?P<name>[A-Za-z][\w:.-]*+|\d++)(?:\s(?:"[^"]*+"|'[^']*+'|[^<>"'])*+)?/?>""",
    "braces": rf"[$#%]?{_BRACES}",
    "link": r"<(?:[a-z]++://[^\s<>]++|[^\s<>@]++@[^\s<>]++)>",
    "url": r"(?<![A-Za-z])(?:[A-Za-z][A-Za-z\d+]{0,15}+://|www\.|mailto:)"
    rf"(?:{_IN_ADDRESS}|\({_IN_ADDRESS}*+\))+(?<![.,;:!?'\]])",
    "mail": rf"(?<!{_IN_MAIL}){_IN_MAIL}++@(?:{LETTER}|-)++(?:\.(?:{LETTER}|-)++)++",
    "path": r"(?<![A-Za-z])[A-Za-z]:\\[^\s\"<>\u3000-\u303f\uff00-\uffef]*(?<![.,;:!?)])",
    "numbered": rf"%(?:\([\w.]++\)|<\w++>|\d++\$|(?=\[)){_FORMAT}|%[A-Za-z_]{{3,}}+%|%%|%\d++![\w.#-]++!",
    "printf": rf"%(?:(?<!{_AFTER_NUMBER}){_FORMAT}|[sd]\b)",  # Not in "50%off".
    "argument": rf"%(?<!{_AFTER_NUMBER})\d++",
    "entity": r"&(?:[A-Za-z][A-Za-z\d]*+|#\d++|#[xX][\da-fA-F]++);",
    "line_break": r"\\[nrt]",
    "escape": r"\\(?:033|e|x1[bB])\[[\d;]*+m"  # A terminal's colour.
    r"""|\\(?:u[\da-fA-F]{4}|U[\da-fA-F]{8}|x[\da-fA-F]{2}|[0-3][0-7]{2}|[\\"'0])""",
}
_MAY_HOLD_ONE = regex.compile(r"[`<${%@&\\]|://|www\.")  # Most lines don't, and every line is looked at.
_UNNUMBERED_BRACES = regex.compile(r"\{(?:[:!][^{}]*)?\}")
_CHOICE = regex.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,")
_BLOCKS = regex.compile(
    r"br|hr|p|div|li|[ou]l|d[ldt]|h[1-6]|t[dhr]|table|thead|tbody|caption|blockquote|section|article|header|footer"
    r"|html|head|body|title|option",
    regex.IGNORECASE,
)

# None is part of another, or of two in a row. Digits would share tokens with the punctuation after them.
LETTERS = [first + second for first in "XQJVKGFB" for second in "YZWHDNTPRLMC"]
BRACKETS = ["[]", "()"]
NAMES = ["Tom", "Mary", "John", "Peter", "Anna", "Maria", "汤姆", "玛丽", "约翰"]
PROBES = ["{}", "{}.", "{}?", "{}!"]


# Finds the spans of a text that a translation must keep exactly: placeholders, markup and addresses.


class Placeholder(NamedTuple):
    start: int
    end: int
    text: str
    kind: Kind = "word"
    in_order: bool = False  # Whether it must keep its place among the others of which this is true.
    name: str = ""  # A tag's.


def compiled_patterns(patterns: Sequence[str]) -> list[regex.Pattern[str]]:
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(regex.compile(pattern))
        except regex.error as error:
            raise TransformerError(f"--protect-pattern {pattern!r} is no regular expression: {error}.") from error
    return compiled


def find_placeholders(text: str, patterns: Sequence[regex.Pattern[str]] = ()) -> list[Placeholder]:
    """In order. Spans that overlap become one."""
    spans = [_span(match) for match in _any_span().finditer(text)] if _MAY_HOLD_ONE.search(text) else []
    own = [_word(match) for pattern in patterns for match in pattern.finditer(text) if match[0]]
    found: list[Placeholder] = []
    for span in sorted(spans + own, key=lambda span: (span.start, -span.end)):
        if not found or span.start >= found[-1].end:
            found.append(span)
        elif span.end > found[-1].end:
            start, in_order = found[-1].start, found[-1].in_order or span.in_order
            found[-1] = Placeholder(start, span.end, text[start : span.end], in_order=in_order)
    return found


def span_counts(text: str, patterns: Sequence[regex.Pattern[str]] = ()) -> Counter[str]:
    return Counter(span.text for span in find_placeholders(text, patterns))


def loses_placeholder(source: str, output: str) -> bool:
    return any(output.count(span) != source.count(span) for span in span_counts(source))


def has_icu_choice(text: str) -> bool:
    """Whether it has one of ICU's arguments that hold messages of their own."""
    return _CHOICE.search(text) is not None


@functools.cache
def _any_span() -> regex.Pattern[str]:
    """It takes 20 ms to compile, which a start with no spans needn't wait for."""
    return regex.compile("|".join(f"(?P<{name}>{form})" for name, form in _FORMS.items()), regex.DOTALL)


def _word(match: regex.Match[str]) -> Placeholder:
    return Placeholder(match.start(), match.end(), match[0])


def _span(match: regex.Match[str]) -> Placeholder:
    span = _word(match)
    if match["tag"]:
        if _BLOCKS.fullmatch(match["name"]):
            return span._replace(kind="break")
        kind: Kind = "closes" if span.text[1] == "/" else "word" if span.text[-2] == "/" else "opens"
        return span._replace(kind=kind, name=match["name"].lower().partition(".")[0])  # Subtitles have <c.red>.
    if match["line_break"] or span.text.startswith("{%"):
        return span._replace(kind="break")
    if match["entity"] or match["escape"] or match["comment"]:
        return span._replace(kind="mark")
    return span._replace(in_order=bool(match["printf"] or _UNNUMBERED_BRACES.fullmatch(span.text)))


# What a model is shown in place of a span, and what it writes for that.


class MaskToken(NamedTuple):
    shown: str
    written: str


NONE = MaskToken("", "")


class MaskTokens(NamedTuple):
    """The stand-ins for one model, best first."""

    words: Sequence[MaskToken]
    brackets: Sequence[tuple[MaskToken, MaskToken]]  # For a pair of tags. With none, their places are guessed.

    def unused_in(self, text: str) -> "MaskTokens":
        def are_free(*mask_tokens: MaskToken) -> bool:
            return not any(form in text for mask_token in mask_tokens for form in mask_token)

        return MaskTokens(list(filter(are_free, self.words)), [pair for pair in self.brackets if are_free(*pair)])


def default_mask_tokens(can_write: Callable[[str], bool]) -> MaskTokens:
    """Published models have seen enough text to copy these."""
    words = [MaskToken(word, word) for word in LETTERS if can_write(word)]
    pairs = (pair for pair in BRACKETS if all(map(can_write, pair)))
    return MaskTokens(words, [(MaskToken(pair[0], pair[0]), MaskToken(pair[1], pair[1])) for pair in pairs])


def probe_mask_tokens(
    tokenizer: Tokenizer, usual: MaskTokens, translate: Callable[[list[str]], list[list[int]]]
) -> MaskTokens:
    """For a model of a small corpus. It may copy nothing, yet translate a name that it knows steadily."""
    known = [name for name, ids in zip(NAMES, tokenizer.encode_source(NAMES), strict=True) if len(ids) == 2]
    plain = [*known, LETTERS[0]]
    bracketed = {pair: pair[0].shown + plain[0] + pair[1].shown for pair in usual.brackets}
    shown = [*plain, *bracketed.values()]
    outputs = iter(translate([probe.format(each) for each in shown for probe in PROBES]))
    by_shown = {each: [next(outputs) for _ in PROBES] for each in shown}
    by_name = {name: by_shown[name] for name in plain}
    names = [MaskToken(name, tokenizer.decode(_its_own(name, by_name)).strip()) for name in known]

    def is_copied(pair: tuple[MaskToken, MaskToken]) -> bool:
        texts = map(tokenizer.decode, by_shown[bracketed[pair]])
        return any(all(mark.written in text for mark in pair) for text in texts)

    words = [*(name for name in names if has_words(name.written)), *usual.words]
    return MaskTokens(words, list(filter(is_copied, usual.brackets)))


def _its_own(name: str, outputs: Mapping[str, list[list[int]]]) -> list[int]:
    """The tokens that are written for the name in every probe, and for no other."""
    of_others = {token for other in outputs if other != name for ids in outputs[other] for token in ids}
    first, *rest = outputs[name]
    return [token for token in dict.fromkeys(first) if token not in of_others and all(token in ids for ids in rest)]

"""Finds the placeholders that a translation must keep exactly, and chooses mask tokens for them.

A placeholder, or protected span, is a format specifier, a tag, an address or a piece of code. The model is shown a mask
token in its place: short text such as XY, which it is likely to copy. `masking.py` does the replacing.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import regex

from transformer.errors import TransformerError
from transformer.text.languages import LETTER
from transformer.text.normalize import has_words

if TYPE_CHECKING:
    from transformer.tokenizers.base import Tokenizer

# A "word" acts as a word of the sentence, like %s. "opens" and "closes" are paired tags. A "break", like <br>,
# separates texts that are translated apart, and so does the "gap" between two sentences. A "mark" is anything else,
# such as an HTML entity.
Kind = Literal["word", "opens", "closes", "break", "gap", "mark"]
BLANK = "\ufffc"  # It overwrites a span, so that nothing else is found inside it.

_URL_CHARACTER = r"""[^\s<>"`\\()“”‘’«»\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]"""
_FORMAT = (
    r"(?:#@\w++@|[-+#0']*+(?:\*|\d++)?(?:\.(?:\*|\d++|(?=f)))?(?:\[\d++\])?"  # Apple has %#@name@, and Go %[1]d.
    r"(?:(?:hh|ll|[hlLqjzt])(?=[diouxXfeg]))?[A-Za-z@])"
)
# After a number, % means per cent, unless that number ends a placeholder, as in %1%2.
_AFTER_NUMBER = r"(?<![%\d])\d+%"
_MAIL_CHARACTER = rf"(?:{LETTER}|[._+-])"
# A failing match must stop early, or a line full of opening marks takes quadratic time. So the depth of braces is
# limited, and the search for a closing mark stops at the next opening one.
MAX_BRACE_DEPTH = 16
_BRACES = r"\{(?:[^{}]++|" * (MAX_BRACE_DEPTH - 1) + r"\{[^{}]*+\}" + r")*+\}" * (MAX_BRACE_DEPTH - 1)
_NOT_TO_TRANSLATE = r"""[^<>]*?\s(?:translate=["']?no\b|class=["']?[\w -]*?\bnotranslate\b)"""
# At each position, the first pattern that matches wins.
_PATTERNS = {
    # Backticks also serve as apostrophes and opening quotes, as in: don`t move `a' to `b'.
    "code": r"(?<!`)(?!(?<=[A-Za-z])`[a-z]{1,2}\b[^`]|`++[^`']*+'(?!\w)[^`]*\s`++[^\s`])"
    r"(?:``(?!`)(?:[^`]++|`(?!`))++``|(?P<ticks>`++)[^`]++(?P=ticks))",
    "verbatim": rf"(?i:<(?P<element>code|kbd|samp|pre|script|style|[a-z]\w*+(?={_NOT_TO_TRANSLATE}))(?=[\s>])"
    r"(?:(?!<(?P=element)\b).)*?</(?P=element)>)",
    # The last alternative is a subtitle's timestamp.
    "comment": r"<!--(?:(?!<!--).)*?-->|<!(?i:doctype)[^<>]*+>|<\d++:[\d:.]++>",
    "template": r"<%(?:(?!<%).)*?%>|<\?(?:(?!<\?).)*?\?>|\$t?\([\w.:]++\)|\$[A-Za-z_][A-Za-z_\d]*+\$?",
    "tag": r"""</?(?P<name>[A-Za-z][\w:.-]*+|\d++)(?:\s(?:"[^"]*+"|'[^']*+'|[^<>"'])*+)?/?>""",
    "braces": rf"[$#%]?{_BRACES}",
    "link": r"<(?:[a-z]++://[^\s<>]++|[^\s<>@]++@[^\s<>]++)>",
    "url": r"(?<![A-Za-z])(?:[A-Za-z][A-Za-z\d+]{0,15}+://|www\.|mailto:)"
    rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\))+(?<![.,;:!?'\]])",
    "mail": rf"(?<!{_MAIL_CHARACTER}){_MAIL_CHARACTER}++@(?:{LETTER}|-)++(?:\.(?:{LETTER}|-)++)++",
    "path": r"(?<![A-Za-z])[A-Za-z]:\\[^\s\"<>\u3000-\u303f\uff00-\uffef]*(?<![.,;:!?)])",
    "numbered": rf"%(?:\([\w.]++\)|<\w++>|\d++\$|(?=\[)){_FORMAT}|%[A-Za-z_]{{3,}}+%|%%|%\d++![\w.#-]++!",
    "printf": rf"%(?:(?<!{_AFTER_NUMBER}){_FORMAT}|[sd]\b)",  # This doesn't match in "50%off".
    "argument": rf"%(?<!{_AFTER_NUMBER})\d++",
    "entity": r"&(?:[A-Za-z][A-Za-z\d]*+|#\d++|#[xX][\da-fA-F]++);",
    "line_break": r"\\[nrt]",
    "escape": r"\\(?:033|e|x1[bB])\[[\d;]*+m"  # This is an ANSI colour code.
    r"""|\\(?:u[\da-fA-F]{4}|U[\da-fA-F]{8}|x[\da-fA-F]{2}|[0-3][0-7]{2}|[\\"'0])""",
}
_MAY_HAVE_PLACEHOLDER = regex.compile(r"[`<${%@&\\]|://|www\.")  # This cheap test rules out most lines.
_UNNUMBERED_BRACES = regex.compile(r"\{(?:[:!][^{}]*)?\}")
_CHOICE = regex.compile(r"[$#%]?\{\s*[\w.]+\s*,\s*(?P<type>plural|select|selectordinal|choice)\s*,")
_WIKI_CHOICE = regex.compile(r"\{\{(?i:plural|gender):[^{}|]*\|")  # This is MediaWiki's syntax.
_BRACE = regex.compile(r"[{}]")
_BLOCK_TAGS = regex.compile(
    r"br|hr|p|div|li|[ou]l|d[ldt]|h[1-6]|t[dhr]|table|thead|tbody|caption|blockquote|section|article|header|footer"
    r"|html|head|body|title|option",
    regex.IGNORECASE,
)

# No mask token occurs inside another, or across two in a row. Digits are avoided because tokenizers merge them with the
# punctuation that follows.
MASK_WORDS = [first + second for first in "XQJVKGFB" for second in "YZWHDNTPRLMC"]
MASK_BRACKETS = ["[]", "()"]
# `probe_mask_tokens` tries each of these names in each of the templates.
PROBE_NAMES = ["Tom", "Mary", "John", "Peter", "Anna", "Maria", "汤姆", "玛丽", "约翰"]
PROBE_TEMPLATES = ["{}", "{}.", "{}?", "{}!"]


class Placeholder(NamedTuple):
    start: int
    end: int
    text: str
    kind: Kind = "word"
    in_order: bool = False  # Such placeholders, like %s, must keep their order relative to each other.
    name: str = ""  # Only tags have a name.


def compile_patterns(patterns: Sequence[str]) -> list[regex.Pattern[str]]:
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(regex.compile(pattern))
        except regex.error as error:
            raise TransformerError(f"--protect-pattern {pattern!r} is no regular expression: {error}.") from error
    return compiled


def find_placeholders(text: str, patterns: Sequence[regex.Pattern[str]] = ()) -> list[Placeholder]:
    """Return the built-in placeholders and the matches of `patterns`, in text order. Overlapping ones are merged."""
    spans = (
        [_classify(match) for match in _placeholder_pattern().finditer(text)]
        if _MAY_HAVE_PLACEHOLDER.search(text)
        else []
    )
    custom = [_as_word(match) for pattern in patterns for match in pattern.finditer(text) if match[0]]
    merged: list[Placeholder] = []
    for span in sorted(spans + custom, key=lambda span: (span.start, -span.end)):
        if not merged or span.start >= merged[-1].end:
            merged.append(span)
        elif span.end > merged[-1].end:
            start, in_order = merged[-1].start, merged[-1].in_order or span.in_order
            merged[-1] = Placeholder(start, span.end, text[start : span.end], in_order=in_order)
    return merged


def count_placeholders(text: str, patterns: Sequence[regex.Pattern[str]] = ()) -> Counter[str]:
    return Counter(span.text for span in find_placeholders(text, patterns))


def loses_placeholder(source: str, output: str) -> bool:
    return any(output.count(span) != source.count(span) for span in count_placeholders(source))


def blank_out(text: str, spans: Iterable[Placeholder], blank: str = BLANK) -> str:
    """Overwrite the spans. Offsets stay the same."""
    parts, end = [], 0
    for span in sorted(spans):
        parts += [text[end : span.start], blank * (span.end - span.start)]
        end = span.end
    return "".join(parts) + text[end:]


def has_choice(placeholder: str) -> bool:
    """Whether the placeholder chooses among messages of its own, as ICU's `plural` and `select` do."""
    return bool(_CHOICE.match(placeholder) or _WIKI_CHOICE.match(placeholder))


def split_choice(placeholder: str) -> list[str]:
    """Split a choice into its syntax and its messages, which alternate. Java's `choice` gives nothing."""
    if start := _WIKI_CHOICE.match(placeholder):  # The bars between its messages are breaks in any text.
        return [start[0], placeholder[start.end() : -2], placeholder[-2:]]
    cuts, depth = [0], 0
    for brace in _BRACE.finditer(placeholder):
        depth += 1 if brace[0] == "{" else -1
        if (brace[0], depth) in (("{", 2), ("}", 1)):
            cuts.append(brace.end() if depth == 2 else brace.start())
    parts = [placeholder[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    return parts if len(parts) > 1 and _CHOICE.match(placeholder)["type"] != "choice" else []


@functools.cache
def _placeholder_pattern() -> regex.Pattern[str]:
    """This is compiled on first use, because it takes 20 ms and most inputs have no placeholders."""
    return regex.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items()), regex.DOTALL)


def _as_word(match: regex.Match[str]) -> Placeholder:
    return Placeholder(match.start(), match.end(), match[0])


def _classify(match: regex.Match[str]) -> Placeholder:
    span = _as_word(match)
    if match["tag"]:
        if _BLOCK_TAGS.fullmatch(match["name"]):
            return span._replace(kind="break")
        kind: Kind = "closes" if span.text[1] == "/" else "word" if span.text[-2] == "/" else "opens"
        return span._replace(kind=kind, name=match["name"].lower().partition(".")[0])  # Subtitles have <c.red>.
    if match["line_break"] or span.text.startswith("{%"):
        return span._replace(kind="break")
    if match["entity"] or match["escape"] or match["comment"]:
        return span._replace(kind="mark")
    return span._replace(in_order=bool(match["printf"] or _UNNUMBERED_BRACES.fullmatch(span.text)))


class MaskToken(NamedTuple):
    """The text that the model is shown in place of a placeholder, and the text that it writes for that."""

    shown: str
    written: str


NO_MASK_TOKEN = MaskToken("", "")


class MaskTokens(NamedTuple):
    """The mask tokens that one model can use, best first."""

    words: Sequence[MaskToken]
    # These mask pairs of tags. Without any, the tags' positions are guessed.
    brackets: Sequence[tuple[MaskToken, MaskToken]]

    def unused_in(self, text: str) -> "MaskTokens":
        def are_unused(*mask_tokens: MaskToken) -> bool:
            return not any(variant in text for mask_token in mask_tokens for variant in mask_token)

        return MaskTokens(list(filter(are_unused, self.words)), [pair for pair in self.brackets if are_unused(*pair)])


def default_mask_tokens(can_write: Callable[[str], bool]) -> MaskTokens:
    """Return mask tokens that a published model will copy, since it has seen enough varied text."""
    words = [MaskToken(word, word) for word in MASK_WORDS if can_write(word)]
    pairs = (pair for pair in MASK_BRACKETS if all(map(can_write, pair)))
    return MaskTokens(words, [(MaskToken(pair[0], pair[0]), MaskToken(pair[1], pair[1])) for pair in pairs])


def probe_mask_tokens(
    tokenizer: "Tokenizer", defaults: MaskTokens, translate: Callable[[list[str]], list[list[int]]]
) -> MaskTokens:
    """Find mask tokens for a model trained on a small corpus, by translating a few probes.

    Such a model may copy nothing, but still translate a familiar name in the same way every time.
    """
    known_names = [
        name for name, ids in zip(PROBE_NAMES, tokenizer.encode_source(PROBE_NAMES), strict=True) if len(ids) == 2
    ]
    plain = [*known_names, MASK_WORDS[0]]
    bracketed = {pair: pair[0].shown + plain[0] + pair[1].shown for pair in defaults.brackets}
    shown = [*plain, *bracketed.values()]
    outputs = iter(translate([probe.format(each) for each in shown for probe in PROBE_TEMPLATES]))
    by_shown = {each: [next(outputs) for _ in PROBE_TEMPLATES] for each in shown}
    by_name = {name: by_shown[name] for name in plain}
    names = [MaskToken(name, tokenizer.decode(_ids_unique_to(name, by_name)).strip()) for name in known_names]

    def is_copied(pair: tuple[MaskToken, MaskToken]) -> bool:
        texts = map(tokenizer.decode, by_shown[bracketed[pair]])
        return any(all(mark.written in text for mark in pair) for text in texts)

    words = [*(name for name in names if has_words(name.written)), *defaults.words]
    return MaskTokens(words, list(filter(is_copied, defaults.brackets)))


def _ids_unique_to(name: str, outputs: Mapping[str, list[list[int]]]) -> list[int]:
    """Return the ids that the model writes for this name in every probe, and never for another name."""
    other_ids = {token for other in outputs if other != name for ids in outputs[other] for token in ids}
    first, *rest = outputs[name]
    return [token for token in dict.fromkeys(first) if token not in other_ids and all(token in ids for ids in rest)]

"""Hides Markdown's inline syntax from the model, and puts it back into the translation.

Code, addresses and the marks of links and emphasis become numbered tags, which decoding keeps like any others.
markdown-it finds them, but gives no offsets, so its rules are wrapped to record those.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from markdown_it import MarkdownIt, rules_inline
from markdown_it.token import Token

from transformer.formats.wrapping import share_out
from transformer.text.languages import join_sentences

OPAQUE_RULES = {"backticks": rules_inline.backtick, "autolink": rules_inline.autolink, "escape": rules_inline.escape}
LINK_RULES = {"link": rules_inline.link, "image": rules_inline.image}
DELIMITER_RULES = {"emphasis": rules_inline.emphasis.tokenize, "strikethrough": rules_inline.strikethrough.tokenize}
EMPHASIS_TOKENS = ("em_", "strong_", "s_")
# CommonMark takes these for text: footnotes, wiki links, formulas, bare addresses, paths and the names of files.
NOT_PROSE = re.compile(
    r"\[\^[^\]\s]{1,99}\]|\[\[[^\]]{1,199}\]\]|(?<![\w$])\$\$?[^\s\d$][^$]{0,999}(?<!\s)\$\$?(?!\w)|(?<!\w):[a-z_+-]{2,40}:"
    r"|(?<![\w./~-])(?:(?:https?://|www\.)[!#-;=?-~]+|(?:~|\.\.?)?/[\w.-]+[\w./-]*"
    r"|[\w./-]*(?:\w\w\.[a-z][a-z\d]{0,4}|/[\w.-]+/[\w./-]*))(?![\w/])(?<![.,;:!?)*_])",
    re.ASCII,
)
HTML = r"</?[A-Za-z][^<>]*>|<!--.*?-->"
TAG, OPENING_TAG = re.compile(r"(</?md\d+/?>)"), re.compile(r"<(md\d+)>")
# A line must not begin with anything that could begin a block, such as a dash or a number.
CUT = re.compile(r"(?<=[^\s\\]) +(?=[^\W\d_]|\0)|[，、。？！；](?=[^\W\d_])")
SPECIAL = re.compile(rf"({HTML}|&#?\w+;)|[\\`*\[\]<~]|(?<![^\W_])_|_(?![^\W_])")


class Mark(NamedTuple):
    start: int
    end: int
    tag: str  # It is "<md{}>" or "</md{}>" for one of a pair, and otherwise "<md{}/>".
    is_emphasis: bool = False
    suffix: str = ""  # A link such as [name] is found by its text, so once that is translated it needs its name too.


@functools.cache
def parser() -> MarkdownIt:
    markdown = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    for name, rule in (OPAQUE_RULES | LINK_RULES | DELIMITER_RULES).items():
        markdown.inline.ruler.at(name, functools.partial(_recording, name, rule))
    return markdown


def _recording(name: str, rule: Callable[[Any, bool], bool], state: Any, silent: bool) -> bool:
    start, first, pending = state.pos, len(state.tokens), bool(state.pending)
    if not rule(state, silent):
        return False
    tokens = [] if silent else state.tokens[first + pending :]
    if name in DELIMITER_RULES:
        for token in tokens:
            token.meta["marks"] = [Mark(start, start := start + len(token.content), "", True)]
    elif tokens and name in OPAQUE_RULES:
        tokens[0].meta["marks"] = [Mark(start, state.pos, "<md{}/>")]
    elif tokens:
        label = start + 1 + (name == "image")
        end = state.md.helpers.parseLinkLabel(state, label - 1, False)
        tail, own_name = state.src[end : state.pos], state.src[label:end]
        suffix = f"][{own_name}]" if tail in ("]", "][]") else ""
        tokens[0].meta["marks"] = [Mark(start, label, "<md{}>"), Mark(end, state.pos, "</md{}>", suffix=suffix)]
    return True


def _tokens(text: str, env: dict[str, Any]) -> list[Token]:
    """Parse without the last step, which joins tokens of text and would drop the recorded offsets of escapes."""
    return parser().inline.parse(text, parser(), env, [])


def _marks(text: str, env: dict[str, Any]) -> list[Mark]:
    marks = []
    for token in _tokens(text, env):
        for mark in token.meta.get("marks", ()):
            if not mark.is_emphasis:
                marks.append(mark)
            elif token.nesting:  # Of the two characters of **, the inner one has the token.
                wider = len(token.markup) - (mark.end - mark.start)
                start, end = mark.start - wider * (token.nesting > 0), mark.end + wider * (token.nesting < 0)
                marks.append(Mark(start, end, "<md{}>" if token.nesting > 0 else "</md{}>", True))
    blanked = list(re.sub(HTML, lambda tag: " " * len(tag[0]), text))
    for mark in marks:
        blanked[mark.start : mark.end] = " " * (mark.end - mark.start)
    others = [Mark(*match.span(), "<md{}/>") for match in NOT_PROSE.finditer("".join(blanked))]
    return sorted(
        marks + [mark for mark in others if list(text[mark.start : mark.end]) == blanked[mark.start : mark.end]]
    )


def _structure(text: str, env: dict[str, Any]) -> Counter[tuple[str, ...]]:
    """Count everything but the text, to check that a translation means the same markup as its source."""
    return Counter(
        (token.type, "" if token.type == "image" else token.content.replace("\n", " "), *map(str, token.attrs.values()))
        for token in _tokens(text, env)
        if token.type not in ("text", "text_special", "softbreak")
    )


class Passage:
    """Some lines of inline Markdown that are translated together. `text` is what the model is given."""

    def __init__(self, lines: Sequence[str], env: dict[str, Any]) -> None:
        self._lines, self._env, self._source = lines, env, "\n".join(lines)
        self._originals: dict[str, str] = {}
        self._emphasis: set[str] = set()
        parts, opened, position = [], [], 0
        for number, mark in enumerate(_marks(self._source, env), 1):
            if mark.tag == "<md{}>":
                opened.append(number)
            tag = mark.tag.format(opened.pop() if mark.tag == "</md{}>" else number)
            self._originals[tag] = (mark.suffix or self._source[mark.start : mark.end]).replace("\n", " ")
            self._emphasis.update([tag] * mark.is_emphasis)
            parts += [self._source[position : mark.start], tag]
            position = mark.end
        self.text = join_sentences(("".join(parts) + self._source[position:]).split("\n"))
        # The model needn't see the marks around the whole text.
        self._before = self._after = ""
        while (match := OPENING_TAG.match(self.text)) and self.text.endswith(closing := f"</{match[1]}>"):
            self.text = self.text[match.end() : -len(closing)]
            self._before, self._after = self._before + match[0], closing + self._after

    @property
    def has_prose(self) -> bool:
        return any(map(str.isalpha, re.sub(rf"{HTML}|&\w+;", "", self.text)))

    def restore(self, translation: str) -> list[str] | None:
        """Return at most as many lines as the source had, or None if they can't have the source's code and links."""
        tagged = self._before + re.sub(r"\s*[\r\n]\s*", " ", translation.strip()) + self._after
        if not translation.strip() or Counter(TAG.findall(tagged)) != Counter(self._originals.keys()):
            return None
        # Emphasis is not recognised with a space on its inner side.
        tagged = re.sub(r"((?:<md\d+>)+)( +)", r"\2\1", re.sub(r"( +)((?:</md\d+>)+)", r"\2\1", tagged)).strip()
        # The model may have written characters that are markup. And emphasis can't begin or end everywhere, for
        # example between a letter and a bracket, so as a last resort it is left out.
        escaped = SPECIAL.sub(lambda match: match[1] or "\\" + match[0], tagged)
        plain = self._originals | dict.fromkeys(self._emphasis, "")
        expected = _structure(self._source, self._env)
        unemphasized = Counter(
            {key: count for key, count in expected.items() if not key[0].startswith(EMPHASIS_TOKENS)}
        )
        attempts = (
            (tagged, self._originals, expected),
            (escaped, self._originals, expected),
            (escaped, plain, unemphasized),
        )
        for text, originals, structure in attempts:
            wrapped = share_out(text, list(map(len, self._lines)), rf" *(?!{TAG.pattern})(?:{HTML})|{TAG.pattern}", CUT)
            lines = ["".join(originals.get(part, part) for part in TAG.split(line)) for line in wrapped]
            if _structure("\n".join(lines), self._env) == structure:
                return lines
        return None

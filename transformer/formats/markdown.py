"""Markdown: CommonMark with GitHub's tables.

Writing back replaces the prose of paragraphs, headings and table cells where it stands. markdown-it finds the blocks,
but doesn't write the file, so code, link definitions and every other line stay exactly as they are.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from transformer.errors import TransformerError
from transformer.formats.base import Edit, Entry, Format, entries_from_edits
from transformer.formats.lines import BOM, check_text, cr_only_error

if TYPE_CHECKING:
    from transformer.formats.markdown_inline import Passage

MAX_CHARACTERS, MAX_TOKENS = 4_000_000, 500_000
FRONT_MATTER = re.compile(
    rf"{BOM}?(---|\+\+\+)[ \t]*\r?\n(?=[\w#\[\"'-])(?:.*\n)*?(?:\1|\.\.\.)[ \t]*\r?$", re.MULTILINE
)
FRONT_MATTER_PROSE = re.compile(
    r"""^(?:title|subtitle|description|summary)(?::| *=) +("(?:[^"\\\n]|\\["\\])*"|'(?:[^'\n]|'')*'|\w[^#\r\n]*?)"""
    r"[ \t]*\r?$(?!\n[ \t])",
    re.MULTILINE,
)
# Sites add these to Markdown: the fences of admonitions and tabs, GitHub's alerts, attributes and templates' commands.
DIRECTIVE = re.compile(r""":::|!!! |\?\?\?\+? |=== "|\[!\w+\]$|\{[:%].*\}$|\{\{[<%].*\}\}$|\[TOC\]$|--8<--""")
LINE_PREFIX = re.compile(r"\[[ xX]\] +|\[\^[^\]]+\]: *|: +")  # These begin a task, a footnote and a definition.
HEADING_ID = re.compile(r" *\{[:#][^{}]*\}$")
BLOCK_START = re.compile(r"^(\d+)(?=[.)](?: |$))|^(?=#+(?: |$)|[-+*](?: |$)|>|[-=]+$|```|~~~)")
HTML_WITHOUT_PROSE = re.compile(r"<(?:[!?]|(?:pre|script|style|textarea|svg|math)\b)", re.IGNORECASE)

YAML_WORDS = ("yes", "no", "on", "off", "true", "false", "null")

Span = tuple[int, int]


class _Tokens(list[Any]):
    """A few bytes of a table can stand for thousands of empty cells, so the number of tokens needs its own limit."""

    def append(self, token: Any) -> None:
        if len(self) == MAX_TOKENS:
            raise MemoryError
        super().append(token)


class Markdown(Format):
    name, suffixes, depends_on_task = "Markdown", (".md", ".markdown"), True

    def entries(self) -> Iterator[Entry]:
        self._refuse_columns()
        document = self.file.read_text(MAX_CHARACTERS)
        if self.read_options.task in ("summarize", "generate"):  # The whole document is one record.
            text = check_text(document.removeprefix(BOM), self.file.name)
            return iter([Entry(1, document, [text], lambda outputs, _: outputs[0].rstrip("\n") + "\n")])
        if re.search(r"\r(?!\n)", document) and "\n" not in document.rstrip():
            raise cr_only_error(self.file.name)
        return entries_from_edits(document, self._edits(document))

    def options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        if self.read_options.task in ("summarize", "generate"):
            return overrides
        if overrides.get("protect") is False:
            raise TransformerError(
                "--no-protect would lose Markdown's code and links. --no-keep-format reads it as lines."
            )
        return overrides | {"protect": True}

    def _edits(self, document: str) -> Iterator[Edit]:
        from transformer.formats.markdown_inline import Passage, parser  # markdown-it is slow to import.

        front_matter = FRONT_MATTER.match(document)
        body = front_matter.end() if front_matter else int(document.startswith(BOM))
        for match in FRONT_MATTER_PROSE.finditer(document, 0, body):
            yield Edit(*match.span(1), [_unquote(match[1])], functools.partial(_write_scalar, match[1]))
        starts = [body, *(body + match.end() for match in re.finditer("\n", document[body:])), len(document) + 1]
        tokens, env = _Tokens(), dict[str, Any]()
        try:
            parser().block.parse(document[body:].replace("\r\n", "\n"), parser(), env, tokens)
        except MemoryError as error:
            raise TransformerError(
                f"{self.file.name}: has too many blocks and cells to hold in memory. Split it."
            ) from error
        position = body
        for parent, token in itertools.pairwise([*tokens[:1], *tokens]):
            if token.type not in ("inline", "html_block") or not token.content:
                continue
            kind = "html" if token.type == "html_block" else parent.tag
            where = f"{self.file.name}, line {document.count(chr(10), 0, body) + token.map[0] + 1}"
            spans = _locate(document, check_text(token.content, where), starts, token.map[0], position, kind)
            position = spans[-1][1]
            for group in _group_lines(document, spans, kind):
                lines = [document[start:end] for start, end in group]
                passage = Passage([line.replace("\\|", "|") for line in lines] if kind in ("th", "td") else lines, env)
                if passage.has_prose:
                    gaps = [document[end:start] for (_, end), (start, _) in itertools.pairwise(group)]
                    write = functools.partial(_write_passage, passage, document[group[0][0] : group[-1][1]], gaps, kind)
                    yield Edit(group[0][0], group[-1][1], [passage.text], write)


def _locate(
    document: str, content: str, starts: Sequence[int], first_line: int, position: int, kind: str
) -> list[Span]:
    """Find each line of a block's content, which lacks the markers of the lists and quotes around it."""
    spans = []
    for number, line in enumerate(content.rstrip("\n").split("\n"), first_line):
        text = (line.replace("|", "\\|") if kind in ("th", "td") else line).strip()
        start, end = max(starts[number], position), starts[number + 1]
        # A cell comes after the cell before it. Anything else ends its line, and may repeat the markers before it.
        found = document.index(text, start, end) if kind in ("th", "td") else document.rindex(text, start, end)
        spans.append((found, found + len(text)))
    return spans


def _group_lines(document: str, spans: list[Span], kind: str) -> Iterator[list[Span]]:
    """Yield the runs of lines that are prose. A hard line break ends a run, and so does each line of HTML."""
    whole = document[spans[0][0] : spans[-1][1]]
    if (
        HTML_WITHOUT_PROSE.search(whole)
        if kind == "html"
        else whole.startswith(("$$", "\\[", "\\begin{")) and whole.endswith(("$$", "\\]", "}"))
    ):
        return
    group: list[Span] = []
    in_tag = False
    for start, end in spans:
        line = document[start:end]
        was_in_tag, in_tag = (
            in_tag,
            kind == "html" and (line.rfind("<") > line.rfind(">") or (in_tag and ">" not in line)),
        )
        is_prose = not (was_in_tag or in_tag or DIRECTIVE.match(line))
        prefix = LINE_PREFIX.match(line)
        if group and (prefix or not is_prose):
            yield group
            group = []
        if not is_prose:
            continue
        has_backslash = kind == "p" and end < spans[-1][1] and (len(line) - len(line.rstrip("\\"))) % 2 == 1
        suffix = HEADING_ID.search(line) if kind.startswith("h") and kind != "html" else None
        group.append(
            (start + (prefix.end() if prefix else 0), start + suffix.start() if suffix else end - has_backslash)
        )
        if kind == "html" or has_backslash or document.startswith("  ", end) or end == spans[-1][1]:
            yield group
            group = []


def _write_passage(
    passage: "Passage", original: str, gaps: list[str], kind: str, translations: list[str], flags: list[str]
) -> str:
    """`gaps` holds each line break of the source, with the markers that begin the next line."""
    lines = passage.restore(translations[0])
    if lines is None:
        flags += ["lost_span"] * ("lost_span" not in flags)
        return original
    if kind in ("th", "td"):
        return lines[0].replace("|", "\\|")
    if kind == "p":
        lines[0] = BLOCK_START.sub(lambda match: match[0] + "\\", lines[0], count=1)
    return "".join(gap + line for gap, line in zip(["", *gaps], lines, strict=False))


def _unquote(scalar: str) -> str:
    if scalar.startswith('"'):
        return json.loads(scalar, strict=False)
    return scalar[1:-1].replace("''", "'") if scalar.startswith("'") else scalar


def _write_scalar(original: str, translations: list[str], _: list[str]) -> str:
    """A JSON string is valid in both YAML and TOML."""
    text = translations[0].strip() or _unquote(original)
    is_plain = original[0] not in "\"'" and re.fullmatch(r"[^\W\d][^:#\n]*", text) and text.lower() not in YAML_WORDS
    return text if is_plain else json.dumps(text, ensure_ascii=False)

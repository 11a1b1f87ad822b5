"""Normalises a source's typography to match the corpus that the model was trained on.

Our BPE tokenizer is lossless, so to the model a curly apostrophe is unrelated to a straight one. Training counts which
variant of each mark (punctuation or white space) the corpus uses, and `Normalizer` rewrites input to that variant.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from transformer.text.languages import HAN_OR_KANA

# Each string lists the variants of one mark, with the ASCII one first.
APOSTROPHES, QUOTES, HYPHENS = "'’‘ʼ‛′´", '"“”„‟″', "-‐‑−"
CURLY_QUOTES = "’‘“”„"
FULL_WIDTH = {chr(code): chr(code + 0xFEE0) for code in range(0x21, 0x7F)} | {".": "。"}
CHINESE_PUNCTUATION = ",.?!:;"
# These have meanings of their own, so they are replaced only if the corpus never has them.
ASCII_FALLBACKS = {"…": "...", "–": "-", "—": "-", "―": "-", "．": ".", "․": "."} | dict.fromkeys("«»‹›", '"')
SPACES = " \u00a0\u202f\u2009\u3000"
LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
INVISIBLE_CHARACTERS = "".join(
    map(
        chr,
        itertools.chain(
            (*range(0x09), *range(0x0E, 0x1C), *range(0x7F, 0x85), *range(0x86, 0xA0)),  # Controls that aren't spaces.
            (0xAD, 0x34F, 0x61C, 0x115F, 0x1160, 0x180E, 0x2800, 0x3164, 0xFEFF, 0xFFA0),
            (*range(0x200B, 0x2010), *range(0x202A, 0x202F), *range(0x2060, 0x2070)),
            (*range(0xFE00, 0xFE10), *range(0xE0000, 0xE0080)),  # Variation selectors and tags.
        ),
    )
)
MARKS = frozenset(APOSTROPHES + QUOTES + HYPHENS + INVISIBLE_CHARACTERS + SPACES + "\t\n")
MARKS |= {*FULL_WIDTH, *FULL_WIDTH.values(), *ASCII_FALLBACKS}
# French puts a special space next to these marks.
_SPACED_MARK = re.compile(f"[{SPACES}][?!:;»%]|«[{SPACES}]")
# A mark in more than this share of the sources is part of their language, as zero-width joiners are in Persian.
COMMON_SHARE = 0.05


@dataclass(frozen=True)
class CorpusStatistics:
    """The number of training sources, how many of them have no letters, and how many contain each mark."""

    sources: int = 0
    wordless: int = 0
    marks: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "CorpusStatistics") -> "CorpusStatistics":
        marks = Counter(self.marks) + Counter(other.marks)
        return CorpusStatistics(
            self.sources + other.sources, self.wordless + other.wordless, dict(sorted(marks.items()))
        )

    def is_common(self, count: int) -> bool:
        return count > COMMON_SHARE * self.sources


def has_words(text: str) -> bool:
    return any(map(str.isalpha, text))


def corpus_statistics(sources: Iterable[str]) -> CorpusStatistics:
    marks: Counter[str] = Counter()
    count = wordless = 0
    for source in map(str.strip, sources):
        count, wordless = count + 1, wordless + (not has_words(source))
        marks.update(MARKS.intersection(source).union(_SPACED_MARK.findall(source)))
        marks["  "] += "  " in source
        if not source.isascii():
            marks.update(form for form in ("NFC", "NFD") if unicodedata.is_normalized(form, source))  # type: ignore[arg-type]
    return CorpusStatistics(count, wordless, dict(sorted((+marks).items())))


class Normalizer:
    """Rewrites each mark in a source to the variant that is most common in the corpus."""

    def __init__(self, corpus_stats: CorpusStatistics) -> None:
        counts = Counter(corpus_stats.marks)
        replacements = _choose_replacements(counts)
        replacements |= {mark: "" for mark in INVISIBLE_CHARACTERS if not corpus_stats.is_common(counts[mark])}
        # If the corpus uses curly quotes, straight ones become opening and closing quotes alternately.
        self._quotes = "" if replacements.get('"', '"') == '"' else "„“" if counts["„"] > counts["”"] else "“”"
        if self._quotes:
            replacements = {mark: '"' if new in QUOTES and new else new for mark, new in replacements.items()}
        self._replacements = str.maketrans(replacements)
        widened = "".join(mark for mark in CHINESE_PUNCTUATION if counts[FULL_WIDTH[mark]] > counts[mark])
        # Punctuation becomes full-width only after Chinese, so that 3,000 and 12:30 stay as they are.
        self._narrow_punctuation = re.compile(f"(?<=[{HAN_OR_KANA}])([{widened}])(?!\\.) ?") if widened else None
        self._decomposes = counts["NFD"] > counts["NFC"]
        self._space = max(SPACES, key=counts.__getitem__)
        self._spaced_marks = {
            pattern.format(self._space): best
            for pattern in (*(f"{{}}{mark}" for mark in "?!:;»%"), "«{}")
            if counts[best := max(map(pattern.format, SPACES), key=counts.__getitem__)]
        }
        kept_spaces = "".join(mark for mark in "\t\n" if corpus_stats.is_common(counts[mark]))
        self._spaces = re.compile(f"[^\\S{kept_spaces}]" + ("" if corpus_stats.is_common(counts["  "]) else "+"))

    def __call__(self, source: str) -> str:
        source = unicodedata.normalize("NFD" if self._decomposes else "NFC", source.translate(self._replacements))
        source = self._spaces.sub(self._space, source).strip()
        for old, new in self._spaced_marks.items():
            source = source.replace(old, new)
        if self._quotes:
            only_closes = source.count('"') == 1 and re.search('[.!?,。！？，]"', source)
            quotes = itertools.cycle(self._quotes[::-1] if only_closes else self._quotes)
            source = re.sub('"', lambda _: next(quotes), source)
        if self._narrow_punctuation:
            source = self._narrow_punctuation.sub(lambda mark: FULL_WIDTH[mark[1]], source)
        return source


def _choose_replacements(counts: Counter[str]) -> dict[str, str]:
    """Map each variant that should be replaced to its replacement. `counts` has the corpus's count of each mark."""
    replacements = {ligature: unicodedata.normalize("NFKC", ligature) for ligature in LIGATURES}
    for variants in (APOSTROPHES, QUOTES, HYPHENS):
        best = max(variants, key=counts.__getitem__)
        # A corpus with curly marks needs both the opening and the closing ones.
        kept = [
            mark
            for mark in variants
            if counts[mark] and (counts[mark] == counts[best] or {mark, best} <= set(CURLY_QUOTES))
        ]
        replacements |= {mark: best for mark in variants if mark not in kept}
    plain = {wide: narrow for narrow, wide in FULL_WIDTH.items() if counts[wide] < counts[narrow] or not counts[wide]}
    plain |= {mark: fallback for mark, fallback in ASCII_FALLBACKS.items() if not counts[mark]}
    return replacements | {mark: replacements.get(new, new) for mark, new in plain.items()}

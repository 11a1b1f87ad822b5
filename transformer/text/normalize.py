"""Spells a source as a run of our own knows best. To its lossless tokenizer, each variant would be other text."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from transformer.text.languages import HAN_OR_KANA

# Each begins with its plain form.
APOSTROPHES, QUOTES, HYPHENS = "'’‘ʼ‛′´", '"“”„‟″', "-‐‑−"
DIRECTED = "’‘“”„"
WIDE = {chr(code): chr(code + 0xFEE0) for code in range(0x21, 0x7F)} | {".": "。"}
CHINESE_PUNCTUATION = ",.?!:;"
# These mean something of their own, so they give way only where the run hasn't seen them.
STAND_INS = {"…": "...", "–": "-", "—": "-", "―": "-", "．": ".", "․": "."} | dict.fromkeys("«»‹›", '"')
SPACES = " \u00a0\u202f\u2009\u3000"
LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
INVISIBLE = "".join(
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
MARKS = frozenset("".join([APOSTROPHES, QUOTES, HYPHENS, *WIDE, *WIDE.values(), *STAND_INS, INVISIBLE, SPACES, "\t\n"]))
# French has a space of its own beside these marks.
_SPACED_MARK = re.compile(f"[{SPACES}][?!:;»%]|«[{SPACES}]")
# In this share of a run's sources, a mark is part of their language, as the joiners are in Persian.
COMMON = 0.05


@dataclass(frozen=True)
class CorpusStatistics:
    """How a run's sources are written: in how many of them each mark is found."""

    sources: int = 0
    wordless: int = 0
    marks: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "CorpusStatistics") -> "CorpusStatistics":
        marks = Counter(self.marks) + Counter(other.marks)
        return CorpusStatistics(
            self.sources + other.sources, self.wordless + other.wordless, dict(sorted(marks.items()))
        )

    def is_common(self, count: int) -> bool:
        return count > COMMON * self.sources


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
    def __init__(self, corpus_stats: CorpusStatistics) -> None:
        seen = Counter(corpus_stats.marks)
        forms = _best_forms(seen) | {mark: "" for mark in INVISIBLE if not corpus_stats.is_common(seen[mark])}
        # A straight quotation mark opens and closes by turns.
        self._quotes = "" if forms.get('"', '"') == '"' else "„“" if seen["„"] > seen["”"] else "“”"
        if self._quotes:
            forms = {mark: '"' if form in QUOTES and form else form for mark, form in forms.items()}
        self._forms = str.maketrans(forms)
        widened = "".join(mark for mark in CHINESE_PUNCTUATION if seen[WIDE[mark]] > seen[mark])
        # Only after Chinese, so that 3,000 and 12:30 stay as they are.
        self._narrow = re.compile(f"(?<=[{HAN_OR_KANA}])([{widened}])(?!\\.) ?") if widened else None
        self._decomposes = seen["NFD"] > seen["NFC"]
        self._space = max(SPACES, key=seen.__getitem__)
        self._spaced_marks = {
            pattern.format(self._space): best
            for pattern in (*(f"{{}}{mark}" for mark in "?!:;»%"), "«{}")
            if seen[best := max(map(pattern.format, SPACES), key=seen.__getitem__)]
        }
        kept = "".join(mark for mark in "\t\n" if corpus_stats.is_common(seen[mark]))
        self._spaces = re.compile(f"[^\\S{kept}]" + ("" if corpus_stats.is_common(seen["  "]) else "+"))

    def __call__(self, source: str) -> str:
        source = unicodedata.normalize("NFD" if self._decomposes else "NFC", source.translate(self._forms))
        source = self._spaces.sub(self._space, source).strip()
        for usual, best in self._spaced_marks.items():
            source = source.replace(usual, best)
        if self._quotes:
            only_closes = source.count('"') == 1 and re.search('[.!?,。！？，]"', source)
            turns = itertools.cycle(self._quotes[::-1] if only_closes else self._quotes)
            source = re.sub('"', lambda _: next(turns), source)
        return self._narrow.sub(lambda mark: WIDE[mark[1]], source) if self._narrow else source


def _best_forms(seen: Counter[str]) -> dict[str, str]:
    forms = {ligature: unicodedata.normalize("NFKC", ligature) for ligature in LIGATURES}
    for variants in (APOSTROPHES, QUOTES, HYPHENS):
        best = max(variants, key=seen.__getitem__)
        # Where the run has curly marks, it knows those that open as well as those that close.
        kept = [mark for mark in variants if seen[mark] and (seen[mark] == seen[best] or {mark, best} <= set(DIRECTED))]
        forms |= {mark: best for mark in variants if mark not in kept}
    plain = {wide: narrow for narrow, wide in WIDE.items() if seen[wide] < seen[narrow] or not seen[wide]}
    plain |= {mark: mask_token for mark, mask_token in STAND_INS.items() if not seen[mark]}
    return forms | {mark: forms.get(form, form) for mark, form in plain.items()}

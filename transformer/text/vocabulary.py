"""Finds the text that a model's vocabulary lacks, so that it can be carried over into the translation."""

import functools
import unicodedata
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import regex

from transformer.text.languages import UNSPACED
from transformer.text.normalize import APOSTROPHES, ASCII_FALLBACKS, HYPHENS, INVISIBLE_CHARACTERS, QUOTES, has_words
from transformer.text.placeholders import BLANK, Kind, Placeholder

if TYPE_CHECKING:
    from transformer.tokenizers.base import Tokenizer

CACHE_SIZE = 1 << 14
# Normalisation changes the meaning of these signs: 10² becomes 102. They are ranges for regular expressions.
FRAGILE_SIGNS = "²³¹¼-¾\u2070-\u209f\u2100-\u218f\u2460-\u24ff\u3200-\u33ff"
# Beside a word, these are only typography. The model is shown the plain form, so that it still translates the word.
PLAIN_FORMS = {variant: variants[0] for variants in (APOSTROPHES + "`‚", QUOTES, HYPHENS) for variant in variants[1:]}
PLAIN_FORMS |= ASCII_FALLBACKS | dict.fromkeys(INVISIBLE_CHARACTERS, "")
TRADEMARKS = "™℠®©"

_CHUNK = regex.compile(rf"[^\s{BLANK}]+")
_UNIT = regex.compile(rf"(?P<word>(?:(?![{UNSPACED}{FRAGILE_SIGNS}])[\p{{L}}\p{{Nd}}]\p{{M}}*+)++)|\X")
_FRAGILE_SIGN = regex.compile(f"[{FRAGILE_SIGNS}]")
_NUMBER_AFTER = regex.compile(r"(?: ?\d++(?:[.,]\d++)*+)?")
_NUMBER_BEFORE = regex.compile(r"(?:\d+(?:[.,]\d+)*)?", regex.REVERSE)
_TOUCHES_A_WORD = regex.compile(rf"(?<=[^\W\d_{UNSPACED}]{{3}})|[^\W\d_{UNSPACED}]{{3}}")


class Vocabulary:
    def __init__(self, tokenizer: "Tokenizer", normalize: Callable[[str], str]) -> None:
        self._tokenizer, self._normalize = tokenizer, normalize
        self.lacks = functools.lru_cache(CACHE_SIZE)(self._lacks)
        self.is_word = functools.lru_cache(CACHE_SIZE)(self._is_word)

    def find_unknown(self, text: str) -> list[Placeholder]:
        """Return the words and signs that the model couldn't read. The text's placeholders must be blanked out."""
        found: list[tuple[int, int]] = []
        for start, end in self._unknown_units(text) if self._lacks(text.replace(BLANK, " ")) else ():
            # A name of several words needs only one mask token.
            gap = text[found[-1][1] : start] if found else None
            if gap == "" or (gap == " " and text[start - 2].isalpha() and text[start].isalpha()):
                start = found.pop()[0]
            found.append((start, end))
        return [Placeholder(start, end, text[start:end], _kind(text, start, end)) for start, end in found]

    def simplify(self, text: str) -> str:
        """Replace the typographic marks that the vocabulary lacks with their plain forms."""
        return text.translate({ord(mark): PLAIN_FORMS[mark] for mark in PLAIN_FORMS.keys() & text if self.lacks(mark)})

    @functools.cached_property
    def reads_entities(self) -> bool:
        """Moses' tokenizer writes every quote as an entity, so a model of such a corpus reads them as plain text."""
        return self.lacks("'") and self.lacks('"') and not self.lacks("&apos;")

    def _unknown_units(self, text: str) -> Iterator[tuple[int, int]]:
        reached = 0
        for chunk in _CHUNK.finditer(text):
            for unit in _UNIT.finditer(text, *chunk.span()) if self.lacks(chunk[0]) else ():
                start, end = unit.span()
                is_alone = not text[start - 1 : start].strip() and not text[end : end + 1].strip()
                shown = unit[0] if is_alone and unit[0] not in INVISIBLE_CHARACTERS else self.simplify(unit[0])
                if start < reached or not self.lacks(shown):
                    continue
                if not unit["word"] and unicodedata.category(unit[0][0]) in ("Sc", "Sm", "No"):
                    # A currency, a comparison or a power stays with its number.
                    start = _NUMBER_BEFORE.match(text, reached, start).start()
                    end = end if _FRAGILE_SIGN.match(unit[0]) else _NUMBER_AFTER.match(text, end).end()
                yield start, (reached := end)

    def _lacks(self, text: str) -> bool:
        (ids,) = self._tokenizer.encode_source([self._normalize(text)])
        signs = set(_FRAGILE_SIGN.findall(text))
        return self._tokenizer.lacks(ids) or bool(signs and signs.difference(self._tokenizer.decode(ids)))

    def _is_word(self, word: str) -> bool:
        """A common word is one token, which serves in place of a dictionary."""
        with_word, without = self._tokenizer.encode_source([word, ""])
        return len(with_word) - len(without) == 1


def _kind(text: str, start: int, end: int) -> Kind:
    """An emoji is no part of its sentence, and a word that it touches is still translated."""
    span = text[start:end]
    if has_words(span) or any(map(str.isdecimal, span)) or span in TRADEMARKS:
        return "word"
    touches_a_word = any(_TOUCHES_A_WORD.match(text, edge) for edge in (start, end))
    return "mark" if touches_a_word or unicodedata.category(span[0]) == "So" else "word"

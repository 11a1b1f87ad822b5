"""Finds a glossary's terms in a source, and checks that an output uses their translations."""

import functools
import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import regex

from transformer.text.languages import LETTER, contains_phrase

# Terms are compared as sequences of units. A unit is a word, or any other single character except white space.
_UNIT = regex.compile(rf"{LETTER}++|\S")
Units = tuple[str, ...]
MIN_STEM_LETTERS = 3  # A shorter word in capitals is likely an acronym, and "its" is no plural.
# Each ending of a plural, with the singular's. English's also serve French, Spanish and Portuguese.
PLURALS = (
    *(("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"), ("children", "child")),
    *(("ices", "ex"), ("ices", "ix"), ("ses", "sis"), ("ria", "rion"), ("feet", "foot"), ("teeth", "tooth")),
    *(("mice", "mouse"), ("people", "person"), ("aux", "al"), ("ux", "u")),
)
GERMANIC_PLURALS = (("s", ""), ("e", ""), ("n", ""), ("en", ""), ("er", ""))
GERMANIC = ("de", "nl", "da", "no", "nb", "sv")
NOT_PLURALS = frozenset(["news", "means", "aids", "does"])


class Term(NamedTuple):
    """A glossary term found at `text[start:end]`."""

    start: int
    end: int
    translation: str
    is_variant: bool = False  # It is in capitals or in the plural, so its translation may be too.

    def is_used_in(self, output: str, sentences: Sequence[str] = ()) -> bool:
        if not self.is_variant:
            return uses_term(output, self.translation, sentences)
        words = (regex.escape(word) for word in self.translation.casefold().split())
        return regex.search(rf"(?<!{LETTER})" + rf"{LETTER}{{0,3}} ".join(words), output.casefold()) is not None


class Glossary:
    """Matching takes a few look-ups for each word of the text, however many entries there are."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.identity = hashlib.sha256(msgspec.json.encode(entries, order="deterministic")).hexdigest()
        self._translations = {
            _normalize_units(_UNIT.findall(term)): translation for term, translation in entries.items()
        }
        self._in_capitals = {tuple(map(str.upper, units)): each for units, each in reversed(self._translations.items())}
        self._lengths: dict[str, set[int]] = defaultdict(set)  # The lengths of the terms, by their first unit.
        for units in self._translations:
            self._lengths[units[0].casefold()].add(len(units))

    def find(self, text: str, language: str = "en") -> list[Term]:
        """Return the terms in text order. Where terms overlap, the longest wins."""
        matches = list(_UNIT.finditer(text))
        units, candidates = _normalize_units([match[0] for match in matches]), []
        singulars = [_singulars(unit, language in GERMANIC) for unit in units]
        for first, unit in enumerate(units):
            lengths = {
                length for form in (unit, *singulars[first]) for length in self._lengths.get(form.casefold(), ())
            }
            for end in (first + length for length in lengths if first + length <= len(units)):
                exact = self._look_up(units[first:end])
                if translation := exact or self._look_up_variant(units[first:end], singulars[first:end]):
                    candidates.append(Term(matches[first].start(), matches[end - 1].end(), translation, not exact))
        covered, terms = bytearray(len(text)), []
        for term in sorted(candidates, key=lambda term: (term.start - term.end, term.start)):
            if not any(covered[term.start : term.end]):
                covered[term.start : term.end] = b"\1" * (term.end - term.start)
                terms.append(term)
        return sorted(terms)

    def _look_up(self, units: Units) -> str | None:
        """An entry's capitals must match, so US doesn't match "us". The text may add title case or a first capital."""
        uncapitalized = (units[0][0].lower() + units[0][1:], *units[1:])
        in_lower_case = tuple(unit.lower() if unit.istitle() else unit for unit in units)
        variants = units, uncapitalized, (units[0], *in_lower_case[1:]), in_lower_case
        return next(filter(None, map(self._translations.get, variants)), None)

    def _look_up_variant(self, units: Units, singulars: Sequence[Units]) -> str | None:
        """Any one word may be in the plural, as in "points of sale"."""
        forms = [(*units[:n], form, *units[n + 1 :]) for n, choices in enumerate(singulars) for form in choices]
        text = "".join(units)
        if text.isupper() and len(text) >= MIN_STEM_LETTERS:
            return next(filter(None, map(self._in_capitals.get, (units, *forms))), None)
        return next(filter(None, map(self._look_up, forms)), None)


@functools.lru_cache(maxsize=1 << 14)
def _singulars(word: str, is_germanic: bool) -> Units:
    """Return the words of which this one may be the plural."""
    stems = (
        word[: -len(plural)] + singular
        for plural, singular in (GERMANIC_PLURALS if is_germanic else PLURALS)
        if word.lower().endswith(plural) and word.lower() not in NOT_PLURALS
    )
    # An acronym's plural keeps its capitals, as in PCs.
    stems = (stem for stem in stems if len(stem) >= MIN_STEM_LETTERS or (stem.isupper() and word[-1] == "s"))
    return tuple(stem.upper() if word.isupper() else stem for stem in stems)


def uses_term(output: str, translation: str, sentences: Sequence[str] = ()) -> bool:
    """Whether the output contains the translation exactly, as whole words.

    It may be capitalised at the start of the output, or at the start of one of the output's `sentences`.
    """
    capitalized = translation[0].upper() + translation[1:]
    starts = (text[: len(capitalized) + 1] for text in (output, *sentences) if text.startswith(capitalized))
    starts_sentence = any(contains_phrase(start, capitalized) for start in starts) and capitalized in output
    return starts_sentence or contains_phrase(output, translation)


def _normalize_units(units: Sequence[str]) -> Units:
    return tuple(unit if unit.isascii() else _normalize(unit) for unit in units)


@functools.lru_cache(maxsize=1 << 14)
def _normalize(unit: str) -> str:
    return unicodedata.normalize("NFKC", unit).replace("’", "'")

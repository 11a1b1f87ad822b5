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


class Term(NamedTuple):
    """A glossary term found at `text[start:end]`."""

    start: int
    end: int
    translation: str


class Glossary:
    """Matching takes a look-up for each word of the text, however many entries there are."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.identity = hashlib.sha256(msgspec.json.encode(entries, order="deterministic")).hexdigest()
        self._translations = {
            _normalize_units(_UNIT.findall(term)): translation for term, translation in entries.items()
        }
        self._lengths: dict[str, set[int]] = defaultdict(set)  # The lengths of the terms, by their first unit.
        for units in self._translations:
            self._lengths[units[0].lower()].add(len(units))

    def find(self, text: str) -> list[Term]:
        """Return the terms in text order. Where terms overlap, the longest wins."""
        matches = list(_UNIT.finditer(text))
        units, candidates = _normalize_units([match[0] for match in matches]), []
        for first, unit in enumerate(units):
            for length in self._lengths.get(unit.lower(), ()):
                if first + length <= len(units) and (translation := self._look_up(units[first : first + length])):
                    candidates.append(Term(matches[first].start(), matches[first + length - 1].end(), translation))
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

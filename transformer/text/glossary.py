"""A glossary's terms: finding them in a source, and their translations in an output."""

import functools
import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import regex

from transformer.text.languages import LETTER, holds_whole

# Terms are compared as runs of units: a word, or else one character. White space only parts them.
_UNIT = regex.compile(rf"{LETTER}++|\S")
Units = tuple[str, ...]


class Term(NamedTuple):
    start: int
    end: int
    translation: str


class Glossary:
    """Matching takes a look-up for each word of the text, however many entries there are."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.identity = hashlib.sha256(msgspec.json.encode(entries, order="deterministic")).hexdigest()
        self._translations = {_units(_UNIT.findall(term)): translation for term, translation in entries.items()}
        self._lengths: dict[str, set[int]] = defaultdict(set)  # Of the terms that begin with each unit.
        for units in self._translations:
            self._lengths[units[0].lower()].add(len(units))

    def find(self, text: str) -> list[Term]:
        """In order. Of terms that overlap, the longest is taken."""
        matches = list(_UNIT.finditer(text))
        units, found = _units([match[0] for match in matches]), []
        for first, unit in enumerate(units):
            for length in self._lengths.get(unit.lower(), ()):
                if first + length <= len(units) and (translation := self._look_up(units[first : first + length])):
                    found.append(Term(matches[first].start(), matches[first + length - 1].end(), translation))
        taken, chosen = bytearray(len(text)), []
        for term in sorted(found, key=lambda term: (term.start - term.end, term.start)):
            if not any(taken[term.start : term.end]):
                taken[term.start : term.end] = b"\1" * (term.end - term.start)
                chosen.append(term)
        return sorted(chosen)

    def _look_up(self, units: Units) -> str | None:
        """An entry's capitals must be there, so that US doesn't match "us". Those of a title or a first word may."""
        as_a_later_word = (units[0][0].lower() + units[0][1:], *units[1:])
        in_lower_case = tuple(unit.lower() if unit.istitle() else unit for unit in units)
        forms = units, as_a_later_word, (units[0], *in_lower_case[1:]), in_lower_case
        return next(filter(None, map(self._translations.get, forms)), None)


def uses_term(output: str, translation: str, sentences: Sequence[str] = ()) -> bool:
    """As written and as whole words. It may gain a capital at the start of the output, or of one of its `sentences`."""
    capitalised = translation[0].upper() + translation[1:]
    starts = (each[: len(capitalised) + 1] for each in (output, *sentences) if each.startswith(capitalised))
    opens = any(holds_whole(start, capitalised) for start in starts) and capitalised in output
    return opens or holds_whole(output, translation)


def _units(spelt: Sequence[str]) -> Units:
    return tuple(unit if unit.isascii() else _plain(unit) for unit in spelt)


@functools.lru_cache(maxsize=1 << 14)
def _plain(unit: str) -> str:
    return unicodedata.normalize("NFKC", unit).replace("’", "'")

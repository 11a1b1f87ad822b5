"""What a sentence's output must hold: the stand-ins of its spans, and the translations of its terms."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from transformer.decoding.search.constraints import MOST_CONSTRAINTS, Constraint
from transformer.decoding.spelling import Speller
from transformer.text.masking import Held, Masked
from transformer.text.restoring import has_stand_ins
from transformer.text.scripts import join_sentences
from transformer.text.terms import uses
from transformer.text.words import is_letter


class Demands(NamedTuple):
    held: tuple[Held, ...]  # Of the whole text, of which the sentence may be a part.
    own: tuple[int, ...]  # Those of them that stand in this sentence.
    terms: tuple[str, ...]

    def faults(self, output: str) -> tuple[bool, int]:
        """Whether the stand-ins are wrong, and how many terms are missing."""
        return not has_stand_ins(self.held, self.own, output), sum(not uses(output, term) for term in self.terms)

    def constraints(self, speller: Speller) -> tuple[Constraint, ...]:
        """As many as the search takes."""
        numbers = {place: number for number, place in enumerate(self.own[:MOST_CONSTRAINTS])}

        def renumbered(places: frozenset[int]) -> frozenset[int]:
            return frozenset(numbers[place] for place in places if place in numbers)

        def of_phrase(phrase: str) -> Constraint:
            return Constraint(speller.spellings(phrase), ends_word=is_letter(phrase[-1]))

        constraints = []
        for place in numbers:
            span = self.held[place]
            toggles = {"opens": [place], "closes": sorted(span.inside)[-1:]}.get(span.kind, [])
            constraints.append(
                of_phrase(span.stand_in.written)._replace(
                    exact=True,
                    after=renumbered(span.after),
                    inside=renumbered(span.inside),
                    toggles=renumbered(frozenset(toggles)),
                )
            )
        constraints += [of_phrase(term) for term in self.terms if speller.can_write(term)]
        return tuple(constraints[:MOST_CONSTRAINTS])


class Plan(NamedTuple):
    """What a line with spans or terms must hold, and how it is put together again."""

    parts: list[str | Masked]
    counts: list[int]  # How many sentences each Masked became.
    demands: list[Demands]  # For each sentence.
    terms: list[str]  # Their translations.

    def outputs(self, by_sentence: Iterable[str]) -> list[str]:
        """For each Masked."""
        remaining = iter(by_sentence)
        return [join_sentences(itertools.islice(remaining, count)) for count in self.counts]

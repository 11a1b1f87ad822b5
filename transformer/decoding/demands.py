"""What a sentence's output must hold: the stand-ins of its spans, and the translations of its terms."""

import itertools
from collections.abc import Iterable, Mapping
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
    terms: Mapping[str, int]  # Each translation, and how many of `own` stand before its term.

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

        constraints: list[Constraint] = []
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
        for term in list(filter(speller.can_write, self.terms))[: MOST_CONSTRAINTS - len(constraints)]:
            # A term stays inside its tags: those that are open at the next span.
            later = self.own[self.terms[term] : len(numbers)]
            tags = self.held[later[0]].inside if later else frozenset()
            for place in later:
                if self.held[place].kind == "closes" and max(self.held[place].inside) in tags:
                    closing = constraints[numbers[place]]
                    constraints[numbers[place]] = closing._replace(after=closing.after | {len(constraints)})
            constraints.append(of_phrase(term)._replace(inside=renumbered(tags)))
        return tuple(constraints)


class Plan(NamedTuple):
    """What a line with spans or terms must hold, and how it is put together again."""

    parts: list[str | Masked]
    counts: list[int]  # How many sentences each Masked became.
    demands: list[Demands]  # For each sentence.
    terms: list[str]  # Their translations.
    keeps_words: bool  # Whether a span holds some that should have been translated.

    def outputs(self, by_sentence: Iterable[str]) -> list[str]:
        """For each Masked."""
        remaining = iter(by_sentence)
        return [join_sentences(itertools.islice(remaining, count)) for count in self.counts]

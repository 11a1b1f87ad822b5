"""A request that protects spans or follows a glossary.

Each sentence is first decoded freely. Only those whose output falls short are decoded again, under constraints.
"""

import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from transformer.decoding.demands import Demands, Plan
from transformer.decoding.engine.calls import Hypothesis
from transformer.decoding.options import DecodeOptions
from transformer.decoding.request import Line, Request
from transformer.decoding.results import Translation
from transformer.decoding.search.settings import Sentence
from transformer.decoding.spelling import Speller
from transformer.text.bpe import BpeTokenizer
from transformer.text.masking import Masked, mask, swallows_a_word
from transformer.text.restoring import restored
from transformer.text.sentences import split_sentences
from transformer.text.spans import Span, compiled_patterns, find_spans, holds_a_choice
from transformer.text.stand_ins import Supply, probed_supply, usual_supply
from transformer.text.terms import Glossary, Term, uses
from transformer.text.tidying import has_words

NARROWEST_BEAM = 8
PROBE_TOKENS = 12


class SteeredRequest(Request):
    def __init__(self, *arguments: Any, speller: Speller, glossary: Glossary | None) -> None:
        super().__init__(*arguments)
        self._speller, self._glossary = speller, glossary
        self._patterns = compiled_patterns(self.options.protect_pattern) if self.options.protect else None
        self._supply = self._found_supply()

    def _found_supply(self) -> Supply:
        speller = self._speller
        if self.options.prefix not in speller.supplies:
            supply = usual_supply(speller.can_write)
            if isinstance(self._tokenizer, BpeTokenizer):
                supply = probed_supply(self._tokenizer, supply, self._greedily)
            speller.supplies[self.options.prefix] = supply._replace(
                words=[word for word in supply.words if speller.can_write(word.written)]
            )
        return speller.supplies[self.options.prefix]

    def prepare(
        self, texts: Sequence[str], first_number: int = 0, copying: bool = True, splitting: bool = False
    ) -> list[Line]:
        lines = super().prepare(texts, first_number, copying, splitting)
        return [
            self._planned(line, text, number)
            for number, (line, text) in enumerate(zip(lines, texts, strict=True), first_number)
        ]

    def assemble(self, line: Line, found: list[list[Hypothesis]]) -> Translation:
        translation, plan = super().assemble(line, found), line.plan
        if plan is None:
            return translation
        texts = self._texts(line, [hypotheses[0] for hypotheses in found])
        flags = {
            "guessed_span": restored(plan.parts, plan.outputs(texts), self._patterns)[1],
            "untranslated_span": plan.keeps_words,
            "missing_term": not all(uses(translation.text, term, texts) for term in plan.terms),
        }
        return replace(translation, flags=[*translation.flags, *(name for name, raised in flags.items() if raised)])

    def _greedily(self, texts: list[str]) -> list[list[int]]:
        sentences = [Sentence(ids, min(PROBE_TOKENS, self._most_tokens)) for ids in self.source_ids(texts)]
        return [found[0].ids if found else [] for found in self._engine.run(sentences, DecodeOptions(beam=1))]

    def _planned(self, line: Line, whole: str, number: int) -> Line:
        tag, text = self._tokenizer.split_language_tag(whole)
        spans = [] if self._patterns is None else find_spans(text, self._patterns)
        terms = self._terms(_without(text, spans))
        if not spans and not terms:
            return line
        translations = [term.translation for term in terms]
        keeps_words = bool(spans) and (holds_a_choice(text) or swallows_a_word(text, spans))
        # What the vocabulary can't write is put in afterwards, like a span.
        spans += [Span(*term) for term in terms if not self._speller.can_write(term.translation)]
        parts: list[str | Masked] = [Masked(text)]
        if spans:
            parts = mask(text, sorted(spans), self._supply.unused_in(" ".join(translations)))
        masked = [part for part in parts if isinstance(part, Masked)]
        lines = [self._line_of(tag, part, number) for part in masked]
        # A forced start belongs to the first sentence alone.
        sentences = [sentence for each in lines for sentence in each.sentences]
        sentences[1:] = [sentence._replace(forced=self._first) for sentence in sentences[1:]]
        demands = [
            self._demands(part, given, translations)
            for part, each in zip(masked, lines, strict=True)
            for given in each.given
        ]
        return Line(
            [*sentences],
            tuple(dict.fromkeys(flag for each in lines for flag in each.flags)) if lines or terms else ("no_words",),
            warning=next((each.warning for each in lines if each.warning), ""),
            text=whole,
            given=tuple(given for each in lines for given in each.given),
            plan=Plan(parts, [len(each.parts) for each in lines], demands, translations, keeps_words),
        )

    def _line_of(self, tag: str, masked: Masked, number: int) -> Line:
        """Models drop a short second sentence. But a pair of tags must stay in one text, and a stand-in needs words."""
        splitting = self._translates and bool(masked.held) and all(span.kind != "opens" for span in masked.held)
        if splitting:
            shown = re.compile("|".join(re.escape(span.stand_in.shown) for span in masked.held))
            splitting = all(has_words(shown.sub("", each)) for each in split_sentences(masked.text, self._language))
        return super().prepare([tag + masked.text], number, copying=False, splitting=splitting)[0]

    def _terms(self, text: str) -> list[Term]:
        return self._glossary.find(text) if self._glossary else []

    def _demands(self, masked: Masked, sentence: str, translations: Sequence[str]) -> Demands:
        shown = (span.stand_in.shown for span in masked.held)
        places = {number: sentence.index(each) for number, each in enumerate(shown) if each and each in sentence}
        terms: dict[str, int] = {}
        for term in self._terms(sentence):
            if term.translation in translations:  # The glossary may also have an entry for a stand-in.
                terms.setdefault(term.translation, sum(place < term.start for place in places.values()))
        return Demands(masked.held, tuple(places), terms)

    def _searched(self, lines: Sequence[Line]) -> Generator[list[Hypothesis], None, None]:
        sentences: list[Sentence] = []
        demands: dict[int, Demands] = {}  # By the sentence's place.
        for line in lines:
            demands |= enumerate(line.plan.demands if line.plan else [], len(sentences))
            sentences += line.sentences
        found = list(self.search(sentences))
        short = [place for place in demands if found[place] and any(self._faults(demands[place], found[place][0]))]
        if short:
            again = [self._constrained(sentences[place], demands[place]) for place in short]
            beam = max(self.options.beam, NARROWEST_BEAM)
            options = replace(self.options, beam=beam, n_best=beam, sample=False)
            for place, more in zip(short, self._engine.run(again, options, self._speller.word_edges), strict=True):
                found[place] = found[place] + more
        for place, hypotheses in enumerate(found):
            yield self._fittest(demands[place], hypotheses) if place in demands else hypotheses

    def _constrained(self, sentence: Sentence, demands: Demands) -> Sentence:
        constraints = demands.constraints(self._speller)
        room = sum(len(each.spellings[0].tokens) for each in constraints)
        return sentence._replace(
            constraints=constraints, cap=self.options.max_length or min(sentence.cap + room, self._most_tokens)
        )

    def _fittest(self, demands: Demands, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Those with the fewest faults."""
        faults = [self._faults(demands, each) for each in hypotheses]
        fittest = {tuple(each.ids): each for each, own in zip(hypotheses, faults, strict=True) if own == min(faults)}
        return sorted(fittest.values(), key=lambda each: -each.rank)[: self.options.n_best]

    def _faults(self, demands: Demands, hypothesis: Hypothesis) -> tuple[bool, int]:
        return demands.faults(self._tokenizer.decode(hypothesis.ids))

    def _text(self, line: Line, texts: list[str]) -> str:
        if line.plan is None:
            return super()._text(line, texts)
        return restored(line.plan.parts, line.plan.outputs(texts), self._patterns)[0]


def _without(text: str, spans: Sequence[Span]) -> str:
    """With each span struck out, so that no term is found in it."""
    characters = list(text)
    for span in spans:
        characters[span.start : span.end] = "\ufffc" * (span.end - span.start)
    return "".join(characters)

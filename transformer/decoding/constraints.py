"""Constrained decoding."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformer.decoding.options import DecodeOptions
from transformer.decoding.pipeline import Line, Pipeline
from transformer.decoding.results import Translation
from transformer.engine.request import Hypothesis
from transformer.errors import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.lines import check_text, display_name
from transformer.search.constraints import (
    BEGINS_WITH_LETTER,
    ENDS_WITH_LETTER,
    LONGEST_SPELLING,
    MAX_CONSTRAINTS,
    Constraint,
    Spelling,
)
from transformer.search.state import Sentence
from transformer.settings import check_settings
from transformer.terminal import note
from transformer.text.glossary import Glossary, Term, uses_term
from transformer.text.languages import is_letter, join_sentences
from transformer.text.masking import MaskedSpan, MaskedText, has_mask_tokens, hides_a_word, mask, unmask
from transformer.text.normalize import has_words
from transformer.text.placeholders import (
    MaskTokens,
    Placeholder,
    compiled_patterns,
    default_mask_tokens,
    find_placeholders,
    has_icu_choice,
    probe_mask_tokens,
)
from transformer.text.sentences import split_sentences
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import BpeTokenizer

# After a space, and after a mark. A vocabulary may lack some of the marks, or join them to the phrase.
CONTEXTS = ("a ", "(", '"', "/", "1")
FOLLOWERS = ".,"  # A vocabulary may have one token for a bracket and the mark after it.
REMEMBERED = 1 << 12

MIN_CONSTRAINED_BEAM = 8
PROBE_TOKENS = 12


# Reads a glossary from any file of pairs.


def read_glossary(path: str, columns: Sequence[str] | None = None, encoding: str | None = None) -> dict[str, str]:
    try:
        table = read_pairs([path], columns, encoding)
        entries = glossary_entries(table.rows, display_name(path))
    except TransformerError as error:
        raise TransformerError(str(error).replace("--columns", "--glossary-columns")) from error
    for remark in table.remarks(display_name(path)):
        note(remark.replace("--columns", "--glossary-columns"))
    if not entries:
        raise TransformerError(f"{display_name(path)}: holds no term with a translation.")
    return entries


def glossary_entries(pairs: Iterable[Sequence[str]], name: str) -> dict[str, str]:
    """Of several translations for a term, the first is kept. Whatever is left out is counted and shown."""
    entries: dict[str, str] = {}
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for number, pair in enumerate(pairs, 1):
        term, translation = (" ".join(check_text(side, f"{name}: entry {number}").split()) for side in pair)
        if not (term and translation):
            reason = "with a blank side" if term or translation else ""
        else:
            reason = "for a term that has another" if entries.setdefault(term, translation) != translation else ""
        if reason:
            counts[reason] += 1
            examples.setdefault(reason, term or translation)
    for reason, count in counts.items():
        what = "entry" if count == 1 else "entries"
        note(f"Warning: {name}: skipped {count:,} {what} {reason}, such as {examples[reason]!r}.")
    return entries


# The glossary that a call names. The last is kept, since a program may send it with every sentence.


class GlossaryCache:
    def __init__(self) -> None:
        self._last: tuple[Any, Glossary | None] = None, None

    def get(self, given: Mapping[str, Any]) -> Glossary | None:
        glossary, columns = given.get("glossary"), given.get("glossary_columns")
        if columns is not None and (glossary is None or isinstance(glossary, Mapping)):
            raise TransformerError("--glossary-columns needs a file for --glossary.")
        if glossary is None:
            return None
        key, last = self._last
        if isinstance(glossary, Mapping):
            if glossary != key:
                self._last = _, last = dict(glossary), Glossary(glossary_entries(glossary.items(), "glossary"))
            return last
        if not isinstance(glossary, str | os.PathLike):
            raise TransformerError(f"glossary can't be {type(glossary).__name__}. It takes a path or a dict.")
        path, columns = check_settings(DecodeOptions, {"glossary": glossary, "glossary_columns": columns}).values()
        version = _version(path)
        if version is None or (version, columns) != key:
            self._last = _, last = (version, columns), Glossary(read_glossary(path, columns))
        return last


def _version(path: str) -> tuple[int, ...] | None:
    """Of a local file."""
    try:
        found = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


# How a model writes a phrase that it must, in tokens.


class PhraseEncoder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.spellings = functools.lru_cache(REMEMBERED)(self._spellings)
        self.supplies: dict[str, MaskTokens] = {}  # The stand-ins that have been found, by prefix.

    def can_write(self, phrase: str) -> bool:
        return bool(self.spellings(phrase))

    @functools.cached_property
    def word_edges(self) -> bytes:
        """Each token is decoded after another, since a first one loses its space."""
        decode, first = self._tokenizer.decode, self._ids("a")
        start = len(decode(first))
        texts = (decode([*first, token])[start:] for token in range(min(self._tokenizer.size, self._vocab_size)))
        edges = (BEGINS_WITH_LETTER * is_letter(text[:1]) + ENDS_WITH_LETTER * is_letter(text[-1:]) for text in texts)
        return bytes(edges).ljust(self._vocab_size, b"\0")

    def _spellings(self, phrase: str) -> tuple[Spelling, ...]:
        """The usual ones first."""
        may_follow_letter = not is_letter(phrase[0])
        usual = [Spelling(ids, spaced or may_follow_letter) for spaced, ids in self._in_contexts(phrase).items()]
        joined = (
            Spelling(ids, spaced or may_follow_letter)
            for mark in FOLLOWERS
            for spaced, ids in self._in_contexts(phrase + mark).items()
            if all(ids[: len(each.tokens)] != each.tokens for each in usual)
        )
        return (*usual, *joined) if usual else ()

    def _in_contexts(self, phrase: str) -> dict[bool, tuple[int, ...]]:
        """Its tokens, by whether a space stands before it."""
        found = {}
        for context in CONTEXTS:
            before, ids = self._ids(context.strip()), self._ids(context + phrase)
            own, spaced = tuple(ids[len(before) :]), context.endswith(" ")
            is_apart = ids[: len(before)] == before and 0 < len(own) <= LONGEST_SPELLING
            if is_apart and self._tokenizer.decode(ids) == context + phrase:
                found[spaced] = own
                if not spaced:
                    break
        return found

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode_target([text])[0][len(self._tokenizer.target_start) : -1]


class SentenceConstraints(NamedTuple):
    held: tuple[MaskedSpan, ...]  # Of the whole text, of which the sentence may be a part.
    own: tuple[int, ...]  # Those of them that stand in this sentence.
    terms: Mapping[str, int]  # Each translation, and how many of `own` stand before its term.

    def faults(self, output: str) -> tuple[bool, int]:
        """Whether the stand-ins are wrong, and how many terms are missing."""
        return not has_mask_tokens(self.held, self.own, output), sum(not uses_term(output, term) for term in self.terms)

    def constraints(self, phrase_encoder: PhraseEncoder) -> tuple[Constraint, ...]:
        """As many as the search takes."""
        numbers = {place: number for number, place in enumerate(self.own[:MAX_CONSTRAINTS])}

        def renumbered(places: frozenset[int]) -> frozenset[int]:
            return frozenset(numbers[place] for place in places if place in numbers)

        def of_phrase(phrase: str) -> Constraint:
            return Constraint(phrase_encoder.spellings(phrase), ends_word=is_letter(phrase[-1]))

        constraints: list[Constraint] = []
        for place in numbers:
            span = self.held[place]
            toggles = {"opens": [place], "closes": sorted(span.inside)[-1:]}.get(span.kind, [])
            constraints.append(
                of_phrase(span.mask_token.written)._replace(
                    exact=True,
                    after=renumbered(span.after),
                    inside=renumbered(span.inside),
                    toggles=renumbered(frozenset(toggles)),
                )
            )
        for term in list(filter(phrase_encoder.can_write, self.terms))[: MAX_CONSTRAINTS - len(constraints)]:
            # A term stays inside its tags: those that are open at the next span.
            later = self.own[self.terms[term] : len(numbers)]
            tags = self.held[later[0]].inside if later else frozenset()
            for place in later:
                if self.held[place].kind == "closes" and max(self.held[place].inside) in tags:
                    closing = constraints[numbers[place]]
                    constraints[numbers[place]] = closing._replace(after=closing.after | {len(constraints)})
            constraints.append(of_phrase(term)._replace(inside=renumbered(tags)))
        return tuple(constraints)


class LinePlan(NamedTuple):
    """What a line with spans or terms must hold, and how it is put together again."""

    parts: list[str | MaskedText]
    counts: list[int]  # How many sentences each Masked became.
    demands: list[SentenceConstraints]  # For each sentence.
    terms: list[str]  # Their translations.
    keeps_words: bool  # Whether a span holds some that should have been translated.

    def outputs(self, by_sentence: Iterable[str]) -> list[str]:
        """For each Masked."""
        remaining = iter(by_sentence)
        return [join_sentences(itertools.islice(remaining, count)) for count in self.counts]


# A request that protects spans or follows a glossary.
# Each sentence is first decoded freely. Only those whose output falls short are decoded again, under constraints.


class ConstrainedPipeline(Pipeline):
    def __init__(self, *arguments: Any, phrase_encoder: PhraseEncoder, glossary: Glossary | None) -> None:
        super().__init__(*arguments)
        self._phrase_encoder, self._glossary = phrase_encoder, glossary
        self._patterns = compiled_patterns(self.options.protect_pattern) if self.options.protect else None
        self._supply = self._found_supply()

    def _found_supply(self) -> MaskTokens:
        phrase_encoder = self._phrase_encoder
        if self.options.prefix not in phrase_encoder.supplies:
            supply = default_mask_tokens(phrase_encoder.can_write)
            if isinstance(self._tokenizer, BpeTokenizer):
                supply = probe_mask_tokens(self._tokenizer, supply, self._greedily)
            phrase_encoder.supplies[self.options.prefix] = supply._replace(
                words=[word for word in supply.words if phrase_encoder.can_write(word.written)]
            )
        return phrase_encoder.supplies[self.options.prefix]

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
            "guessed_span": unmask(plan.parts, plan.outputs(texts), self._patterns)[1],
            "untranslated_span": plan.keeps_words,
            "missing_term": not all(uses_term(translation.text, term, texts) for term in plan.terms),
        }
        return replace(translation, flags=[*translation.flags, *(name for name, raised in flags.items() if raised)])

    def _greedily(self, texts: list[str]) -> list[list[int]]:
        sentences = [Sentence(ids, min(PROBE_TOKENS, self._max_tokens)) for ids in self.source_ids(texts)]
        return [found[0].ids if found else [] for found in self._engine.generate(sentences, DecodeOptions(beam=1))]

    def _planned(self, line: Line, whole: str, number: int) -> Line:
        tag, text = self._tokenizer.split_language_tag(whole)
        spans = [] if self._patterns is None else find_placeholders(text, self._patterns)
        terms = self._terms(_without(text, spans))
        if not spans and not terms:
            return line
        translations = [term.translation for term in terms]
        keeps_words = bool(spans) and (has_icu_choice(text) or hides_a_word(text, spans))
        # What the vocabulary can't write is put in afterwards, like a span.
        spans += [Placeholder(*term) for term in terms if not self._phrase_encoder.can_write(term.translation)]
        parts: list[str | MaskedText] = [MaskedText(text)]
        if spans:
            parts = mask(text, sorted(spans), self._supply.unused_in(" ".join(translations)))
        masked = [part for part in parts if isinstance(part, MaskedText)]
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
            plan=LinePlan(parts, [len(each.parts) for each in lines], demands, translations, keeps_words),
        )

    def _line_of(self, tag: str, masked: MaskedText, number: int) -> Line:
        """Models drop a short second sentence. But a pair of tags must stay in one text, and a stand-in needs words."""
        splitting = self._translates and bool(masked.held) and all(span.kind != "opens" for span in masked.held)
        if splitting:
            shown = re.compile("|".join(re.escape(span.mask_token.shown) for span in masked.held))
            splitting = all(has_words(shown.sub("", each)) for each in split_sentences(masked.text, self._language))
        return super().prepare([tag + masked.text], number, copying=False, splitting=splitting)[0]

    def _terms(self, text: str) -> list[Term]:
        return self._glossary.find(text) if self._glossary else []

    def _demands(self, masked: MaskedText, sentence: str, translations: Sequence[str]) -> SentenceConstraints:
        shown = (span.mask_token.shown for span in masked.held)
        places = {number: sentence.index(each) for number, each in enumerate(shown) if each and each in sentence}
        terms: dict[str, int] = {}
        for term in self._terms(sentence):
            if term.translation in translations:  # The glossary may also have an entry for a stand-in.
                terms.setdefault(term.translation, sum(place < term.start for place in places.values()))
        return SentenceConstraints(masked.held, tuple(places), terms)

    def _searched(self, lines: Sequence[Line]) -> Generator[list[Hypothesis], None, None]:
        sentences: list[Sentence] = []
        demands: dict[int, SentenceConstraints] = {}  # By the sentence's place.
        for line in lines:
            demands |= enumerate(line.plan.demands if line.plan else [], len(sentences))
            sentences += line.sentences
        found = list(self.search(sentences))
        short = [place for place in demands if found[place] and any(self._faults(demands[place], found[place][0]))]
        if short:
            again = [self._constrained(sentences[place], demands[place]) for place in short]
            beam = max(self.options.beam, MIN_CONSTRAINED_BEAM)
            options = replace(self.options, beam=beam, n_best=beam, sample=False)
            for place, more in zip(
                short, self._engine.generate(again, options, self._phrase_encoder.word_edges), strict=True
            ):
                found[place] = found[place] + more
        for place, hypotheses in enumerate(found):
            yield self._fittest(demands[place], hypotheses) if place in demands else hypotheses

    def _constrained(self, sentence: Sentence, demands: SentenceConstraints) -> Sentence:
        constraints = demands.constraints(self._phrase_encoder)
        room = sum(len(each.spellings[0].tokens) for each in constraints)
        return sentence._replace(
            constraints=constraints, cap=self.options.max_length or min(sentence.cap + room, self._max_tokens)
        )

    def _fittest(self, demands: SentenceConstraints, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Those with the fewest faults."""
        faults = [self._faults(demands, each) for each in hypotheses]
        fittest = {tuple(each.ids): each for each, own in zip(hypotheses, faults, strict=True) if own == min(faults)}
        return sorted(fittest.values(), key=lambda each: -each.rank)[: self.options.n_best]

    def _faults(self, demands: SentenceConstraints, hypothesis: Hypothesis) -> tuple[bool, int]:
        return demands.faults(self._tokenizer.decode(hypothesis.ids))

    def _text(self, line: Line, texts: list[str]) -> str:
        if line.plan is None:
            return super()._text(line, texts)
        return unmask(line.plan.parts, line.plan.outputs(texts), self._patterns)[0]


def _without(text: str, spans: Sequence[Placeholder]) -> str:
    """With each span struck out, so that no term is found in it."""
    characters = list(text)
    for span in spans:
        characters[span.start : span.end] = "\ufffc" * (span.end - span.start)
    return "".join(characters)

"""Constrained decoding, for `--protect` and `--glossary`.

Placeholders are replaced with mask tokens, and each sentence is first decoded without constraints. Only a sentence
whose output lacks a mask token or a term is decoded again, by a beam search that must write them.
"""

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
    MAX_CONSTRAINTS,
    MAX_SPELLING_TOKENS,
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
    compile_patterns,
    default_mask_tokens,
    find_placeholders,
    has_icu_choice,
    probe_mask_tokens,
)
from transformer.text.sentences import split_sentences
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import BpeTokenizer

# A phrase is tokenized after a space and after a mark. Several marks are tried, since a vocabulary may lack some, or
# merge them with the phrase.
CONTEXTS = ("a ", "(", '"', "/", "1")
TRAILING_MARKS = ".,"  # A vocabulary may have one token for a bracket and the mark after it.
PHRASE_CACHE_SIZE = 1 << 12

MIN_CONSTRAINED_BEAM = 8
PROBE_TOKENS = 12


def read_glossary(path: str, columns: Sequence[str] | None = None, encoding: str | None = None) -> dict[str, str]:
    try:
        table = read_pairs([path], columns, encoding)
        entries = glossary_entries(table.rows, display_name(path))
    except TransformerError as error:
        raise TransformerError(str(error).replace("--columns", "--glossary-columns")) from error
    for message in table.notes(display_name(path)):
        note(message.replace("--columns", "--glossary-columns"))
    if not entries:
        raise TransformerError(f"{display_name(path)}: holds no term with a translation.")
    return entries


def glossary_entries(pairs: Iterable[Sequence[str]], name: str) -> dict[str, str]:
    """Keep the first translation of each term, and warn about the entries that are skipped."""
    entries: dict[str, str] = {}
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for number, pair in enumerate(pairs, 1):
        term, translation = (" ".join(check_text(side, f"{name}: entry {number}").split()) for side in pair)
        if not (term and translation):
            reason = "with a blank side" if term or translation else ""
        else:
            conflicts = entries.setdefault(term, translation) != translation
            reason = "for a term that already has a translation" if conflicts else ""
        if reason:
            counts[reason] += 1
            examples.setdefault(reason, term or translation)
    for reason, count in counts.items():
        what = "entry" if count == 1 else "entries"
        note(f"Warning: {name}: skipped {count:,} {what} {reason}, such as {examples[reason]!r}.")
    return entries


class GlossaryCache:
    """Keeps the most recent glossary, since a program may pass the same one with every sentence."""

    def __init__(self) -> None:
        self._last: tuple[Any, Glossary | None] = None, None

    def get(self, overrides: Mapping[str, Any]) -> Glossary | None:
        """Return the glossary that a call's options name, if any. A file is read again only if it has changed."""
        glossary, columns = overrides.get("glossary"), overrides.get("glossary_columns")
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
        version = _file_version(path)
        if version is None or (version, columns) != key:
            self._last = _, last = (version, columns), Glossary(read_glossary(path, columns))
        return last


def _file_version(path: str) -> tuple[int, ...] | None:
    """Return values that change when a local file does, or None for any other path."""
    try:
        found = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class PhraseEncoder:
    """Finds the token sequences with which a model can write a required phrase."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.spellings = functools.lru_cache(PHRASE_CACHE_SIZE)(self._spellings)
        self.mask_tokens: dict[str, MaskTokens] = {}  # This caches the mask tokens for each prefix.

    def can_write(self, phrase: str) -> bool:
        return bool(self.spellings(phrase))

    @functools.cached_property
    def word_edges(self) -> bytes:
        """Whether each token begins or ends with a letter. Each is decoded after "a", to keep its leading space."""
        decode, first = self._tokenizer.decode, self._encode("a")
        start = len(decode(first))
        texts = (decode([*first, token])[start:] for token in range(min(self._tokenizer.size, self._vocab_size)))
        edges = (BEGINS_WITH_LETTER * is_letter(text[:1]) + ENDS_WITH_LETTER * is_letter(text[-1:]) for text in texts)
        return bytes(edges).ljust(self._vocab_size, b"\0")

    def _spellings(self, phrase: str) -> tuple[Spelling, ...]:
        """Return the phrase's own tokenizations, followed by those in which it merges with the next punctuation."""
        may_follow_letter = not is_letter(phrase[0])
        standalone = [
            Spelling(ids, spaced or may_follow_letter) for spaced, ids in self._encode_in_contexts(phrase).items()
        ]
        merged = (
            Spelling(ids, spaced or may_follow_letter)
            for mark in TRAILING_MARKS
            for spaced, ids in self._encode_in_contexts(phrase + mark).items()
            if all(ids[: len(each.tokens)] != each.tokens for each in standalone)
        )
        return (*standalone, *merged) if standalone else ()

    def _encode_in_contexts(self, phrase: str) -> dict[bool, tuple[int, ...]]:
        """Return the phrase's tokens, keyed by whether a space comes before it."""
        found = {}
        for context in CONTEXTS:
            before, ids = self._encode(context.strip()), self._encode(context + phrase)
            phrase_ids, spaced = tuple(ids[len(before) :]), context.endswith(" ")
            is_separate = ids[: len(before)] == before and 0 < len(phrase_ids) <= MAX_SPELLING_TOKENS
            if is_separate and self._tokenizer.decode(ids) == context + phrase:
                found[spaced] = phrase_ids
                if not spaced:
                    break
        return found

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_target([text])[0][len(self._tokenizer.target_start) : -1]


class SentenceConstraints(NamedTuple):
    """The mask tokens and glossary terms that one sentence's output must contain."""

    spans: tuple[MaskedSpan, ...]  # The spans of the whole masked text, which may have several sentences.
    indices: tuple[int, ...]  # The indices of the spans that are in this sentence.
    terms: Mapping[str, int]  # For each translation, how many of this sentence's spans come before its term.

    def violations(self, output: str) -> tuple[bool, int]:
        """Return whether the mask tokens are wrong, and how many terms are missing."""
        has_wrong_mask_tokens = not has_mask_tokens(self.spans, self.indices, output)
        return has_wrong_mask_tokens, sum(not uses_term(output, term) for term in self.terms)

    def constraints(self, phrase_encoder: PhraseEncoder) -> tuple[Constraint, ...]:
        """Build the search's constraints, up to MAX_CONSTRAINTS. Spans come before terms."""
        numbers = {index: number for number, index in enumerate(self.indices[:MAX_CONSTRAINTS])}

        def renumber(indices: frozenset[int]) -> frozenset[int]:
            return frozenset(numbers[index] for index in indices if index in numbers)

        def phrase_constraint(phrase: str) -> Constraint:
            return Constraint(phrase_encoder.spellings(phrase), ends_word=is_letter(phrase[-1]))

        constraints: list[Constraint] = []
        for index in numbers:
            span = self.spans[index]
            toggles = {"opens": [index], "closes": sorted(span.inside)[-1:]}.get(span.kind, [])
            constraints.append(
                phrase_constraint(span.mask_token.written)._replace(
                    exact=True,
                    after=renumber(span.after),
                    inside=renumber(span.inside),
                    toggles=renumber(frozenset(toggles)),
                )
            )
        for term in list(filter(phrase_encoder.can_write, self.terms))[: MAX_CONSTRAINTS - len(constraints)]:
            # A term stays inside its tags: those that are open at the next span.
            later = self.indices[self.terms[term] : len(numbers)]
            tags = self.spans[later[0]].inside if later else frozenset()
            for index in later:
                if self.spans[index].kind == "closes" and max(self.spans[index].inside) in tags:
                    closing = constraints[numbers[index]]
                    constraints[numbers[index]] = closing._replace(after=closing.after | {len(constraints)})
            constraints.append(phrase_constraint(term)._replace(inside=renumber(tags)))
        return tuple(constraints)


class LinePlan(NamedTuple):
    """What the output for a line with spans or terms must contain, and how to reassemble it."""

    parts: list[str | MaskedText]
    sentence_counts: list[int]  # How many sentences each MaskedText was split into.
    constraints: list[SentenceConstraints]  # There is one for each sentence.
    terms: list[str]  # The translations of the line's glossary terms.
    hides_words: bool  # Whether a span contains words that should have been translated.

    def outputs(self, by_sentence: Iterable[str]) -> list[str]:
        """Join the sentences' outputs into one output for each MaskedText."""
        remaining = iter(by_sentence)
        return [join_sentences(itertools.islice(remaining, count)) for count in self.sentence_counts]


class ConstrainedPipeline(Pipeline):
    """A pipeline that protects spans or follows a glossary."""

    def __init__(self, *arguments: Any, phrase_encoder: PhraseEncoder, glossary: Glossary | None) -> None:
        super().__init__(*arguments)
        self._phrase_encoder, self._glossary = phrase_encoder, glossary
        self._patterns = compile_patterns(self.options.protect_pattern) if self.options.protect else None
        self._mask_tokens = self._find_mask_tokens()

    def _find_mask_tokens(self) -> MaskTokens:
        phrase_encoder = self._phrase_encoder
        if self.options.prefix not in phrase_encoder.mask_tokens:
            tokens = default_mask_tokens(phrase_encoder.can_write)
            if isinstance(self._tokenizer, BpeTokenizer):
                tokens = probe_mask_tokens(self._tokenizer, tokens, self._decode_greedily)
            phrase_encoder.mask_tokens[self.options.prefix] = tokens._replace(
                words=[word for word in tokens.words if phrase_encoder.can_write(word.written)]
            )
        return phrase_encoder.mask_tokens[self.options.prefix]

    def prepare(
        self, texts: Sequence[str], lines_before: int = 0, allow_copy: bool = True, split: bool = False
    ) -> list[Line]:
        lines = super().prepare(texts, lines_before, allow_copy, split)
        return [
            self._plan_line(line, text, number)
            for number, (line, text) in enumerate(zip(lines, texts, strict=True), lines_before)
        ]

    def assemble(self, line: Line, results: list[list[Hypothesis]]) -> Translation:
        translation, plan = super().assemble(line, results), line.plan
        if plan is None:
            return translation
        texts = self._part_texts(line, [hypotheses[0] for hypotheses in results])
        flags = {
            "guessed_span": unmask(plan.parts, plan.outputs(texts), self._patterns)[1],
            "untranslated_span": plan.hides_words,
            "missing_term": not all(uses_term(translation.text, term, texts) for term in plan.terms),
        }
        return replace(translation, flags=[*translation.flags, *(name for name, raised in flags.items() if raised)])

    def _decode_greedily(self, texts: list[str]) -> list[list[int]]:
        sentences = [Sentence(ids, min(PROBE_TOKENS, self._max_tokens)) for ids in self.source_ids(texts)]
        return [found[0].ids if found else [] for found in self._engine.generate(sentences, DecodeOptions(beam=1))]

    def _plan_line(self, line: Line, whole: str, number: int) -> Line:
        tag, text = self._tokenizer.split_language_tag(whole)
        spans = [] if self._patterns is None else find_placeholders(text, self._patterns)
        terms = self._find_terms(_blank_out(text, spans))
        if not spans and not terms:
            return line
        translations = [term.translation for term in terms]
        hides_words = bool(spans) and (has_icu_choice(text) or hides_a_word(text, spans))
        # A translation that the vocabulary can't encode is masked and restored, like a placeholder.
        spans += [Placeholder(*term) for term in terms if not self._phrase_encoder.can_write(term.translation)]
        parts: list[str | MaskedText] = [MaskedText(text)]
        if spans:
            parts = mask(text, sorted(spans), self._mask_tokens.unused_in(" ".join(translations)))
        masked = [part for part in parts if isinstance(part, MaskedText)]
        lines = [self._prepare_masked(tag, part, number) for part in masked]
        # A forced start belongs to the first sentence alone.
        sentences = [sentence for each in lines for sentence in each.sentences]
        sentences[1:] = [sentence._replace(forced=self._start_tokens) for sentence in sentences[1:]]
        constraints = [
            self._sentence_constraints(part, sentence, translations)
            for part, each in zip(masked, lines, strict=True)
            for sentence in each.model_texts
        ]
        return Line(
            [*sentences],
            tuple(dict.fromkeys(flag for each in lines for flag in each.flags)) if lines or terms else ("no_words",),
            warning=next((each.warning for each in lines if each.warning), ""),
            text=whole,
            model_texts=tuple(sentence for each in lines for sentence in each.model_texts),
            plan=LinePlan(parts, [len(each.parts) for each in lines], constraints, translations, hides_words),
        )

    def _prepare_masked(self, tag: str, masked: MaskedText, number: int) -> Line:
        """Split the text into sentences where possible, since models tend to drop a short second sentence.

        A pair of tags must stay in one text, and each sentence needs words beside its mask tokens.
        """
        split = self._translates and bool(masked.spans) and all(span.kind != "opens" for span in masked.spans)
        if split:
            shown = re.compile("|".join(re.escape(span.mask_token.shown) for span in masked.spans))
            split = all(has_words(shown.sub("", each)) for each in split_sentences(masked.text, self._language))
        return super().prepare([tag + masked.text], number, allow_copy=False, split=split)[0]

    def _find_terms(self, text: str) -> list[Term]:
        return self._glossary.find(text) if self._glossary else []

    def _sentence_constraints(
        self, masked: MaskedText, sentence: str, translations: Sequence[str]
    ) -> SentenceConstraints:
        shown = (span.mask_token.shown for span in masked.spans)
        offsets = {index: sentence.index(each) for index, each in enumerate(shown) if each and each in sentence}
        terms: dict[str, int] = {}
        for term in self._find_terms(sentence):
            if term.translation in translations:  # The glossary may also have an entry that matches a mask token.
                terms.setdefault(term.translation, sum(offset < term.start for offset in offsets.values()))
        return SentenceConstraints(masked.spans, tuple(offsets), terms)

    def _search_lines(self, lines: Sequence[Line]) -> Generator[list[Hypothesis], None, None]:
        sentences: list[Sentence] = []
        required: dict[int, SentenceConstraints] = {}  # The keys are indices into `sentences`.
        for line in lines:
            required |= enumerate(line.plan.constraints if line.plan else [], len(sentences))
            sentences += line.sentences
        found = list(self.search(sentences))
        failed = [i for i in required if found[i] and any(self._violations(required[i], found[i][0]))]
        if failed:
            again = [self._add_constraints(sentences[i], required[i]) for i in failed]
            beam = max(self.options.beam, MIN_CONSTRAINED_BEAM)
            options = replace(self.options, beam=beam, n_best=beam, sample=False)
            for i, more in zip(
                failed, self._engine.generate(again, options, self._phrase_encoder.word_edges), strict=True
            ):
                found[i] = found[i] + more
        for i, hypotheses in enumerate(found):
            yield self._select_best(required[i], hypotheses) if i in required else hypotheses

    def _add_constraints(self, sentence: Sentence, required: SentenceConstraints) -> Sentence:
        constraints = required.constraints(self._phrase_encoder)
        room = sum(len(each.spellings[0].tokens) for each in constraints)
        return sentence._replace(
            constraints=constraints,
            max_new_tokens=self.options.max_length or min(sentence.max_new_tokens + room, self._max_tokens),
        )

    def _select_best(self, required: SentenceConstraints, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Return the best-ranked hypotheses among those with the fewest violations."""
        violations = [self._violations(required, each) for each in hypotheses]
        best = {
            tuple(each.ids): each
            for each, violation in zip(hypotheses, violations, strict=True)
            if violation == min(violations)
        }
        return sorted(best.values(), key=lambda each: -each.rank)[: self.options.n_best]

    def _violations(self, required: SentenceConstraints, hypothesis: Hypothesis) -> tuple[bool, int]:
        return required.violations(self._tokenizer.decode(hypothesis.ids))

    def _join_parts(self, line: Line, texts: list[str]) -> str:
        if line.plan is None:
            return super()._join_parts(line, texts)
        return unmask(line.plan.parts, line.plan.outputs(texts), self._patterns)[0]


def _blank_out(text: str, spans: Sequence[Placeholder]) -> str:
    """Overwrite the spans, so that no term is found inside one. Offsets stay the same."""
    characters = list(text)
    for span in spans:
        characters[span.start : span.end] = "\ufffc" * (span.end - span.start)
    return "".join(characters)

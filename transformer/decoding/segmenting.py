"""The pipeline for translation: it splits a record into segments, and keeps its placeholders, terms and layout.

Each segment is first decoded without constraints. Only one whose output lacks a mask token or a term is decoded again,
by a beam search that must write them.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer.decoding.constraints import PhraseEncoder, SentenceConstraints
from transformer.decoding.options import DecodeOptions
from transformer.decoding.pipeline import Batch, Line, Output, Pipeline, Search, is_blank
from transformer.decoding.results import Translation
from transformer.engine.engine import Engine
from transformer.engine.request import Hypothesis
from transformer.search.state import Sentence
from transformer.text.glossary import Glossary, Term
from transformer.text.languages import join_sentences
from transformer.text.masking import MaskedText
from transformer.text.normalize import has_words
from transformer.text.placeholders import MaskTokens, compile_patterns, default_mask_tokens, probe_mask_tokens
from transformer.text.sentences import TERMINATORS
from transformer.tokenizers.bpe import BpeTokenizer

if TYPE_CHECKING:
    from transformer.text.segments import Builder, Segmenter, Segments

MIN_CONSTRAINED_BEAM = 8
PROBE_TOKENS = 12

# Most lines are one sentence with nothing to keep. This test lets them skip everything else in this module. It begins
# with one class of characters, since `re` finds those fastest, and then looks at the context of each kind.
_SIGNS = "`<${%@&|\\\\_\t\n\r\v\f\u2028\u2029²³¹¼-¾\u2070-\u209f\u2100-\u218f\u2460-\u24ff\u3200-\u33ff"
_MAY_NEED_SEGMENTING = re.compile(
    rf"[{_SIGNS}{TERMINATORS}:/-](?:(?<=[{_SIGNS}])|(?<=[{TERMINATORS}])\W{{0,20}}\w|(?<=:)[^\s\d]|(?<=/)\S|(?<=-)-)"
)
_LAYOUT_STARTS = "-*+•·–—>#/["


class LinePlan(NamedTuple):
    """What the outputs for a segmented line must contain, and how to reassemble it."""

    segments: "Segments"
    builder: "Builder"
    sentence_counts: list[int]  # A segment is one sentence, unless it is too long for the model.
    constraints: list[SentenceConstraints]  # There is one for each sentence.

    def build(self, by_sentence: Iterable[str]) -> tuple[str, bool]:
        """Return the line's translation, and whether any span's position was guessed."""
        remaining = iter(by_sentence)
        return self.builder([join_sentences(itertools.islice(remaining, count)) for count in self.sentence_counts])


class SegmentingPipeline(Pipeline):
    def __init__(self, *arguments: Any, phrase_encoder: PhraseEncoder, glossary: Glossary | None) -> None:
        super().__init__(*arguments)
        self._phrase_encoder, self._glossary = phrase_encoder, glossary
        self._patterns = compile_patterns(self.options.protect_pattern) if self.options.protect else None
        self._fallback_ids = self._tokenizer.fallback_ids
        self._segments_every_line = bool(glossary or self._patterns)
        self._is_plain = not (self.options.split_sentences or self.options.protect or glossary)

    def _prepare_line(self, text: str, source: str, ids: list[int], index: int, allow_copy: bool) -> Line:
        if self._may_need_segmenting(text, ids) and (line := self._segment_line(text, source, ids, index, allow_copy)):
            return line
        return super()._prepare_line(text, source, ids, index, allow_copy)

    def _may_need_segmenting(self, text: str, ids: list[int]) -> bool:
        if self._is_plain:
            return len(text.splitlines()) > 1 or text.endswith("\n")
        has_layout = text[:1] in _LAYOUT_STARTS or text != text.strip() or "   " in text
        return (
            has_layout
            or self._segments_every_line
            or _MAY_NEED_SEGMENTING.search(text) is not None
            or not self._fallback_ids.isdisjoint(ids)
        )

    @functools.cached_property
    def _segmenter(self) -> "Segmenter":
        from transformer.text.segments import Segmenter  # Compiling its regexes would slow every start.
        from transformer.text.vocabulary import Vocabulary

        splits = bool(self.options.split_sentences)
        # A model that gets whole paragraphs also gets their line breaks, if it can read them.
        keeps_layout = splits or (
            self._translates and "\n" not in self._tokenizer.decode(self._encode([self._normalize("a\nb")])[0][-4:])
        )
        vocabulary = Vocabulary(self._tokenizer, self._normalize)
        settings = self._language, keeps_layout, splits, self._patterns, self._glossary
        return Segmenter(vocabulary, self._mask_tokens, self._phrase_encoder.can_write, *settings)

    def _mask_tokens(self) -> MaskTokens:
        phrase_encoder = self._phrase_encoder
        if self.options.prefix not in phrase_encoder.mask_tokens:
            tokens = default_mask_tokens(phrase_encoder.can_write)
            if isinstance(self._tokenizer, BpeTokenizer):
                tokens = probe_mask_tokens(self._tokenizer, tokens, self._decode_greedily)
            phrase_encoder.mask_tokens[self.options.prefix] = tokens._replace(
                words=[word for word in tokens.words if phrase_encoder.can_write(word.written)]
            )
        return phrase_encoder.mask_tokens[self.options.prefix]

    def _decode_greedily(self, texts: list[str]) -> list[list[int]]:
        sentences = [Sentence(ids, min(PROBE_TOKENS, self._max_tokens)) for ids in self.source_ids(texts)]
        # Another window may be running. In its batch, the probes would change its rounding from one run to the next.
        engine = Engine(self._engine.model, self._engine.special)
        options = DecodeOptions(beam=1, batch_size=self.options.batch_size)
        return [list(found[0].ids) if found else [] for found in engine.generate(sentences, options)]

    def _segment_line(self, whole: str, source: str, ids: list[int], index: int, allow_copy: bool) -> Line | None:
        """Return None if the line turns out to be one text that the model can take as it is."""
        tag, text = self._tokenizer.split_language_tag(whole)
        may_copy = allow_copy and self._copies_wordless and not self._forced_start
        if not (has_words(text) or may_copy) or is_blank(self._tokenizer.split_language_tag(source)[1]):
            return None
        segments, builder = self._segmenter.segment(text)
        shown = [self._shown(masked) for masked in segments.masked]
        if shown == [text] and not segments.terms and not segments.masked[0].spans:
            return None
        sources = [self._normalize(tag + each) for each in shown]
        lines = [
            super(SegmentingPipeline, self)._prepare_line(source, source, source_ids, index, allow_copy=False)
            for source, source_ids in zip(sources, self._encode(sources), strict=True)
        ]
        sentences = (sentence for line in lines for sentence in line.sentences)
        constraints = [
            self._sentence_constraints(masked, sentence, segments.terms)
            for masked, line in zip(segments.masked, lines, strict=True)
            for sentence in line.model_texts
        ]
        flags = [flag for line in lines for flag in line.flags]
        flags += ["split"] * (len(ids) > self.max_source_length and len(lines) > 1)
        flags += ["unknown_tokens"] * any(lines or has_words(each) for each in segments.unknown)
        return Line(
            [self._make_sentence(sentence.ids, index, part) for part, sentence in enumerate(sentences)],
            tuple(dict.fromkeys(flags or ["no_words"] * (not lines and not segments.terms))),
            warning=next((line.warning for line in lines if line.warning), ""),
            text=whole,
            model_texts=tuple(sentence for line in lines for sentence in line.model_texts),
            plan=LinePlan(segments, builder, [len(line.parts) for line in lines], constraints),
        )

    def _shown(self, masked: MaskedText) -> str:
        return self._segmenter.vocabulary.simplify(masked.text) if self.options.protect else masked.text

    def _sentence_constraints(self, masked: MaskedText, sentence: str, terms: Sequence[Term]) -> SentenceConstraints:
        shown = (span.mask_token.shown for span in masked.spans)
        offsets = {index: sentence.index(each) for index, each in enumerate(shown) if each and each in sentence}
        spans_before: dict[Term, int] = {}
        for term in self._segmenter.find_terms(sentence) if terms else ():
            # The glossary may also have an entry that matches a mask token.
            if any(term.translation == each.translation for each in terms):
                count = sum(offset < term.start for offset in offsets.values())
                spans_before.setdefault(term._replace(start=0, end=0), count)
        return SentenceConstraints(masked.spans, tuple(offsets), spans_before)

    def assemble(self, line: Line, outputs: list[Output]) -> Translation:
        translation, plan = super().assemble(line, outputs), line.plan
        if plan is None:
            return translation
        texts = [text for _, text in outputs]
        unwrapped = " ".join(translation.text.split())
        flags = {
            "guessed_span": plan.build(texts)[1],
            "untranslated_span": plan.segments.hides_words,
            "missing_term": not all(
                term.is_used_in(unwrapped, texts) or any(map(term.is_used_in, texts)) for term in plan.segments.terms
            ),
        }
        return replace(translation, flags=[*translation.flags, *(name for name, raised in flags.items() if raised)])

    def _search_lines(
        self, lines: Sequence[Line], sentences: list[Sentence], search: Search
    ) -> Generator[Batch, None, None]:
        required: dict[int, SentenceConstraints] = {}  # The keys are indices into `sentences`.
        first = 0
        for line in lines:
            if line.plan:
                numbered = enumerate(line.plan.constraints, first)
                required |= {index: each for index, each in numbered if each.spans or each.terms}
            first += len(line.sentences)
        found: dict[int, list[Hypothesis]] = {}  # From the first failure on, results wait for the second search.
        failed: list[int] = []

        def selected(indices: Iterable[int]) -> Batch:
            results = ((index, found.pop(index)) for index in list(indices))
            return [self._select_best(required[index], each) if index in required else each for index, each in results]

        with contextlib.closing(super()._search_lines(lines, sentences, search)) as batches:
            first = 0
            for batch in batches:
                indices, first = range(first, first + len(batch)), first + len(batch)
                found.update(zip(indices, batch, strict=True))
                checked = (index for index in filter(required.__contains__, indices) if found[index])
                failed += [index for index in checked if any(self._violations(required[index], found[index][0]))]
                yield selected(range(indices.start, failed[0]) if failed else indices)
        if failed:
            again = [self._add_constraints(sentences[index], required[index]) for index in failed]
            results = itertools.chain.from_iterable(search(again, *self._constrained_search()))
            for index, more in zip(failed, results, strict=True):
                found[index] = found[index] + more
            yield selected(found)

    def searches(self) -> list[tuple[DecodeOptions, bytes | None]]:
        return super().searches() + [self._constrained_search()] * bool(self.options.protect or self._glossary)

    def _constrained_search(self) -> tuple[DecodeOptions, bytes | None]:
        beam = max(self.options.beam, MIN_CONSTRAINED_BEAM)
        return replace(self.options, beam=beam, n_best=beam, sample=False), self._phrase_encoder.word_edges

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
        return required.violations(self._tokenizer.decode_output(hypothesis.ids))

    def _join_parts(self, line: Line, texts: list[str]) -> str:
        return super()._join_parts(line, texts) if line.plan is None else line.plan.build(texts)[0]

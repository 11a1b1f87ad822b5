"""Splits a text into the segments that a model translates, and builds its translation from theirs.

    a text     has blocks, such as paragraphs and list items, whose wrapped lines are joined     (layout.py)
    a block    is one message, which may have a mnemonic, and ICU arguments with messages inside (markers.py)
    a message  has segments: its sentences, with a mask token for whatever must not change       (masking.py)

Each level adds its segments to one list, and returns a function that builds its translation from their outputs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import regex

from transformer.text.glossary import Glossary, Term
from transformer.text.languages import is_letter
from transformer.text.layout import Block, find_blocks
from transformer.text.markers import escape_apostrophes, find_markers, remove_mnemonic, unescape_apostrophes
from transformer.text.masking import MaskedText, hides_a_word, mask
from transformer.text.placeholders import (
    BLANK,
    MaskTokens,
    Placeholder,
    blank_out,
    find_placeholders,
    has_choice,
    split_choice,
)
from transformer.text.sentences import sentence_starts
from transformer.text.unmasking import unmask
from transformer.text.vocabulary import Vocabulary

# It takes the outputs for all of a text's segments. It returns a translation, and whether a span's place was guessed.
Builder = Callable[[Sequence[str]], tuple[str, bool]]
_SPACES = re.compile(r"\s*")
_ICU_QUOTE = re.compile(r"(?<!')'(?=[{}#]|$)")


@dataclass
class Segments:
    """What a text was split into."""

    masked: list[MaskedText] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # It is carried over, because the vocabulary lacks it.
    hides_words: bool = False  # Whether a placeholder holds words that should have been translated.
    closed_tags: frozenset[str] = frozenset()  # The names of the tags that are closed somewhere in the text.


@dataclass(frozen=True)
class Segmenter:
    vocabulary: Vocabulary
    mask_tokens: Callable[[], MaskTokens]  # It is called only when a text needs them, since it may run the model.
    can_write: Callable[[str], bool]
    language: str = "en"
    keeps_layout: bool = True  # Without this, a text is one segment, whatever breaks it has.
    splits: bool = True
    patterns: Sequence[regex.Pattern[str]] | None = ()  # The user's own placeholders. With None, nothing is protected.
    glossary: Glossary | None = None

    def segment(self, text: str) -> tuple[Segments, Builder]:
        spans = self._placeholders(text)
        found = Segments(closed_tags=frozenset(span.name for span in spans if span.kind == "closes"))
        if not self.keeps_layout:
            return found, self._message(text, found)
        parts = find_blocks(text, spans, self.language, self.vocabulary.is_word)
        return found, _joined([part if isinstance(part, str) else self._block(part, found) for part in parts])

    def find_terms(self, text: str) -> list[Term]:
        return self.glossary.find(text, self.language) if self.glossary else []

    def _placeholders(self, text: str) -> list[Placeholder]:
        return [] if self.patterns is None else find_placeholders(text, self.patterns)

    def _block(self, block: Block, found: Segments) -> Builder:
        text, mnemonic, escape = block.text, None, ""
        if not self.vocabulary.reads_entities:
            text, escape = unescape_apostrophes(text, self._placeholders(text))
        if self.patterns is not None and not block.gaps and ("&" in text or "_" in text):
            text, mnemonic = remove_mnemonic(text, blank_out(text, self._placeholders(text)), self.vocabulary.is_word)
        message = self._message(text, found)

        def build(outputs: Sequence[str]) -> tuple[str, bool]:
            translation, is_guessed = message(outputs)
            translation = escape_apostrophes(translation, escape) if escape else translation
            return block.wrap(mnemonic.put_on(translation) if mnemonic else translation), is_guessed

        return build

    def _message(self, text: str, found: Segments, in_plural: bool = False) -> Builder:
        placeholders = self._placeholders(text)
        spans, terms = self._find_spans(text, placeholders, found, in_plural)
        if not self.keeps_layout:
            spans = [span._replace(kind="mark") if span.kind == "break" else span for span in spans]
        if self.splits:
            spans = sorted(spans + self._sentence_gaps(text, spans))
        if self.vocabulary.reads_entities:
            spans, placeholders = _without_entities(spans), _without_entities(placeholders)
        mask_tokens = MaskTokens([], [])
        if any(span.kind not in ("break", "gap") for span in spans):
            mask_tokens = self.mask_tokens().unused_in(" ".join(term.translation for term in terms))
        parts = mask(text, spans, mask_tokens, found.closed_tags)
        first = len(found.masked)
        found.masked += [part for part in parts if isinstance(part, MaskedText)]
        own = slice(first, len(found.masked))
        choices = {span.text: span for span in placeholders if has_choice(span.text)}
        arguments = {each: self._choice(text, span, found, in_plural) for each, span in choices.items()}

        def build(outputs: Sequence[str]) -> tuple[str, bool]:
            translation, is_guessed = unmask(parts, outputs[own], self.patterns if placeholders else None)
            if not arguments:
                return translation, is_guessed
            built = {source: argument(outputs) for source, argument in arguments.items()}
            pattern = "|".join(map(re.escape, sorted(built, key=len, reverse=True)))
            translation = re.sub(pattern, lambda match: built[match[0]][0], translation)
            return translation, is_guessed or any(guessed for _, guessed in built.values())

        return build

    def _find_spans(
        self, text: str, placeholders: list[Placeholder], found: Segments, in_plural: bool
    ) -> tuple[list[Placeholder], list[Term]]:
        """Return all that is to be masked, and the glossary's terms. Each kind is sought in what the others left."""
        spans, protects = list(placeholders), self.patterns is not None
        if in_plural:
            spans += [Placeholder(*each.span(), "#") for each in re.finditer("#", blank_out(text, spans))]
        if protects:
            spans += find_markers(blank_out(text, spans))
        found.hides_words |= bool(spans) and hides_a_word(text, sorted(spans))
        terms = self.find_terms(blank_out(text, spans))
        found.terms += terms
        spans += [
            Placeholder(term.start, term.end, term.translation)
            for term in terms
            if self._must_insert(term, text[term.start : term.end])
        ]
        unknown = self.vocabulary.find_unknown(blank_out(text, spans)) if protects else []
        found.unknown += [span.text for span in unknown]
        return sorted(spans + unknown), terms

    def _must_insert(self, term: Term, source: str) -> bool:
        """A translation is put in like a placeholder if the model can't write it, or would hardly read the term."""
        is_shouted = term.is_variant and source.isupper()
        return is_shouted or not self.can_write(term.translation) or self.vocabulary.lacks(source)

    def _sentence_gaps(self, text: str, spans: Sequence[Placeholder]) -> list[Placeholder]:
        """The white space between the sentences. The splitter sees a name for each value, and no markup."""
        markup = [span for span in spans if span.kind != "word"]
        shown = blank_out(text, markup, " ")
        shown = blank_out(shown, [span for span in spans if span.kind == "word"]).replace(BLANK, "X")
        # A tag that closes, or a mark that touches the full stop, still belongs to the sentence before.
        trailing = {span.start: span.end for span in markup if span.kind in ("closes", "mark")}
        breaks = {span.start for span in markup if span.kind == "break"}
        gaps = []
        for start in sentence_starts(shown, self.language):
            end = start
            while shown[end - 1].isspace():
                end -= 1
            while end in trailing:
                end = trailing[end]
            start = _SPACES.match(text, end, start).end()  # type: ignore[union-attr]
            if start not in breaks:
                gaps.append(Placeholder(end, start, text[end:start], "gap"))
        return gaps

    def _choice(self, text: str, span: Placeholder, found: Segments, in_plural: bool) -> Builder:
        """Translate each message of a `plural` or `select` argument, and copy its syntax."""
        parts = split_choice(span.text)
        # An argument that touches a word holds only endings, as in file{n, plural, one {} other {s}}.
        if not parts or is_letter(text[span.start - 1 : span.start]):
            found.hides_words = True
            return _joined([span.text])
        if span.text.startswith("{{"):
            return _joined([parts[0], self._message(parts[1], found), parts[2]])
        in_plural |= re.search(r",\s*select\s*,", parts[0]) is None
        return _joined(
            [
                _valid_icu(part, self._message(part, found, in_plural)) if index % 2 else part
                for index, part in enumerate(parts)
            ]
        )


def _without_entities(spans: Sequence[Placeholder]) -> list[Placeholder]:
    return [span for span in spans if not (span.kind == "mark" and span.text.startswith("&"))]


def _valid_icu(source: str, message: Builder) -> Builder:
    """In ICU, an apostrophe before a brace begins a quotation, so the one of French d'{name} must be doubled."""

    def build(outputs: Sequence[str]) -> tuple[str, bool]:
        text, is_guessed = message(outputs)
        if any(text.count(brace) != source.count(brace) for brace in "{}"):
            return source, True
        return text if _ICU_QUOTE.search(source) else _ICU_QUOTE.sub("''", text), is_guessed

    return build


def _joined(parts: Sequence[str | Builder]) -> Builder:
    def build(outputs: Sequence[str]) -> tuple[str, bool]:
        built = [(part, False) if isinstance(part, str) else part(outputs) for part in parts]
        return "".join(text for text, _ in built), any(is_guessed for _, is_guessed in built)

    return build

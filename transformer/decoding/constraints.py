"""The constraints of `--glossary` and `--protect`: the terms and mask tokens that a sentence's output must contain."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformer.decoding.options import DecodeOptions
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
from transformer.settings import check_settings
from transformer.terminal import note
from transformer.text.glossary import Glossary, Term
from transformer.text.languages import is_letter
from transformer.text.masking import MaskedSpan
from transformer.text.placeholders import MaskTokens
from transformer.text.unmasking import has_mask_tokens
from transformer.tokenizers.base import Tokenizer

# A phrase is tokenized after a space and after a mark. Several marks are tried, since a vocabulary may lack some, or
# merge them with the phrase.
CONTEXTS = ("a ", "(", '"', "/", "1")
TRAILING_MARKS = ".,"  # A vocabulary may have one token for a bracket and the mark after it.
PHRASE_CACHE_SIZE = 1 << 12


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
        self.can_write = functools.lru_cache(PHRASE_CACHE_SIZE)(self._can_write)
        self.spellings = functools.lru_cache(PHRASE_CACHE_SIZE)(self._spellings)
        self.mask_tokens: dict[str, MaskTokens] = {}  # This caches the mask tokens for each prefix.

    def _can_write(self, phrase: str) -> bool:
        return next(self._encode_in_contexts(phrase), None) is not None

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
        standalone = [Spelling(ids, spaced or may_follow_letter) for spaced, ids in self._encode_in_contexts(phrase)]
        merged = (
            Spelling(ids, spaced or may_follow_letter)
            for mark in TRAILING_MARKS
            for spaced, ids in self._encode_in_contexts(phrase + mark)
            if all(ids[: len(each.tokens)] != each.tokens for each in standalone)
        )
        return (*standalone, *merged) if standalone else ()

    def _encode_in_contexts(self, phrase: str) -> Iterator[tuple[bool, tuple[int, ...]]]:
        """Yield whether a space comes before the phrase, and its tokens there."""
        for context in CONTEXTS:
            before, ids = self._encode(context.strip()), self._encode(context + phrase)
            phrase_ids, spaced = tuple(ids[len(before) :]), context.endswith(" ")
            is_separate = ids[: len(before)] == before and 0 < len(phrase_ids) <= MAX_SPELLING_TOKENS
            if is_separate and self._tokenizer.decode(ids) == context + phrase:
                yield spaced, phrase_ids
                if not spaced:
                    return

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_target([text])[0][len(self._tokenizer.target_start) : -1]


class SentenceConstraints(NamedTuple):
    """The mask tokens and glossary terms that one sentence's output must contain."""

    spans: tuple[MaskedSpan, ...]  # The spans of the whole masked text, which may have several sentences.
    indices: tuple[int, ...]  # The indices of the spans that are in this sentence.
    terms: Mapping[Term, int]  # For each term, how many of this sentence's spans come before it.

    def violations(self, output: str) -> tuple[bool, int]:
        """Return whether the mask tokens are wrong, and how many terms are missing."""
        has_wrong_mask_tokens = not has_mask_tokens(self.spans, self.indices, output)
        return has_wrong_mask_tokens, sum(not term.is_used_in(output) for term in self.terms)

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
        writable = [term for term in self.terms if phrase_encoder.can_write(term.translation)]
        for term in writable[: MAX_CONSTRAINTS - len(constraints)]:
            # A term stays inside its tags: those that are open at the next span.
            later = self.indices[self.terms[term] : len(numbers)]
            tags = self.spans[later[0]].inside if later else frozenset()
            for index in later:
                if self.spans[index].kind == "closes" and max(self.spans[index].inside) in tags:
                    closing = constraints[numbers[index]]
                    constraints[numbers[index]] = closing._replace(after=closing.after | {len(constraints)})
            constraint = phrase_constraint(term.translation)
            ends_word = constraint.ends_word and not term.is_variant  # The model may add a plural's ending.
            constraints.append(constraint._replace(inside=renumber(tags), ends_word=ends_word))
        return tuple(constraints)

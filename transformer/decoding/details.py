"""What `--details` adds to translations: their tokens, and the flags that say what a person should check."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from transformer.data.streams import chunked
from transformer.decoding.omissions import omitted_spans, word_tokens
from transformer.decoding.results import Decoded, Passage, Token, Translation
from transformer.inference.alignment import Alignment, align
from transformer.inference.placed import PlacedModel
from transformer.text.copying import is_untranslated
from transformer.text.numbers import numbers_differ
from transformer.text.places import UNREADABLE, Span, places
from transformer.text.tokenizer import Tokenizer

LINES_AT_ONCE = 512  # Enough to fill the rows, and few enough that a file's output keeps coming.
OPENING_TOKENS = 6  # By which a text that was cut short is found among its source's tokens.


def with_details(
    lines: Iterable[Decoded], model: PlacedModel, tokenizer: Tokenizer, translates: bool
) -> Iterator[Translation]:
    detailer = _Detailer(tokenizer, translates)
    for chunk in chunked(lines, LINES_AT_ONCE):
        passages = [passage for line in chunk for passage in _passages(line)]
        alignments = iter(align(model, [each.source for each in passages], [each.output for each in passages]))
        for line in chunk:
            yield detailer.detailed(line, [next(alignments) for _ in _passages(line)])


class _Detailer:
    def __init__(self, tokenizer: Tokenizer, translates: bool) -> None:
        self._tokenizer, self._translates = tokenizer, translates
        self._spelling = functools.cache(functools.partial(_spelling, tokenizer))
        self._piece = functools.cache(tokenizer.readable_piece)
        self._leading_tokens = len(tokenizer.encode_source([""])[0]) - 1  # Such as a language's.

    def detailed(self, line: Decoded, alignments: Sequence[Alignment]) -> Translation:
        translation, passages = line.translation, _passages(line)
        after_tag = len(line.text) - len(self._tokenizer.split_language_tag(line.text)[1])
        sources = _placed(line, self._spelt_source, line.text, after_tag)
        outputs = _placed(line, self._spelt_output, translation.text)
        tokens, omitted = [], []
        for passage, alignment, source, output in zip(passages, alignments, sources, outputs, strict=True):
            linked = _likeliest(alignment.links, source)
            columns = passage.output, alignment.log_probs.tolist(), output, linked
            tokens += [
                Token(self._piece(token), log_prob, written, read if written else None)
                for token, log_prob, written, read in zip(*columns, strict=True)
            ]
            if self._translates:
                words, written_words = word_tokens(line.text, source), word_tokens(translation.text, output)
                links = alignment.links[list(written_words)][:, list(words)]
                omitted += omitted_spans(line.text, list(words.values()), links)
        flags = self._flags(line, omitted) if self._translates and passages else []
        return replace(
            translation,
            flags=[*translation.flags, *flags],
            tokens=tokens,
            omitted=omitted,
            unknown_characters=self._unknown_characters(line, sources),
        )

    def _flags(self, line: Decoded, omitted: list[Span]) -> list[str]:
        decode = self._tokenizer.decode
        flags = {
            "omission": bool(omitted),
            "untranslated": any(is_untranslated(each.text, decode(each.output)) for each in _passages(line)),
            "numbers_differ": numbers_differ(line.text, line.translation.text),
        }
        return [name for name, raised in flags.items() if raised]

    def _spelt_source(self, passage: Passage) -> list[str]:
        """The prefix spells nothing of the user's line."""
        source = list(passage.source)
        own = self._tokenizer.encode_source([passage.text])[0][self._leading_tokens :]
        start = len(source) - len(own)
        if source[start + 1 :] != own[1:]:  # It was cut short. The first token may differ after a prefix in any case.
            opening = own[1:OPENING_TOKENS]
            starts = (place for place in range(len(source)) if source[place + 1 : place + OPENING_TOKENS] == opening)
            start = next(starts, start)
        return [self._spelling(token) if place >= start else "" for place, token in enumerate(source)]

    def _spelt_output(self, passage: Passage) -> list[str]:
        return ["" if token == self._tokenizer.unknown_id else self._spelling(token) for token in passage.output]

    def _unknown_characters(self, line: Decoded, sources: list[list[Span | None]]) -> list[str]:
        unknown, found = self._tokenizer.unknown_id, []
        for passage, spans in zip(_passages(line), sources, strict=True):
            if unknown not in passage.source:
                continue
            characters = list(dict.fromkeys(unicodedata.normalize("NFC", passage.text)))
            encoded = zip(characters, self._tokenizer.encode_source(characters), strict=True)
            # Marian's table can lack a piece though it has each of its characters.
            unread = (span for token, span in zip(passage.source, spans, strict=True) if token == unknown and span)
            found += [each for each, ids in encoded if unknown in ids] or [
                each for start, end in unread for each in line.text[start:end]
            ]
        return list(dict.fromkeys(found))


def _passages(line: Decoded) -> list[Passage]:
    return [part for part in line.parts if isinstance(part, Passage)]


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    return UNREADABLE if token == tokenizer.unknown_id else tokenizer.decode([token])


def _placed(line: Decoded, spell: Callable[[Passage], list[str]], text: str, start: int = 0) -> list[list[Span | None]]:
    """For each passage, the place in `text` of each token that `spell` gives."""
    spelt = [spell(part) if isinstance(part, Passage) else [part] for part in line.parts]
    spans = iter(places([spelling for part in spelt for spelling in part], text, start))
    by_part = [[next(spans) for _ in part] for part in spelt]
    return [own for part, own in zip(line.parts, by_part, strict=True) if isinstance(part, Passage)]


def _likeliest(links: np.ndarray, source: list[Span | None]) -> list[Span | None]:
    """For each output token, among the source's tokens that have a place."""
    is_placed = np.array([span is not None for span in source])
    return [source[best] for best in np.where(is_placed, links, -1).argmax(axis=1).tolist()]

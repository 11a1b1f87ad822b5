"""`--details`: each token's log-probability and position in the source, and the flags that say what to check.

The search keeps the log-probabilities. One teacher-forced pass gives the links: cross-attention weights, averaged over
heads. Tokens are then located in the user's text, and source words that get too little attention count as omitted.
"""

import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from transformer.decoding.alignment import Links, align
from transformer.decoding.results import Decoded, Passage, Span, Token, Translation
from transformer.engine.device_model import DeviceModel
from transformer.iterators import chunked
from transformer.text.checks import is_untranslated, numbers_differ
from transformer.text.languages import HAN_OR_KANA
from transformer.tokenizers.base import Tokenizer

CHUNK_LINES = 512  # This is enough to fill the batches, and few enough that a file's output keeps coming.
OPENING_TOKENS = 6  # A truncated text is located among its source's tokens by this many of its first tokens.

# Matching takes quadratic time, so it looks only this many characters past a difference, trying each in turn.
MATCH_WINDOWS = (32, 128, 512, 2048)
SURE_MATCH = 8  # This many equal characters in a row are assumed not to be a coincidence.

# These thresholds were tuned on newstest2009 with t5-small and flan-t5-small, and on Tatoeba's dev set with a small
# model. A source token's coverage is the sum of the links to it.
SHARPNESS = 1.5  # Links are raised to this power, so that many weak links don't add up to a strong one.
LOW_COVERAGE = 0.2  # A token's deficit rises from 0 at this share of the typical coverage to 1 at no coverage.
# These total deficits make an omission. A good translation may skip a few words, but never a whole sentence.
MAX_RUN_DEFICIT, MAX_SENTENCE_DEFICIT = 6, 2
# A small model may blend two sentences without fully ignoring either. So a sentence also counts as omitted if its mean
# coverage is below this share of the best sentence's. Very short sentences aren't compared.
MIN_SENTENCE_COVERAGE, MIN_COMPARED_TOKENS = 0.4, 3
_SENTENCE_END = re.compile(r"[.?!]\S*\s|[。？！।؟]")
_LETTER = re.compile(rf"[^\W_{HAN_OR_KANA}]")
_ALPHANUMERIC = re.compile(r"[^\W_]")

TextIds = Mapping[str, list[int]]  # Each passage's text, tokenised without the prefix.


def with_details(
    lines: Iterable[Decoded], model: DeviceModel, tokenizer: Tokenizer, translates: bool
) -> Iterator[Translation]:
    """Add tokens, omitted spans, unknown characters and flags to each line's translation."""
    builder = _DetailsBuilder(tokenizer, translates)
    for chunk in chunked(lines, CHUNK_LINES):
        passages = [passage for line in chunk for passage in _passages(line)]
        alignments = iter(align(model, [each.source for each in passages], [each.output for each in passages]))
        texts = [each.text for each in passages]
        text_ids = dict(zip(texts, tokenizer.encode_source(texts), strict=True))
        for line in chunk:
            yield builder.add_details(line, [next(alignments) for _ in _passages(line)], text_ids)


class _DetailsBuilder:
    def __init__(self, tokenizer: Tokenizer, translates: bool) -> None:
        self._tokenizer, self._translates = tokenizer, translates
        self._token_text = functools.cache(lambda token: tokenizer.decode_output([token]))
        self._piece = functools.cache(tokenizer.readable_piece)
        self._leading_tokens = len(tokenizer.encode_source([""])[0]) - 1  # For example, a language token.

    def add_details(self, line: Decoded, alignments: Sequence[Links], text_ids: TextIds) -> Translation:
        translation, passages = line.translation, _passages(line)
        after_tag = len(line.text) - len(self._tokenizer.split_language_tag(line.text)[1])
        sources = _locate_tokens(line, lambda each: self._source_texts(each, text_ids), line.text, after_tag)
        outputs = _locate_tokens(line, self._output_texts, translation.text)
        tokens, omitted = [], []
        for passage, alignment, source, output in zip(passages, alignments, sources, outputs, strict=True):
            linked = _linked_spans(alignment, source)
            columns = passage.output, passage.log_probs, output, linked
            tokens += [
                Token(self._piece(token), log_prob, output_span, source_span if output_span else None)
                for token, log_prob, output_span, source_span in zip(*columns, strict=True)
            ]
            if self._translates:
                words, output_words = word_tokens(line.text, source), word_tokens(translation.text, output)
                links = alignment[list(output_words)][:, list(words)]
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

    def _source_texts(self, passage: Passage, ids_by_text: TextIds) -> list[str]:
        """Return each source token's text, with "" for the prefix's tokens, which aren't in the user's line."""
        source = list(passage.source)
        text_ids = ids_by_text[passage.text][self._leading_tokens :]
        start = len(source) - len(text_ids)
        # A mismatch means that the source was truncated. The first token is skipped, since a prefix can change it.
        if source[start + 1 :] != text_ids[1:]:
            opening = text_ids[1:OPENING_TOKENS]
            starts = (index for index in range(len(source)) if source[index + 1 : index + OPENING_TOKENS] == opening)
            start = next(starts, start)
        start = max(start, 0)
        return [*[""] * start, *map(self._token_text, source[start:])]

    def _output_texts(self, passage: Passage) -> list[str]:
        return list(map(self._token_text, passage.output))

    def _unknown_characters(self, line: Decoded, sources: list[list[Span | None]]) -> list[str]:
        if "unknown_tokens" not in line.translation.flags:
            return []
        tokenizer = self._tokenizer
        text = unicodedata.normalize("NFC", tokenizer.split_language_tag(line.text)[1])
        characters = [each for each in dict.fromkeys(text) if not each.isspace()]
        encoded = zip(characters, tokenizer.encode_source(characters), strict=True)
        # Marian's vocabulary can lack a piece although it has each of its characters.
        in_pieces = (
            each
            for passage, spans in zip(_passages(line), sources, strict=True)
            for token, span in zip(passage.source, spans, strict=True)
            if token == tokenizer.unknown_id and span
            for each in line.text[slice(*span)]
        )
        return [each for each, ids in encoded if tokenizer.lacks(ids)] or list(dict.fromkeys(in_pieces))


def _passages(line: Decoded) -> list[Passage]:
    return [part for part in line.parts if isinstance(part, Passage)]


def _locate_tokens(
    line: Decoded, get_texts: Callable[[Passage], list[str]], text: str, start: int = 0
) -> list[list[Span | None]]:
    """For each passage, locate its tokens in `text`. `get_texts` gives the text of each token of a passage."""
    token_texts = [get_texts(part) if isinstance(part, Passage) else [part] for part in line.parts]
    spans = iter(token_offsets([token_text for part in token_texts for token_text in part], text, start))
    by_part = [[next(spans) for _ in part] for part in token_texts]
    return [part_spans for part, part_spans in zip(line.parts, by_part, strict=True) if isinstance(part, Passage)]


def _linked_spans(links: np.ndarray, source: list[Span | None]) -> list[Span | None]:
    """For each output token, return the span of the most strongly linked source token that has a span."""
    has_span = np.array([span is not None for span in source])
    return [source[best] for best in np.where(has_span, links, -1).argmax(axis=1).tolist()]


def token_offsets(token_texts: Sequence[str], text: str, start: int = 0) -> list[Span | None]:
    """Locate each token in `text[start:]`. White space belongs to no token.

    Tokenizers, normalisation and mask tokens all change the text, so the tokens are matched to it approximately.
    """
    characters, token_texts = list(map(_normalize, text[start:])), list(map(_normalize, token_texts))
    offsets = [offset for offset, normalized in enumerate(characters, start) for _ in normalized]
    decoded, original = "".join(token_texts), "".join(characters)
    bounds = itertools.pairwise([0, *itertools.accumulate(map(len, token_texts))])
    if decoded == original:  # Most lines need no matching.
        return [(offsets[first], offsets[end - 1] + 1) if first < end else None for first, end in bounds]
    by_character = _character_spans(decoded, original)
    token_spans: list[Span | None] = []
    for first, end in bounds:
        spans = [span for span in by_character[first:end] if span]
        token_spans.append((offsets[spans[0][0]], offsets[spans[-1][1] - 1] + 1) if spans else None)
    return token_spans


@functools.lru_cache(maxsize=2**16)
def _normalize(text: str) -> str:
    """NFKD without white space hides most of the changes that tokenizers make."""
    return "".join(unicodedata.normalize("NFKD", text).split())


def _character_spans(decoded: str, text: str) -> list[Span | None]:
    spans: list[Span | None] = []
    reached = 0
    for decoded_start, text_start, size in _equal_runs(decoded, text):
        spans += _spread(decoded_start - len(spans), reached, text_start)
        spans += [(offset, offset + 1) for offset in range(text_start, text_start + size)]
        reached = text_start + size
    return spans + _spread(len(decoded) - len(spans), reached, len(text))


def _spread(count: int, start: int, end: int) -> list[Span | None]:
    """Spread `count` unmatched characters over `text[start:end]`.

    If there are too few, they are a mask token or an unknown token, so each gets the whole range.
    """
    size = end - start
    if not size or count < size:
        return [(start, end) if size else None] * count
    return [(start + index * size // count, start + index * size // count + 1) for index in range(count)]


def _equal_runs(decoded: str, text: str) -> Iterator[tuple[int, int, int]]:
    """Yield the matching runs as (start in `decoded`, start in `text`, size)."""
    i = j = 0
    while i < len(decoded) and j < len(text):
        size = 0
        while i + size < len(decoded) and j + size < len(text) and decoded[i + size] == text[j + size]:
            size += 1
        runs = [(0, 0, size)] if size else _resynchronize(decoded, text, i, j)
        yield from ((i + di, j + dj, size) for di, dj, size in runs if size)
        di, dj, size = runs[-1]
        i, j = i + di + size, j + dj + size


def _resynchronize(decoded: str, text: str, i: int, j: int) -> list[tuple[int, int, int]]:
    """Return matching runs, relative to a difference, until the texts are back in step. The last may be empty."""
    for window in MATCH_WINDOWS:
        decoded_window, text_window = decoded[i : i + window], text[j : j + window]
        blocks = difflib.SequenceMatcher(None, decoded_window, text_window, autojunk=False).get_matching_blocks()
        # A lone letter or digit may be part of a mask token such as XY or Tom, and match only by chance.
        runs = [
            (a, b, size)
            for a, b, size in blocks
            if size != 1 or not (decoded_window[a].isascii() and decoded_window[a].isalnum())
        ]
        total = 0
        for count, (_, _, size) in enumerate(runs, 1):
            total += size
            if size >= SURE_MATCH or total > window // 2:
                return runs[:count]
        if max(len(decoded_window), len(text_window)) < window:
            break
    return runs


def word_tokens(text: str, spans: Sequence[Span | None]) -> dict[int, Span]:
    """Return the spans of the tokens that have a letter or a digit, by index. Punctuation is never an omission."""
    return {token: span for token, span in enumerate(spans) if span and _ALPHANUMERIC.search(text, *span)}


def omitted_spans(text: str, words: Sequence[Span], links: Float[np.ndarray, "output words"]) -> list[Span]:
    """Find the parts of the source that no output word attends to."""
    if not words:
        return []
    coverage = (links**SHARPNESS).sum(axis=0)
    # Models differ in how sharply they attend. The self-weighted mean is the typical coverage of the translated part.
    typical = (coverage**2).sum() / coverage.sum() if coverage.any() else 1
    deficits = (1 - coverage / (LOW_COVERAGE * typical)).tolist()
    omitted = list(_deficit_runs(deficits))
    sentences = list(_sentence_ranges(text, words))
    compared = [(first, end) for first, end in sentences if end - first >= MIN_COMPARED_TOKENS]
    means = {first: coverage[first:end].mean() for first, end in compared} if compared[1:] else {}
    min_mean = MIN_SENTENCE_COVERAGE * max(means.values(), default=0)
    omitted += [
        (first, end)
        for first, end in sentences
        if sum(deficits[first:end]) > MAX_SENTENCE_DEFICIT or means.get(first, min_mean) < min_mean
    ]
    if not omitted:
        return []
    is_omitted = np.zeros(len(words), bool)
    for first, end in omitted:
        is_omitted[first:end] = True
    edges = np.flatnonzero(np.diff(is_omitted, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [_extend_to_words(text, words[first][0], words[end - 1][1]) for first, end in edges]


def _deficit_runs(deficits: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Yield the runs with a large total deficit. Each ends where its sum peaks, as in Kadane's algorithm."""
    first, total, highest = 0, 0.0, 0.0
    for end, value in enumerate(deficits, 1):
        total += value
        if total <= 0:
            first, total, highest = end, 0, 0
        elif total > max(highest, MAX_RUN_DEFICIT):
            highest = total
            yield first, end


def _sentence_ranges(text: str, words: Sequence[Span]) -> Iterator[tuple[int, int]]:
    gaps = (text[end:start] for (_, end), (start, _) in itertools.pairwise(words))
    return itertools.pairwise(
        [0, *(token for token, gap in enumerate(gaps, 1) if _SENTENCE_END.search(gap)), len(words)]
    )


def _extend_to_words(text: str, start: int, end: int) -> Span:
    while start and _LETTER.match(text, start - 1) and _LETTER.match(text, start):
        start -= 1
    while _LETTER.match(text, end) and _LETTER.match(text, end - 1):
        end += 1
    return start, end

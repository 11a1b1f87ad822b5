"""`--details`: each token's log-probability and place in the source, and the flags that say what to check."""

import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.data.batching import Batch, power_of_two
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.results import Decoded, Passage, Span, Token, Translation
from transformer.decoding.scoring import forward_pairs
from transformer.engine.model import DeviceModel, ModelDef, Weights
from transformer.kernels.logits import NO_TOKEN
from transformer.model.attention import Heads, dot_product_attention
from transformer.model.masks import Mask, same_sentence
from transformer.parallel.devices import Devices, pmap
from transformer.streams import chunked
from transformer.text.checks import is_untranslated, numbers_differ
from transformer.text.languages import HAN_OR_KANA
from transformer.tokenizers.base import Tokenizer

LINES_AT_ONCE = 512  # Enough to fill the rows, and few enough that a file's output keeps coming.
OPENING_TOKENS = 6  # By which a text that was cut short is found among its source's tokens.

UNREADABLE = "\ufffd"  # What tokenizers write for a part of a character.
# Matching takes quadratic time, so it looks only this many characters past a difference.
REACHES = (32, 128, 512, 2048)
SURE_MATCH = 8  # This many equal characters in a row are taken to be no accident.

ROW_LENGTH = 128  # It holds nearly any sentence, so that one compiled program serves most files.
TINY = 1e-20

# These were settled on newstest2009, with t5-small and flan-t5-small, and on Tatoeba's dev set with a small run.
SHARPNESS = 1.5  # Links are raised to this power, so that many faint ones don't pass for a clear one.
FAINT = 0.2  # Of a typical token's links. With fewer, a token is in part neglected, and with none wholly.
# The neglected tokens that make an omission. A good translation passes over a few words, but over no whole sentence.
IN_A_STRETCH, IN_A_SENTENCE = 6, 2
# A small model blends two sentences, and neglects neither wholly. So it also counts that one's tokens have less
# than this share of the links that another's have.
SLIGHTED, SHORTEST_COMPARED = 0.4, 3
_SENTENCE_END = re.compile(r"[.?!]\S*\s|[。？！।؟]")
_LETTER = re.compile(rf"[^\W_{HAN_OR_KANA}]")


# For each token of a target: its log-probability, and how much it draws on each token of the source.


class Alignment(NamedTuple):
    log_probs: Float[np.ndarray, " target"]
    links: Float[np.ndarray, "target source"]  # Each row sums to 1.


# What `--details` adds to translations: their tokens, and the flags that say what a person should check.


def with_details(
    lines: Iterable[Decoded], model: DeviceModel, tokenizer: Tokenizer, translates: bool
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
    spans = iter(token_offsets([spelling for part in spelt for spelling in part], text, start))
    by_part = [[next(spans) for _ in part] for part in spelt]
    return [own for part, own in zip(line.parts, by_part, strict=True) if isinstance(part, Passage)]


def _likeliest(links: np.ndarray, source: list[Span | None]) -> list[Span | None]:
    """For each output token, among the source's tokens that have a place."""
    is_placed = np.array([span is not None for span in source])
    return [source[best] for best in np.where(is_placed, links, -1).argmax(axis=1).tolist()]


# Where each token lies in a text. Tokenizers, tidying and stand-ins all change a text, so the two are matched.


def token_offsets(spellings: Sequence[str], text: str, start: int = 0) -> list[Span | None]:
    """For tokens that spell `text[start:]`, or nearly. White space belongs to no token."""
    characters, spellings = list(map(_plain, text[start:])), list(map(_plain, spellings))
    kept = [place for place, plain in enumerate(characters, start) for _ in plain]
    by_character = _character_spans("".join(spellings), "".join(characters))
    found: list[Span | None] = []
    for first, end in itertools.pairwise([0, *itertools.accumulate(map(len, spellings))]):
        spans = [span for span in by_character[first:end] if span]
        found.append((kept[spans[0][0]], kept[spans[-1][1] - 1] + 1) if spans else None)
    return found


@functools.lru_cache(maxsize=2**16)
def _plain(text: str) -> str:
    """Most tokenizers' changes vanish in this form."""
    return "".join(unicodedata.normalize("NFKD", text).split())


def _character_spans(spelt: str, text: str) -> list[Span | None]:
    spans: list[Span | None] = []
    reached = 0
    for here, there, size in _equal_runs(spelt, text):
        spans += _shared_out(here - len(spans), reached, there)
        spans += [(place, place + 1) for place in range(there, there + size)]
        reached = there + size
    return spans + _shared_out(len(spelt) - len(spans), reached, len(text))


def _shared_out(count: int, start: int, end: int) -> list[Span | None]:
    """For characters that stand where the text has others. Fewer are a stand-in, or an unknown token, for all."""
    size = end - start
    if not size or count < size:
        return [(start, end) if size else None] * count
    return [(start + place * size // count, start + place * size // count + 1) for place in range(count)]


def _equal_runs(spelt: str, text: str) -> Iterator[tuple[int, int, int]]:
    """Each one's start in both, and its size."""
    here = there = 0
    while here < len(spelt) and there < len(text):
        size = 0
        while here + size < len(spelt) and there + size < len(text) and spelt[here + size] == text[there + size]:
            size += 1
        runs = [(0, 0, size)] if size else _after_difference(spelt, text, here, there)
        yield from ((here + ours, there + theirs, size) for ours, theirs, size in runs if size)
        ours, theirs, size = runs[-1]
        here, there = here + ours + size, there + theirs + size


def _after_difference(spelt: str, text: str, here: int, there: int) -> list[tuple[int, int, int]]:
    """Equal runs, counted from the difference, until the two are surely in step again. The last may be empty."""
    for reach in REACHES:
        ours, theirs = spelt[here : here + reach], text[there : there + reach]
        blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        # A capital or a digit alone may be part of a stand-in such as X1, met by chance.
        runs = [(a, b, size) for a, b, size in blocks if size != 1 or not (ours[a].isupper() or ours[a].isdigit())]
        total = 0
        for count, (_, _, size) in enumerate(runs, 1):
            total += size
            if size >= SURE_MATCH or total > reach // 2:
                return runs[:count]
        if max(len(ours), len(theirs)) < reach:
            break
    return runs


def align(model: DeviceModel, sources: Sentences, targets: Sentences) -> list[Alignment]:
    """One pass over all the positions at once, in the precision that decodes."""
    lengths = [power_of_two(max(*map(len, pair), ROW_LENGTH)) for pair in zip(sources, targets, strict=True)]
    program, found = _program(model.model_def, model.devices), {}
    for length in sorted(set(lengths)):  # A long pair doesn't widen the rows of the others.
        chosen = [index for index, own in enumerate(lengths) if own == length]
        pairs = TokenStore.of([sources[index] for index in chosen], [targets[index] for index in chosen])
        for place, result in forward_pairs(model, pairs, program, length):
            own = result[:, : 1 + pairs.source.lengths[place]].copy()
            found[chosen[place]] = Alignment(own[:, 0], own[:, 1:])
    return [found[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=8)
def _program(network: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    def log_probs_and_links(weights: Weights, batch: Batch) -> jax.Array:
        source, target, config = batch.source, batch.target, network.config
        live, asked = (source.segments > 0) | batch.mask, []

        def attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> Any:
            asked.append((queries, keys, values))  # The faster forms never hold their weights.
            return network.backend.attention(live)(queries, keys, values, mask, scaled)

        prediction: Any = network.bind(weights, live, attention, predicts=True, rounds=True)(source, target)
        labels = batch.labels.reshape(-1, 1)
        found = prediction.candidates(1, jnp.full_like(labels, NO_TOKEN), labels)
        log_probs = (found.logits[:, -1] - found.log_normalizer).reshape(batch.labels.shape)

        mask = Mask(same_sentence(target.segments, source.segments))
        # Each decoder layer attends to the target, and then to the source.
        layers = [
            dot_product_attention(queries.astype(jnp.float32), keys, values, mask, config.scale_attention)[1]
            for queries, keys, values in asked[config.encoder_layers + 1 :: 2]
        ]
        links = mixed_heads(layers, same_sentence(target.segments, target.segments)[:, 0])
        # Each token's links are moved to the left, so that they begin with its own source.
        own = mask.visible[:, 0].argmax(axis=-1, keepdims=True) + jnp.arange(links.shape[-1])
        return jnp.concatenate([log_probs[..., None], jnp.take_along_axis(links, own, -1, mode="clip")], -1)

    return network.cached(pmap(log_probs_and_links, devices, in_axes=(None, 0)), devices, "align")


def mixed_heads(
    layers: Sequence[Float[Array, "rows heads target source"]], together: Bool[Array, "rows target target"]
) -> Float[Array, "rows target source"]:
    """A mean of the heads' weights, in which those that align count most. No model says which they are.

    Such a head looks at one token, and at another for each word. So a head counts by the mutual information between
    the target's and the source's positions, in that sentence alone. Low layers count less, since their sharp heads
    follow the token that was last written, and not the one to come.
    """
    sentence_mean = together / together.sum(axis=-1, keepdims=True)
    links, total = jnp.zeros(()), jnp.zeros(())
    for depth, weights in enumerate(layers, 1):
        overall = jnp.einsum("rtu,rhus->rhts", sentence_mean, weights)
        divergence = (weights * jnp.log((weights + TINY) / (overall + TINY))).sum(axis=-1)
        shares = (depth * jnp.einsum("rtu,rhu->rht", sentence_mean, divergence)) ** 2 + TINY
        links += (shares[..., None] * weights).sum(axis=1)
        total += shares.sum(axis=1)
    return links / total[..., None]


# Finds the parts of a source on which no word of the output draws.


def word_tokens(text: str, places: Sequence[Span | None]) -> dict[int, Span]:
    """Those with a letter or a digit, by their numbers. Punctuation neither needs a counterpart nor is one."""
    return {token: span for token, span in enumerate(places) if span and any(map(str.isalnum, text[slice(*span)]))}


def omitted_spans(text: str, words: Sequence[Span], links: Float[np.ndarray, "output words"]) -> list[Span]:
    if not words:
        return []
    drawn = (links**SHARPNESS).sum(axis=0)
    # Models differ in how sharply they attend. Weighted by itself, the mean is that of the part that was translated.
    typical = (drawn**2).sum() / drawn.sum() if drawn.any() else 1
    neglect = (1 - drawn / (FAINT * typical)).tolist()
    is_omitted = np.zeros(len(words), bool)
    for first, end in _stretches(neglect):
        is_omitted[first:end] = True
    sentences = list(_sentences(text, words))
    means = {first: drawn[first:end].mean() for first, end in sentences if end - first >= SHORTEST_COMPARED}
    least = SLIGHTED * max(means.values(), default=0)
    for first, end in sentences:
        is_omitted[first:end] |= sum(neglect[first:end]) > IN_A_SENTENCE or means.get(first, least) < least
    edges = np.flatnonzero(np.diff(is_omitted, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [_whole_words(text, words[first][0], words[end - 1][1]) for first, end in edges]


def _stretches(neglect: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Each ends where its sum is highest, as in Kadane's search for the best subarray."""
    first, total, highest = 0, 0.0, 0.0
    for end, value in enumerate(neglect, 1):
        total += value
        if total <= 0:
            first, total, highest = end, 0, 0
        elif total > max(highest, IN_A_STRETCH):
            highest = total
            yield first, end


def _sentences(text: str, words: Sequence[Span]) -> Iterator[tuple[int, int]]:
    gaps = (text[end:start] for (_, end), (start, _) in itertools.pairwise(words))
    return itertools.pairwise(
        [0, *(token for token, gap in enumerate(gaps, 1) if _SENTENCE_END.search(gap)), len(words)]
    )


def _whole_words(text: str, start: int, end: int) -> Span:
    while start and _LETTER.match(text, start - 1) and _LETTER.match(text, start):
        start -= 1
    while _LETTER.match(text, end) and _LETTER.match(text, end - 1):
        end += 1
    return start, end

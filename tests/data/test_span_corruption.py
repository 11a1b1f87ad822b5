"""T5's noise, checked against its definition, and the sentinels of our own vocabularies."""

import collections
import itertools
import math

import numpy as np
import pytest

from transformer.data.demo import demo_pairs
from transformer.data.span_corruption import SpanCorruption, TextEncoder
from transformer.data.store import TokenStore
from transformer.errors import TransformerError
from transformer.tokenizers.bpe import train_bpe, with_sentinels

TEXTS = [text for pair in demo_pairs("train")[:400] for text in pair]
PLAIN = train_bpe(TEXTS, 600)
TOKENIZER = with_sentinels(PLAIN)
CORRUPTION = SpanCorruption(TOKENIZER)


def pairs_of(store):
    return [(store.source.sentence(index), store.target.sentence(index)) for index in range(len(store))]


def spans_of(target):
    assert target[0] == TOKENIZER.sentinels[0]
    assert target[-1] == TOKENIZER.end_id
    spans = {}
    for token in target[:-1]:
        if token in TOKENIZER.sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    return spans


def filled_in(source, target):
    spans = spans_of(target)
    assert [token for token in source if token in spans] == TOKENIZER.sentinels[: len(spans)]
    assert all(spans.values())
    assert not any(first in spans and second in spans for first, second in itertools.pairwise(source))
    return [each for token in source[:-1] for each in spans.get(token, [token])]


def test_the_target_fills_the_gaps_of_the_source_at_every_length():
    random = np.random.default_rng(0)
    texts = [random.integers(3, PLAIN.size, length) for length in (*range(2, 70), 568, 1999)]
    store = CORRUPTION.corrupt(texts, random)
    assert [filled_in(*pair) for pair in pairs_of(store)] == [text.tolist() for text in texts]

    again, rows = CORRUPTION.redraw(store, [[69, 3], [], [68]], random)
    assert rows == [[0, 1], [], [2]]
    assert [filled_in(*pair) for pair in pairs_of(again)] == [texts[index].tolist() for index in (69, 3, 68)]
    assert again.source.sentence(0) != store.source.sentence(69)
    for new, old in ((again.source, store.source), (again.target, store.target)):
        assert new.lengths.tolist() == old.lengths[[69, 3, 68]].tolist()


def test_a_source_of_512_tokens_has_the_lengths_that_t5_published():
    assert CORRUPTION.longest_text(512) == 568
    ((source, target),) = pairs_of(CORRUPTION.corrupt([np.full(568, 5)], np.random.default_rng(0)))
    assert (len(source), len(target)) == (512, 114)


def test_every_way_to_place_the_spans_is_equally_likely():
    store = CORRUPTION.corrupt([np.arange(3, 36)] * 3000, np.random.default_rng(0))
    counts = collections.Counter(tuple(target) for _, target in pairs_of(store))
    ways = math.comb(28 - 1, 1) * math.comb(5 - 1, 1)  # Two spans each of 28 shown and 5 hidden tokens.
    assert len(counts) == ways
    expected = 3000 / ways
    assert sum((count - expected) ** 2 / expected for count in counts.values()) < 1.5 * ways


@pytest.mark.parametrize("max_length", [128, 256, 2048])
def test_texts_are_joined_whole_with_15_percent_hidden_in_spans_of_three(max_length):
    texts = [(text, "") for text in (*TEXTS, "A <extra_id_0> runs.")]
    sources, targets, tally, _ = TextEncoder(TOKENIZER, str, "", max_length).encode(texts)
    pairs = pairs_of(TokenStore(sources, targets))
    tokens = [each for ids in PLAIN.encode_source(TEXTS) for each in ids[:-1]]
    assert [token for pair in pairs for token in filled_in(*pair)] == tokens
    assert (tally.kept, tally.sequences, sum(tally.skipped.values())) == (len(TEXTS), len(pairs), 1)
    assert 0.7 * max_length < sources.lengths.min() <= sources.lengths.max() <= max_length
    spans = [len(span) for _, target in pairs for span in spans_of(target).values()]
    assert sum(spans) / len(tokens) == pytest.approx(0.15, abs=0.005)
    assert np.mean(spans) == pytest.approx(3, abs=0.2)


def test_a_vocabulary_without_sentinels_and_a_tiny_limit_are_refused():
    with pytest.raises(TransformerError, match="sentinel"):
        SpanCorruption(PLAIN)
    with pytest.raises(TransformerError, match="--max-length 3"):
        CORRUPTION.longest_text(3)


@pytest.mark.parametrize(
    ("before", "space", "after"), [("I see", " ", " cat."), ("我看见", "", "猫。"), ("(", "", ")"), ("", "", " cat")]
)
def test_a_typed_sentinel_gives_the_tokens_that_training_has(before, space, after):
    (ids,) = TOKENIZER.encode_source([f"{before}{space}<extra_id_12>{after}"])
    place = ids.index(TOKENIZER.sentinels[12])
    assert ids[:place] == PLAIN.encode_source([before])[0][:-1]
    assert TOKENIZER.decode(ids) == f"{before}<extra_id_12>{after}"

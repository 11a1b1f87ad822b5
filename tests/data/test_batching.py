import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.data import batching
from transformer.data.batching import (
    CorpusWeight,
    Position,
    RowShape,
    choose_row_shape,
    epoch_order,
    pack_into_rows,
    training_rows,
)
from transformer.data.demo import demo_pairs
from transformer.data.store import Side, TokenStore, open_store, write_store


def store_of(lengths):
    """Every token of pair n is n + 3."""
    return TokenStore(*(Side.of([[n + 3] * pair[side] for n, pair in enumerate(lengths)]) for side in (0, 1)))


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 12)), min_size=1, max_size=60))
def test_packing_keeps_each_pair_whole_and_once(lengths):
    store, shape = store_of(lengths), RowShape(20, 12)
    rows = pack_into_rows(store, np.arange(len(lengths)), shape)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    batch = store.batch(rows, shape, start_id=1)
    for index, row in enumerate(rows):
        for segment, pair in enumerate(row, 1):
            (source_length, target_length), token = lengths[pair], pair + 3
            source, target = batch.source.segments[index] == segment, batch.target.segments[index] == segment
            assert batch.source.tokens[index, source].tolist() == [token] * source_length
            assert batch.labels[index, target].tolist() == [token] * target_length
            assert batch.target.tokens[index, target].tolist() == [1] + [token] * (target_length - 1)
            assert batch.target.positions[index, target].tolist() == list(range(target_length))


def test_rows_are_nearly_full():
    rng = np.random.default_rng(0)
    targets = rng.gamma(6, 2.5, 4000).astype(int) + 2
    store = store_of(list(zip((targets * rng.uniform(1, 1.5, 4000)).astype(int), targets, strict=True)))
    shape = choose_row_shape(store)
    rows = pack_into_rows(store, np.arange(4000), shape)
    assert (len(store.source.tokens) + len(store.target.tokens)) / (len(rows) * sum(shape)) > 0.94


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300)), min_size=1, max_size=20))
def test_rows_are_whole_tiles_and_hold_the_longest_pair(lengths):
    shape = choose_row_shape(store_of(lengths))
    assert shape.source % 16 == shape.target % 16 == 0
    assert (np.array(lengths) <= shape).all()


def test_reading_resumes_from_any_position(monkeypatch):
    monkeypatch.setattr(batching, "BLOCK_PAIRS", 8)
    arguments = store_of([(1 + n % 7, 1 + n % 5) for n in range(30)]), [CorpusWeight(30, 1)], RowShape(10, 8), 3
    rows = list(itertools.islice(training_rows(*arguments, Position()), 60))
    assert rows[-1][1].epoch >= 2
    for index, (_, position) in enumerate(rows[:-5]):
        assert list(itertools.islice(training_rows(*arguments, position), 5)) == rows[index + 1 : index + 6]


def test_weights_are_repeat_counts():
    counts = Counter(epoch_order([CorpusWeight(10, 2.5), CorpusWeight(20, 0.5)], seed=0, epoch=0).tolist())
    assert sorted(counts[pair] for pair in range(10)) == [2] * 5 + [3] * 5
    assert sorted(counts[pair] for pair in range(10, 30)) == [0] * 10 + [1] * 10


@pytest.mark.parametrize("vocab_size", [2**16, 2**16 + 1])
def test_the_store_keeps_the_highest_id(tmp_path, vocab_size):
    write_store(tmp_path, [([[1, 2]], [[3]]), ([[vocab_size - 1]], [[4, 5]])], vocab_size)
    store = open_store(tmp_path, vocab_size)
    assert store.source.tokens.tolist() == [1, 2, vocab_size - 1]
    assert store.target.lengths.tolist() == [1, 2]


def test_the_demos_test_sentences_are_unseen():
    assert not dict(demo_pairs("test")).keys() & dict(demo_pairs("train") + demo_pairs("valid")).keys()

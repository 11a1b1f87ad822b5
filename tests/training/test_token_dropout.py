import jax
import numpy as np
import pytest

from tests.support.models import PAPER, batch_of, sentences
from transformer.training.step import TokenDropout, drop_tokens

ROWS = [sentences(PAPER, [30, 50, 7], seed) for seed in range(200)]
BATCH, SEEDS = batch_of(PAPER, ROWS, ROWS, length=96), np.arange(200, dtype=np.uint32)


def test_each_side_drops_at_its_rate_and_nothing_else_changes():
    found = drop_tokens(BATCH, TokenDropout(0.1, 0.3), PAPER, SEEDS)
    for before, after, rate in ((BATCH.source, found.source, 0.1), (BATCH.target, found.target, 0.3)):
        is_word = ~np.isin(before.tokens, [PAPER.pad_id, PAPER.start_id, PAPER.end_id])
        changed = np.asarray(after.tokens != before.tokens)
        assert changed[is_word].mean() == pytest.approx(rate, abs=0.015)
        assert not changed[~is_word].any()
        assert (after.tokens[changed] == PAPER.pad_id).all()
        np.testing.assert_array_equal(after[1:], before[1:])
    np.testing.assert_array_equal(found.labels, BATCH.labels)


def test_a_rows_dropped_tokens_do_not_depend_on_the_rest_of_the_batch():
    whole = drop_tokens(BATCH, TokenDropout(0.2, 0.2), PAPER, SEEDS)
    part = drop_tokens(jax.tree.map(lambda leaf: leaf[7:9], BATCH), TokenDropout(0.2, 0.2), PAPER, SEEDS[7:9])
    jax.tree.map(lambda alone, among: np.testing.assert_array_equal(alone, among[7:9]), part, whole)

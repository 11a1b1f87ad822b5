"""The accelerators' output layer against sorting every logit."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from transformer.kernels.accelerator.decoding import SinglePassLogits
from transformer.kernels.logits import NO_TOKEN

ROWS = 6
candidates = jax.jit(SinglePassLogits.candidates, static_argnums=(1, 4))


def test_greedy_decodings_one_candidate_and_one_requested_token():
    logits = np.random.default_rng(0).standard_normal((ROWS, 700), np.float32)
    logits[:, [699, 300, 290, 5]] = 9  # Ties go to the lowest id.
    banned = np.array([[NO_TOKEN] * 2, [5, 5], [5, 290], [5, 290], [7, 8], [7, 8]])
    requested = np.array([[NO_TOKEN], [600], [NO_TOKEN], [300], [5], [8]])
    found = candidates(SinglePassLogits(logits), 1, banned, requested, False)
    np.testing.assert_array_equal(found.tokens, np.c_[[5, 290, 300, 699, 290, 5], requested])
    np.testing.assert_array_equal(found.logits, np.c_[[9] * ROWS, [-np.inf, logits[1, 600], -np.inf, 9, 9, -np.inf]])
    np.testing.assert_allclose(found.log_normalizer, logsumexp(logits, axis=1), rtol=1e-6)


@pytest.mark.parametrize(("vocab", "count"), [(40, 5), (1024, 1), (3001, 5)])
def test_candidates_leave_out_banned_tokens_and_add_requested_ones(vocab, count):
    logits = np.random.default_rng(0).standard_normal((ROWS, vocab), np.float32)
    logits[0, -1] = logits[1, 30:33] = logits[2, [vocab - 2, 5, 7]] = 20
    logits[3, 3], logits[4] = 60, logits[4] - 300  # A banned token with nearly all the mass, and a row far below 0.
    order, none = np.argsort(-logits, kind="stable"), np.full((ROWS, 1), NO_TOKEN)
    banned, requested = np.hstack([order[:, [0, 9, 0]], none]), np.hstack([order[:, [4, 30, 9]], none])
    banned[:3, [0, 2]] = NO_TOKEN

    found = candidates(SinglePassLogits(logits), count, banned, requested, True)

    rest = np.where((np.hstack([banned, requested])[..., None] == np.arange(vocab)).any(axis=1), -np.inf, logits)
    tokens = np.hstack([np.argsort(-rest, kind="stable")[:, :count], requested])
    np.testing.assert_array_equal(found.tokens, tokens)
    np.testing.assert_array_equal(found.logits[:, :-2], np.take_along_axis(logits, tokens[:, :-2], 1))
    assert np.isneginf(found.logits[:, -2:]).all()
    np.testing.assert_allclose(found.log_normalizer, logsumexp(logits, axis=1), rtol=1e-6)
    np.testing.assert_allclose(found.rest_log_normalizer, logsumexp(rest, axis=1), rtol=1e-6)


def test_candidates_beyond_the_allowed_tokens_have_no_logit():
    banned, requested = np.tile([0, 1, 3], (ROWS, 1)), np.full((ROWS, 1), NO_TOKEN)
    found = candidates(SinglePassLogits(np.ones((ROWS, 4), np.float32)), 5, banned, requested, False)
    np.testing.assert_array_equal(found.logits, [[1] + [-np.inf] * 4] * ROWS)
    np.testing.assert_array_equal(found.tokens, [[2, 0, 1, 3, NO_TOKEN]] * ROWS)
    assert found.rest_log_normalizer is None


def test_a_nan_reaches_only_its_own_rows_logsumexp():
    logits, none = np.zeros((ROWS, 600), np.float32), np.full((ROWS, 1), NO_TOKEN)
    logits[2, 300] = np.nan
    found = candidates(SinglePassLogits(logits), 1, none, none, False)
    np.testing.assert_array_equal(np.isnan(found.log_normalizer), np.arange(ROWS) == 2)

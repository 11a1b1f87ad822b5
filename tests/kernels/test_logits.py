import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from transformer.kernels.logits import NO_TOKEN, StoredLogits, top_tokens


@pytest.mark.parametrize(("vocab", "count"), [(2048, 1), (3001, 5), (9000, 64)])
def test_block_selection_equals_sorting(vocab, count):
    logits = np.random.default_rng(0).standard_normal((12, vocab)).astype(np.float32)
    logits[0, -1], logits[1, 130:133], logits[2, [900, 5]] = 9, [7, 9, 8], 9
    expected = np.argsort(-logits, kind="stable")[:, :count]
    np.testing.assert_array_equal(jax.jit(top_tokens, static_argnums=1)(logits.T, count)[1], expected)


def test_candidates_leave_out_banned_tokens_and_add_requested_ones():
    logits = np.random.default_rng(0).standard_normal((6, 500)).astype(np.float32)
    order = np.argsort(-logits)
    none = np.full((6, 1), NO_TOKEN)
    banned, requested = np.hstack([order[:, [0, 9]], none]), np.hstack([order[:, [2, 400, 9]], none])
    found = jax.jit(lambda: StoredLogits(jax.numpy.asarray(logits.T)).candidates(3, banned, requested))()
    np.testing.assert_array_equal(found.tokens[:, :5], order[:, [1, 3, 4, 2, 400]])
    np.testing.assert_array_equal(found.logits[:, :5], np.take_along_axis(logits, order[:, [1, 3, 4, 2, 400]], 1))
    assert np.isneginf(found.logits[:, 5:]).all()
    np.testing.assert_allclose(found.log_normalizer, logsumexp(logits, axis=1), rtol=1e-6)
    assert found.rest_log_normalizer is None


def test_the_rests_logsumexp_is_exact_when_a_banned_token_holds_nearly_all_the_probability():
    logits = np.random.default_rng(0).standard_normal((6, 500)).astype(np.float32)
    logits[:, 0] = 40
    banned, requested = np.zeros((6, 1), int), np.tile([1, NO_TOKEN], (6, 1))
    found = jax.jit(lambda: StoredLogits(jax.numpy.asarray(logits.T)).candidates(3, banned, requested, True))()
    np.testing.assert_allclose(found.rest_log_normalizer, logsumexp(logits[:, 2:], axis=1), rtol=1e-6)

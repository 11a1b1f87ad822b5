"""The native output layer, of one model and of an ensemble, against StoredLogits, which has every logit."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from transformer.kernels.ensemble import averaged
from transformer.kernels.logits import NO_TOKEN, StoredLogits

# Candidates are rescored in float32, but the rest of a logsumexp is summed from int8 logits.
LOGSUMEXP_TOLERANCE = {"float32": 1e-4, "int8": 0.03}
# Rows, width, vocabulary and count. Most tests share the last two, and so their compiled programs.
SMALL, WORTH_EIGHT_THREADS = (7, 35, 70, 8), (13, 67, 4099, 8)
SHAPES = [(1, 5, 3, 9), (2, 16, 64, 1), SMALL, WORTH_EIGHT_THREADS]
LISTED = 6


class Case(NamedTuple):
    x: np.ndarray
    table: np.ndarray
    bias: np.ndarray | None
    count: int
    banned: np.ndarray
    requested: np.ndarray

    @property
    def logits(self):
        # Unlike a matmul, this gives equal tokens equal logits.
        logits = (self.x[:, None].astype(float) * self.table).sum(axis=-1).astype(np.float32)
        return logits if self.bias is None else logits + self.bias


def random_case(random, rows, width, vocab, count):
    """The lists hold tokens from among the best, some twice, some in both lists, and some NO_TOKEN."""
    x = random.standard_normal((rows, width), np.float32)
    table = (random.standard_normal((vocab, width), np.float32) + 0.5) * 2 / width**0.5
    case = Case(x, table, random.standard_normal(vocab, np.float32), count, None, None)
    best = np.argsort(-case.logits, axis=1)[:, :10].astype(np.int32)
    lists = np.take_along_axis(best[None], random.integers(best.shape[1], size=(2, rows, LISTED)), axis=2)
    banned, requested = np.where(random.random(lists.shape) < 0.3, NO_TOKEN, lists)
    return case._replace(banned=banned, requested=requested)


@jax.jit(static_argnames="count")
def _plain(logits, count, banned, requested):
    return StoredLogits(logits.T).candidates(count, banned, requested, sum_rest=True)


@jax.jit(static_argnames=("backend", "count"))
def _native(backend, x, table, bias, live, count, banned, requested):
    return backend.prediction(x, table, bias, live).candidates(count, banned, requested, sum_rest=True)


def native(backend, case, live=None):
    live, table = np.ones(len(case.x), bool) if live is None else live, backend.convert_output_kernel(case.table)
    return jax.device_get(_native(backend, case.x, table, case.bias, live, case.count, case.banned, case.requested))


def assert_equals_plain(backend, case):
    found = native(backend, case)
    expected = jax.device_get(_plain(case.logits, case.count, case.banned, case.requested))
    np.testing.assert_allclose(found.logits, expected.logits, rtol=1e-5, atol=1e-4)
    filled = expected.logits > -np.inf  # The other entries may hold any token.
    np.testing.assert_array_equal(found.tokens[filled], expected.tokens[filled])
    assert ((found.tokens >= NO_TOKEN) & (found.tokens < len(case.table))).all()
    has_7_bits = backend.precision == "int8" and "avx512vnni" not in backend.library.instruction_set.features
    tolerance = {"rtol": 1e-5, "atol": LOGSUMEXP_TOLERANCE[backend.precision] * (1.5 if has_7_bits else 1)}
    np.testing.assert_allclose(found.log_normalizer, expected.log_normalizer, **tolerance)
    np.testing.assert_allclose(found.rest_log_normalizer, expected.rest_log_normalizer, **tolerance)


@pytest.fixture(params=[1, 3, 8], ids="{} threads".format)
def threaded(request, backend):
    return backend.with_threads(request.param)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_banned_and_requested_tokens(backend, random, shape):
    for _ in range(5):
        assert_equals_plain(backend, random_case(random, *shape))


def test_no_bias_and_empty_lists(backend, random):
    case = random_case(random, *SMALL)
    nothing = np.full_like(case.banned, NO_TOKEN)
    assert_equals_plain(backend, case._replace(bias=None, banned=nothing, requested=nothing))


def test_threads_share_the_vocabulary(threaded, random):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    assert_equals_plain(threaded, case)
    assert_equals_plain(threaded, case._replace(x=np.maximum(case.x - 1.5, 0)))


def test_ties_go_to_the_lowest_id(threaded, random):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    for kinds in (1, 3, 900):
        kind = random.integers(kinds, size=len(case.table))
        assert_equals_plain(threaded, case._replace(table=case.table[kind], bias=case.bias[kind]))


@pytest.mark.parametrize("allowed", [0, 1, 5])
def test_fewer_tokens_are_allowed_than_asked_for(backend, random, allowed):
    case = random_case(random, *SMALL)
    banned = np.array([random.permutation(len(case.table)) for _ in case.x], np.int32)
    banned[:, :allowed] = NO_TOKEN
    assert_equals_plain(backend, case._replace(banned=banned))


@pytest.mark.parametrize("low", [-np.inf, -1e9, -50])
def test_a_bias_may_rule_out_whole_panels(threaded, random, low):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    case.bias[:1500] = case.bias[-200:] = low
    assert_equals_plain(threaded, case)


def test_a_banned_token_may_hold_nearly_all_the_probability(backend, random):
    case = random_case(random, *SMALL)
    case.bias[-1], case.banned[:, 0] = 200, len(case.table) - 1
    assert_equals_plain(backend, case)


@pytest.mark.parametrize("slope", [-0.5, 0.5])
def test_logits_that_climb_or_fall_far(threaded, random, slope):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    assert_equals_plain(threaded, case._replace(bias=slope * np.arange(len(case.table), dtype=np.float32)))


def test_dead_rows_have_no_candidates_and_change_no_other(threaded, random):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    whole = native(threaded, case)
    for share in (0, 0.2, 0.7):
        live = random.random(len(case.x)) < share
        found = native(threaded, case._replace(x=np.where(live[:, None], case.x, np.nan)), live)
        np.testing.assert_array_equal(found.logits, np.where(live[:, None], whole.logits, -np.inf))
        np.testing.assert_array_equal(found.tokens[live], whole.tokens[live])
        np.testing.assert_allclose(found.log_normalizer[live], whole.log_normalizer[live], atol=1e-4)
        assert np.isfinite(found.log_normalizer).all()


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_non_finite_input_spoils_its_own_row_only(threaded, random, number):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    clean = native(threaded, case)
    case.x[0, -1] = number
    found = native(threaded, case)
    assert not np.isfinite(found.log_normalizer[0])
    assert ((found.tokens >= NO_TOKEN) & (found.tokens < len(case.table))).all()
    for each, expected in zip(found, clean, strict=True):
        np.testing.assert_array_equal(each[1:], expected[1:])


@pytest.mark.parametrize("token", [0, 2000, -1])
def test_one_nan_logit_makes_the_logsumexp_nan(threaded, random, token):
    case = random_case(random, *WORTH_EIGHT_THREADS)
    case.bias[100] = 100  # Panels far below the best are skipped, but a NaN in them mustn't be.
    case.bias[token] = np.nan
    assert np.isnan(native(threaded, case).log_normalizer).all()


def test_whole_rows_of_logits_for_sampling(backend, random):
    case = random_case(random, *SMALL)
    prediction = backend.prediction(case.x, backend.convert_output_kernel(case.table), case.bias)
    np.testing.assert_allclose(prediction.logits().T, case.logits, atol=5 * LOGSUMEXP_TOLERANCE[backend.precision])


@jax.jit(static_argnames=("backend", "count"))
def _native_average(backend, members, live, count, banned, requested):
    predictions = [backend.prediction(*member, live) for member in members]
    return averaged(predictions).candidates(count, banned, requested, sum_rest=True)


def native_average(backend, cases, live):
    members = [(case.x, backend.convert_output_kernel(case.table), case.bias) for case in cases]
    return jax.device_get(_native_average(backend, members, live, *cases[0][-3:]))


@pytest.mark.parametrize("shape", [SHAPES[0], WORTH_EIGHT_THREADS], ids=str)
def test_an_ensemble_chooses_by_the_mean_probability(backend, random, shape):
    rows, width, vocab, count = shape
    cases = [random_case(random, rows, width + extra, vocab, count) for extra in range(3)]
    cases[1] = cases[1]._replace(bias=None)
    log_mean = np.log(np.mean([np.exp(each.logits) / np.exp(each.logits).sum(1, keepdims=True) for each in cases], 0))
    logits = log_mean + np.mean([np.log(np.exp(each.logits).sum(1, keepdims=True)) for each in cases], 0)
    expected = jax.device_get(_plain(logits, *cases[0][-3:]))
    found = native_average(backend.with_threads(3), cases, np.ones(rows, bool))
    tolerance = 1.5 * LOGSUMEXP_TOLERANCE[backend.precision]
    np.testing.assert_allclose(found.logits, expected.logits, atol=tolerance)
    np.testing.assert_allclose(found.log_normalizer, expected.log_normalizer, atol=tolerance)
    np.testing.assert_allclose(found.rest_log_normalizer, expected.rest_log_normalizer, atol=2 * tolerance)
    filled = expected.logits > -np.inf
    np.testing.assert_allclose(
        np.take_along_axis(logits, found.tokens, axis=1)[filled], expected.logits[filled], atol=tolerance
    )


def test_an_ensemble_skips_dead_rows_and_shows_a_members_nan(backend, random):
    cases = [random_case(random, *SMALL) for _ in range(2)]
    live = np.ones(len(cases[0].x), bool)
    clean = native_average(backend, cases, live)
    live[0], cases[1].x[1, -1] = False, np.nan
    found = native_average(backend, cases, live)
    assert np.isneginf(found.logits[0, : cases[0].count]).all()
    assert np.isnan(found.logits[1, : cases[0].count]).all()
    np.testing.assert_array_equal(found.logits[2:], clean.logits[2:])

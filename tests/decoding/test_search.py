"""Searches over a table of logits, which depend on the position and the last two tokens."""

import functools
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from transformer.decoding.search import Stepper, run_scans
from transformer.decoding.selection import nucleus, top_tokens
from transformer.decoding.state import Search, new_slots

START, END, VOCAB = 1, 0, 4


def tables(count, length, end_bias=0.0):
    logits = 2 * np.random.default_rng(0).standard_normal((count, length, VOCAB, VOCAB, VOCAB)).astype(np.float32)
    logits[..., END] += end_bias
    return logits


@functools.partial(jax.jit, static_argnums=0)
def _run(search, table):
    count, cap = table.shape[:2]

    # The cache is each beam's token before last, so a wrong parent gives wrong logits.
    def step(before, tokens, positions, running):
        logits = table[jnp.arange(count)[:, None], positions[:, None], before, tokens]
        return logits.reshape(-1, VOCAB).T, tokens, running

    model = Stepper(step, lambda before, parents, _: jnp.take_along_axis(before, parents, axis=1))
    keys = jnp.stack([jnp.arange(count), jnp.zeros(count, int)], axis=1).astype(jnp.uint32)
    slots = jax.tree.map(jnp.asarray, new_slots(search, np.full(count, cap), keys, cap))
    return run_scans(search, model, slots, jnp.full((count, search.beam), START), steps=2, scans=cap)[0]


def run(table, **settings):
    slots = jax.device_get(_run(Search(START, END, **settings), table))
    found = [
        [(tuple(tokens[:length].tolist()), score) for tokens, length, score, _ in zip(*slot, strict=True)]
        for slot in zip(*slots.finished, strict=True)
    ]
    return found, slots.position


def log_probs(table, tokens):
    context = [START, START, *tokens]
    return log_softmax(table[len(tokens), context[-2], context[-1]].astype(np.float64))


def score(table, tokens):
    return sum(log_probs(table, tokens[:place])[token] for place, token in enumerate(tokens))


def every_output(cap):
    words = range(1, VOCAB)
    ended = [(*body, END) for length in range(cap) for body in itertools.product(words, repeat=length)]
    return ended + list(itertools.product(words, repeat=cap))


@pytest.mark.parametrize(
    ("settings", "penalty"),
    [
        ({"alpha": 0.6}, lambda n: ((5 + n) / 6) ** 0.6),
        ({"alpha": 2.0, "length_penalty": "average"}, lambda n: n**2),
        ({"alpha": -0.5, "length_penalty": "average"}, lambda n: n**-0.5),
    ],
)
def test_a_wide_beam_equals_brute_force(settings, penalty):
    table = tables(30, 4)
    found, _ = run(table, beam=108, n_best=3, **settings)
    for one, hypotheses in zip(table, found, strict=True):
        best = sorted(every_output(4), key=lambda tokens: -score(one, tokens) / penalty(len(tokens)))[:3]
        assert [tokens for tokens, _ in hypotheses] == best
        np.testing.assert_allclose([value for _, value in hypotheses], [score(one, each) for each in best], atol=1e-5)


def plain_beam_search(table, beam, stop_at=None):
    live, finished = [()], []
    for length in range(1, len(table) + 1):
        ranked = sorted(((*old, new) for old in live for new in range(VOCAB)), key=lambda each: -score(table, each))
        finished += [each for each in ranked[:beam] if each[-1] == END or length == len(table)]
        live = [each for each in ranked if each[-1] != END][:beam]
        if stop_at and len(finished) >= stop_at:
            break
    return max(finished, key=lambda each: score(table, each) / ((5 + len(each)) / 6) ** 0.6)


@pytest.mark.parametrize(("stopping", "stop_at"), [("bound", None), ("finished", 2)])
def test_stopping_early_equals_a_plain_search(stopping, stop_at):
    table = tables(40, 12)
    found, positions = run(table, beam=2, stopping=stopping)
    assert [best for ((best, _),) in found] == [plain_beam_search(one, 2, stop_at) for one in table]
    assert positions.mean() < 8


def test_greedy_follows_the_likeliest_token():
    table = tables(20, 8)
    for one, ((tokens, value),) in zip(table, run(table)[0], strict=True):
        assert all(token == log_probs(one, tokens[:place]).argmax() for place, token in enumerate(tokens))
        assert tokens[-1] == END or len(tokens) == 8
        assert value == pytest.approx(score(one, tokens), abs=1e-5)


@pytest.mark.parametrize("beam", [1, 3])
def test_rules_hold_and_leave_the_score_the_models(beam):
    table = tables(40, 7, end_bias=1)
    rules = {"forced_ids": (3, 2), "min_length": 4, "no_repeat_ngram": 2, "repetition_penalty": 1.5}
    for one, ((tokens, value),) in zip(table, run(table, beam=beam, **rules)[0], strict=True):
        assert tokens[:2] == (3, 2)
        assert END not in tokens[:4]
        assert max(Counter(itertools.pairwise(tokens)).values()) == 1
        assert value == pytest.approx(score(one, tokens), abs=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_a_model_that_favours_stopping_or_blanks_still_writes_text(beam):
    table = tables(20, 8, end_bias=40)
    table[..., 1] += 20
    for ((tokens, _),) in run(table, beam=beam, blank_ids=(END, 1), banned_ids=(2,))[0]:
        assert 3 in tokens
        assert 2 not in tokens


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.3, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.09, 0.04]),
        ({"top_k": 2}, [0, 0.4, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0.3, 0.2]),
    ],
)
def test_sampling_draws_from_the_distribution(settings, weights):
    table = np.broadcast_to(np.log(np.float32([0.1, 0.4, 0.3, 0.2])), (4000, 1, VOCAB, VOCAB, VOCAB))
    shares = np.bincount([tokens[0] for ((tokens, _),) in run(table, sample=True, **settings)[0]], minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.parametrize(("vocab", "count"), [(2048, 1), (3001, 5)])
def test_block_selection_equals_sorting(vocab, count):
    logits = np.random.default_rng(0).standard_normal((6, 2, vocab)).astype(np.float32)
    logits[0, 0, -1], logits[1, 0, 130:133] = 9, [7, 9, 8]
    expected = np.argsort(-logits, kind="stable")[..., :count]
    np.testing.assert_array_equal(
        jax.jit(top_tokens, static_argnums=(1, 2))(logits.reshape(12, -1).T, 2, count)[1], expected
    )


def test_the_nucleus_equals_sorting():
    logits = 3 * np.random.default_rng(0).standard_normal((20, 500)).astype(np.float32)
    needed = (np.cumsum(-np.sort(-np.exp(log_softmax(logits, axis=1))), axis=1) < 0.9).sum(axis=1) + 1
    np.testing.assert_array_equal(np.isfinite(nucleus(logits, 0.9)).sum(axis=1), needed)

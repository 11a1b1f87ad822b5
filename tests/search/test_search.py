"""Searches over a table of logits, which depend on the position and the last two tokens."""

import functools
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import chisquare

from transformer.decoding.options import DecodeOptions
from transformer.kernels.logits import StoredLogits
from transformer.search.greedy import sample
from transformer.search.loop import DecoderFunctions, run_scans
from transformer.search.state import SearchConfig, Sentence, SpecialTokens, new_slots, slot_settings

START, END, VOCAB = 1, 0, 4


def tables(count, length, end_bias=0.0):
    logits = 2 * np.random.default_rng(0).standard_normal((count, length, VOCAB, VOCAB, VOCAB)).astype(np.float32)
    logits[..., END] += end_bias
    return logits


@functools.partial(jax.jit, static_argnums=0)
def _run(search, settings, table):
    count, max_new_tokens, *_, vocab = table.shape

    # The cache is each beam's token before last, so a wrong parent gives wrong logits.
    def step(before, tokens, positions, _):
        logits = table[jnp.arange(count)[:, None], positions[:, None], before, tokens]
        return StoredLogits(logits.reshape(-1, vocab).T), tokens

    model = DecoderFunctions(step, lambda before, parents: jnp.take_along_axis(before, parents, axis=1))
    slots, cache = (
        jax.tree.map(jnp.asarray, new_slots(search, count, max_new_tokens)),
        jnp.full((count, search.beam), START),
    )
    return run_scans(search, settings, model, slots, cache, settings.max_new_tokens, steps=2, scans=max_new_tokens)[0]


def run(table, forced=(), banned=(), blank=(), each=None, renormalises=False, forces_end=False, free=0, **shared):
    """`each` holds one dict of options for each slot, which override the `shared` ones."""
    count, max_new_tokens = table.shape[:2]
    options = [DecodeOptions(**{"beam": 1, "min_length": 0} | shared | row) for row in each or [{}] * count]
    by_slot = [
        slot_settings([Sentence([], max_new_tokens, forced, (slot, 0), free)], own, max_new_tokens)
        for slot, own in enumerate(options)
    ]
    settings = jax.tree.map(lambda *arrays: np.concatenate(arrays), *by_slot)
    special = SpecialTokens(START, END, banned, blank, renormalises, forces_end)
    slots = jax.device_get(_run(SearchConfig.of(options[0], special), settings, table))
    found = [
        [(tuple(tokens[:length].tolist()), score) for tokens, length, score, _ in zip(*slot, strict=True)][: row.n_best]
        for row, *slot in zip(options, *slots.finished[:4], strict=True)
    ]
    return found, slots.position


def log_probs(table, tokens):
    context = [START, START, *tokens]
    return log_softmax(table[len(tokens), context[-2], context[-1]].astype(np.float64))


def score(table, tokens):
    return sum(log_probs(table, tokens[:place])[token] for place, token in enumerate(tokens))


def every_output(max_new_tokens):
    words = range(1, VOCAB)
    ended = [(*body, END) for length in range(max_new_tokens) for body in itertools.product(words, repeat=length)]
    return ended + list(itertools.product(words, repeat=max_new_tokens))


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


def test_a_free_first_token_counts_in_the_length_but_not_in_the_ranking_score():
    table = tables(30, 4)
    found, _ = run(table, forced=(3,), free=1, beam=108, n_best=3, alpha=2.0, length_penalty="average")
    outputs = [tokens for tokens in every_output(4) if tokens[0] == 3]
    for one, hypotheses in zip(table, found, strict=True):
        best = sorted(outputs, key=lambda tokens: (score(one, (3,)) - score(one, tokens)) / len(tokens) ** 2)[:3]
        assert [tokens for tokens, _ in hypotheses] == best
        np.testing.assert_allclose([value for _, value in hypotheses], [score(one, each) for each in best], atol=1e-5)


def test_greedy_follows_the_likeliest_token():
    table = tables(20, 8)
    for one, ((tokens, value),) in zip(table, run(table)[0], strict=True):
        assert all(token == log_probs(one, tokens[:place]).argmax() for place, token in enumerate(tokens))
        assert tokens[-1] == END or len(tokens) == 8
        assert value == pytest.approx(score(one, tokens), abs=1e-5)


@pytest.mark.parametrize("beam", [1, 3])
def test_logits_processors_apply_but_the_reported_log_prob_is_the_models(beam):
    table = tables(40, 7, end_bias=1)
    options = {"forced": (3, 2), "min_length": 4, "no_repeat_ngram": 2, "repetition_penalty": 1.5}
    for one, ((tokens, value),) in zip(table, run(table, beam=beam, **options)[0], strict=True):
        assert tokens[:2] == (3, 2)
        assert END not in tokens[:4]
        assert max(Counter(itertools.pairwise(tokens)).values()) == 1
        assert value == pytest.approx(score(one, tokens), abs=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_a_model_that_favours_stopping_or_blanks_still_writes_text(beam):
    table = tables(20, 8, end_bias=40)
    table[..., 1] += 20
    for ((tokens, _),) in run(table, beam=beam, blank=(END, 1), banned=(2,))[0]:
        assert 3 in tokens
        assert 2 not in tokens


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.3, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.09, 0.04]),
        ({"top_k": 2}, [0, 0.4, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0.3, 0.2]),
        ({"top_p": 1e-60}, [0, 1, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_distribution(settings, weights):
    table = np.broadcast_to(np.log(np.float32([0.1, 0.4, 0.3, 0.2])), (4000, 1, VOCAB, VOCAB, VOCAB))
    shares = np.bincount([tokens[0] for ((tokens, _),) in run(table, sample=True, **settings)[0]], minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert not shares[np.array(weights) == 0].any()


def test_a_slots_top_k_does_not_depend_on_the_other_slots():
    table = np.broadcast_to(np.linspace(0, -1, 200, dtype=np.float32), (900, 1, 1, 1, 200))
    drawn = {}
    for others in (3, 20, 100, 150, 10**6):
        found = run(table, sample=True, each=[{"top_k": 3}, {"top_k": others}] * 450)[0]
        drawn[others], theirs = np.array([tokens[0] for ((tokens, _),) in found]).reshape(-1, 2).T
        assert 0.9 * min(others, 200) - 1 <= theirs.max() < others
        np.testing.assert_array_equal(drawn[others], drawn[3])
    assert set(drawn[3]) == {0, 1, 2}


def plain_logits(table, tokens, penalty, size, log_probabilities):
    """Apply the repetition penalty and the n-gram ban, as transformers defines them."""
    values = log_probs(table, tokens) if log_probabilities else table[len(tokens), *[START, START, *tokens][-2:]].copy()
    for token in set(tokens):
        values[token] = values[token] * penalty if values[token] < 0 else values[token] / penalty
    grams = {tokens[first : first + size] for first in range(len(tokens) - size + 1)}
    ending = tokens[len(tokens) - size + 1 :]
    return [-np.inf if (*ending, token) in grams else value for token, value in enumerate(values)]


REPEATS = [{"repetition_penalty": penalty, "no_repeat_ngram": size} for penalty in (0.5, 2) for size in (1, 2, 3)] * 4


def test_greedy_follows_each_slots_logits_processors():
    table = tables(len(REPEATS), 7, end_bias=-2)
    for one, options, ((tokens, _),) in zip(table, REPEATS, run(table, each=REPEATS)[0], strict=True):
        for place, token in enumerate(tokens):
            assert token == np.argmax(plain_logits(one, tokens[:place], *options.values(), log_probabilities=False))


def test_a_wide_beam_follows_each_slots_logits_processors():
    table = tables(len(REPEATS), 4)
    each = [options | {"alpha": slot / 10} for slot, options in enumerate(REPEATS)]
    found = run(table, each=each, beam=108, length_penalty="average")[0]
    for one, (penalty, size, alpha), ((best, _),) in zip(table, map(dict.values, each), found, strict=True):
        ranks = {
            tokens: sum(plain_logits(one, tokens[:n], penalty, size, True)[tokens[n]] for n in range(len(tokens)))
            / len(tokens) ** alpha
            for tokens in every_output(4)
        }
        assert best == max(ranks, key=ranks.get)


def renormalized_rank(table, tokens, penalty, size, min_length):
    """With START banned, and the end forced in the table's last place."""
    total = 0
    for place, token in enumerate(tokens[: len(table) - 1]):
        values = np.array(plain_logits(table, tokens[:place], penalty, size, True))
        values[[START, END] if place < min_length else [START]] = -np.inf
        total += values[token] - np.logaddexp.reduce(values) if np.isfinite(values[token]) else -np.inf
    return total / len(tokens)


def test_a_wide_beam_that_renormalises_and_forces_the_end_equals_brute_force():
    table = tables(len(REPEATS), 5)
    each = [options | {"min_length": slot // 8} for slot, options in enumerate(REPEATS)]
    table[..., START] += 20
    model = {"banned": (START,), "blank": (END,), "renormalises": True, "forces_end": True}
    found = run(table, each=each, beam=24, length_penalty="average", alpha=1, **model)[0]
    outputs = [tokens for tokens in every_output(5) if tokens[-1] == END != tokens[0] and START not in tokens]
    for one, options, ((tokens, value),) in zip(table, each, found, strict=True):
        best = max(outputs, key=lambda output: renormalized_rank(one, output, *options.values()))
        assert tokens == best or (tokens == best[:-1] and len(best) == 5)
        assert value == pytest.approx(score(one, tokens), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"sample": True, "top_k": 1}])
def test_a_forced_end_is_left_out_unless_the_model_chose_it(options):
    table = tables(60, 3)
    free, forced = ([tokens for ((tokens, _),) in run(table, forces_end=on, **options)[0]] for on in (False, True))
    assert forced == [tokens if tokens[-1] == END else tokens[:-1] for tokens in free]
    assert {tokens[-1] == END for tokens in free if len(tokens) == 3} == {False, True}


@pytest.mark.parametrize("top_p", [None, 1, 0.9, 0.3, 1e-9])
def test_samples_follow_the_nucleus_that_sorting_finds(top_p):
    draws, weights = 20_000, np.exp(np.random.default_rng(0).standard_normal(300)).astype(np.float32)
    order, expected = np.argsort(-weights), weights.astype(np.float64)
    expected[order[np.cumsum(expected[order]) - expected[order] >= (top_p or 1) * expected.sum()]] = 0
    seeds, masses = jax.random.split(jax.random.key(0), draws), top_p and np.full(draws, top_p, np.float32)
    counts = np.bincount(jax.jit(sample)(seeds, np.tile(weights, (draws, 1)), masses), minlength=len(weights))
    assert not counts[expected == 0].any()
    assert (
        top_p == 1e-9 or chisquare(counts[expected > 0], draws * expected[expected > 0] / expected.sum()).pvalue > 1e-3
    )

"""The search with constraints, over a table of logits that depend on the position and the last token."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from transformer.decoding.options import DecodeOptions
from transformer.kernels.logits import StoredLogits
from transformer.search.constraints import Constraint, Spelling
from transformer.search.loop import DecoderFunctions, run_scans
from transformer.search.state import SearchConfig, Sentence, SpecialTokens, new_slots, slot_settings

END, SUFFIX, VOCAB, CAP, SLOTS = 0, 5, 6, 7, 40
# Each token is a whole word, except SUFFIX, which continues the word before it.
EDGES = bytes([0, 2, 2, 2, 2, 3])
OPTIONS = DecodeOptions(beam=8, alpha=0, min_length=0)
TABLE = 2 * np.random.default_rng(0).standard_normal((SLOTS, CAP, VOCAB, VOCAB)).astype(np.float32)
TABLE[..., END] = -9
TABLE[:, -1, :, END] = 20


@functools.partial(jax.jit, static_argnums=0)
def _run(search, settings):
    def step(cache, tokens, positions, _):
        logits = jnp.asarray(TABLE)[jnp.arange(SLOTS)[:, None], positions[:, None], tokens]
        return StoredLogits(logits.reshape(-1, VOCAB).T), cache

    slots = jax.tree.map(jnp.asarray, new_slots(search, SLOTS, CAP))
    model = DecoderFunctions(step, lambda cache, _: cache)
    return run_scans(search, settings, model, slots, (), settings.max_new_tokens, 1, CAP)[0]


def best(*constraints):
    settings = slot_settings([Sentence([], CAP, constraints=constraints)] * SLOTS, OPTIONS, CAP, True)
    finished = jax.device_get(_run(SearchConfig.of(OPTIONS, SpecialTokens(END, END), EDGES), settings).finished)
    return [
        ("".join(map(str, tokens[0, : length[0]])), log_prob[0]) if rank[0] > -np.inf else None
        for tokens, length, log_prob, rank in zip(*finished[:4], strict=True)
    ]


def phrase(*tokens, **fields):
    return Constraint((Spelling(tokens, True),), True, **fields)


def scores(slot, outputs):
    tokens = np.array([[END, *map(int, output)] for output in outputs])
    places = np.arange(tokens.shape[1] - 1)
    return log_softmax(TABLE[slot], axis=-1)[places, tokens[:, :-1], tokens[:, 1:]].sum(axis=1)


def test_a_phrase_is_written_whole_and_mostly_in_the_best_place():
    def holds(output):
        return any(output[place : place + 2] == "12" and output[place + 2] != "5" for place in range(CAP - 2))

    every = [output for body in itertools.product("12345", repeat=CAP - 1) if holds(output := "".join(body) + "0")]
    losses = []
    for slot, (output, log_prob) in enumerate(best(phrase(1, 2))):
        assert holds(output + "0")
        assert log_prob == pytest.approx(scores(slot, [output])[0], abs=1e-4)
        losses.append(scores(slot, every).max() - log_prob)
    assert np.mean(np.array(losses) < 1e-4) > 0.7


def test_exact_phrases_come_once_in_order_and_inside_their_tags():
    one = frozenset([0])
    opens, inner = phrase(1, exact=True, toggles=one), phrase(2, exact=True, inside=one)
    closes = phrase(3, exact=True, after=frozenset([0, 1]), inside=one, toggles=one)
    for output, _ in best(opens, inner, closes):
        assert [token for token in output if token in "123"] == ["1", "2", "3"]
        assert not any(token + "5" in output for token in "123")


def test_nothing_ends_without_its_phrases():
    assert best(phrase(1, 1, 1, 1), phrase(2, 2, 2, 2)) == [None] * SLOTS

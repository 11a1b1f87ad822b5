"""The cached, paged engine against the plain model over whole rows."""

import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.models import PAPER, T5_LIKE, batch_of, logits_of, random_params, sentences
from transformer import TransformerError
from transformer.decoding import engine as engines
from transformer.decoding.engine import Engine
from transformer.decoding.pool import Sentence
from transformer.decoding.shapes import choose_shape
from transformer.decoding.state import Search
from transformer.devices import local_devices

LENGTHS = [3, 40, 17, 1, 16, 33, 8, 25, 12, 5, 30, 2, 19, 7, 32, 9, 4, 21, 14, 6]


@functools.cache
def engine_for(config, devices=2, precision="float32"):
    return Engine(config, random_params(config), precision, local_devices(devices))


def decode(config, sources, devices=2, slots=4, cap=None, precision="float32", **settings):
    jobs = [Sentence(ids, cap or len(ids) + 5) for ids in sources]
    search = Search(config.start_id, config.end_id, **settings)
    found = list(engine_for(config, devices, precision).run(jobs, search, slots))
    assert sorted(index for index, _ in found) == list(range(len(sources)))
    return [hypotheses for _, hypotheses in sorted(found)]


def uncached(config, source, output, length=48):
    log_probs = log_softmax(logits_of(config, batch_of(config, [[source]], [[output]], length))[0], axis=-1)
    return log_probs[: len(output)], log_probs[np.arange(len(output)), output].sum()


@pytest.mark.parametrize("config", [PAPER, T5_LIKE])
def test_cached_greedy_equals_uncached(config):
    sources = sentences(config, LENGTHS)
    for source, (best,) in zip(sources, decode(config, sources), strict=True):
        log_probs, forced = uncached(config, source, best.ids)
        assert best.ids == log_probs.argmax(axis=-1).tolist()
        assert best.log_prob == pytest.approx(forced, abs=1e-3)


def test_every_beams_score_equals_the_forced_score():
    sources = sentences(T5_LIKE, LENGTHS)
    found = decode(T5_LIKE, sources, beam=3, n_best=3)
    assert max(len(best.ids) for best, *_ in found) > 32  # Ancestry is followed across pages.
    for source, hypotheses in zip(sources, found, strict=True):
        assert len({tuple(each.ids) for each in hypotheses}) == 3
        for each in hypotheses:
            assert each.log_prob == pytest.approx(uncached(T5_LIKE, source, each.ids)[1], abs=1e-3)


def test_batch_size_and_order_change_nothing():
    sources = sentences(T5_LIKE, LENGTHS)
    decoded = functools.partial(decode, T5_LIKE, beam=3, n_best=3)
    together = decoded(sources)
    for other in (decoded(sources[::-1])[::-1], [decoded([source])[0] for source in sources]):
        for first, second in zip(together, other, strict=True):
            assert [each.ids for each in first] == [each.ids for each in second]
            assert first[0].log_prob == pytest.approx(second[0].log_prob, abs=1e-3)


@pytest.mark.parametrize("count", [0, 1, 7, 9])
def test_few_lines_on_eight_devices(count):
    sources = sentences(PAPER, LENGTHS)
    expected = [best.ids for (best,) in decode(PAPER, sources)][:count]
    assert [best.ids for (best,) in decode(PAPER, sources[:count], devices=8)] == expected


def test_outputs_that_outgrow_the_pages_still_come_whole():
    sources = sentences(PAPER, [4] * 16)
    for source, (best,) in zip(sources, decode(PAPER, sources, cap=100, min_length=100), strict=True):
        assert len(best.ids) == 100
        assert best.log_prob == pytest.approx(uncached(PAPER, source, best.ids, 100)[1], abs=2e-3)


def test_all_lengths_need_few_shapes():
    jobs = [(0, Sentence([5] * length, 2 * length + 16)) for length in range(1, 201)]
    assert len({choose_shape([job], 1, 16) for job in jobs}) <= 5
    assert len({choose_shape(jobs[start : start + 20], 2, 16) for start in range(0, 200, 20)}) <= 6


def test_running_out_of_memory_retries_smaller(monkeypatch, capfd):
    sources = sentences(PAPER, LENGTHS)
    expected, real, fitting = decode(PAPER, sources), engines.empty_state, 4

    def limited(model, search, shape, devices):
        if shape.slots > fitting:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(model, search, shape, devices)

    monkeypatch.setattr(engines, "empty_state", limited)
    assert [best.ids for (best,) in decode(PAPER, sources * 2, slots=8)] == [best.ids for (best,) in expected * 2]
    assert "Out of device memory" in capfd.readouterr().err
    fitting = 0
    with pytest.raises(TransformerError, match="--beam"):
        decode(PAPER, sources, beam=2)  # A search whose state is not at hand.


# One scale serves a whole row of int8 values, so their rounding errors are about three times bfloat16's.
@pytest.mark.parametrize(("precision", "per_token"), [("bfloat16", 0.02), ("int8", 0.05)])
def test_lower_precisions_score_their_output_nearly_as_float32_does(precision, per_token):
    sources = sentences(PAPER, LENGTHS)
    for source, (best,) in zip(sources, decode(PAPER, sources, precision=precision), strict=True):
        assert best.log_prob == pytest.approx(uncached(PAPER, source, best.ids)[1], abs=per_token * len(best.ids))

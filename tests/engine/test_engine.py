"""The cached, paged engine against the plain model over whole rows."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.support.engines import LENGTHS, best_ids, decode, device_model, engine_for, uncached_log_probs
from tests.support.hardware import AVX2, BFLOAT16_AND_VNNI, GPU, TPU
from tests.support.models import BART_LIKE, PAPER, SHALLOW, T5_LIKE, sentences
from transformer import TransformerError
from transformer.engine import runner
from transformer.engine.device_model import ModelDef
from transformer.engine.shapes import choose_shapes, default_slots
from transformer.kernels.backend import XlaBackend
from transformer.model.config import ModelConfig

MARIAN_LIKE = replace(SHALLOW, attention_bias=True, output_bias=True, vocab_size=600)


@pytest.mark.parametrize(("config", "hardware"), [(PAPER, AVX2), (T5_LIKE, AVX2), (MARIAN_LIKE, GPU), (BART_LIKE, GPU)])
def test_cached_greedy_equals_uncached(config, hardware):
    sources = sentences(config, LENGTHS)
    for source, (best,) in zip(sources, decode(engine_for(config, hardware=hardware), sources), strict=True):
        log_probs, forced = uncached_log_probs(config, source, best.ids)
        assert list(best.ids) == log_probs.argmax(axis=-1).tolist()
        assert best.log_prob == pytest.approx(forced, abs=1e-3)


@pytest.mark.parametrize("hardware", [AVX2, TPU], ids=["cpu", "tpu"])
def test_every_beams_score_equals_the_forced_score(hardware):
    sources = sentences(T5_LIKE, LENGTHS)
    found = decode(engine_for(T5_LIKE, hardware=hardware), sources, beam=3, n_best=3)
    assert max(map(len, best_ids(found))) > 32  # Ancestry is followed across pages.
    for source, hypotheses in zip(sources, found, strict=True):
        assert len({tuple(each.ids) for each in hypotheses}) == 3
        for each in hypotheses:
            assert each.log_prob == pytest.approx(uncached_log_probs(T5_LIKE, source, each.ids)[1], abs=1e-3)


@pytest.mark.slow
def test_batch_size_and_order_change_nothing():
    sources = sentences(T5_LIKE, LENGTHS)
    decoded = functools.partial(decode, engine_for(T5_LIKE), beam=3, n_best=3)
    together = decoded(sources)
    for other in (decoded(sources[::-1])[::-1], [decoded([source])[0] for source in sources]):
        for first, second in zip(together, other, strict=True):
            assert [each.ids for each in first] == [each.ids for each in second]
            assert first[0].log_prob == pytest.approx(second[0].log_prob, abs=1e-3)
    # What the cache held before leaves no trace, so a resumed file equals an unbroken one.
    assert decoded(sources) == together


@pytest.mark.parametrize("count", [0, 1, 7, 9])
@pytest.mark.slow
def test_few_lines_on_eight_devices(count):
    sources = sentences(SHALLOW, LENGTHS)
    expected = best_ids(decode(engine_for(SHALLOW), sources))[:count]
    assert best_ids(decode(engine_for(SHALLOW, devices=8), sources[:count])) == expected


@pytest.mark.slow
def test_beams_that_outgrow_the_pages_continue_in_a_larger_runner():
    sources = sentences(SHALLOW, [4] * 16)
    found = decode(engine_for(SHALLOW), sources, max_new_tokens=100, min_length=100, beam=2)
    for source, (best,) in zip(sources, found, strict=True):
        assert len(best.ids) == 100
        assert best.log_prob == pytest.approx(uncached_log_probs(SHALLOW, source, best.ids, 100)[1], abs=2e-3)


def test_an_output_of_1000_tokens_is_decoded_once(monkeypatch):
    positions, real = [], runner.ModelRunner.finish_round

    def recording(self):
        positions.append(self.blocks.occupancy.length)
        return real(self)

    monkeypatch.setattr(runner.ModelRunner, "finish_round", recording)
    (source,) = sentences(SHALLOW, [4])
    ((best,),) = decode(engine_for(SHALLOW), [source], max_new_tokens=1000, min_length=1000)
    assert positions == sorted(set(positions))
    assert len(best.ids) == 1000
    assert best.log_prob == pytest.approx(uncached_log_probs(SHALLOW, source, best.ids, 1000)[1], rel=1e-5)


def test_all_lengths_need_few_shapes():
    shapes = functools.partial(
        choose_shapes, device_model(SHALLOW).model_def, devices=2, max_slots=16, concurrent=False
    )
    lengths = np.arange(1, 201)
    assert len({shapes(lengths[start : start + 1]) for start in range(200)}) <= 5
    assert len({shapes(lengths[start : start + 20]) for start in range(0, 200, 20)}) <= 6


@pytest.mark.parametrize(
    ("busy", "max_slots", "on_a_cpu", "on_a_gpu"),
    [
        (3, 1024, 4, 4),
        (6, 1024, 4, 16),
        (20, 1024, 16, 32),
        (115, 1024, 16, 128),
        (900, 1024, 1024, 1024),
        (19, 100, 16, 25),
    ],
)
def test_an_accelerators_batch_sizes_have_no_gap(busy, max_slots, on_a_cpu, on_a_gpu):
    model_defs = (device_model(SHALLOW, hardware=hardware).model_def for hardware in (AVX2, GPU))
    slots = [choose_shapes(each, np.full(8 * busy, 20), 8, max_slots, concurrent=False)[0].slots for each in model_defs]
    assert slots == [on_a_cpu, on_a_gpu]


def test_an_accelerator_has_fewer_pages_for_outputs_that_will_be_at_different_stages():
    model_def = device_model(SHALLOW, hardware=GPU).model_def
    mixed, alike = np.tile([30] * 20 + [100], 300), np.full(6000, 40)
    shapes = [choose_shapes(model_def, lengths, 1, 1024, concurrent=False)[0] for lengths in (mixed, alike)]
    sizes = [(each.slots, each.source_pages, each.target_pages) for each in shapes]
    assert sizes == [(1024, 3328, 2048), (1024, 3328, 3072)]


def test_the_batch_size_follows_the_models_size_and_an_accelerators_free_memory():
    base, large = ModelConfig(), ModelConfig(width=2048, heads=32, decoder_layers=24)
    cpu, gpu = XlaBackend(AVX2, "float32"), XlaBackend(GPU, "bfloat16")
    assert default_slots(ModelDef(SHALLOW, cpu), 1) > default_slots(ModelDef(base, cpu), 1) == 128
    assert default_slots(ModelDef(base, gpu), 4, free_bytes=20 * 10**9) == 256
    # The large model's cache takes 50 MB for a source and an output of 128 tokens each.
    slots = [default_slots(ModelDef(large, gpu), 1, gigabytes * 10**9) for gigabytes in (0, 8, 9, 60)]
    assert slots == [1, 64, 64, 512]


def test_running_out_of_memory_retries_smaller_and_is_remembered(monkeypatch, capfd):
    sources, engine = sentences(SHALLOW, LENGTHS), engine_for(SHALLOW)
    expected, real, fitting = best_ids(decode(engine, sources)), runner.empty_state, 4

    def limited(model_def, search, shape):
        if shape.slots > fitting:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(model_def, search, shape)

    monkeypatch.setattr(runner, "empty_state", limited)
    for _ in range(2):
        assert best_ids(decode(engine, sources * 2, batch_size=8)) == expected * 2
        decode(engine, sources[:1])  # A runner of another shape comes between.
    assert capfd.readouterr().err.count("Out of device memory") == 1
    fitting = 0
    with pytest.raises(TransformerError, match="--beam"):
        decode(engine, sources)
    fitting = 4
    assert best_ids(decode(engine, sources)) == expected


# One scale serves a whole row of int8 values, so their rounding errors are about three times bfloat16's.
@pytest.mark.parametrize(
    ("hardware", "precision", "per_token"),
    [(BFLOAT16_AND_VNNI, "bfloat16", 0.02), (BFLOAT16_AND_VNNI, "int8", 0.05), (GPU, "bfloat16", 0.02)],
)
@pytest.mark.slow
def test_lower_precisions_score_their_output_nearly_as_float32_does(hardware, precision, per_token):
    sources, engine = sentences(PAPER, LENGTHS), engine_for(PAPER, precision=precision, hardware=hardware)
    for source, (best,) in zip(sources, decode(engine, sources), strict=True):
        assert best.log_prob == pytest.approx(
            uncached_log_probs(PAPER, source, best.ids)[1], abs=per_token * len(best.ids)
        )


def test_an_accelerators_sizes_give_the_same_beams():
    sources = sentences(SHALLOW, LENGTHS)
    found = decode(engine_for(SHALLOW, hardware=GPU), sources * 8, beam=2, batch_size=None)
    assert best_ids(found) == best_ids(decode(engine_for(SHALLOW), sources, beam=2)) * 8


@pytest.mark.slow
def test_logits_processors_work_on_an_accelerator_as_on_a_cpu():
    sources = sentences(MARIAN_LIKE, LENGTHS[:6])
    options = {"no_repeat_ngram": 2, "repetition_penalty": 1.5, "min_length": 6}
    on_a_cpu, on_a_gpu = (decode(engine_for(MARIAN_LIKE, hardware=each), sources, **options) for each in (AVX2, GPU))
    assert best_ids(on_a_gpu) == best_ids(on_a_cpu)

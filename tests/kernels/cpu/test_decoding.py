"""The whole engine with native kernels, against the same with XLA's."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.engines import LENGTHS, decode, device_model, uncached_log_probs
from tests.support.hardware import AVX2
from tests.support.models import BART_LIKE, SHALLOW, T5_LIKE, random_params, sentences
from transformer.decoding.options import DecodeOptions
from transformer.engine import runner
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.hardware import Hardware
from transformer.parallel.devices import local_devices
from transformer.search.state import Sentence, SpecialTokens

BIASED = replace(SHALLOW, attention_bias=True, output_bias=True)
RELATIVE = replace(T5_LIKE, head_width=8, encoder_layers=1, decoder_layers=1)
REPEAT_OPTIONS = {"no_repeat_ngram": 2, "repetition_penalty": 1.4, "min_length": 4}
SPECIAL_TOKENS = {"banned": (5, 9, 5), "blank": tuple(range(10, 30))}


def native(config, instructions, precision="float32", devices=2):
    model = device_model(config, devices, precision, Hardware("cpu", native=instructions))
    assert isinstance(model.model_def.backend, NativeBackend)
    return model


def engine_of(model, **special):
    config = model.model_def.config
    return Engine(model, SpecialTokens(config.start_id, config.end_id, **special))


def assert_equals_plain(model, special=None, forced=False, **options):
    config = model.model_def.config
    inputs = [
        Sentence(ids, len(ids) + 5, forced=(7, 5, 7)[: number % 4] if forced else (), seed=(0, number))
        for number, ids in enumerate(sentences(config, LENGTHS))
    ]
    options = DecodeOptions(**{"beam": 1, "min_length": 0, "batch_size": 4} | options)
    found, expected = (
        [each for line in engine_of(side, **special or {}).generate(inputs, options) for each in line]
        for side in (model, device_model(config, hardware=AVX2))
    )
    assert [each.ids for each in found] == [each.ids for each in expected]
    np.testing.assert_allclose([each.log_prob for each in found], [each.log_prob for each in expected], atol=1e-3)


def test_greedy(best_instructions):
    assert_equals_plain(native(SHALLOW, best_instructions))


@pytest.mark.slow
def test_learnt_positions_can_be_used_to_their_end(best_instructions):
    assert_equals_plain(native(BART_LIKE, best_instructions), min_length=BART_LIKE.max_positions)


def test_beam_search_with_every_logits_processor_and_renormalization(instructions):
    special = SPECIAL_TOKENS | {"renormalises": True, "forces_end": True}
    assert_equals_plain(native(RELATIVE, instructions), special, forced=True, beam=3, n_best=3, **REPEAT_OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "search", [{"beam": 1}, {"beam": 3}, {"sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}], ids=str
)
def test_each_search_with_every_logits_processor(best_instructions, search):
    assert_equals_plain(native(BIASED, best_instructions), SPECIAL_TOKENS, forced=True, **REPEAT_OPTIONS, **search)


@pytest.mark.slow
def test_a_head_width_that_native_attention_does_not_support(best_instructions):
    assert_equals_plain(native(replace(RELATIVE, width=18, head_width=5), best_instructions), beam=2)


@pytest.mark.slow
def test_eight_devices(best_instructions):
    assert_equals_plain(native(SHALLOW, best_instructions, devices=8))


@pytest.mark.slow
def test_more_cores_than_devices(best_instructions, monkeypatch):
    monkeypatch.setattr("transformer.engine.device_model.cpu_count", lambda: 6)
    config = replace(SHALLOW, vocab_size=4000)  # Enough for the output layer to be divided.
    hardware = Hardware("cpu", native=best_instructions)
    model = DeviceModel(config, random_params(config), "float32", local_devices(2), hardware)
    assert model.model_def.backend.library.threads == 3
    assert_equals_plain(model)


@pytest.mark.slow
def test_beams_that_outgrow_the_pages_continue_in_a_larger_cache(best_instructions, monkeypatch):
    pages, real = set(), runner.empty_state

    def recording_empty_state(model_def, search, shape):
        pages.add(shape.target_pages)
        return real(model_def, search, shape)

    monkeypatch.setattr(runner, "empty_state", recording_empty_state)
    sources = sentences(SHALLOW, [4] * 16)
    found = decode(engine_of(native(SHALLOW, best_instructions)), sources, max_new_tokens=100, min_length=100, beam=2)
    assert len(pages) > 1
    for source, (best,) in zip(sources, found, strict=True):
        assert len(best.ids) == 100
        assert best.log_prob == pytest.approx(uncached_log_probs(SHALLOW, source, best.ids, 100)[1], abs=2e-3)


def test_int8_scores_its_output_nearly_as_float32_does(instructions):
    sources = sentences(SHALLOW, LENGTHS)
    found = decode(engine_of(native(SHALLOW, instructions, "int8")), sources)
    for source, (best,) in zip(sources, found, strict=True):
        assert best.log_prob == pytest.approx(
            uncached_log_probs(SHALLOW, source, best.ids)[1], abs=0.05 * len(best.ids)
        )

"""Rotary positions, grouped heads and QK-norm in each backend's cache, against the model over whole rows."""

from dataclasses import replace

import jax
import pytest

from tests.support.engines import LENGTHS, decode, device_model, engine_for, uncached_log_probs
from tests.support.hardware import AVX2, GPU, TPU
from tests.support.models import MODERN, T5_LIKE, random_params, sentences
from transformer.engine.device_model import restore_params
from transformer.kernels.hardware import Hardware
from transformer.model.config import ModelConfig

ONE_LAYER = replace(MODERN, encoder_layers=1, decoder_layers=1)
GROUPS_WITH_BIAS = replace(T5_LIKE, heads=10, kv_heads=5, head_width=8, encoder_layers=1, decoder_layers=1)
NATIVE = Hardware("cpu", native="avx2")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("config", "hardware", "precision", "per_token"),
    [
        (ONE_LAYER, AVX2, "float32", 1e-4),
        slow(ONE_LAYER, NATIVE, "float32", 1e-4),
        slow(ONE_LAYER, NATIVE, "int8", 0.05),
        slow(ONE_LAYER, GPU, "bfloat16", 0.05),
        slow(GROUPS_WITH_BIAS, NATIVE, "float32", 1e-4),
        slow(GROUPS_WITH_BIAS, TPU, "float32", 1e-4),
    ],
)
def test_every_beams_score_equals_the_forced_score(config, hardware, precision, per_token):
    sources = sentences(config, LENGTHS[:8])
    found = decode(engine_for(config, hardware=hardware, precision=precision), sources, beam=2, n_best=2, min_length=3)
    for source, hypotheses in zip(sources, found, strict=True):
        for each in hypotheses:
            forced = uncached_log_probs(config, source, each.ids)[1]
            assert each.log_prob == pytest.approx(forced, abs=per_token * len(each.ids))


def test_fused_projections_of_unequal_sizes_come_apart_again():
    restored = restore_params(jax.device_get(device_model(ONE_LAYER).weights))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.tolist() == b.tolist(), restored, random_params(ONE_LAYER)))


@pytest.mark.parametrize(("hardware", "precision"), [(AVX2, "float32"), (GPU, "float32"), (NATIVE, "int8")])
def test_one_key_value_head_has_an_eighth_of_the_cache(hardware, precision):
    backend = device_model(ONE_LAYER, hardware=hardware, precision=precision).model_def.backend
    one, eight = (backend.empty_pages(ModelConfig(kv_heads=count), 3, 16)[0].nbytes for count in (1, 8))
    assert 8 * one == eight

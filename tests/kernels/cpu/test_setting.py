"""Which instruction set a processor gets, and how TRANSFORMER_KERNELS changes that."""

import jax
import pytest

from transformer import TransformerError
from transformer.kernels.hardware import KERNELS_SETTING, NATIVE_FEATURES, hardware_of


@pytest.fixture
def chosen(processor, monkeypatch):
    def choose(features, setting):
        processor(*features)
        monkeypatch.setenv(KERNELS_SETTING, setting)
        return hardware_of(jax.local_devices()[0]).native

    return choose


@pytest.mark.parametrize("setting", ["", "auto"])
def test_the_best_set_is_the_default(chosen, setting):
    assert [chosen(features, setting) for features in NATIVE_FEATURES.values()] == list(NATIVE_FEATURES)
    assert chosen({"avx2", "fma", "avx512f"}, setting) == "avx2"
    assert chosen({"avx", "sse4_2"}, setting) is None


@pytest.mark.parametrize(("setting", "expected"), [("off", None), ("avx2", "avx2"), ("avx512", "avx512")])
def test_a_lesser_set_or_none_may_be_named(chosen, setting, expected):
    assert chosen(NATIVE_FEATURES["vnni"], setting) == expected


@pytest.mark.parametrize("setting", ["vnni", "0"])
def test_what_the_processor_lacks_is_refused_by_name(chosen, setting):
    with pytest.raises(TransformerError, match=f"{KERNELS_SETTING} can't be '{setting}'.*auto, off, avx2"):
        chosen(NATIVE_FEATURES["avx2"], setting)

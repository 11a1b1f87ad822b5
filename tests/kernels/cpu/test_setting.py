"""Which instruction set a processor gets, and how TRANSFORMER_KERNELS changes that."""

import jax
import pytest

from transformer import TransformerError
from transformer.kernels.hardware import KERNELS_VARIABLE, NATIVE_FEATURES, hardware_of


@pytest.fixture
def instruction_set_for(processor, monkeypatch):
    def choose(features, setting):
        processor(*features)
        monkeypatch.setenv(KERNELS_VARIABLE, setting)
        return hardware_of(jax.local_devices()[0]).native

    return choose


@pytest.mark.parametrize("setting", ["", "auto"])
def test_the_best_set_is_the_default(instruction_set_for, setting):
    assert [instruction_set_for(features, setting) for features in NATIVE_FEATURES.values()] == list(NATIVE_FEATURES)
    assert instruction_set_for({"avx2", "fma", "avx512f"}, setting) == "avx2"
    assert instruction_set_for({"avx", "sse4_2"}, setting) is None


@pytest.mark.parametrize(("setting", "expected"), [("off", None), ("avx2", "avx2"), ("avx512", "avx512")])
def test_an_older_instruction_set_or_none_can_be_chosen(instruction_set_for, setting, expected):
    assert instruction_set_for(NATIVE_FEATURES["vnni"], setting) == expected


@pytest.mark.parametrize("setting", ["vnni", "0"])
def test_what_the_processor_lacks_is_refused_by_name(instruction_set_for, setting):
    with pytest.raises(TransformerError, match=f"{KERNELS_VARIABLE} can't be '{setting}'.*auto, off, avx2"):
        instruction_set_for(NATIVE_FEATURES["avx2"], setting)

from types import SimpleNamespace

import jax
import pytest

from tests.support.hardware import AVX2, BFLOAT16_AND_VNNI, GPU, OLD_GPU, TPU, VNNI
from transformer.kernels import matmul
from transformer.kernels.backend_selection import checked_backend, decoding_precision, training_precision
from transformer.kernels.hardware import hardware_of


@pytest.mark.parametrize(
    ("hardware", "training", "narrow", "wide"),
    [
        (AVX2, "float32", "float32", "float32"),
        (VNNI, "float32", "float32", "int8"),
        (BFLOAT16_AND_VNNI, "bfloat16", "bfloat16", "int8"),
        (OLD_GPU, "float32", "float32", "float32"),
        (GPU, "bfloat16", "bfloat16", "bfloat16"),
        (TPU, "bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_what_auto_chooses(hardware, training, narrow, wide):
    assert training_precision("auto", hardware) == training
    assert [decoding_precision("auto", hardware, width) for width in (256, 512)] == [narrow, wide]
    assert training_precision("float32", hardware) == decoding_precision("float32", hardware, 512) == "float32"


def test_devices_are_described(processor):
    cpu = SimpleNamespace(platform="cpu")
    assert hardware_of(cpu) == AVX2
    processor("avx512_bf16", "avx512_vnni")
    assert hardware_of(cpu) == BFLOAT16_AND_VNNI
    cards = [SimpleNamespace(platform="gpu", compute_capability=capability) for capability in ("7.5", "9.0", "10.0")]
    assert list(map(hardware_of, cards)) == [OLD_GPU, GPU, GPU]
    assert hardware_of(SimpleNamespace(platform="tpu")) == TPU


def test_a_precision_that_fails_its_check_falls_back_with_a_note(monkeypatch, capfd):
    check, real = checked_backend.__wrapped__, matmul.int8_project
    assert check(VNNI, "int8", jax.devices()[0]).precision == "int8"
    monkeypatch.setattr("transformer.kernels.backend.int8_project", lambda *arguments: real(*arguments).clip(-8, 8))
    assert check(VNNI, "int8", jax.devices()[0]).precision == "float32"
    assert "int8 matmuls fail their check" in capfd.readouterr().err

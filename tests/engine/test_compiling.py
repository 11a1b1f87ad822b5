"""The programs that are lowered from shapes alone."""

import re

import jax
import numpy as np
import pytest

from tests.support.engines import device_model
from tests.support.hardware import AVX2, GPU, TPU
from tests.support.models import SHALLOW
from transformer.benchmark.lowering import loaded_model, lowered_programs
from transformer.decoding.options import DecodeOptions
from transformer.engine.device_model import converted_shapes
from transformer.parallel.devices import local_devices


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_converted_shapes_match_the_weights_on_the_devices(precision):
    model = device_model(SHALLOW, precision=precision)
    shapes = converted_shapes(SHALLOW, model.model_def.backend)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, model.weights))


@pytest.mark.parametrize(("hardware", "sums", "windows"), [(AVX2, True, True), (GPU, False, True), (TPU, False, False)])
def test_accelerators_use_no_scatter_add_and_a_tpu_uses_no_windowed_scatter(hardware, sums, windows):
    abstract = loaded_model(SHALLOW, "float32", local_devices(2), hardware)
    *programs, shape = lowered_programs(abstract, DecodeOptions(beam=1), np.full(40, 9))[:3]
    assert (shape.devices, shape.slots > 1) == (2, True)
    text = "".join(program.as_text() for program in programs)
    scatters = re.findall(r'"stablehlo\.scatter".*?stablehlo\.return', text, re.DOTALL)
    assert any("stablehlo.add" in each for each in scatters) == sums
    assert any("update_window_dims" in each for each in scatters) == windows

import shutil

import numpy as np
import pytest

from tests.support.hardware import REAL_INSTRUCTION_SETS
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.library import COMPILERS, INSTRUCTION_SETS, Library
from transformer.kernels.hardware import Hardware

# Each instruction set takes some seconds to build, so only the best is among the quick tests.
INSTRUCTION_SET_PARAMS = [
    pytest.param(name, marks=[pytest.mark.slow] if name in REAL_INSTRUCTION_SETS[1:] else [])
    for name in INSTRUCTION_SETS
]


@pytest.fixture(scope="session")
def best_instructions():
    if not REAL_INSTRUCTION_SETS or not any(map(shutil.which, COMPILERS)):
        pytest.skip("Native kernels need AVX2 and a C++ compiler.")
    return REAL_INSTRUCTION_SETS[0]


@pytest.fixture(params=INSTRUCTION_SET_PARAMS)
def instructions(request, best_instructions):
    if request.param not in REAL_INSTRUCTION_SETS:
        pytest.skip(f"This processor's best is {best_instructions}.")
    return request.param


@pytest.fixture(params=["float32", "int8"])
def backend(request, instructions):
    hardware = Hardware("cpu", native=instructions)
    return NativeBackend(hardware, request.param, Library(instructions), native_attention=True)


@pytest.fixture
def random():
    return np.random.default_rng(0)

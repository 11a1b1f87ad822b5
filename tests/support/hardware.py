"""The hardware that tests name. Programs made for any of it run on any CPU, though not as fast."""

from pathlib import Path

from transformer.kernels.hardware import NATIVE_FEATURES, Hardware

AVX2 = Hardware("cpu")
VNNI = Hardware("cpu", vnni=True)
BFLOAT16_AND_VNNI = Hardware("cpu", bfloat16=True, vnni=True)
OLD_GPU = Hardware("gpu")
GPU = Hardware("gpu", bfloat16=True)
TPU = Hardware("tpu", bfloat16=True)

# Native kernels are the exception: they need the real processor, which conftest.py hides from the package.
_DESCRIPTION = Path("/proc/cpuinfo")
REAL_FEATURES = frozenset(_DESCRIPTION.read_text().split() if _DESCRIPTION.exists() else ())
REAL_INSTRUCTION_SETS = [name for name, needed in NATIVE_FEATURES.items() if needed <= REAL_FEATURES]  # Best first.

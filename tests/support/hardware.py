"""The hardware that tests name. Programs made for any of it run on any CPU, though not as fast."""

from transformer.kernels.hardware import Hardware

AVX2 = Hardware("cpu")
VNNI = Hardware("cpu", vnni=True)
BFLOAT16_AND_VNNI = Hardware("cpu", bfloat16=True, vnni=True)
OLD_GPU = Hardware("gpu")
GPU = Hardware("gpu", bfloat16=True)
TPU = Hardware("tpu", bfloat16=True)

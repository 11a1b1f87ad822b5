"""Chooses the precision and the backend, and tests them on the user's device before they are used."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from transformer.data.batching import RowShape
from transformer.errors import first_line
from transformer.kernels.accelerator import training
from transformer.kernels.accelerator.self_test import check_cudnn
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import NativeBackend, supports_head_width
from transformer.kernels.cpu.library import INSTRUCTION_SETS, Library
from transformer.kernels.cpu.self_test import warn_no_native_kernels, working_library
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.kernels.hardware import Hardware, kernels_disabled
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices, cpu_count
from transformer.terminal import note

# In narrower models, the weights fit in the CPU's caches, and quantizing the inputs costs more than it saves.
MIN_INT8_WIDTH = 512
# This is several times int8's rounding error, and far below the error of a matmul that overflows.
MAX_ERROR = 0.05
OTHER_PROCESSOR = "they need Linux, and an x86 processor with AVX2"
SHORT_ROWS = RowShape(48, 48)


def training_precision(requested: str, hardware: Hardware) -> str:
    if requested != "auto":
        return requested
    return "bfloat16" if hardware.bfloat16 else "float32"


def decoding_precision(requested: str, hardware: Hardware, width: int) -> str:
    int8_is_faster = hardware.vnni and width >= MIN_INT8_WIDTH
    return "int8" if requested == "auto" and int8_is_faster else training_precision(requested, hardware)


def training_backend(
    precision: str,
    hardware: Hardware,
    config: ModelConfig,
    devices: Devices,
    shape: RowShape = SHORT_ROWS,
    rows: int = 1,
) -> XlaBackend:
    """Choose the backend for `devices`, which are those of this host. Each will train on `rows` rows of `shape`."""
    lacks_bfloat16 = hardware.native and not INSTRUCTION_SETS[hardware.native].has_bfloat16
    if not (precision == "bfloat16" and lacks_bfloat16) and (library := _native_library(hardware)):
        library = replace(library, threads=max(cpu_count() // len(devices), 1))
        return NativeTrainingBackend(hardware, precision, library, supports_head_width(config.head_width))
    backend = checked_backend(hardware, precision, devices[0])
    if hardware.is_cpu or backend.precision == "float32":
        return backend
    is_gpu = hardware.platform == devices[0].platform == "gpu"
    fuses = is_gpu and not kernels_disabled() and _cudnn_is_usable(config, shape, rows, devices[0])
    return AcceleratorTrainingBackend(hardware, precision, fuses)


def decoding_backend(
    requested: str, hardware: Hardware, config: ModelConfig, device: Any
) -> XlaBackend | NativeBackend:
    if requested != "bfloat16" and (library := _native_library(hardware)):
        precision = "int8" if requested == "auto" else requested
        return NativeBackend(hardware, precision, library, supports_head_width(config.head_width))
    return checked_backend(hardware, decoding_precision(requested, hardware, config.width), device)


@functools.cache
def checked_backend(hardware: Hardware, precision: str, device: Any) -> XlaBackend:
    """Return XLA's backend in this precision, or in float32 if its matmuls are wrong on this device."""
    backend = XlaBackend(hardware, precision)
    if precision != "float32" and _can_run(device) and (problem := _check_matmuls(backend, device)):
        note(f"Warning: {precision} matmuls fail their check on this device ({problem}). Using float32.")
        return XlaBackend(hardware, "float32")
    return backend


def _check_matmuls(backend: XlaBackend, device: Any) -> str | None:
    """Return what is wrong with the backend's matmuls on this device, if anything."""
    x, kernel = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32)

    def both_matmuls(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        inner, output = backend.convert_kernel(kernel), backend.convert_output_kernel(kernel)
        return backend.matmul(x, inner), backend.output_layer(x, output, None)

    try:
        found = np.array(jax.device_get(jax.jit(both_matmuls)(*jax.device_put((x, kernel), device))))
    except jax.errors.JaxRuntimeError as error:
        return first_line(error)
    expected = x @ kernel.T
    difference = np.linalg.norm(found - expected, axis=(1, 2)).max() / np.linalg.norm(expected)
    return None if difference < MAX_ERROR else f"they are off by {difference:.0%}"


def _native_library(hardware: Hardware) -> Library | None:
    if not hardware.is_cpu or kernels_disabled():
        return None
    if not hardware.native:
        warn_no_native_kernels(OTHER_PROCESSOR)
    elif jax.config.values["jax_enable_x64"]:
        warn_no_native_kernels("they take no 64-bit numbers, and jax_enable_x64 is on")
    else:
        return working_library(hardware.native)
    return None


@functools.cache
def _cudnn_is_usable(config: ModelConfig, shape: RowShape, rows: int, device: Any) -> bool:
    if not training.cudnn_supports_head_width(config.head_width):
        return False
    if problem := _can_run(device) and check_cudnn(config, shape, rows, device):
        note(f"Warning: cuDNN's attention fails its check on this device ({problem}). Using XLA's, which is slower.")
    return not problem


def _can_run(device: Any) -> bool:
    """Compile-only devices can be compiled for, but can't run a check."""
    return device.platform == "cpu" or device in jax.local_devices()

"""Chooses the precision of the products, and tries it on the user's device before it is used."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from transformer.errors import first_line
from transformer.kernels.accelerator import training
from transformer.kernels.accelerator.training import AcceleratorTrainingBackend
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import DEPTH_MULTIPLE, NativeBackend
from transformer.kernels.cpu.library import INSTRUCTION_SETS, Library
from transformer.kernels.cpu.self_test import warn_no_native_kernels, working_library
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.kernels.hardware import Hardware, kernels_disabled
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices, cores
from transformer.terminal import note

# In narrower models, the weights sit in the processor's caches and rounding the inputs costs more than it saves.
MIN_INT8_WIDTH = 512
# Several times int8's rounding error, and far below that of a product that overflows.
MAX_ERROR = 0.05
OTHER_PROCESSOR = "they need Linux, and an x86 processor with AVX2"


def training_precision(asked: str, hardware: Hardware) -> str:
    if asked != "auto":
        return asked
    return "bfloat16" if hardware.bfloat16 else "float32"


def training_backend(precision: str, hardware: Hardware, config: ModelConfig, devices: Devices) -> XlaBackend:
    """`devices` are this host's."""
    lacks_bfloat16 = hardware.native and not INSTRUCTION_SETS[hardware.native].has_bfloat16
    if not (precision == "bfloat16" and lacks_bfloat16) and (library := _native_library(hardware)):
        library = replace(library, threads=max(cores() // len(devices), 1))
        return NativeTrainingBackend(hardware, precision, library, attends=config.head_width % DEPTH_MULTIPLE == 0)
    backend = checked_backend(hardware, precision, devices[0])
    if hardware.is_cpu or backend.precision == "float32":
        return backend
    is_gpu = hardware.platform == devices[0].platform == "gpu"
    fuses = (
        is_gpu
        and not kernels_disabled()
        and _cudnn_attends(config.head_width, config.positions == "relative", devices[0])
    )
    return AcceleratorTrainingBackend(hardware, precision, fuses)


@functools.cache
def _cudnn_attends(depth: int, biased: bool, device: Any) -> bool:
    if not training.cudnn_supports_depth(depth):
        return False
    if fault := _can_run(device) and training.check_cudnn(depth, biased, device):
        note(f"Warning: cuDNN's attention fails its check on this device ({fault}). Using XLA's, which is slower.")
    return not fault


def _can_run(device: Any) -> bool:
    """Devices that only stand for a card can be compiled for, but nothing can be tried on them."""
    return device.platform == "cpu" or device in jax.local_devices()


def decoding_backend(asked: str, hardware: Hardware, config: ModelConfig, device: Any) -> XlaBackend | NativeBackend:
    if asked != "bfloat16" and (library := _native_library(hardware)):
        precision = "int8" if asked == "auto" else asked
        return NativeBackend(hardware, precision, library, attends=config.head_width % DEPTH_MULTIPLE == 0)
    return checked_backend(hardware, decoding_precision(asked, hardware, config.width), device)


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


def decoding_precision(asked: str, hardware: Hardware, width: int) -> str:
    int8_gains = hardware.vnni and width >= MIN_INT8_WIDTH
    return "int8" if asked == "auto" and int8_gains else training_precision(asked, hardware)


@functools.cache
def checked_backend(hardware: Hardware, precision: str, device: Any) -> XlaBackend:
    """The kernels of that precision, or float32's if they don't give the plain product on this device."""
    backend = XlaBackend(hardware, precision)
    if precision != "float32" and _can_run(device) and (fault := _fault(backend, device)):
        note(f"Warning: {precision} products fail their check on this device ({fault}). Using float32.")
        return XlaBackend(hardware, "float32")
    return backend


def _fault(backend: XlaBackend, device: Any) -> str | None:
    x, kernel = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32)

    def both_matmuls(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        inner, output = backend.converted(kernel), backend.converted_output(kernel)
        return backend.matmul(x, inner), backend.output_layer(x, output, None)

    try:
        found = np.array(jax.device_get(jax.jit(both_matmuls)(*jax.device_put((x, kernel), device))))
    except jax.errors.JaxRuntimeError as error:
        return first_line(error)
    exact = x @ kernel.T
    difference = np.linalg.norm(found - exact, axis=(1, 2)).max() / np.linalg.norm(exact)
    return None if difference < MAX_ERROR else f"they are off by {difference:.0%}"

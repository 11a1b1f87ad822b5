"""Tries the native kernels against the plain definitions, once on each kind of processor."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.errors import first_line
from transformer.kernels import hardware
from transformer.kernels.cpu import attention
from transformer.kernels.cpu.forms import NativeKernels
from transformer.kernels.cpu.library import Library, Unavailable, cache_folder, loaded
from transformer.kernels.cpu.training import NativeTraining
from transformer.kernels.pages import PagedMask
from transformer.kernels.prediction import NO_TOKEN
from transformer.model.attention import dot_product_attention
from transformer.model.linear import product
from transformer.model.masks import Mask
from transformer.terminal import note

# Several times the rounding error, and far below that of a product that overflows.
LARGEST_ERROR = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.05}


@functools.cache
def working_library(instructions: str) -> Library | None:
    """None, after one note, if the kernels can't be built or give wrong results."""
    try:
        processor = zlib.crc32(" ".join(sorted(hardware.cpu_features())).encode())
        passed = cache_folder() / f"{loaded(instructions).name}.{processor:08x}.checked"
        if not passed.exists():
            _check(Library(instructions, threads=2))
            with contextlib.suppress(OSError):
                passed.touch()
    except Unavailable as reason:
        note(
            f"Going on without the native kernels ({reason}). With them, which takes g++ or clang++, decoding is "
            "two or more times as fast, and training is faster too. TRANSFORMER_KERNELS=off hides this note."
        )
        return None
    return Library(instructions)


def _check(library: Library) -> None:
    cpu = hardware.Hardware("cpu")
    trials: list[tuple[Callable, Callable, str]] = [
        (_decoding, NativeKernels, "float32"),
        (_decoding, NativeKernels, "int8"),
        (_training, NativeTraining, "float32"),
    ]
    if library.instruction_set.has_bfloat16:
        trials.append((_training, NativeTraining, "bfloat16"))
    for trial, forms, precision in trials:
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                pairs = jax.device_get(jax.jit(functools.partial(trial, forms(cpu, precision, library, True)))())
        except jax.errors.JaxRuntimeError as error:
            raise Unavailable(f"they fail their check: {first_line(error)}") from error
        for name, (found, expected) in pairs.items():
            if not np.linalg.norm(found - expected) < LARGEST_ERROR[precision] * np.linalg.norm(expected):
                raise Unavailable(f"their {name} fails its check in {precision}")


def _decoding(kernels: NativeKernels) -> dict[str, tuple]:
    random = np.random.default_rng(0)
    x, kernel = random.standard_normal((13, 72), np.float32), random.standard_normal((300, 72), np.float32)
    heads = random.standard_normal((3, 1, 11, 2, 16), np.float32)
    packed, table, nothing = kernels.converted(kernel), kernels.converted_output(kernel), np.full((13, 1), NO_TOKEN)
    sparse, mask = np.maximum(x - 2, 0), Mask(np.ones((1, 1, 11, 11), bool))

    best = kernels.prediction(x, table, None).candidates(3, nothing, nothing)
    empty, first = attention.empty_pages(kernels.attention_dtype, *heads[0].shape), np.zeros(1, np.int32)
    pages = [attention.store(kernels.library, empty, first, each) for each in heads[1:]]
    paged_mask, live = PagedMask(first, mask.visible[0]), np.ones((1, 11), bool)
    attended = dot_product_attention(*heads, mask)[0]
    return {
        "product": (kernels.product(x, packed), x @ kernel.T),
        "sparse product": (kernels.product(sparse, packed), sparse @ kernel.T),
        "output layer": (best.logits[:, :3], -np.sort(-x @ kernel.T)[:, :3]),
        "normaliser": (best.normaliser, np.logaddexp.reduce(x @ kernel.T, axis=1)),
        "attention": (kernels.attention()(*heads, mask, True)[0], attended),
        "cache": (
            attention.paged_attention(kernels.library, live, heads[0], *pages, paged_mask, True)[0],
            attended,
        ),
    }


def _training(kernels: NativeTraining) -> dict[str, tuple]:
    random = np.random.default_rng(0)
    x, kernel = random.standard_normal((13, 72), np.float32), random.standard_normal((300, 72), np.float32) / 8
    heads, bias = random.standard_normal((3, 2, 11, 2, 32), np.float32), random.standard_normal((2, 11, 11), np.float32)
    visible = np.tri(11, dtype=bool)[None, None]

    def both(native: Callable, plain: Callable, *operands: Any) -> tuple:
        return _gradients(native, operands), _gradients(plain, operands)

    return {
        "matrix product": both(kernels.product, product, x, kernel),
        "loss": both(
            lambda x, kernel: kernels.summed_normalisers(x, kernel, None, jnp.ones(len(x))),
            lambda x, kernel: jax.nn.logsumexp(product(x, kernel), axis=1).sum(),
            x,
            kernel,
        ),
        "attention's gradient": both(
            lambda heads, bias: kernels.attention()(*heads, Mask(visible, bias), True)[0],
            lambda heads, bias: dot_product_attention(*heads, Mask(visible, bias))[0],
            heads,
            bias,
        ),
    }


def _gradients(function: Callable, operands: tuple) -> jax.Array:
    """The gradients of half the result's square, end to end. They show errors in the result too."""
    result, backward = jax.vjp(function, *operands)
    return jnp.concatenate([gradient.ravel() for gradient in backward(result)])

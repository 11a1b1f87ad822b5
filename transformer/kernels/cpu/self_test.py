"""Tries the native kernels against the plain definitions, once on each kind of processor."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.errors import first_line
from transformer.kernels import hardware
from transformer.kernels.attention import PagedMask
from transformer.kernels.cpu import decoding
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.library import Library, Unavailable, cache_folder, loaded
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.kernels.logits import NO_TOKEN
from transformer.model.attention import Attention, dot_product_attention
from transformer.model.linear import matmul
from transformer.model.masks import Mask, not_later
from transformer.terminal import note

# Several times the rounding error, and far below that of a product that overflows.
MAX_ERROR = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.05}


@functools.cache
def working_library(instructions: str) -> Library | None:
    """None, after one note, if the kernels can't be built or give wrong results."""
    try:
        passed = cache_folder() / f"{loaded(instructions).name}.checked"
        if not passed.exists():
            _check(Library(instructions, threads=2))
            with contextlib.suppress(OSError):
                passed.touch()
    except Unavailable as reason:
        warn_no_native_kernels(str(reason))
        return None
    return Library(instructions)


@functools.cache
def warn_no_native_kernels(reason: str) -> None:
    note(
        f"Going on without the native kernels ({reason}). With them, which takes g++ or clang++, decoding is "
        "two or more times as fast, and training is faster too. TRANSFORMER_KERNELS=off hides this note."
    )


def _check(library: Library) -> None:
    cpu = hardware.Hardware("cpu")
    trials: list[tuple[Callable, Callable, str]] = [
        (_decoding, NativeBackend, "float32"),
        (_decoding, NativeBackend, "int8"),
        (_training, NativeTrainingBackend, "float32"),
    ]
    if library.instruction_set.has_bfloat16:
        trials.append((_training, NativeTrainingBackend, "bfloat16"))
    for trial, forms, precision in trials:
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                pairs = jax.device_get(jax.jit(functools.partial(trial, forms(cpu, precision, library, True)))())
        except jax.errors.JaxRuntimeError as error:
            raise Unavailable(f"they fail their check: {first_line(error)}") from error
        for name, (found, expected) in pairs.items():
            if not np.linalg.norm(found - expected) < MAX_ERROR[precision] * np.linalg.norm(expected):
                raise Unavailable(f"their {name} fails its check in {precision}")


def _decoding(backend: NativeBackend) -> dict[str, tuple]:
    x, kernel, queries, keys, values = _normal((13, 72), (300, 72), *[(1, 11, 2, 16)] * 3)
    packed, table, nothing = backend.converted(kernel), backend.converted_output(kernel), jnp.full((13, 1), NO_TOKEN)
    sparse, mask = np.maximum(x - 2, 0), Mask(jnp.ones((1, 1, 11, 11), bool))
    best = backend.prediction(x, table, None).candidates(3, nothing, nothing)
    empty, first = jnp.asarray(decoding.empty_pages(backend.attention_dtype, *keys.shape)), jnp.zeros(1, jnp.int32)
    key_pages, value_pages = (decoding.store(backend.library, empty, first, each) for each in (keys, values))
    paged_mask, live = PagedMask(first, mask.visible[0]), jnp.ones((1, 11), bool)
    cached = decoding.paged_attention(backend.library, live, queries, key_pages, value_pages, paged_mask, True)[0]
    attended = dot_product_attention(queries, keys, values, mask)[0]
    return {
        "product": (backend.matmul(x, packed), x @ kernel.T),
        "sparse product": (backend.matmul(sparse, packed), sparse @ kernel.T),
        "output layer": (best.logits[:, :3], -np.sort(-x @ kernel.T)[:, :3]),
        "normaliser": (best.log_normalizer, np.logaddexp.reduce(x @ kernel.T, axis=1)),
        "attention": (backend.attention()(queries, keys, values, mask, True)[0], attended),
        "cache": (cached, attended),
    }


def _training(backend: NativeTrainingBackend) -> dict[str, tuple]:
    x, kernel, heads, bias = _normal((13, 72), (300, 72), (3, 2, 11, 2, 32), (2, 11, 11))

    def attend(form: Attention, heads: jax.Array, bias: jax.Array) -> jax.Array:
        return form(heads[0], heads[1], heads[2], Mask(not_later(11)[None, None], bias), True)[0]

    def loss(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return backend.weighted_logsumexp(x, kernel, None, jnp.ones(len(x)))

    def plain_loss(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(matmul(x, kernel), axis=1).sum()

    attentions = [functools.partial(attend, form) for form in (backend.attention(), dot_product_attention)]
    return {
        "matrix product": tuple(_gradients(form, x, kernel) for form in (backend.matmul, matmul)),
        "loss": tuple(_gradients(form, x, kernel / 8) for form in (loss, plain_loss)),
        "attention's gradient": tuple(_gradients(form, heads, bias) for form in attentions),
    }


def _gradients(function: Callable, *operands: Any) -> jax.Array:
    """Those of half the result's square, end to end. They show errors in the result too."""
    result, backward = jax.vjp(function, *operands)
    return jnp.concatenate([gradient.ravel() for gradient in backward(result)])


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]

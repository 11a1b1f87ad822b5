"""Tests the native kernels against the plain definitions, once for each build of the library."""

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
from transformer.kernels.cpu.library import KernelsUnavailable, Library, cache_folder, load_library
from transformer.kernels.cpu.training import NativeTrainingBackend
from transformer.kernels.logits import NO_TOKEN
from transformer.model.attention import Attention, dot_product_attention
from transformer.model.linear import matmul
from transformer.model.masks import Mask, not_later
from transformer.terminal import note

# Each is several times the rounding error, and far below the error of a matmul that overflows.
MAX_ERROR = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.05}


@functools.cache
def working_library(instructions: str) -> Library | None:
    """Return the library. If it can't be built or gives wrong results, say so once and return None."""
    try:
        passed = cache_folder() / f"{load_library(instructions).name}.checked"
        if not passed.exists():
            _check(Library(instructions, threads=2))
            with contextlib.suppress(OSError):
                passed.touch()
    except KernelsUnavailable as reason:
        warn_no_native_kernels(str(reason))
        return None
    return Library(instructions)


@functools.cache
def warn_no_native_kernels(reason: str) -> None:
    note(
        f"Going on without the native kernels ({reason}). They need g++ or clang++, and make decoding "
        "two or more times as fast, and training faster too. TRANSFORMER_KERNELS=off hides this note."
    )


def _check(library: Library) -> None:
    cpu = hardware.Hardware("cpu")
    checks: list[tuple[Callable, Callable, str]] = [
        (_decoding_results, NativeBackend, "float32"),
        (_decoding_results, NativeBackend, "int8"),
        (_training_results, NativeTrainingBackend, "float32"),
    ]
    if library.instruction_set.has_bfloat16:
        checks.append((_training_results, NativeTrainingBackend, "bfloat16"))
    for check, backend_class, precision in checks:
        backend = backend_class(cpu, precision, library, native_attention=True)
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                pairs = jax.device_get(jax.jit(functools.partial(check, backend))())
        except jax.errors.JaxRuntimeError as error:
            raise KernelsUnavailable(f"they fail their check: {first_line(error)}") from error
        for name, (found, expected) in pairs.items():
            if not np.linalg.norm(found - expected) < MAX_ERROR[precision] * np.linalg.norm(expected):
                raise KernelsUnavailable(f"their {name} fails its check in {precision}")


def _decoding_results(backend: NativeBackend) -> dict[str, tuple]:
    """Return each operation's result and the expected one."""
    x, kernel, queries, keys, values = _normal((13, 72), (300, 72), *[(1, 11, 2, 16)] * 3)
    packed, table, no_tokens = (
        backend.convert_kernel(kernel),
        backend.convert_output_kernel(kernel),
        jnp.full((13, 1), NO_TOKEN),
    )
    sparse, mask = np.maximum(x - 2, 0), Mask(jnp.ones((1, 1, 11, 11), bool))
    best = backend.prediction(x, table, None).candidates(3, no_tokens, no_tokens)
    logits, rows = x @ kernel.T, jnp.ones(len(x), bool)
    mixed = decoding.mixture_top_k(backend.library, [logits, logits], [None, None], rows, no_tokens, 3)[0]
    empty, first = jnp.asarray(decoding.empty_pages(backend.attention_dtype, *keys.shape)), jnp.zeros(1, jnp.int32)
    key_pages, value_pages = (decoding.store(backend.library, empty, first, each) for each in (keys, values))
    paged_mask, live = PagedMask(first, mask.visible[0]), jnp.ones((1, 11), bool)
    cached = decoding.paged_attention(backend.library, live, queries, key_pages, value_pages, paged_mask, True)[0]
    attended = dot_product_attention(queries, keys, values, mask)[0]
    return {
        "matmul": (backend.matmul(x, packed), logits),
        "sparse matmul": (backend.matmul(sparse, packed), sparse @ kernel.T),
        "output layer": (best.logits[:, :3], -np.sort(-logits)[:, :3]),
        "logsumexp": (best.log_normalizer, np.logaddexp.reduce(logits, axis=1)),
        "mixture": (mixed, np.argsort(-logits)[:, :3]),
        "attention": (backend.attention()(queries, keys, values, mask, True)[0], attended),
        "cache": (cached, attended),
    }


def _training_results(backend: NativeTrainingBackend) -> dict[str, tuple]:
    x, kernel, heads, bias = _normal((13, 72), (300, 72), (3, 2, 11, 2, 32), (2, 11, 11))

    def attend(function: Attention, heads: jax.Array, bias: jax.Array) -> jax.Array:
        return function(heads[0], heads[1], heads[2], Mask(not_later(11)[None, None], bias), True)[0]

    def loss(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return backend.weighted_logsumexp(x, kernel, None, jnp.ones(len(x)))

    def plain_loss(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(matmul(x, kernel), axis=1).sum()

    attentions = [functools.partial(attend, function) for function in (backend.attention(), dot_product_attention)]
    return {
        "training matmul": tuple(_gradients(function, x, kernel) for function in (backend.matmul, matmul)),
        "loss": tuple(_gradients(function, x, kernel / 8) for function in (loss, plain_loss)),
        "attention's gradient": tuple(_gradients(function, heads, bias) for function in attentions),
    }


def _gradients(function: Callable, *operands: Any) -> jax.Array:
    """The gradients of half the result's square, concatenated. An error in the result shows in them too."""
    result, backward = jax.vjp(function, *operands)
    return jnp.concatenate([gradient.ravel() for gradient in backward(result)])


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]

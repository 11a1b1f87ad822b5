"""The native backend for training: matmuls, attention and logsumexp, with their gradients."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.data.batching import round_up
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import row_attention, row_operands
from transformer.kernels.cpu.library import Library
from transformer.model.attention import Attention, Heads
from transformer.model.masks import Mask

# The rows are divided into batches for the threads. Each needs room for a gradient of the bias.
MAX_BATCHES_WITH_BIAS = 8

Matrix = Float[Array, "rows columns"]
WIDEST_VECTOR = 16


# Native attention over whole rows, with its gradient. A query that sees nothing gets zeros, and gives none.


def attention(
    library: Library, queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool
) -> tuple[Heads, None]:
    return _attend(library, scaled, queries, keys, values, mask), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(library: Library, scaled: bool, queries: Heads, keys: Heads, values: Heads, mask: Mask) -> Heads:
    return row_attention(library, None, queries, keys, values, mask, scaled)[0]


def _forward(library: Library, scaled: bool, *operands: Heads | Mask) -> tuple[Heads, tuple]:
    return _attend(library, scaled, *operands), operands


def _backward(library: Library, scaled: bool, operands: tuple, by_out: Heads) -> tuple:
    queries, keys, values, mask = operands
    arrays, heads = row_operands(queries, keys, values, mask, scaled), queries.shape[2]
    batches = len(queries) if mask.bias is None else min(len(queries), MAX_BATCHES_WITH_BIAS)
    shapes = queries.shape, keys.shape, values.shape, (batches, *arrays[-1].shape)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    *by_heads, by_bias = library.call("attention_gradients", results, *arrays, by_out)
    # Plain additions: on long rows, XLA's reduction over this axis takes longer than all the rest of a step.
    by_bias = None if mask.bias is None else jnp.moveaxis(functools.reduce(jnp.add, by_bias)[..., :heads], -1, 0)
    return *by_heads, mask._replace(visible=None, bias=by_bias)


_attend.defvjp(_forward, _backward)


# The native form of each operation of training, with its gradient.


@dataclass(frozen=True)
class NativeTrainingBackend(XlaBackend):
    """Its operands are float32. In bfloat16, the kernels round them as they read them."""

    library: Library
    attends: bool  # Whether the heads have a depth that native attention takes.

    @property
    def description(self) -> str:
        return self.library.description

    @property
    def rounds(self) -> np.ndarray:
        return np.array([self.precision == "bfloat16"])

    @property
    def frozen_dtype(self) -> Any:
        return jnp.float32

    def attention(self, live: Any = None) -> Attention:
        return functools.partial(attention, self.library) if self.attends else super().attention()

    def matmul(self, x: Float[Array, "... inputs"], kernel: Any, live: Any = None) -> Float[Array, "... outputs"]:
        return _project(self, x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)

    def weighted_logsumexp(self, x: Array, kernel: Array, bias: Array | None, weights: Array) -> Float[Array, ""]:
        return _summed_normalisers(self, x, kernel.astype(jnp.float32), bias, weights)

    def frozen_logsumexp(self, x: Array, kernel: Array, bias: Array | None, live: Array) -> tuple[Array, Array]:
        return _normalisers(self, x, kernel, bias, live, by_kernel=(0,))[:2]

    def multiply(self, left: Matrix, right: Matrix, summed: tuple[int, int]) -> Matrix:
        """Sums over one axis of each."""
        result = _floats(left.shape[1 - summed[0]], right.shape[1 - summed[1]])
        return self.library.call("matrix_product", result, self.rounds, left, right, np.array(summed, np.int32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(backend: NativeTrainingBackend, rows: Matrix, kernel: Matrix) -> Matrix:
    return backend.multiply(rows, kernel, (1, 1))


def _project_forward(
    backend: NativeTrainingBackend, rows: Matrix, kernel: Matrix
) -> tuple[Matrix, tuple[Matrix, Matrix]]:
    return _project(backend, rows, kernel), (rows, kernel)


def _project_backward(
    backend: NativeTrainingBackend, operands: tuple[Matrix, Matrix], by_out: Matrix
) -> tuple[Matrix, Matrix]:
    rows, kernel = operands
    return backend.multiply(by_out, kernel, (1, 0)), backend.multiply(by_out, rows, (0, 0))


_project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed_normalisers(
    backend: NativeTrainingBackend, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> Array:
    return _with_gradients(backend, x, kernel, bias, weights)[0]


def _with_gradients(
    backend: NativeTrainingBackend, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> tuple[Array, tuple]:
    log_normalizers, by_x, by_kernel, by_bias = _normalisers(backend, x, kernel, bias, weights, by_kernel=kernel.shape)
    return (weights * log_normalizers).sum(), (by_x, by_kernel, None if bias is None else by_bias)


def _normalisers(
    backend: NativeTrainingBackend,
    x: Array,
    kernel: Array,
    bias: Array | None,
    weights: Array,
    by_kernel: tuple[int, ...],
) -> tuple:
    """Each token's, and the three gradients. `by_kernel` is the shape of the kernel's: if empty, it isn't taken."""
    any_bias = np.zeros(0, np.float32) if bias is None else bias
    block = min(len(x), backend.hardware.sizes.loss_tokens)
    # An odd number of vectors, so that the rows don't compete for the same places in the cache.
    logits = _floats(block, round_up(len(kernel), 2 * WIDEST_VECTOR) + WIDEST_VECTOR)
    results = *(_floats(*shape) for shape in (weights.shape, x.shape, by_kernel, any_bias.shape)), logits
    return tuple(backend.library.call("normalisers", results, backend.rounds, x, kernel, any_bias, weights)[:-1])


def _scale_gradients(_: NativeTrainingBackend, gradients: tuple, cotangent: Array) -> tuple:
    return *jax.tree.map(lambda gradient: gradient * cotangent, gradients), None


_summed_normalisers.defvjp(_with_gradients, _scale_gradients)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)

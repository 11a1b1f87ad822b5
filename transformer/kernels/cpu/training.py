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
from transformer.model.attention import Attention, Heads, repeat_kv
from transformer.model.masks import Mask

# Attention's backward pass divides the rows into groups for the threads. Each group needs its own bias gradient.
MAX_GROUPS_WITH_BIAS = 8
WIDEST_VECTOR = 16  # Floats in an AVX-512 register.

Matrix = Float[Array, "rows columns"]


@dataclass(frozen=True)
class NativeTrainingBackend(XlaBackend):
    """Operands are always float32. In bfloat16 precision, the kernels round them as they read them."""

    library: Library
    native_attention: bool  # False if the native kernel doesn't support the head width.

    @property
    def description(self) -> str:
        return self.library.description

    @property
    def use_bfloat16(self) -> np.ndarray:
        return np.array([self.precision == "bfloat16"])

    @property
    def operand_dtype(self) -> Any:
        return jnp.float32

    def attention(self, live: Any = None) -> Attention:
        return functools.partial(attention, self.library) if self.native_attention else super().attention()

    def matmul(self, x: Float[Array, "... inputs"], kernel: Any, live: Any = None) -> Float[Array, "... outputs"]:
        return _project(self, x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)

    def weighted_logsumexp(self, x: Array, kernel: Array, bias: Array | None, weights: Array) -> Float[Array, ""]:
        return _weighted_logsumexp(self, x, kernel.astype(jnp.float32), bias, weights)

    def frozen_logsumexp(self, x: Array, kernel: Array, bias: Array | None, live: Array) -> tuple[Array, Array]:
        return _call_logsumexp(self, x, kernel, bias, live, kernel_grad_shape=(0,))[:2]

    def gemm(self, left: Matrix, right: Matrix, contracting_axes: tuple[int, int]) -> Matrix:
        """Multiply two matrices, contracting one axis of each."""
        result = _floats(left.shape[1 - contracting_axes[0]], right.shape[1 - contracting_axes[1]])
        return self.library.call("gemm", result, self.use_bfloat16, left, right, np.array(contracting_axes, np.int32))


def attention(
    library: Library, queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool
) -> tuple[Heads, None]:
    """Differentiable attention over whole rows. A query that sees no key gets zeros, and adds to no gradient."""
    return _attend(library, scaled, queries, *repeat_kv(queries, keys, values), mask), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(library: Library, scaled: bool, queries: Heads, keys: Heads, values: Heads, mask: Mask) -> Heads:
    return row_attention(library, None, queries, keys, values, mask, scaled)[0]


def _attend_forward(library: Library, scaled: bool, *operands: Heads | Mask) -> tuple[Heads, tuple]:
    return _attend(library, scaled, *operands), operands


def _attend_backward(library: Library, scaled: bool, operands: tuple, grad_out: Heads) -> tuple:
    queries, keys, values, mask = operands
    arrays, heads = row_operands(queries, keys, values, mask, scaled), queries.shape[2]
    groups = len(queries) if mask.bias is None else min(len(queries), MAX_GROUPS_WITH_BIAS)
    shapes = queries.shape, keys.shape, values.shape, (groups, *arrays[-1].shape)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    *grad_heads, grad_bias = library.call("attention_gradients", results, *arrays, grad_out)
    # Add the groups one by one: on long rows, XLA's reduction over this axis takes longer than the rest of a step.
    grad_bias = None if mask.bias is None else jnp.moveaxis(functools.reduce(jnp.add, grad_bias)[..., :heads], -1, 0)
    return *grad_heads, mask._replace(visible=None, bias=grad_bias, rotation=None)


_attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(backend: NativeTrainingBackend, rows: Matrix, kernel: Matrix) -> Matrix:
    return backend.gemm(rows, kernel, (1, 1))


def _project_forward(
    backend: NativeTrainingBackend, rows: Matrix, kernel: Matrix
) -> tuple[Matrix, tuple[Matrix, Matrix]]:
    return _project(backend, rows, kernel), (rows, kernel)


def _project_backward(
    backend: NativeTrainingBackend, operands: tuple[Matrix, Matrix], grad_out: Matrix
) -> tuple[Matrix, Matrix]:
    rows, kernel = operands
    return backend.gemm(grad_out, kernel, (1, 0)), backend.gemm(grad_out, rows, (0, 0))


_project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_logsumexp(
    backend: NativeTrainingBackend, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> Array:
    return _logsumexp_forward(backend, x, kernel, bias, weights)[0]


def _logsumexp_forward(
    backend: NativeTrainingBackend, x: Array, kernel: Array, bias: Array | None, weights: Array
) -> tuple[Array, tuple]:
    log_normalizers, grad_x, grad_kernel, grad_bias = _call_logsumexp(backend, x, kernel, bias, weights, kernel.shape)
    return (weights * log_normalizers).sum(), (grad_x, grad_kernel, None if bias is None else grad_bias)


def _call_logsumexp(
    backend: NativeTrainingBackend,
    x: Array,
    kernel: Array,
    bias: Array | None,
    weights: Array,
    kernel_grad_shape: tuple[int, ...],
) -> tuple:
    """Return each token's logsumexp, and the gradients for x, kernel and bias. An empty shape skips the kernel's."""
    # An empty numpy array inside pmap crashes the compiler of jax 0.11.2.
    bias_or_empty = jnp.zeros(0, jnp.float32) if bias is None else bias
    block = min(len(x), backend.hardware.sizes.loss_tokens)
    # Each row is an odd number of vectors long, so that the rows don't compete for the same CPU cache sets.
    logits = _floats(block, round_up(len(kernel), 2 * WIDEST_VECTOR) + WIDEST_VECTOR)
    results = *(_floats(*shape) for shape in (weights.shape, x.shape, kernel_grad_shape, bias_or_empty.shape)), logits
    operands = backend.use_bfloat16, x, kernel, bias_or_empty, weights
    return tuple(backend.library.call("logsumexp", results, *operands)[:-1])


def _logsumexp_backward(_: NativeTrainingBackend, gradients: tuple, cotangent: Array) -> tuple:
    return *jax.tree.map(lambda gradient: gradient * cotangent, gradients), None


_weighted_logsumexp.defvjp(_logsumexp_forward, _logsumexp_backward)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)

"""Training on GPUs and TPUs: bfloat16 activations, and cuDNN's fused attention.

Parameters, their gradients, norm statistics and softmax sums stay float32.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.backend import XlaBackend
from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import mixed_precision_einsum
from transformer.model.attention import Attention, Heads
from transformer.model.masks import Mask
from transformer.model.operations import Operations

HEAD_WIDTH_MULTIPLE, MAX_HEAD_WIDTH = 8, 128  # cuDNN's limits.

Matrix = Float[Array, "rows columns"]


@dataclass(frozen=True)
class AcceleratorTrainingBackend(XlaBackend):
    """A pre-norm model's residual stream stays float32, since only the plain embedding norm is applied to it."""

    fuses_attention: bool = False

    @property
    def description(self) -> str:
        return "XLA's kernels and cuDNN's attention" if self.fuses_attention else "XLA's kernels"

    @property
    def operations(self) -> Operations:
        return replace(super().operations, normalize=normalize, add_bias=add_bias, relu=relu)

    def attention(self, live: Any = None) -> Attention:
        return cudnn_attention if self.fuses_attention else super().attention()

    def matmul(self, x: Float[Array, "... inputs"], kernel: Any, live: Any = None) -> Float[Array, "... outputs"]:
        rows = x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])
        return _project(self.hardware, kernel.dtype, rows, kernel).reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project(hardware: Hardware, kernel_dtype: Any, rows: Matrix, kernel: Matrix) -> Matrix:
    return _project_forward(hardware, kernel_dtype, rows, kernel)[0]


def _project_forward(hardware: Hardware, _: Any, rows: Matrix, kernel: Matrix) -> tuple[Matrix, tuple[Matrix, Matrix]]:
    cast_kernel = kernel.astype(jnp.bfloat16)
    return _multiply(hardware, "ri,oi->ro", rows, cast_kernel, jnp.bfloat16), (rows, cast_kernel)


def _project_backward(
    hardware: Hardware, kernel_dtype: Any, operands: tuple[Matrix, Matrix], grad_out: Matrix
) -> tuple[Matrix, Matrix]:
    rows, cast_kernel = operands
    return (
        _multiply(hardware, "ro,oi->ri", grad_out, cast_kernel, jnp.bfloat16),
        _multiply(hardware, "ro,ri->oi", grad_out, rows, kernel_dtype),
    )


_project.defvjp(_project_forward, _project_backward)


def _multiply(hardware: Hardware, spec: str, a: Matrix, b: Matrix, result_dtype: Any) -> Matrix:
    if hardware.platform == "gpu":
        # Without the barrier, XLA merges matmuls that share an operand, then has to copy the results apart for cuDNN.
        a, b = jax.lax.optimization_barrier((a, b))
    return mixed_precision_einsum(spec, a, b, result_dtype)


@jax.custom_vjp
def add_bias(y: Array, bias: Array) -> Array:
    """cuBLAS adds a bias inside its matmul only if both are bfloat16. The bias's gradient is still float32."""
    return y + bias.astype(y.dtype)


def _bias_backward(bias: Array, grad_out: Array) -> tuple[Array, Array]:
    return grad_out, grad_out.reshape(-1, len(bias)).sum(axis=0, dtype=bias.dtype)


add_bias.defvjp(lambda y, bias: (add_bias(y, bias), bias), _bias_backward)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """The gradient reads the result. The input is then never stored, and cuBLAS applies ReLU inside its matmul."""
    return jnp.maximum(x, 0)


# XLA would rewrite `result > 0` as `x > 0`.
relu.defjvps(lambda tangent, result, _: jnp.where(result == 0, 0, tangent))


def cudnn_supports_head_width(head_width: int) -> bool:
    return head_width % HEAD_WIDTH_MULTIPLE == 0 and head_width <= MAX_HEAD_WIDTH


def cudnn_attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> tuple[Heads, None]:
    """Fused (flash) attention, which never writes the scores to memory. Rows must have even lengths."""
    # cuDNN may give NaN for a query that sees no key. Only padding has such queries, so they can see everything.
    visible = mask.visible | ~mask.visible.any(axis=-1, keepdims=True)
    bias = None if mask.bias is None else mask.bias[None].astype(jnp.bfloat16)
    scale = queries.shape[-1] ** -0.5 if scaled else 1.0
    # A projection's float32 bias makes its result float32, and cuDNN takes only 16-bit inputs.
    queries, keys, values = (each.astype(jnp.bfloat16) for each in (queries, keys, values))
    return jax.nn.dot_product_attention(queries, keys, values, bias, visible, scale=scale, implementation="cudnn"), None


def normalize(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    """The model's norm from bfloat16 to bfloat16, with float32 statistics. No float32 row is written to memory."""
    return _normalize(epsilon, x.astype(jnp.bfloat16), scale, shift)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(epsilon: float, x: Array, scale: Array, shift: Array | None) -> Array:
    return _norm_forward(epsilon, x, scale, shift)[0]


def _norm_forward(epsilon: float, x: Array, scale: Array, shift: Array | None) -> tuple[Array, tuple]:
    # Each barrier makes XLA keep the bfloat16 array, and not a float32 one from which it could be made.
    x, (mean, variance) = jax.lax.optimization_barrier((x, _statistics(x.astype(jnp.float32), shift is not None)))
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    scaled = _center(x, mean) * inverse_std * scale
    return (scaled if shift is None else scaled + shift).astype(x.dtype), (x, mean, inverse_std, scale)


def _statistics(x: Array, centers: bool) -> tuple[Array | None, Array]:
    """Return the mean and the variance. Neither sum waits for the other, so the kernel that writes x can make both."""
    if not centers:
        return None, _row_mean(x * x)
    # The subtraction loses accuracy if the mean is large, but far less than rounding x to bfloat16 has already lost.
    mean = _row_mean(x)
    return mean, jnp.maximum(_row_mean(x * x) - mean * mean, 0)


def _norm_backward(_: float, residuals: tuple, grad_out: Array) -> tuple[Array, Array, Array | None]:
    (x, mean, inverse_std, scale), grad_out = jax.lax.optimization_barrier((residuals, grad_out))
    standardized, grad_out = _center(x, mean) * inverse_std, grad_out.astype(jnp.float32)
    grad_standardized = grad_out * scale
    grad_x = grad_standardized - standardized * _row_mean(grad_standardized * standardized)
    if mean is not None:
        grad_x -= _row_mean(grad_standardized)
    row_axes = tuple(range(x.ndim - 1))
    return (
        jax.lax.optimization_barrier((grad_x * inverse_std).astype(x.dtype)),
        (grad_out * standardized).sum(row_axes),
        None if mean is None else grad_out.sum(row_axes),
    )


_normalize.defvjp(_norm_forward, _norm_backward)


def _center(x: Array, mean: Array | None) -> Array:
    return x.astype(jnp.float32) - (0 if mean is None else mean)


def _row_mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)

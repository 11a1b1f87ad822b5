"""Training on GPUs and TPUs: bfloat16 activations, and cuDNN's fused attention."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.errors import first_line
from transformer.kernels.backend import XlaBackend
from transformer.kernels.hardware import Hardware
from transformer.kernels.matmul import summed_in_float32
from transformer.model.attention import Attention, Heads, dot_product_attention
from transformer.model.masks import Mask
from transformer.model.operations import Operations

DEPTH_MULTIPLE, MAX_DEPTH = 8, 128
MAX_ERROR = 0.05  # Several times bfloat16's, and far below that of a mask that is ignored.

Matrix = Float[Array, "rows columns"]


# cuDNN's fused attention, which never writes the scores to memory.


def cudnn_supports_depth(depth: int) -> bool:
    return depth % DEPTH_MULTIPLE == 0 and depth <= MAX_DEPTH


def cudnn_attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> tuple[Heads, None]:
    """Rows must have even lengths."""
    # Padding may see nothing, for which cuDNN promises no finite result. It has no part in the loss.
    visible = mask.visible | ~mask.visible.any(axis=-1, keepdims=True)
    bias = None if mask.bias is None else mask.bias[None].astype(jnp.bfloat16)
    scale = queries.shape[-1] ** -0.5 if scaled else 1.0
    # A projection's float32 bias makes its result float32, and cuDNN takes only 16-bit inputs.
    queries, keys, values = (each.astype(jnp.bfloat16) for each in (queries, keys, values))
    return jax.nn.dot_product_attention(queries, keys, values, bias, visible, scale=scale, implementation="cudnn"), None


def check_cudnn(depth: int, biased: bool, device: Any) -> str | None:
    """What is wrong with its result or gradients on this device, if anything."""
    # Attention to the source has no bias, and rows of two lengths. Those of an old run are only multiples of 4.
    return _check_cudnn_at(48, 48, depth, biased, device) or _check_cudnn_at(36, 52, depth, False, device)


def _check_cudnn_at(queries: int, keys: int, depth: int, biased: bool, device: Any) -> str | None:
    random = np.random.default_rng(0)
    heads = [random.standard_normal((4, length, 2, depth)) / depth**0.25 for length in (queries, keys, keys)]
    heads = [each.astype(jnp.bfloat16) for each in heads]
    bias = random.standard_normal((2, queries, keys), np.float32) if biased else None
    visible: Any = (random.random((4, 1, queries, keys)) < 0.3) | np.eye(queries, keys, dtype=bool)

    def with_gradients(form: Attention, dtype: Any, heads: list[jax.Array], bias: jax.Array | None) -> list[jax.Array]:
        def attend(heads: list[jax.Array], bias: jax.Array | None) -> jax.Array:
            return form(heads[0], heads[1], heads[2], Mask(visible, bias), not biased)[0]

        result, backward = jax.vjp(attend, [each.astype(dtype) for each in heads], bias)
        return [each.astype(jnp.float32) for each in jax.tree.leaves([result, backward(result)])]

    def run(form: Attention, dtype: Any) -> list[np.ndarray]:
        program = jax.jit(functools.partial(with_gradients, form, dtype))
        return jax.device_get(program(*jax.device_put((heads, bias), device)))

    try:
        found = run(cudnn_attention, jnp.bfloat16)
    except (RuntimeError, ValueError, OSError) as error:
        return first_line(error)
    pairs = zip(found, run(dot_product_attention, jnp.float32), strict=True)
    worst = np.max([np.linalg.norm(fused - plain) / np.linalg.norm(plain) for fused, plain in pairs])
    return None if worst < MAX_ERROR else f"it is off by {worst:.0%}"


# The model's norm from bfloat16 to bfloat16, with float32 statistics. No float32 row is written to memory.


def normalise(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    return _normalise(epsilon, x.astype(jnp.bfloat16), scale, shift)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(epsilon: float, x: Array, scale: Array, shift: Array | None) -> Array:
    return _norm_forward(epsilon, x, scale, shift)[0]


def _norm_forward(epsilon: float, x: Array, scale: Array, shift: Array | None) -> tuple[Array, tuple]:
    # Each barrier makes XLA keep the bfloat16 array, and not a float32 one from which it could be made.
    x = jax.lax.optimization_barrier(x)
    mean = None if shift is None else _row_mean(x.astype(jnp.float32))
    centred = _centred(x, mean)
    inverse_spread = jax.lax.rsqrt(_row_mean(centred * centred) + epsilon)
    scaled = centred * inverse_spread * scale
    return (scaled if shift is None else scaled + shift).astype(x.dtype), (x, mean, inverse_spread, scale)


def _norm_backward(_: float, kept: tuple, by_result: Array) -> tuple[Array, Array, Array | None]:
    (x, mean, inverse_spread, scale), by_result = jax.lax.optimization_barrier((kept, by_result))
    standard, by_result = _centred(x, mean) * inverse_spread, by_result.astype(jnp.float32)
    by_standard = by_result * scale
    by_x = by_standard - standard * _row_mean(by_standard * standard)
    if mean is not None:
        by_x -= _row_mean(by_standard)
    rows = tuple(range(x.ndim - 1))
    return (
        jax.lax.optimization_barrier((by_x * inverse_spread).astype(x.dtype)),
        (by_result * standard).sum(rows),
        None if mean is None else by_result.sum(rows),
    )


_normalise.defvjp(_norm_forward, _norm_backward)


def _centred(x: Array, mean: Array | None) -> Array:
    return x.astype(jnp.float32) - (0 if mean is None else mean)


def _row_mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)


# Training with bfloat16 activations. Weights, their gradients, norms' statistics and softmax sums are float32.


@dataclass(frozen=True)
class AcceleratorTrainingBackend(XlaBackend):
    """A pre-norm model's residual sums stay float32: they pass through no norm but the embeddings' plain one."""

    fuses_attention: bool = False

    @property
    def description(self) -> str:
        return "XLA's kernels and cuDNN's attention" if self.fuses_attention else "XLA's kernels"

    @property
    def operations(self) -> Operations:
        return replace(super().operations, normalise=normalise)

    def attention(self, live: Any = None) -> Attention:
        return cudnn_attention if self.fuses_attention else super().attention()

    def matmul(self, x: Float[Array, "... inputs"], kernel: Any, live: Any = None) -> Float[Array, "... outputs"]:
        rows = x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])
        return _project(self.hardware, kernel.dtype, rows, kernel).reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project(hardware: Hardware, kernel_type: Any, rows: Matrix, kernel: Matrix) -> Matrix:
    return _forward(hardware, kernel_type, rows, kernel)[0]


def _forward(hardware: Hardware, _: Any, rows: Matrix, kernel: Matrix) -> tuple[Matrix, tuple[Matrix, Matrix]]:
    rounded = kernel.astype(jnp.bfloat16)
    return _multiply(hardware, "ri,oi->ro", rows, rounded, jnp.bfloat16), (rows, rounded)


def _backward(
    hardware: Hardware, kernel_type: Any, operands: tuple[Matrix, Matrix], by_result: Matrix
) -> tuple[Matrix, Matrix]:
    rows, rounded = operands
    return (
        _multiply(hardware, "ro,oi->ri", by_result, rounded, jnp.bfloat16),
        _multiply(hardware, "ro,ri->oi", by_result, rows, kernel_type),
    )


_project.defvjp(_forward, _backward)


def _multiply(hardware: Hardware, spec: str, a: Matrix, b: Matrix, result_type: Any) -> Matrix:
    if hardware.platform == "gpu":
        # Or XLA joins the products that share an operand, and then has to copy the results apart for cuDNN.
        a, b = jax.lax.optimization_barrier((a, b))
    return summed_in_float32(spec, a, b, result_type)

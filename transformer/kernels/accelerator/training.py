"""Training with bfloat16 activations. Weights, their gradients, norms' statistics and softmax sums are float32."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.accelerator import cudnn
from transformer.kernels.accelerator.norm import normalise
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import Hardware
from transformer.kernels.products import summed_in_float32
from transformer.model.attention import Attention
from transformer.model.operations import Operations

Matrix = Float[Array, "rows columns"]


@dataclass(frozen=True)
class AcceleratorTraining(Kernels):
    """A pre-norm model's residual sums stay float32: they pass through no norm but the embeddings' plain one."""

    fuses_attention: bool = False

    @property
    def description(self) -> str:
        return "XLA's kernels and cuDNN's attention" if self.fuses_attention else "XLA's kernels"

    @property
    def operations(self) -> Operations:
        return replace(super().operations, normalise=normalise)

    def attention(self, live: Any = None) -> Attention:
        return cudnn.attention if self.fuses_attention else super().attention()

    def product(self, x: Float[Array, "... inputs"], kernel: Any, live: Any = None) -> Float[Array, "... outputs"]:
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

"""The one matrix product. It takes its precision from the weights: float32, bfloat16 or int8."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.devices import on_cpu
from transformer.model import int8

# Up to this many rows, a CPU does better to stream the weights past the rows than to repack the weights.
FEW_ROWS = 256

Kernel = Float[Array, "outputs inputs"]


class Linear(nn.Module):
    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        shape = (self.features, x.shape[-1])
        y = project(x, weight(self, "kernel", nn.initializers.xavier_uniform(), shape))
        return y + weight(self, "bias", nn.initializers.zeros, shape[:1]) if self.use_bias else y


def weight(module: nn.Module, name: str, initializer: Callable[..., Array], shape: tuple[int, ...]) -> Any:
    """Like `module.param`, without its check of the shape, which a quantised kernel would fail."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, initializer, shape)


def project(x: Float[Array, "... inputs"], kernel: Kernel | int8.Quantized) -> Float[Array, "... outputs"]:
    """x · kernelᵀ, in float32."""
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(kernel, int8.Quantized):
        y = int8.project(rows, kernel)
    elif on_cpu() and 1 < len(rows) <= FEW_ROWS:
        y = project_to_columns(rows, kernel).T
    else:
        y = _rows_by_kernel(rows, kernel)
    return y.reshape(*x.shape[:-1], -1)


def project_to_columns(
    rows: Float[Array, "rows inputs"], kernel: Kernel | int8.QuantizedTable
) -> Float[Array, "outputs rows"]:
    """kernel · rowsᵀ, in float32."""
    if isinstance(kernel, int8.QuantizedTable):
        return int8.project_to_columns(rows, kernel)
    return large_by_small("oi,ri->or", kernel, rows) if len(rows) > 1 else _rows_by_kernel(rows, kernel).T


def product(spec: str, a: Array, b: Array) -> Array:
    """An einsum that multiplies in `b`'s precision and sums in 32 bits."""
    if b.dtype == jnp.bfloat16:
        return _bfloat16_product(spec, a.astype(b.dtype), b)
    # Left to themselves, accelerators round float32 operands to fewer bits.
    return jnp.einsum(spec, a, b, precision=None if on_cpu() else "highest")


def large_by_small(spec: str, large: Array, small: Array) -> Array:
    """A product in `large`'s precision. A CPU streams the left operand, and has to repack the right one."""
    result = product(spec, large, small.astype(large.dtype))
    # The barrier stops XLA from swapping the operands.
    return jax.lax.optimization_barrier(result) if on_cpu() else result


def _rows_by_kernel(rows: Array, kernel: Array) -> Array:
    if len(rows) == 1 and kernel.dtype == jnp.bfloat16:
        # XLA's CPU backend has no fast bfloat16 kernel for a single row.
        return _rows_by_kernel(jnp.pad(rows, ((0, 1), (0, 0))), kernel)[:1]
    return product("ri,oi->ro", rows, kernel)


def _rounded_product(spec: str, a: Array, b: Array) -> Array:
    a, (a_axes, b_axes, axes) = a.astype(b.dtype), _axes(spec)
    if not (on_cpu() and a.ndim == 2 and a_axes[0] not in axes):
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)
    # The CPU's bfloat16 kernels sum along the left operand's rows, so one operand has to be transposed in memory.
    if b.size <= a.size:
        (a, a_axes), (b, b_axes) = (b, b_axes), (a, a_axes)
    transposed = jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1])
    result = jax.lax.optimization_barrier(jnp.dot(transposed, b, preferred_element_type=jnp.float32))
    return result if axes[0] == a_axes[1] else result.T


def _axes(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def _forward(spec: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_product(spec, a, b), (a, b)


def _backward(spec: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (a, b), (a_axes, b_axes, axes) = operands, _axes(spec)
    return (
        _rounded_product(f"{axes},{b_axes}->{a_axes}", cotangent, b).astype(a.dtype),
        _rounded_product(f"{axes},{a_axes}->{b_axes}", cotangent, a).astype(b.dtype),
    )


# JAX's own gradient would multiply the float32 cotangent in float32, and lose the gain.
_bfloat16_product = jax.custom_vjp(_rounded_product, nondiff_argnums=(0,))
_bfloat16_product.defvjp(_forward, _backward)

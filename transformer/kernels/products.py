"""Products in float32 or bfloat16, with sums in 32 bits, in the forms that XLA runs fastest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels.hardware import Hardware

# Up to this many rows, a CPU does better to stream the weights past the rows than to repack the weights.
FEW_ROWS = 256


def project(
    hardware: Hardware, rows: Float[Array, "rows inputs"], kernel: Float[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """rows · kernelᵀ, in the kernel's precision."""
    if hardware.is_cpu and 1 < len(rows) <= FEW_ROWS:
        return project_to_columns(hardware, rows, kernel).T
    # Only bfloat16 lacks a fast kernel for a single row.
    padded = at_least_two(rows) if kernel.dtype == jnp.bfloat16 else rows
    return einsum(hardware, "ri,oi->ro", padded, kernel)[: len(rows)]


def project_to_columns(
    hardware: Hardware, rows: Float[Array, "rows inputs"], kernel: Float[Array, "outputs inputs"]
) -> Float[Array, "outputs rows"]:
    """kernel · rowsᵀ. A CPU streams the left operand, and has to repack the right one."""
    if len(rows) == 1:
        return project(hardware, rows, kernel).T
    columns = einsum(hardware, "oi,ri->or", kernel, rows.astype(kernel.dtype))
    # The barrier stops XLA from swapping the operands.
    return jax.lax.optimization_barrier(columns) if hardware.is_cpu else columns


def einsum(hardware: Hardware, spec: str, a: Array, b: Array) -> Array:
    """Multiplies in `b`'s precision."""
    if b.dtype == jnp.bfloat16:
        return _bfloat16_einsum(hardware, spec, a.astype(b.dtype), b)
    # Left to themselves, accelerators round float32 operands to fewer bits.
    return jnp.einsum(spec, a, b, precision=None if hardware.is_cpu else "highest")


def summed_in_float32(spec: str, a: Array, b: Array, result_type: Any) -> Array:
    """An accelerator's product of bfloat16 operands."""

    # XLA's CPU backend lacks some of these products. Widened operands give the same, so tests can run them there.
    def widened(*operands: Array) -> Array:
        return jnp.einsum(spec, *map(jnp.float32, operands)).astype(result_type)

    direct = functools.partial(jnp.einsum, spec, preferred_element_type=result_type)
    return jax.lax.platform_dependent(a, b, default=direct, cpu=widened)


def at_least_two(rows: Float[Array, "rows inputs"]) -> Array:
    """XLA's CPU backend has no fast 8-bit or 16-bit kernel for a single row."""
    return jnp.pad(rows, ((0, 1), (0, 0))) if len(rows) == 1 else rows


def _rounded_einsum(hardware: Hardware, spec: str, a: Array, b: Array) -> Array:
    a, (a_axes, b_axes, axes) = a.astype(b.dtype), _axes(spec)
    if not hardware.is_cpu:
        return summed_in_float32(spec, a, b, jnp.float32)
    if a.ndim != 2 or a_axes[0] in axes:
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)
    # The CPU's bfloat16 kernels sum along the left operand's rows, so one operand has to be transposed in memory.
    if b.size <= a.size:
        (a, a_axes), (b, b_axes) = (b, b_axes), (a, a_axes)
    transposed = jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1])
    result = jax.lax.optimization_barrier(jnp.dot(transposed, b, preferred_element_type=jnp.float32))
    return result if axes[0] == a_axes[1] else result.T


def _axes(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def _forward(hardware: Hardware, spec: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_einsum(hardware, spec, a, b), (a, b)


def _backward(hardware: Hardware, spec: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (a, b), (a_axes, b_axes, axes) = operands, _axes(spec)
    return (
        _rounded_einsum(hardware, f"{axes},{b_axes}->{a_axes}", cotangent, b).astype(a.dtype),
        _rounded_einsum(hardware, f"{axes},{a_axes}->{b_axes}", cotangent, a).astype(b.dtype),
    )


# JAX's own gradient would multiply the float32 cotangent in float32, and lose the gain.
_bfloat16_einsum = jax.custom_vjp(_rounded_einsum, nondiff_argnums=(0, 1))
_bfloat16_einsum.defvjp(_forward, _backward)

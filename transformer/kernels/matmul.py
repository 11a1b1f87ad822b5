"""Matmuls in float32, bfloat16 and int8, written as XLA runs them fastest. All accumulate in 32 bits.

In int8 the weights are quantized once, and each row of inputs is quantized dynamically, with its own scale.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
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
    padded = pad_to_two_rows(rows) if kernel.dtype == jnp.bfloat16 else rows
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
    """Multiply in `b`'s precision, with a float32 result."""
    if b.dtype == jnp.bfloat16:
        return _bfloat16_einsum(hardware, spec, a.astype(b.dtype), b)
    # By default, accelerators round float32 operands to fewer bits.
    return jnp.einsum(spec, a, b, precision=None if hardware.is_cpu else "highest")


def mixed_precision_einsum(spec: str, a: Array, b: Array, result_type: Any) -> Array:
    """Multiply bfloat16 operands on an accelerator, accumulating in float32."""

    # XLA's CPU backend lacks some of these matmuls. float32 operands give the same result, so tests can run there.
    def upcast(*operands: Array) -> Array:
        return jnp.einsum(spec, *map(jnp.float32, operands)).astype(result_type)

    direct = functools.partial(jnp.einsum, spec, preferred_element_type=result_type)
    return jax.lax.platform_dependent(a, b, default=direct, cpu=upcast)


def pad_to_two_rows(rows: Float[Array, "rows inputs"]) -> Array:
    """XLA's CPU backend has no fast 8-bit or 16-bit kernel for a single row."""
    return jnp.pad(rows, ((0, 1), (0, 0))) if len(rows) == 1 else rows


def _cast_einsum(hardware: Hardware, spec: str, a: Array, b: Array) -> Array:
    a, (a_axes, b_axes, axes) = a.astype(b.dtype), _axes(spec)
    if not hardware.is_cpu:
        return mixed_precision_einsum(spec, a, b, jnp.float32)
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


def _einsum_forward(hardware: Hardware, spec: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _cast_einsum(hardware, spec, a, b), (a, b)


def _einsum_backward(
    hardware: Hardware, spec: str, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    (a, b), (a_axes, b_axes, axes) = operands, _axes(spec)
    return (
        _cast_einsum(hardware, f"{axes},{b_axes}->{a_axes}", cotangent, b).astype(a.dtype),
        _cast_einsum(hardware, f"{axes},{a_axes}->{b_axes}", cotangent, a).astype(b.dtype),
    )


# JAX's own gradient would multiply the float32 cotangent in float32, and lose the speed-up.
_bfloat16_einsum = jax.custom_vjp(_cast_einsum, nondiff_argnums=(0, 1))
_bfloat16_einsum.defvjp(_einsum_forward, _einsum_backward)


class Quantized(NamedTuple):
    """A layer's kernel, whose transpose is `input_scale[:, None] * values * output_scale`."""

    values: Any  # (inputs, outputs)
    input_scale: Float[Array, " inputs"]
    output_scale: Float[Array, " outputs"]
    totals: Any  # The sum of each output's values, which corrects for the zero point.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.output_scale), len(self.input_scale)


class QuantizedTable(NamedTuple):
    """The output layer, which is `mean + output_scale[:, None] * values * input_scale`."""

    values: Any  # (outputs, inputs), as a left operand.
    input_scale: Float[Array, " inputs"]
    output_scale: Float[Array, " outputs"]
    mean: Float[Array, " inputs"]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.output_scale), len(self.input_scale)


@jax.jit
def quantize(kernel: Float[Array, "outputs inputs"]) -> Quantized:
    values, input_scale, output_scale = _quantize_balanced(kernel.astype(jnp.float32))
    return Quantized(values.T.astype(jnp.int8), input_scale, output_scale, values.sum(axis=1).astype(jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def quantize_table(hardware: Hardware, table: Float[Array, "outputs inputs"]) -> QuantizedTable:
    # The mean row would use up most of the 8 bits, and it adds the same to every token's logit.
    mean = table.astype(jnp.float32).mean(axis=0)
    values, input_scale, output_scale = _quantize_balanced(table - mean)
    return QuantizedTable(_left_operand(hardware, values), input_scale, output_scale, mean)


def int8_project(
    hardware: Hardware, rows: Float[Array, "rows inputs"], kernel: Quantized
) -> Float[Array, "rows outputs"]:
    values, scale = _quantize_rows(rows * kernel.input_scale)
    sums = _integer_matmul(_left_operand(hardware, pad_to_two_rows(values)), kernel.values, right_axis=0)[: len(rows)]
    return (sums - _zero_point(hardware) * kernel.totals) * scale[:, None] * kernel.output_scale


def int8_project_to_columns(
    hardware: Hardware, rows: Float[Array, "rows inputs"], table: QuantizedTable
) -> Float[Array, "outputs rows"]:
    values, scale = _quantize_rows(rows * table.input_scale)
    sums = _integer_matmul(table.values, pad_to_two_rows(values).astype(jnp.int8), right_axis=1)[:, : len(rows)]
    # These are matmuls because XLA would fuse a reduction into the pass over the logits, and split that pass in two.
    totals, mean_logits = values @ jnp.ones_like(table.mean), rows @ table.mean
    return (sums - _zero_point(hardware) * totals.astype(jnp.int32)) * scale * table.output_scale[:, None] + mean_logits


def _quantize_balanced(matrix: Array) -> tuple[Array, Array, Array]:
    """Scale the columns to equal size, then quantize the rows.

    Inputs that are always large meet small weights, so evening out the columns evens out the inputs too.
    """
    input_scale = jnp.maximum(jnp.sqrt(jnp.square(matrix).mean(axis=0)), 1e-12)
    values, output_scale = _quantize_rows(matrix / input_scale)
    return values, input_scale, output_scale


def _quantize_rows(matrix: Array) -> tuple[Array, Array]:
    """Return integers up to ±127, and each row's scale."""
    scale = jnp.maximum(jnp.abs(matrix).max(axis=1), 1e-30) / 127
    return jax.lax.round(matrix * (1 / scale)[:, None], jax.lax.RoundingMethod.TO_NEAREST_EVEN), scale


def _zero_point(hardware: Hardware) -> int:
    """VNNI multiplies unsigned bytes by signed ones over twice as fast as it multiplies two signed ones."""
    return 128 if hardware.vnni else 0


def _left_operand(hardware: Hardware, values: Array) -> Array:
    return (values + _zero_point(hardware)).astype(jnp.uint8 if _zero_point(hardware) else jnp.int8)


def _result_shape(left: Any, right: Any, *, right_axis: int) -> Any:
    return left.update(shape=(left.shape[0], right.shape[1 - right_axis]), dtype=jnp.dtype("int32"))


def _lower(context: Any, left: Any, right: Any, *, right_axis: int) -> list[Any]:
    result = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, left, right, stablehlo.DotDimensionNumbers.get([], [], [1], [right_axis]))]


# `lax.dot_general` would first upcast operands of different types to 32 bits, so this primitive bypasses it.
_primitive = Primitive("integer_matmul")
_primitive.def_abstract_eval(_result_shape)
mlir.register_lowering(_primitive, _lower)
_integer_matmul = jax.jit(_primitive.bind, static_argnames="right_axis")

"""Native attention over whole rows, with its gradient. A query that sees nothing gets zeros, and gives none."""

import functools

import jax
import jax.numpy as jnp

from transformer.kernels.cpu.attention import row_attention, row_operands
from transformer.kernels.cpu.library import Library
from transformer.model.attention import Heads
from transformer.model.masks import Mask

# The rows are divided into batches for the threads. Each needs room for a gradient of the bias.
MOST_BATCHES_WITH_BIAS = 8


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
    batches = len(queries) if mask.bias is None else min(len(queries), MOST_BATCHES_WITH_BIAS)
    shapes = queries.shape, keys.shape, values.shape, (batches, *arrays[-1].shape)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    *by_heads, by_bias = library.call("attention_gradients", results, *arrays, by_out)
    # Plain additions: on long rows, XLA's reduction over this axis takes longer than all the rest of a step.
    by_bias = None if mask.bias is None else jnp.moveaxis(functools.reduce(jnp.add, by_bias)[..., :heads], -1, 0)
    return *by_heads, mask._replace(visible=None, bias=by_bias)


_attend.defvjp(_forward, _backward)

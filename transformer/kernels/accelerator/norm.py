"""The model's norm from bfloat16 to bfloat16, with float32 statistics. No float32 row is written to memory."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array


def normalise(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    return _normalise(epsilon, x.astype(jnp.bfloat16), scale, shift)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(epsilon: float, x: Array, scale: Array, shift: Array | None) -> Array:
    return _forward(epsilon, x, scale, shift)[0]


def _forward(epsilon: float, x: Array, scale: Array, shift: Array | None) -> tuple[Array, tuple]:
    # Each barrier makes XLA keep the bfloat16 array, and not a float32 one from which it could be made.
    x = jax.lax.optimization_barrier(x)
    mean = None if shift is None else _row_mean(x.astype(jnp.float32))
    centred = _centred(x, mean)
    inverse_spread = jax.lax.rsqrt(_row_mean(centred * centred) + epsilon)
    scaled = centred * inverse_spread * scale
    return (scaled if shift is None else scaled + shift).astype(x.dtype), (x, mean, inverse_spread, scale)


def _backward(_: float, kept: tuple, by_result: Array) -> tuple[Array, Array, Array | None]:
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


_normalise.defvjp(_forward, _backward)


def _centred(x: Array, mean: Array | None) -> Array:
    return x.astype(jnp.float32) - (0 if mean is None else mean)


def _row_mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)

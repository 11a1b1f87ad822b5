"""cuDNN's fused attention, which never writes the scores to memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.errors import first_line
from transformer.model.attention import Attention, Heads, dot_product_attention
from transformer.model.masks import Mask

DEPTH_MULTIPLE, GREATEST_DEPTH = 8, 128
LARGEST_ERROR = 0.05  # Several times bfloat16's, and far below that of a mask that is ignored.


def takes_depth(depth: int) -> bool:
    return depth % DEPTH_MULTIPLE == 0 and depth <= GREATEST_DEPTH


def attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> tuple[Heads, None]:
    """Rows must have even lengths."""
    # Padding may see nothing, for which cuDNN promises no finite result. It has no part in the loss.
    visible = mask.visible | ~mask.visible.any(axis=-1, keepdims=True)
    bias = None if mask.bias is None else mask.bias[None].astype(jnp.bfloat16)
    scale = queries.shape[-1] ** -0.5 if scaled else 1.0
    # A projection's float32 bias makes its result float32, and cuDNN takes only 16-bit inputs.
    queries, keys, values = (each.astype(jnp.bfloat16) for each in (queries, keys, values))
    return jax.nn.dot_product_attention(queries, keys, values, bias, visible, scale=scale, implementation="cudnn"), None


def fault(depth: int, biased: bool, device: Any) -> str | None:
    """What is wrong with its result or gradients on this device, if anything."""
    # Attention to the source has no bias, and rows of two lengths. Those of an old run are only multiples of 4.
    return _fault(48, 48, depth, biased, device) or _fault(36, 52, depth, False, device)


def _fault(queries: int, keys: int, depth: int, biased: bool, device: Any) -> str | None:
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
        found = run(attention, jnp.bfloat16)
    except (RuntimeError, ValueError, OSError) as error:
        return first_line(error)
    pairs = zip(found, run(dot_product_attention, jnp.float32), strict=True)
    worst = np.max([np.linalg.norm(fused - plain) / np.linalg.norm(plain) for fused, plain in pairs])
    return None if worst < LARGEST_ERROR else f"it is off by {worst:.0%}"

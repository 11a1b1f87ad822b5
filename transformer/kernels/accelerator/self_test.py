"""Tests cuDNN's attention on the user's GPU, at the shapes that a run will train on.

cuDNN chooses its kernel by shape, so passing at one shape says little about another. The rows are packed, as in
training. A long row then has wholly masked tiles, on which a fused softmax can give NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batching import RowShape
from transformer.errors import first_line
from transformer.kernels.accelerator.training import cudnn_attention
from transformer.model.attention import Attention, dot_product_attention
from transformer.model.config import ModelConfig
from transformer.model.masks import Mask

MAX_ERROR = 0.05  # Several times bfloat16's rounding error, and far below the error of an ignored mask.
MAX_SCORES = 2**28  # A batch with more than this is cut short, so that the test itself doesn't run out of memory.
SENTENCES_IN_ROW = (8, 2)  # These two rows are repeated to fill the batch.

Inputs = tuple[list[Any], Any]  # The queries, keys and values, and the bias of relative positions.


def check_cudnn(config: ModelConfig, shape: RowShape, rows: int, device: Any) -> str | None:
    """Return what is wrong with cuDNN's result or gradients on this device, if anything."""
    biased = config.positions == "relative"  # Cross-attention never has a bias.
    attentions = [
        (shape.source, shape.source, biased),
        (shape.target, shape.target, biased),
        (shape.target, shape.source, False),
    ]
    problems = (_check_attention(config, rows, *each, device) for each in dict.fromkeys(attentions))
    return next(filter(None, problems), None)


def _check_attention(config: ModelConfig, rows: int, queries: int, keys: int, biased: bool, device: Any) -> str | None:
    """The reference is computed for two rows and one head. cuDNN gets enough copies of them to fill the real shape."""
    random, count, width = np.random.default_rng(0), len(SENTENCES_IN_ROW), config.head_width
    heads = [random.standard_normal((count, length, 1, width)) / width**0.25 for length in (queries, keys, keys)]
    bias = random.standard_normal((1, queries, keys), np.float32) if biased else None
    inputs = [each.astype(jnp.bfloat16) for each in heads], bias
    visible = _segments(queries)[:, None, :, None] == _segments(keys)[:, None, None, :]
    rows = max(min(rows, MAX_SCORES // (config.heads * queries * keys)), count)

    def run(attention: Attention, dtype: Any, rows: int, heads: tuple[int, int]) -> list[np.ndarray]:
        program = jax.jit(functools.partial(_with_gradients, attention, dtype, rows, heads))
        return jax.device_get(program(*jax.device_put((inputs, visible), device)))

    try:
        found = run(cudnn_attention, jnp.bfloat16, rows, (config.heads, config.key_value_heads))
    except (RuntimeError, ValueError, OSError) as error:
        return first_line(error)
    if not all(np.isfinite(each).all() for each in found):
        return "its results are not finite"
    pairs = zip(found, run(dot_product_attention, jnp.float32, count, (1, 1)), strict=True)
    worst = max(np.linalg.norm(fused - plain) / np.linalg.norm(plain) for fused, plain in pairs)
    return None if worst < MAX_ERROR else f"it is off by {worst:.0%}"


def _segments(length: int) -> np.ndarray:
    return np.stack([np.arange(length) * min(sentences, length // 2) // length for sentences in SENTENCES_IN_ROW])


def _with_gradients(
    attention: Attention, dtype: Any, rows: int, heads: tuple[int, int], inputs: Inputs, visible: jax.Array
) -> list[jax.Array]:
    """Return the result and the gradients of the first rows and head. A NaN in any copy reaches the gradients.

    `heads` are the numbers of query heads and of key-value heads.
    """
    copied = np.arange(rows) % len(visible)

    def attend(vectors: list[jax.Array], bias: jax.Array | None) -> jax.Array:
        counted = zip(vectors, (*heads, heads[1]), strict=True)
        queries, keys, values = (each[copied].repeat(count, axis=2).astype(dtype) for each, count in counted)
        mask = Mask(visible[copied], None if bias is None else bias.repeat(heads[0], axis=0))
        return attention(queries, keys, values, mask, bias is None)[0][: len(visible), :, :1].astype(jnp.float32)

    result, backward = jax.vjp(attend, *jax.tree.map(jnp.float32, inputs))
    return jax.tree.leaves([result, backward(result)])

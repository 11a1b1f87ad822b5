"""Turns stored float32 weights into the forms that the products read."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.devices import gains_from_bfloat16, has_vnni, on_cpu
from transformer.model.config import ModelConfig
from transformer.model.int8 import quantize, quantize_table
from transformer.model.network import Params

# In narrower models, the weights sit in the processor's caches and rounding the inputs costs more than it saves.
NARROWEST_FOR_INT8 = 512


def chosen_precision(asked: str) -> str:
    if asked != "auto":
        return asked
    return "bfloat16" if gains_from_bfloat16() else "float32"


def decoding_precision(asked: str, config: ModelConfig) -> str:
    int8_gains = config.width >= NARROWEST_FOR_INT8 and has_vnni()
    return "int8" if asked == "auto" and int8_gains else chosen_precision(asked)


def attention_dtype(precision: str) -> Any:
    """On a CPU, attention's many small products are no faster in bfloat16."""
    return jnp.float32 if precision == "float32" or on_cpu() else jnp.bfloat16


def for_training(params: Params, precision: str) -> Params:
    """Differentiable, so that the optimizer keeps float32 weights."""
    return params if precision == "float32" else _convert_kernels(params, lambda path, kernel: _halve(kernel))


def for_decoding(params: Params, precision: str) -> Params:
    if precision != "int8":
        return for_training(params, precision)
    return _convert_kernels(
        params, lambda path, kernel: (quantize_table if path == ("embedding",) else quantize)(kernel)
    )


def _halve(kernel: Any) -> Any:
    return kernel.astype(jnp.bfloat16)


def _convert_kernels(params: Params, convert: Callable[[tuple[str, ...], Any], Any]) -> Params:
    # Looking tokens up stays exact: a tied output layer gets a copy of the table.
    params = params | {"embedding": {"kernel": params["embedding"]["table"]} | params["embedding"]}

    def visit(path: Any, leaf: Any) -> Any:
        *module, name = (part.key for part in path)
        return convert(tuple(module), leaf) if name == "kernel" else leaf

    return jax.tree.map_with_path(visit, params)


def fused(tree: Params) -> Params:
    """With the query, key and value projections of each self-attention as one matrix."""
    if "self_attention" not in tree:
        return {name: fused(part) if isinstance(part, dict) else part for name, part in tree.items()}
    attention = tree["self_attention"]
    apart = [attention[name] for name in ("query", "key", "value")]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *apart)
    return tree | {"self_attention": {"fused": joined, "output": attention["output"]}}

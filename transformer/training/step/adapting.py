"""Runs the model on a frozen base, with adapters and added rows beside it. No merged matrix is made.

The model knows nothing of them: Flax lets a caller wrap its modules' calls, and add to what they give.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from transformer.model.config import ModelConfig
from transformer.model.embedding import Embedding
from transformer.model.linear import Linear
from transformer.model.network import Params, Transformer
from transformer.storage.base import DOWN, GAIN, ROWS, UP, Named

CHANGES = "changes"  # The Flax collection that holds them, so that each module finds its own, under remat too.
OUTPUT_BIAS = "embedding/bias"


def variables(config: ModelConfig, trained: Params, base: Named, added_rows: tuple[int, ...]) -> dict[str, Params]:
    """What the model is bound to."""
    params = base | flatten_dict(trained, sep="/")
    changes: Named = {}
    # These get their added rows here: the bias is small, and an output layer that isn't frozen is used whole.
    merged = (OUTPUT_BIAS,) if has_frozen_output(config, base) else _output_layer(config)
    for name in [name.removesuffix(GAIN) for name in base if name.endswith(GAIN)]:
        gain = params.pop(name + GAIN)
        if name + UP in params:
            changes |= {name + DOWN: params.pop(name + DOWN), name + UP: gain * params.pop(name + UP)}
        elif name in merged:
            params[name] = params[name].astype(jnp.float32).at[np.array(added_rows)].add(gain * params.pop(name + ROWS))
        else:
            changes[name + ROWS] = gain * params.pop(name + ROWS)
    return {"params": unflatten_dict(params, sep="/"), CHANGES: unflatten_dict(changes, sep="/")}


def has_frozen_output(config: ModelConfig, base: Named) -> bool:
    return all(name in base for name in _output_layer(config))


def output_changes(model: Transformer) -> Float[Array, "added width"]:
    """What a bound model's frozen output layer has gained in its added rows."""
    return model.variables[CHANGES]["embedding"][("table" if model.config.tie_output else "kernel") + ROWS]


def with_changes(added_rows: tuple[int, ...]) -> Any:
    """The context in which to call the bound model."""
    return nn.intercept_methods(functools.partial(_changed_call, added_rows))


def places_among(added_rows: tuple[int, ...], vocab_size: int, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
    """Each token's place among the added rows. The other tokens' is past the end."""
    places = np.full(vocab_size, len(added_rows), np.int32)
    places[list(added_rows)] = range(len(added_rows))
    return jnp.asarray(places)[tokens]


def _output_layer(config: ModelConfig) -> tuple[str, ...]:
    return ("embedding/table" if config.tie_output else "embedding/kernel", *[OUTPUT_BIAS] * config.output_bias)


def _changed_call(added_rows: tuple[int, ...], call: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
    module, result = context.module, call(*arguments, **keywords)
    if context.method_name != "__call__":
        return result
    if isinstance(module, Linear) and module.has_variable(CHANGES, "kernel" + UP):
        down, up = (module.variables[CHANGES]["kernel" + ending] for ending in (DOWN, UP))
        return result + module.product(module.product(arguments[0], down), up)
    if isinstance(module, Embedding) and module.has_variable(CHANGES, "table" + ROWS):
        config, rows = module.config, module.variables[CHANGES]["table" + ROWS]
        moved = rows.at[places_among(added_rows, config.vocab_size, arguments[0])].get(mode="fill", fill_value=0)
        return result + moved * (math.sqrt(config.width) if config.scale_embeddings else 1)
    return result

"""LoRA and frozen parts: which parameters train, and how the model runs on the rest.

The model runs on the frozen parameters, with LoRA adapters and added embedding rows beside them, so no merged matrix
is ever built. The model knows nothing of this: Flax lets a caller intercept a module's call and add to its result.
storage/params.py merges the two sets of parameters.
"""

import fnmatch
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.model.embedding import Embedding
from transformer.model.linear import Linear
from transformer.model.network import Params, Transformer, count_params, param_shapes
from transformer.storage.params import DOWN, GAIN, ROWS, UP, FlatParams

# An Adam step changes a matrix's output, or an added row, by at most about RELATIVE_GAIN × learning rate × its size.
RELATIVE_GAIN = 16

# The Flax collection of the adapters and added rows. Each module finds its own there, even inside `nn.remat`.
DELTAS = "deltas"
OUTPUT_BIAS = "embedding/bias"


@dataclass(frozen=True)
class Trainable:
    """Which parameters train. By default, all do."""

    lora_rank: int | None = None
    freeze: tuple[str, ...] = ()
    added_rows: tuple[int, ...] = ()  # Rows of the embedding that train even if the rest of it is frozen.


FULL_TRAINING = Trainable()


@functools.lru_cache(maxsize=8)
def partition_shapes(trainable: Trainable, config: ModelConfig) -> tuple[Params, FlatParams]:
    """Return the shapes of the trainable and of the frozen parameters.

    A pattern that matches no part is an error, and so is leaving nothing to train.
    """
    shapes = flatten_dict(param_shapes(config), sep="/")
    matched = match_params(trainable.freeze, shapes)
    trained = {} if trainable.lora_rank else {name: like for name, like in shapes.items() if name not in matched}
    frozen = {name: like for name, like in shapes.items() if name not in trained}
    for name, like in list(frozen.items()):
        if name.startswith("embedding/"):
            if trainable.added_rows:
                trained[name + ROWS] = _floats(len(trainable.added_rows), *like.shape[1:])
                frozen[name + GAIN] = _floats()
        elif trainable.lora_rank and name.endswith("/kernel") and name not in matched:
            (outputs, inputs), rank = like.shape, trainable.lora_rank
            trained |= {name + DOWN: _floats(rank, inputs), name + UP: _floats(outputs, rank)}
            frozen[name + GAIN] = _floats()
    if not trained or (trainable.lora_rank and not any(name.endswith(UP) for name in trained)):
        lacking = "no matrix for --lora-rank to adapt" if trainable.lora_rank else "nothing to train"
        raise TransformerError(f"--freeze {' '.join(trainable.freeze)} leaves {lacking}.")
    return unflatten_dict(trained, sep="/"), frozen


def partition_params(trainable: Trainable, config: ModelConfig, params: Params, seed: int) -> tuple[Params, FlatParams]:
    """Return the trainable and the frozen parameters at the start of a run. Merged, they are exactly `params`."""
    flat_params = flatten_dict(params, sep="/")

    def initial_value(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name in flat_params:
            return flat_params[name]
        if name.endswith(GAIN):
            return np.array(_gain(trainable, name, np.asarray(flat_params[name.removesuffix(GAIN)])), np.float32)
        if name.endswith(DOWN):
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            return random.standard_normal(like.shape, np.float32) * like.shape[1] ** -0.5
        return np.zeros(like.shape, np.float32)

    trained, frozen = partition_shapes(trainable, config)
    trained = {name: initial_value(name, like) for name, like in flatten_dict(trained, sep="/").items()}
    return unflatten_dict(trained, sep="/"), {name: initial_value(name, like) for name, like in frozen.items()}


def count_trained(trainable: Trainable, config: ModelConfig) -> int:
    return count_params(partition_shapes(trainable, config)[0])


def flop_multipliers(trainable: Trainable, config: ModelConfig) -> tuple[float, float, float]:
    """Return a step's FLOPs in the encoder, the decoder and the output layer, as multiples of their forward pass.

    Activation gradients cost one more pass, as far back as anything trains. Parameter gradients cost another.
    """
    trained, full = partition_shapes(trainable, config)[0], partition_shapes(FULL_TRAINING, config)[0]
    encoder, decoder, output = (
        count_params(trained.get(part, {})) / count_params(full[part]) for part in ("encoder", "decoder", "embedding")
    )
    reaches_encoder = not trained.keys().isdisjoint(("embedding", "encoder_positions", "encoder"))
    return 1 + reaches_encoder + encoder, 2 + decoder, 2 + output


def match_params(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Return the parameter names, written with slashes, that lie in a part that a --freeze pattern matches."""
    parts = {name: _enclosing_parts(name) for name in names}
    selected = set()
    for pattern in patterns:
        matched = {name for name in names if any(fnmatch.fnmatchcase(part, pattern.strip("/")) for part in parts[name])}
        if not matched:
            raise TransformerError(
                f"--freeze {pattern!r} matches no part of the model. Its parts are {_describe_parts(names)}. "
                "Join names as in decoder/layer_0/cross_attention, where * stands for any text."
            )
        selected |= matched
    return selected


def _enclosing_parts(name: str) -> set[str]:
    """Return every contiguous part of the path. A stack's positions are stored beside it, but count as inside it."""
    paths = name.split("/"), name.replace("_positions/", "/positions/").split("/")
    return {
        "/".join(path[first:stop]) for path in paths for first, stop in itertools.combinations(range(len(path) + 1), 2)
    }


def _describe_parts(names: Collection[str]) -> str:
    """List the parts for an error message, from the largest to the smallest."""
    by_depth = itertools.zip_longest(*(name.split("/")[:-1] for name in sorted(names)))
    words = list(dict.fromkeys(word for depth in by_depth for word in depth if word))
    layers = sum(word.startswith("layer_") for word in words)
    span = f"layer_0 to layer_{layers - 1}" if layers > 1 else "layer_0"
    return ", ".join(dict.fromkeys(re.sub(r"layer_\d+", span, word) for word in words))


def _gain(trainable: Trainable, name: str, param: np.ndarray) -> float:
    """Return the fixed scale of a parameter's delta.

    It follows the size of the parameter's values, which in T5 are ten or more times those of other families.
    """
    if param.ndim == 1:
        return RELATIVE_GAIN  # The output layer's bias, whose unit is a logit in every model.
    row_length = math.sqrt(np.einsum("oi,oi->", param, param, dtype=np.float64) / len(param)) or 1.0
    if name.startswith("embedding/"):
        return RELATIVE_GAIN * row_length / math.sqrt(param.shape[1])
    assert trainable.lora_rank
    return RELATIVE_GAIN * row_length / trainable.lora_rank


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def model_variables(
    config: ModelConfig, trained: Params, frozen: FlatParams, added_rows: tuple[int, ...]
) -> dict[str, Params]:
    """Return the Flax variables to bind the model to."""
    params = frozen | flatten_dict(trained, sep="/")
    deltas: FlatParams = {}
    # These get their added rows here: the bias is small, and an output layer that isn't frozen is used whole.
    merged = (OUTPUT_BIAS,) if has_frozen_output(config, frozen) else _output_layer_names(config)
    for name in [name.removesuffix(GAIN) for name in frozen if name.endswith(GAIN)]:
        gain = params.pop(name + GAIN)
        if name + UP in params:
            deltas |= {name + DOWN: params.pop(name + DOWN), name + UP: gain * params.pop(name + UP)}
        elif name in merged:
            params[name] = params[name].astype(jnp.float32).at[np.array(added_rows)].add(gain * params.pop(name + ROWS))
        else:
            deltas[name + ROWS] = gain * params.pop(name + ROWS)
    return {"params": unflatten_dict(params, sep="/"), DELTAS: unflatten_dict(deltas, sep="/")}


def has_frozen_output(config: ModelConfig, frozen: FlatParams) -> bool:
    return all(name in frozen for name in _output_layer_names(config))


def output_deltas(model: Transformer) -> Float[Array, "added width"]:
    """Return the learnt change to the added rows of a bound model's frozen output layer."""
    return model.variables[DELTAS]["embedding"][("table" if model.config.tie_output else "kernel") + ROWS]


def adapter_context(added_rows: tuple[int, ...]) -> Any:
    """Return the context in which calling the bound model also applies the adapters and added rows."""
    return nn.intercept_methods(functools.partial(_call_with_deltas, added_rows))


def indices_among(added_rows: tuple[int, ...], vocab_size: int, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
    """Return each token's index among the added rows. Other tokens get an index that is out of range."""
    indices = np.full(vocab_size, len(added_rows), np.int32)
    indices[list(added_rows)] = range(len(added_rows))
    return jnp.asarray(indices)[tokens]


def _output_layer_names(config: ModelConfig) -> tuple[str, ...]:
    return ("embedding/table" if config.tie_output else "embedding/kernel", *[OUTPUT_BIAS] * config.output_bias)


def _call_with_deltas(
    added_rows: tuple[int, ...], call: Callable, arguments: tuple, keywords: dict, context: Any
) -> Any:
    module, result = context.module, call(*arguments, **keywords)
    if context.method_name != "__call__":
        return result
    if isinstance(module, Linear) and module.has_variable(DELTAS, "kernel" + UP):
        down, up = (module.variables[DELTAS]["kernel" + suffix] for suffix in (DOWN, UP))
        return result + module.matmul(module.matmul(arguments[0], down), up)
    if isinstance(module, Embedding) and module.has_variable(DELTAS, "table" + ROWS):
        config, rows = module.config, module.variables[DELTAS]["table" + ROWS]
        indices = indices_among(added_rows, config.vocab_size, arguments[0])
        token_deltas = rows.at[indices].get(mode="fill", fill_value=0)
        return result + token_deltas * (math.sqrt(config.width) if config.scale_embeddings else 1)
    return result

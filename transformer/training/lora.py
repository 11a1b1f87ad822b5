"""LoRA and frozen parts: which parameters train, and how the model runs on the rest."""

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

# An Adam step changes a matrix's output, or an added row, by up to about this many times the rate, for its size.
RELATIVE_GAIN = 16

CHANGES = "changes"  # The Flax collection that holds them, so that each module finds its own, under remat too.
OUTPUT_BIAS = "embedding/bias"


# The names of the model's parts, as --freeze takes them.


def weights_in(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Those of the weights' names, with slashes, that lie in a part that some pattern matches."""
    parts = {name: _parts_around(name) for name in names}
    chosen = set()
    for pattern in patterns:
        matched = {name for name in names if any(fnmatch.fnmatchcase(part, pattern.strip("/")) for part in parts[name])}
        if not matched:
            raise TransformerError(
                f"--freeze {pattern!r} matches no part of the model. Its parts are {_listed(names)}. "
                "Join names as in decoder/layer_0/cross_attention, where * stands for any text."
            )
        chosen |= matched
    return chosen


def _parts_around(name: str) -> set[str]:
    """Every unbroken stretch of the name. A stack's positions are stored beside it, but count as within it too."""
    paths = name.split("/"), name.replace("_positions/", "/positions/").split("/")
    return {
        "/".join(path[first:stop]) for path in paths for first, stop in itertools.combinations(range(len(path) + 1), 2)
    }


def _listed(names: Collection[str]) -> str:
    """From the largest parts to the smallest."""
    by_depth = itertools.zip_longest(*(name.split("/")[:-1] for name in sorted(names)))
    words = list(dict.fromkeys(word for depth in by_depth for word in depth if word))
    layers = sum(word.startswith("layer_") for word in words)
    span = f"layer_0 to layer_{layers - 1}" if layers > 1 else "layer_0"
    return ", ".join(dict.fromkeys(re.sub(r"layer_\d+", span, word) for word in words))


# Divides the weights into those that train and the base, which is frozen. storage/base.py says how they merge.


@dataclass(frozen=True)
class Trainable:
    """Which weights train. By default, all."""

    lora_rank: int | None = None
    freeze: tuple[str, ...] = ()
    added_rows: tuple[int, ...] = ()  # Of the embedding's weights. They train even if the rest of those is frozen.

    @property
    def has_frozen_params(self) -> bool:
        return bool(self.lora_rank or self.freeze)


FULL_TRAINING = Trainable()


@functools.lru_cache(maxsize=8)
def partition_shapes(trainable: Trainable, config: ModelConfig) -> tuple[Params, FlatParams]:
    """Of the weights that train, and of the base. It refuses settings that name no part, or leave none to train."""
    shapes = flatten_dict(param_shapes(config), sep="/")
    frozen = weights_in(trainable.freeze, shapes)
    trained = {} if trainable.lora_rank else {name: like for name, like in shapes.items() if name not in frozen}
    base = {name: like for name, like in shapes.items() if name not in trained}
    for name, like in list(base.items()):
        if name.startswith("embedding/"):
            if trainable.added_rows:
                trained[name + ROWS], base[name + GAIN] = _floats(len(trainable.added_rows), *like.shape[1:]), _floats()
        elif trainable.lora_rank and name.endswith("/kernel") and name not in frozen:
            (outputs, inputs), rank = like.shape, trainable.lora_rank
            trained |= {name + DOWN: _floats(rank, inputs), name + UP: _floats(outputs, rank)}
            base[name + GAIN] = _floats()
    if not trained or (trainable.lora_rank and not any(name.endswith(UP) for name in trained)):
        lacking = "no matrix for --lora-rank to adapt" if trainable.lora_rank else "nothing to train"
        raise TransformerError(f"--freeze {' '.join(trainable.freeze)} leaves {lacking}.")
    return unflatten_dict(trained, sep="/"), base


def partition_params(trainable: Trainable, config: ModelConfig, params: Params, seed: int) -> tuple[Params, FlatParams]:
    """The weights that train, and the base, at the start of a run. Merged, they are exactly `params`."""
    weights = flatten_dict(params, sep="/")

    def first(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name in weights:
            return weights[name]
        if name.endswith(GAIN):
            return np.array(_gain(trainable, name, weights[name.removesuffix(GAIN)]), np.float32)
        if name.endswith(DOWN):
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            return random.standard_normal(like.shape, np.float32) * like.shape[1] ** -0.5
        return np.zeros(like.shape, np.float32)

    trained, base = partition_shapes(trainable, config)
    trained = {name: first(name, like) for name, like in flatten_dict(trained, sep="/").items()}
    return unflatten_dict(trained, sep="/"), {name: first(name, like) for name, like in base.items()}


def count_trained(trainable: Trainable, config: ModelConfig) -> int:
    return count_params(partition_shapes(trainable, config)[0])


def flop_multipliers(trainable: Trainable, config: ModelConfig) -> tuple[float, float, float]:
    """A step's arithmetic in the encoder, the decoder and the output layer, in multiples of their forward pass's.

    One pass goes back as far as anything trains, and one more gives the gradients of the weights that train.
    """
    trained, whole = partition_shapes(trainable, config)[0], partition_shapes(FULL_TRAINING, config)[0]
    encoder, decoder, output = (
        count_params(trained.get(part, {})) / count_params(whole[part]) for part in ("encoder", "decoder", "embedding")
    )
    reaches_encoder = not trained.keys().isdisjoint(("embedding", "encoder_positions", "encoder"))
    return 1 + reaches_encoder + encoder, 2 + decoder, 2 + output


def _gain(trainable: Trainable, name: str, weight: np.ndarray) -> float:
    """It follows the size of the weight's numbers, which in T5 are ten or more times those of other families."""
    if weight.ndim == 1:
        return RELATIVE_GAIN  # The output layer's bias, whose unit is a logit in every model.
    row_length = math.sqrt(np.einsum("oi,oi->", weight, weight, dtype=np.float64) / len(weight)) or 1.0
    if name.startswith("embedding/"):
        return RELATIVE_GAIN * row_length / math.sqrt(weight.shape[1])
    assert trainable.lora_rank
    return RELATIVE_GAIN * row_length / trainable.lora_rank


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


# Runs the model on a frozen base, with adapters and added rows beside it. No merged matrix is made.
# The model knows nothing of them: Flax lets a caller wrap its modules' calls, and add to what they give.


def model_variables(
    config: ModelConfig, trained: Params, base: FlatParams, added_rows: tuple[int, ...]
) -> dict[str, Params]:
    """What the model is bound to."""
    params = base | flatten_dict(trained, sep="/")
    changes: FlatParams = {}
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


def has_frozen_output(config: ModelConfig, base: FlatParams) -> bool:
    return all(name in base for name in _output_layer(config))


def output_deltas(model: Transformer) -> Float[Array, "added width"]:
    """What a bound model's frozen output layer has gained in its added rows."""
    return model.variables[CHANGES]["embedding"][("table" if model.config.tie_output else "kernel") + ROWS]


def adapter_context(added_rows: tuple[int, ...]) -> Any:
    """The context in which to call the bound model."""
    return nn.intercept_methods(functools.partial(_changed_call, added_rows))


def indices_among(added_rows: tuple[int, ...], vocab_size: int, tokens: Int[Array, "..."]) -> Int[Array, "..."]:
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
        return result + module.matmul(module.matmul(arguments[0], down), up)
    if isinstance(module, Embedding) and module.has_variable(CHANGES, "table" + ROWS):
        config, rows = module.config, module.variables[CHANGES]["table" + ROWS]
        moved = rows.at[indices_among(added_rows, config.vocab_size, arguments[0])].get(mode="fill", fill_value=0)
        return result + moved * (math.sqrt(config.width) if config.scale_embeddings else 1)
    return result

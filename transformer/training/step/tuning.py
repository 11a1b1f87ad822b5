"""Divides the weights into those that train and the base, which is frozen. storage/base.py says how they merge."""

import functools
import math
import zlib
from dataclasses import dataclass

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.model.network import Params, count_params, param_shapes
from transformer.storage.base import DOWN, GAIN, ROWS, UP, Named
from transformer.training.step.parts import weights_in

# An Adam step changes a matrix's output, or an added row, by up to about this many times the rate, for its size.
RELATIVE_GAIN = 16


@dataclass(frozen=True)
class Tuning:
    """Which weights train. By default, all."""

    lora_rank: int | None = None
    freeze: tuple[str, ...] = ()
    added_rows: tuple[int, ...] = ()  # Of the embedding's weights. They train even if the rest of those is frozen.

    @property
    def has_base(self) -> bool:
        return bool(self.lora_rank or self.freeze)


ALL_WEIGHTS = Tuning()


@functools.lru_cache(maxsize=8)
def divided_shapes(tuning: Tuning, config: ModelConfig) -> tuple[Params, Named]:
    """Of the weights that train, and of the base. It refuses settings that name no part, or leave none to train."""
    shapes = flatten_dict(param_shapes(config), sep="/")
    frozen = weights_in(tuning.freeze, shapes)
    trained = {} if tuning.lora_rank else {name: like for name, like in shapes.items() if name not in frozen}
    base = {name: like for name, like in shapes.items() if name not in trained}
    for name, like in list(base.items()):
        if name.startswith("embedding/"):
            if tuning.added_rows:
                trained[name + ROWS], base[name + GAIN] = _floats(len(tuning.added_rows), *like.shape[1:]), _floats()
        elif tuning.lora_rank and name.endswith("/kernel") and name not in frozen:
            (outputs, inputs), rank = like.shape, tuning.lora_rank
            trained |= {name + DOWN: _floats(rank, inputs), name + UP: _floats(outputs, rank)}
            base[name + GAIN] = _floats()
    if not trained or (tuning.lora_rank and not any(name.endswith(UP) for name in trained)):
        lacking = "no matrix for --lora-rank to adapt" if tuning.lora_rank else "nothing to train"
        raise TransformerError(f"--freeze {' '.join(tuning.freeze)} leaves {lacking}.")
    return unflatten_dict(trained, sep="/"), base


def divided(tuning: Tuning, config: ModelConfig, params: Params, seed: int) -> tuple[Params, Named]:
    """The weights that train, and the base, at the start of a run. Merged, they are exactly `params`."""
    weights = flatten_dict(params, sep="/")

    def first(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name in weights:
            return weights[name]
        if name.endswith(GAIN):
            return np.array(_gain(tuning, name, weights[name.removesuffix(GAIN)]), np.float32)
        if name.endswith(DOWN):
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            return random.standard_normal(like.shape, np.float32) * like.shape[1] ** -0.5
        return np.zeros(like.shape, np.float32)

    trained, base = divided_shapes(tuning, config)
    trained = {name: first(name, like) for name, like in flatten_dict(trained, sep="/").items()}
    return unflatten_dict(trained, sep="/"), {name: first(name, like) for name, like in base.items()}


def count_trained(tuning: Tuning, config: ModelConfig) -> int:
    return count_params(divided_shapes(tuning, config)[0])


def passes(tuning: Tuning, config: ModelConfig) -> tuple[float, float, float]:
    """A step's arithmetic in the encoder, the decoder and the output layer, in multiples of their forward pass's.

    One pass goes back as far as anything trains, and one more gives the gradients of the weights that train.
    """
    trained, whole = divided_shapes(tuning, config)[0], divided_shapes(ALL_WEIGHTS, config)[0]
    encoder, decoder, output = (
        count_params(trained.get(part, {})) / count_params(whole[part]) for part in ("encoder", "decoder", "embedding")
    )
    reaches_encoder = not trained.keys().isdisjoint(("embedding", "encoder_positions", "encoder"))
    return 1 + reaches_encoder + encoder, 2 + decoder, 2 + output


def _gain(tuning: Tuning, name: str, weight: np.ndarray) -> float:
    """It follows the size of the weight's numbers, which in T5 are ten or more times those of other families."""
    if weight.ndim == 1:
        return RELATIVE_GAIN  # The output layer's bias, whose unit is a logit in every model.
    row_length = math.sqrt(np.einsum("oi,oi->", weight, weight, dtype=np.float64) / len(weight)) or 1.0
    if name.startswith("embedding/"):
        return RELATIVE_GAIN * row_length / math.sqrt(weight.shape[1])
    assert tuning.lora_rank
    return RELATIVE_GAIN * row_length / tuning.lora_rank


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)

"""The programs that decode, lowered from shapes alone, for devices that need not be there."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.decoding.options import DecodeOptions
from transformer.engine.block_manager import idle_inputs
from transformer.engine.device_model import ModelDef, converted_shapes
from transformer.engine.queue import pack_arrays
from transformer.engine.runner import empty_state, encoding_program, round_program
from transformer.engine.shapes import RunnerShape, choose_shapes, default_slots
from transformer.kernels.backend import XlaBackend
from transformer.kernels.backend_selection import decoding_precision
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.search.state import SearchConfig, SpecialTokens


class AbstractModel(NamedTuple):
    network: ModelDef
    weights: Any
    devices: Devices


class LoweredDecoding(NamedTuple):
    encoder: Any
    round: Any
    shape: RunnerShape
    encoder_tokens: int  # One call of the encoder has room for this many on each device.
    held_bytes: int  # Each device keeps this much between calls: the weights, the slots and the KV cache.


def loaded_model(
    config: ModelConfig, precision: str, devices: Devices, hardware: Hardware | None = None
) -> AbstractModel:
    """The model as `load` would place it, with XLA's own kernels."""
    hardware = hardware or hardware_of(devices[0])
    backend = XlaBackend(hardware, decoding_precision(precision, hardware, config.width))
    return AbstractModel(ModelDef(config, backend), converted_shapes(config, backend), devices)


def lowered_programs(
    model: AbstractModel, options: DecodeOptions, lengths: np.ndarray, constrained: bool = False
) -> LoweredDecoding:
    """The encoder's program and the round's, for the batch that sources of these lengths would get."""
    network, search = model.network, _search_config(model.network.config, options, constrained)
    slots = options.batch_size or default_slots(network, options.beam)
    shape, encoder = choose_shapes(network, lengths, len(model.devices), slots, concurrent=False)
    devices = model.devices[: shape.devices]

    def on_each_device(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((len(devices), *leaf.shape), leaf.dtype), tree)

    empty = empty_state(network, search, shape)
    state = on_each_device(empty)
    sources, inputs = on_each_device(np.zeros((4, *encoder), np.int32)), pack_arrays(idle_inputs(shape, search))
    encode: Any = encoding_program(network, devices)
    run_round: Any = round_program(network, search, shape, devices)
    held = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves((model.weights, empty)))
    return LoweredDecoding(
        encode.lower(model.weights, state.source, sources),
        run_round.lower(model.weights, state.source, state.slots, state.target, inputs),
        shape,
        math.prod(encoder),
        held,
    )


def _search_config(config: ModelConfig, options: DecodeOptions, constrained: bool) -> SearchConfig:
    """The search has the bans of one of our own vocabularies."""
    control = config.pad_id, config.start_id
    word_edges = bytes(token % 4 for token in range(config.vocab_size)) if constrained else None
    return SearchConfig.of(options, SpecialTokens(config.start_id, config.end_id, control, control), word_edges)

"""Decoding's two programs, lowered from shapes alone: with no weights, and for devices that need not be there."""

from typing import Any

import jax
import numpy as np

from transformer.decoding.options import DecodeOptions
from transformer.engine.block_manager import idle_inputs, pack_arrays
from transformer.engine.device_model import ModelDef, converted_shapes
from transformer.engine.runner import empty_state, encoding_program, round_program
from transformer.engine.shapes import RunnerShape, choose_shapes, default_slots
from transformer.kernels.backend import XlaBackend
from transformer.kernels.backend_selection import decoding_precision
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.search.state import SearchConfig, SpecialTokens


def lowered_programs(
    config: ModelConfig,
    precision: str,
    devices: Devices,
    beam: int,
    lengths: np.ndarray,
    hardware: Hardware | None = None,
) -> tuple[Any, Any, RunnerShape]:
    """The encoder's and the round's, in XLA's own kernels, for the pool that sources of these lengths would get."""
    hardware = hardware or hardware_of(devices[0])
    backend = XlaBackend(hardware, decoding_precision(precision, hardware, config.width))
    network = ModelDef(config, backend)
    # With the bans of one of our own vocabularies.
    control = config.pad_id, config.start_id
    search = SearchConfig.of(DecodeOptions(beam=beam), SpecialTokens(config.start_id, config.end_id, control, control))
    shape, encoder = choose_shapes(network, lengths, len(devices), default_slots(network, beam), concurrent=False)
    devices = devices[: shape.devices]

    def on_each_device(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((len(devices), *leaf.shape), leaf.dtype), tree)

    weights, state = converted_shapes(config, backend), on_each_device(empty_state(network, search, shape))
    arrivals, orders = on_each_device((np.zeros((4, *encoder), np.int32), pack_arrays(idle_inputs(shape))))
    encode: Any = encoding_program(network, devices)
    run_round: Any = round_program(network, search, shape, devices)
    return (
        encode.lower(weights, state.source, arrivals),
        run_round.lower(weights, state.source, state.slots, state.target, orders),
        shape,
    )

"""Decoding's two programs, lowered from shapes alone: with no weights, and for devices that need not be there."""

from typing import Any

import jax
import numpy as np

from transformer.decoding.options import DecodeOptions
from transformer.engine.block_manager import idle_orders, sealed
from transformer.engine.model import Network, prepared_shapes
from transformer.engine.runner import empty_state, encoding_program, round_program
from transformer.engine.shapes import PoolShape, choose_shapes, default_slots
from transformer.kernels.backend import Kernels
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.kernels.selection import decoding_precision
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.search.state import Search, SpecialTokens


def lowered_programs(
    config: ModelConfig,
    precision: str,
    devices: Devices,
    beam: int,
    lengths: np.ndarray,
    hardware: Hardware | None = None,
) -> tuple[Any, Any, PoolShape]:
    """The encoder's and the round's, in XLA's own kernels, for the pool that sources of these lengths would get."""
    hardware = hardware or hardware_of(devices[0])
    kernels = Kernels(hardware, decoding_precision(precision, hardware, config.width))
    network = Network(config, kernels)
    # With the bans of one of our own vocabularies.
    control = config.pad_id, config.start_id
    search = Search.of(DecodeOptions(beam=beam), SpecialTokens(config.start_id, config.end_id, control, control))
    shape, encoder = choose_shapes(network, lengths, len(devices), default_slots(network, beam), crowded=False)
    devices = devices[: shape.devices]

    def on_each_device(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((len(devices), *leaf.shape), leaf.dtype), tree)

    weights, state = prepared_shapes(config, kernels), on_each_device(empty_state(network, search, shape))
    arrivals, orders = on_each_device((np.zeros((4, *encoder), np.int32), sealed(idle_orders(shape))))
    encode: Any = encoding_program(network, devices)
    run_round: Any = round_program(network, search, shape, devices)
    return (
        encode.lower(weights, state.source, arrivals),
        run_round.lower(weights, state.source, state.slots, state.written, orders),
        shape,
    )

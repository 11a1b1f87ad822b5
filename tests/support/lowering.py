"""The programs that decode and score, lowered from shapes alone, for devices that need not be there."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer.data.batching import Batch, Packed
from transformer.decoding.options import DecodeOptions
from transformer.decoding.scoring import MIN_ROW_LENGTH, scoring_program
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
from transformer.training.borrowed import TrainingWeights
from transformer.training.programs import layouts, state_shapes
from transformer.training.step import StepSettings


class AbstractModel(NamedTuple):
    network: ModelDef
    weights: Any
    devices: Devices


def loaded_model(
    config: ModelConfig, precision: str, devices: Devices, hardware: Hardware | None = None
) -> AbstractModel:
    """The model as `load` would place it, with XLA's own kernels."""
    hardware = hardware or hardware_of(devices[0])
    backend = XlaBackend(hardware, decoding_precision(precision, hardware, config.width))
    return AbstractModel(ModelDef(config, backend), converted_shapes(config, backend), devices)


def validated_model(settings: StepSettings, devices: Devices) -> AbstractModel:
    """The model as validation borrows it from training."""
    backend, shapes = XlaBackend(settings.backend.hardware, settings.backend.precision), state_shapes(settings)
    form = TrainingWeights(settings.model, settings.trainable, backend, settings.fsdp)
    weights = layouts(settings, devices)[0].stacked_shapes(shapes.frozen | flatten_dict(shapes.params, sep="/"))
    return AbstractModel(ModelDef(settings.model, backend, form), weights, devices)


def lowered_programs(
    model: AbstractModel, options: DecodeOptions, lengths: np.ndarray, constrained: bool = False
) -> tuple[Any, Any, RunnerShape]:
    """The encoder's and the round's, for the batch that sources of these lengths would get."""
    network, config = model.network, model.network.config
    # With the bans of one of our own vocabularies.
    control = config.pad_id, config.start_id
    word_edges = bytes(token % 4 for token in range(config.vocab_size)) if constrained else None
    search = SearchConfig.of(options, SpecialTokens(config.start_id, config.end_id, control, control), word_edges)
    slots = default_slots(network, options.beam)
    shape, encoder = choose_shapes(network, lengths, len(model.devices), slots, concurrent=False)
    devices = model.devices[: shape.devices]

    def on_each_device(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((len(devices), *leaf.shape), leaf.dtype), tree)

    state = on_each_device(empty_state(network, search, shape))
    sources, inputs = on_each_device(np.zeros((4, *encoder), np.int32)), pack_arrays(idle_inputs(shape, search))
    encode: Any = encoding_program(network, devices)
    run_round: Any = round_program(network, search, shape, devices)
    return (
        encode.lower(model.weights, state.source, sources),
        run_round.lower(model.weights, state.source, state.slots, state.target, inputs),
        shape,
    )


def lowered_scoring(model: AbstractModel) -> Any:
    shape = len(model.devices), model.network.backend.hardware.sizes.scoring_tokens // MIN_ROW_LENGTH, MIN_ROW_LENGTH
    ids = jax.ShapeDtypeStruct(shape, np.int32)
    batch = Batch(Packed(ids, ids, ids), Packed(ids, ids, ids), ids, jax.ShapeDtypeStruct(shape, bool))
    program: Any = scoring_program(model.network, model.devices)
    return program.lower(model.weights, batch)

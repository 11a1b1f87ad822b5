"""Validation's model and the scoring program, from shapes alone, for devices that need not be there."""

from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer.benchmark.lowering import AbstractModel
from transformer.data.batching import Batch, Packed
from transformer.decoding.forward import forward_program, label_log_probs
from transformer.decoding.scoring import MIN_ROW_LENGTH
from transformer.engine.device_model import ModelDef
from transformer.kernels.backend import XlaBackend
from transformer.parallel.devices import Devices
from transformer.training.borrowed import TrainingWeights
from transformer.training.programs import layouts, state_shapes
from transformer.training.step import StepSettings


def validated_model(settings: StepSettings, devices: Devices) -> AbstractModel:
    """The model as validation borrows it from training."""
    backend, shapes = XlaBackend(settings.backend.hardware, settings.backend.precision), state_shapes(settings)
    form = TrainingWeights(settings.model, settings.trainable, backend, settings.fsdp)
    weights = layouts(settings, devices)[0].stacked_shapes(shapes.frozen | flatten_dict(shapes.params, sep="/"))
    return AbstractModel(ModelDef(settings.model, backend, form), weights, devices)


def lowered_scoring(model: AbstractModel) -> Any:
    shape = len(model.devices), model.network.backend.hardware.sizes.scoring_tokens // MIN_ROW_LENGTH, MIN_ROW_LENGTH
    ids = jax.ShapeDtypeStruct(shape, np.int32)
    batch = Batch(Packed(ids, ids, ids), Packed(ids, ids, ids), ids, jax.ShapeDtypeStruct(shape, bool))
    program: Any = forward_program(label_log_probs, model.network, model.devices)
    return program.lower(model.weights, batch)

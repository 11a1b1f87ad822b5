"""Lets the decoding engine run on the training state's own arrays, so that validation places no second model."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from transformer.engine.device_model import DeviceModel, IndirectKernel, ModelDef, Multiply, Weights
from transformer.kernels.backend import XlaBackend
from transformer.kernels.backend_selection import checked_backend
from transformer.model.config import ModelConfig
from transformer.parallel.devices import Devices
from transformer.parallel.sharding import gather_rows
from transformer.storage.params import DOWN, GAIN, ROWS, UP, FlatParams, read_all
from transformer.training.fsdp import ShardedKernel, is_layer_kernel
from transformer.training.lora import Trainable, partition_shapes
from transformer.training.state import TrainState


def validation_model(state: TrainState, precision: str) -> DeviceModel:
    """Return the model that the state has now. It is valid until the next step.

    With FSDP, it runs on the devices of all hosts, and otherwise on this host's.
    """
    settings = state.settings
    if state.local[0].platform == "cpu" and not settings.fsdp:
        # Each CPU device already has its own copy. One more, which all share, is packed for much faster kernels.
        return DeviceModel(settings.model, read_all(state.merged()), precision, state.local)
    return borrowed_model(state, precision)


def borrowed_model(state: TrainState, precision: str) -> DeviceModel:
    settings, (trained, frozen) = state.settings, state.on_devices()
    backend = checked_backend(settings.backend.hardware, precision, state.local[0])
    form = TrainingWeights(settings.model, settings.trainable, backend, settings.fsdp)
    weights, devices = frozen | flatten_dict(trained, sep="/"), state.devices if settings.fsdp else state.local
    return _BorrowedModel(ModelDef(settings.model, backend, form), weights, devices)


class _BorrowedModel(DeviceModel):
    def __init__(self, model_def: ModelDef, weights: Weights, devices: Devices) -> None:
        self._hold(model_def, weights, devices)
        self.free_stored_params()


@dataclass(frozen=True)
class TrainingWeights:
    """The form that weights have in training: perhaps sharded, and with adapters and added rows not merged."""

    config: ModelConfig
    trainable: Trainable
    backend: XlaBackend
    is_sharded: bool

    def pmap_axes(self) -> Any:
        return {name: 0 if self.is_sharded and like.ndim >= 2 else None for name, like in self._shapes().items()}

    def unpack(self, weights: Weights) -> Weights:
        shapes, unpacked = self._shapes(), dict(weights)
        for name, like in shapes.items():
            if self.is_sharded and like.ndim >= 2 and not is_layer_kernel(name):
                unpacked[name] = gather_rows(weights[name], like.shape[0])
        for name, like in shapes.items():
            if is_layer_kernel(name):
                adapter = [unpacked.pop(name + suffix) for suffix in (GAIN, UP, DOWN) if name + UP in shapes]
                matmul = functools.partial(self._matmul, weights[name], like.shape, adapter)
                unpacked[name] = IndirectKernel(like.shape, matmul)
            elif name + ROWS in shapes:
                rows = unpacked.pop(name + GAIN) * unpacked.pop(name + ROWS)
                unpacked[name] = unpacked[name].astype(jnp.float32).at[np.array(self.trainable.added_rows)].add(rows)
        return unpacked

    def _matmul(
        self, kernel: Array, shape: tuple[int, int], adapter: list[Array], x: Array, multiply: Multiply
    ) -> Array:
        dtype = self.backend.operand_dtype
        y = multiply(
            x, ShardedKernel(kernel, shape).gather(dtype, after=x) if self.is_sharded else kernel.astype(dtype)
        )
        if not adapter:
            return y
        gain, up, down = adapter
        return y + multiply(multiply(x, down.astype(dtype)), (gain * up).astype(dtype))

    def _shapes(self) -> FlatParams:
        trained, frozen = partition_shapes(self.trainable, self.config)
        return frozen | flatten_dict(trained, sep="/")

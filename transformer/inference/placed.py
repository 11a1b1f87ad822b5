"""A model whose weights are prepared and on the devices."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from transformer.devices import Devices, share
from transformer.inference.weights import Weights, prepared, stored_again, with_stand_ins
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.kernels.precision import checked_kernels, decoding_precision
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.model.operations import Operations


@dataclass(frozen=True)
class Network:
    """All that a compiled program depends on. Models that differ only in their weights share their programs."""

    config: ModelConfig
    kernels: Kernels

    def bind(self, weights: Weights, attention: Any = None, output_layer: Any = None) -> Transformer:
        """The model with prepared weights. The caller may have its own form of attention or of the output layer."""
        defaults = self.kernels.operations

        def product(x: jax.Array, stand_in: Any) -> jax.Array:
            return stand_in.times(x)

        def output(x: jax.Array, stand_in: Any, bias: jax.Array | None) -> Any:
            return (output_layer or defaults.output_layer)(x, stand_in.whole.kernel, bias)

        operations = Operations(product, attention or defaults.attention, output)
        module = Transformer(replace(self.config, tie_output=False), operations)
        return module.bind({"params": with_stand_ins(weights, self.kernels)})


class PlacedModel:
    def __init__(
        self, config: ModelConfig, params: Params, precision: str, devices: Devices, hardware: Hardware | None = None
    ) -> None:
        """`hardware` is what the programs are made for: by default, the devices' own."""
        hardware = hardware or hardware_of(devices[0])
        kernels = checked_kernels(hardware, decoding_precision(precision, hardware, config.width), devices[0])
        self.network, self.devices = Network(config, kernels), devices
        self.weights = share(prepared(params, kernels), devices)
        # In float32 the prepared weights lose nothing, so they are the only copy.
        self._params = None if kernels.precision == "float32" else params

    def params(self) -> Params:
        """The stored float32 weights, to be read and not changed."""
        return stored_again(jax.device_get(self.weights)) if self._params is None else self._params

    def forget_params(self) -> None:
        """Free the memory of the stored weights, where they are a second copy. Only the prepared ones remain."""
        self._params = {}

    def weights_on(self, device_count: int) -> Weights:
        """For the first device alone, or for all."""
        return self.weights if device_count == len(self.devices) else self._first_devices_weights

    @functools.cached_property
    def _first_devices_weights(self) -> Weights:
        return share(jax.tree.map(lambda leaf: leaf.addressable_data(0), self.weights), self.devices[:1])

"""A model whose weights are prepared and on the devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from transformer import executables
from transformer.devices import Devices, cores, share
from transformer.inference.weights import (
    Weights,
    is_lossless,
    prepared,
    stored_again,
    with_rounded_biases,
    with_stand_ins,
)
from transformer.kernels.accelerator import activations
from transformer.kernels.cpu.forms import NativeKernels
from transformer.kernels.cpu.library import loaded
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.kernels.precision import decoding_kernels
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.model.operations import Operations


@dataclass(frozen=True)
class Network:
    """All that a compiled program depends on. Models that differ only in their weights share their programs."""

    config: ModelConfig
    kernels: Kernels | NativeKernels

    def bind(
        self, weights: Weights, live: Any = None, attention: Any = None, predicts: bool = False, rounds: bool = False
    ) -> Transformer:
        """The model with prepared weights, and perhaps the caller's own form of attention.

        If `live` is given, only the rows that it marks need be computed. If the model `predicts`, its output layer
        gives a Prediction in place of the logits. If it `rounds`, its activations are bfloat16 where that is faster.
        """
        kernels = self.kernels

        def product(x: jax.Array, stand_in: Any) -> jax.Array:
            return stand_in.times(x)

        def output(x: jax.Array, stand_in: Any, bias: jax.Array | None) -> Any:
            kernel = stand_in.whole.kernel
            return kernels.prediction(x, kernel, bias, live) if predicts else kernels.output_layer(x, kernel, bias)

        operations = Operations(product, attention or kernels.attention(live), output)
        multiply: Callable[[jax.Array, Any], jax.Array] = functools.partial(kernels.product, live=live)
        if rounds and isinstance(kernels, Kernels) and kernels.decodes_in_bfloat16:
            operations, multiply = replace(operations, normalise=activations.normalise), activations.product
            weights = with_rounded_biases(weights)
        module = Transformer(replace(self.config, tie_output=False), operations)
        return module.bind({"params": with_stand_ins(weights, multiply)})

    def kept(self, program: Any, devices: Devices, description: str) -> Callable[..., Any]:
        """A program of this network that later starts needn't trace. Only the native path has been tried so."""
        if not isinstance(self.kernels, NativeKernels):
            return program
        library = loaded(self.kernels.library.instructions).name
        return executables.kept(program, devices, f"{description} {self} {library}")

    def on(self, device_count: int) -> "Network":
        """For that many devices at work, among which the cores are shared out."""
        return replace(self, kernels=self.kernels.with_threads(max(cores() // device_count, 1)))


class PlacedModel:
    def __init__(
        self, config: ModelConfig, params: Params, precision: str, devices: Devices, hardware: Hardware | None = None
    ) -> None:
        """`params` may be unread. `hardware` is what the programs are made for: by default, the devices' own."""
        hardware = hardware or hardware_of(devices[0])
        kernels = decoding_kernels(precision, hardware, config, devices[0])
        self.network, self.devices = Network(config, kernels).on(len(devices)), devices
        self.weights = prepared(params, kernels, devices)
        self.scoring_tokens = hardware.sizes.scoring_tokens  # On a device at once. Lowered when memory runs out.
        # Prepared weights that lose nothing are the only copy.
        self.kept_params = None if is_lossless(kernels) else params

    def params(self) -> Params:
        """The stored float32 weights, to be read and not changed."""
        return jax.tree.map(np.asarray, self.unread_params())

    def unread_params(self) -> Params:
        """The same, but some may be still in their files, to be read one at a time by `np.asarray`."""
        return stored_again(jax.device_get(self.weights)) if self.kept_params is None else self.kept_params

    def forget_params(self) -> None:
        """Free the memory of the stored weights, where they are a second copy. Only the prepared ones remain."""
        self.kept_params = {}

    def weights_on(self, device_count: int) -> Weights:
        """For the first device alone, or for all."""
        return self.weights if device_count == len(self.devices) else self._first_devices_weights

    @functools.cached_property
    def _first_devices_weights(self) -> Weights:
        return share(jax.tree.map(lambda leaf: leaf.addressable_data(0), self.weights), self.devices[:1])

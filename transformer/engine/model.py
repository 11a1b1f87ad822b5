"""A model on its devices, with its weights converted for the chosen backend."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from transformer.kernels.accelerator import decoding
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.library import load_library
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.kernels.selection import decoding_backend
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer, param_shapes
from transformer.model.operations import Operations
from transformer.parallel import compilation_cache
from transformer.parallel.devices import Devices, align_arrays, cpu_count, replicate_read_only

# The stored tree, flattened, with each kernel converted, and with JOINED in place of three of them.
Weights = dict[str, Any]
# Self-attention multiplies one input by these three kernels, which is faster as one product.
JOINED, PARTS = "self_attention/joined/kernel", [f"self_attention/{name}/kernel" for name in ("query", "key", "value")]
TABLE, OUTPUT = "embedding/table", "embedding/kernel"
MAX_THREADS = 8


# Stored weights in the forms that multiply fastest, and how the model is made to take them.


def is_lossless(backend: XlaBackend | NativeBackend) -> bool:
    return isinstance(backend, XlaBackend) and backend.precision == "float32"


def convert_weights(params: Params, backend: XlaBackend | NativeBackend, devices: Devices) -> Weights:
    """Each weight is read, converted and placed by itself, so the host never holds more than a few besides."""
    groups = _groups(params, backend)

    def place(name: str) -> Weights:
        parts = [np.asarray(part) for part in groups[name]]
        converted = _converted(name, np.concatenate(parts) if parts[1:] else parts[0], backend, OUTPUT not in groups)
        # CPU devices will use it where it lies, and are told of all the weights faster in one call.
        return (
            align_arrays(converted)
            if backend.hardware.is_cpu
            else jax.block_until_ready(replicate_read_only(converted, devices))
        )

    # Converting a table takes the most room, so it is done while the least is taken.
    names = sorted(groups, key=lambda name: name not in (TABLE, OUTPUT))
    with ThreadPoolExecutor(min(cpu_count(), MAX_THREADS)) as threads:
        weights = {name: weight for placed in threads.map(place, names) for name, weight in placed.items()}
    return replicate_read_only(weights, devices) if backend.hardware.is_cpu else weights


def converted_shapes(config: ModelConfig, backend: XlaBackend) -> Weights:
    """The shapes and types that `prepared` gives, without making any weights."""

    def prepare(params: Params) -> Weights:
        weights: Weights = {}
        for name, parts in _groups(params, backend).items():
            weights |= _converted(name, jnp.concatenate(parts), backend, config.tie_output)
        return weights

    return jax.eval_shape(prepare, param_shapes(config))


def _groups(params: Params, backend: XlaBackend | NativeBackend) -> dict[str, list[Any]]:
    """The stored weights of which each prepared one is joined."""
    weights = flatten_dict(params, sep="/")
    layers = [name.removesuffix(PARTS[0]) for name in weights if name.endswith(PARTS[0]) and backend.fuses_qkv]
    joined = {layer + JOINED: [weights.pop(layer + part) for part in PARTS] for layer in layers}
    return {name: [weight] for name, weight in weights.items()} | joined


def _converted(name: str, weight: Any, backend: XlaBackend | NativeBackend, is_tied: bool) -> Weights:
    if is_lossless(backend):
        return {name: weight}
    if name == OUTPUT or (name == TABLE and is_tied):
        # Looking tokens up stays exact: a tied output layer converts a copy of the table.
        return {name: weight} | {OUTPUT: backend.convert_output_kernel(weight)}
    return {name: backend.convert_kernel(weight) if name.endswith("/kernel") else weight}


def restore_params(weights: Weights) -> Params:
    """Undoes `prepared`, where that is lossless."""
    params: dict[str, Any] = {}
    for name, weight in weights.items():
        if name.endswith(JOINED):
            params |= dict(zip(_part_names(name), np.split(weight, len(PARTS)), strict=True))
        else:
            params[name] = weight
    return unflatten_dict(params, sep="/")


def with_rounded_biases(weights: Weights) -> Weights:
    """For products that give bfloat16. With a bias of that type, a GPU adds it and applies ReLU inside the product."""
    names = [name.removesuffix("kernel") + "bias" for name in weights if name.endswith("/kernel") and name != OUTPUT]
    return weights | {name: weights[name].astype(jnp.bfloat16) for name in names if name in weights}


class SharedMatmul:
    """Multiplies by a kernel, but only once for an input that comes several times in a row."""

    def __init__(self, kernel: Any, matmul: Callable[[Array, Any], Array]) -> None:
        self.kernel, self._matmul = kernel, matmul
        self._input: Array | None = None

    def __call__(self, x: Array) -> Array:
        if x is not self._input:
            self._input, self._result = x, self._matmul(x, self.kernel)
        return self._result


@dataclass(frozen=True)
class WeightView:
    """What the model holds in place of a stored kernel: some of a prepared one's outputs. Flax checks its shape."""

    whole: SharedMatmul
    first: int
    shape: tuple[int, int]

    def times(self, x: Array) -> Array:
        return self.whole(x)[..., self.first : self.first + self.shape[0]]


def with_weight_views(weights: Weights, matmul: Callable[[Array, Any], Array]) -> Params:
    """A tree with the stored names and shapes, and an output layer of its own. It serves for one trace."""
    params = {name: weight for name, weight in weights.items() if not name.endswith("/kernel")}
    for name, weight in ({OUTPUT: weights[TABLE]} | weights).items():
        if name.endswith("/kernel"):
            parts = _part_names(name) if name.endswith(JOINED) else [name]
            whole, (outputs, inputs) = SharedMatmul(weight, matmul), weight.shape
            size = outputs // len(parts)
            params |= {part: WeightView(whole, index * size, (size, inputs)) for index, part in enumerate(parts)}
    return unflatten_dict(params, sep="/")


def _part_names(joined: str) -> list[str]:
    return [joined.removesuffix(JOINED) + part for part in PARTS]


# A model whose weights are prepared and on the devices.


@dataclass(frozen=True)
class ModelDef:
    """All that a compiled program depends on. Models that differ only in their weights share their programs."""

    config: ModelConfig
    backend: XlaBackend | NativeBackend

    def bind(
        self, weights: Weights, live: Any = None, attention: Any = None, predicts: bool = False, rounds: bool = False
    ) -> Transformer:
        """The model with prepared weights, and perhaps the caller's own form of attention.

        If `live` is given, only the rows that it marks need be computed. If the model `predicts`, its output layer
        gives a Prediction in place of the logits. If it `rounds`, its activations are bfloat16 where that is faster.
        """
        backend = self.backend

        def matmul(x: jax.Array, view: Any) -> jax.Array:
            return view.times(x)

        def output(x: jax.Array, view: Any, bias: jax.Array | None) -> Any:
            kernel = view.whole.kernel
            return backend.prediction(x, kernel, bias, live) if predicts else backend.output_layer(x, kernel, bias)

        operations = Operations(matmul, attention or backend.attention(live), output)
        multiply: Callable[[jax.Array, Any], jax.Array] = functools.partial(backend.matmul, live=live)
        if rounds and isinstance(backend, XlaBackend) and backend.decodes_in_bfloat16:
            operations, multiply = replace(operations, normalize=decoding.normalize), decoding.matmul
            weights = with_rounded_biases(weights)
        module = Transformer(replace(self.config, tie_output=False), operations)
        return module.bind({"params": with_weight_views(weights, multiply)})

    def cached(self, program: Any, devices: Devices, description: str) -> Callable[..., Any]:
        """A program of this network that later starts needn't trace. Only the native path has been tried so."""
        if not isinstance(self.backend, NativeBackend):
            return program
        library = load_library(self.backend.library.instructions).name
        return compilation_cache.cached_executable(program, devices, f"{description} {self} {library}")

    def on(self, device_count: int) -> "ModelDef":
        """For that many devices at work, among which the cores are shared out."""
        return replace(self, backend=self.backend.with_threads(max(cpu_count() // device_count, 1)))


class DeviceModel:
    def __init__(
        self, config: ModelConfig, params: Params, precision: str, devices: Devices, hardware: Hardware | None = None
    ) -> None:
        """`params` may be unread. `hardware` is what the programs are made for: by default, the devices' own."""
        hardware = hardware or hardware_of(devices[0])
        backend = decoding_backend(precision, hardware, config, devices[0])
        self.model_def, self.devices = ModelDef(config, backend).on(len(devices)), devices
        self.weights = convert_weights(params, backend, devices)
        self.scoring_tokens = hardware.sizes.scoring_tokens  # On a device at once. Lowered when memory runs out.
        # Prepared weights that lose nothing are the only copy.
        self.stored_params = None if is_lossless(backend) else params

    def params(self) -> Params:
        """The stored float32 weights, to be read and not changed."""
        return jax.tree.map(np.asarray, self.lazy_params())

    def lazy_params(self) -> Params:
        """The same, but some may be still in their files, to be read one at a time by `np.asarray`."""
        return restore_params(jax.device_get(self.weights)) if self.stored_params is None else self.stored_params

    def free_stored_params(self) -> None:
        """Free the memory of the stored weights, where they are a second copy. Only the prepared ones remain."""
        self.stored_params = {}

    def weights_on(self, device_count: int) -> Weights:
        """For the first device alone, or for all."""
        return self.weights if device_count == len(self.devices) else self._first_devices_weights

    @functools.cached_property
    def _first_devices_weights(self) -> Weights:
        return replicate_read_only(jax.tree.map(lambda leaf: leaf.addressable_data(0), self.weights), self.devices[:1])

"""A model on its devices.

`params` are the stored float32 parameters. `weights` are the same after conversion for a backend, which may fuse, pack
or quantise the kernels. The Flax model is bound to views of the weights that have the stored names and shapes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from transformer.kernels.accelerator import decoding
from transformer.kernels.backend import XlaBackend
from transformer.kernels.backend_selection import decoding_backend
from transformer.kernels.cpu.decoding import NativeBackend
from transformer.kernels.cpu.library import load_library
from transformer.kernels.hardware import Hardware, hardware_of
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer, param_shapes
from transformer.model.operations import Operations
from transformer.parallel import compilation_cache, hosts
from transformer.parallel.devices import (
    Devices,
    align_arrays,
    check_not_forked,
    cpu_count,
    on_this_host,
    pmap,
    replicate_read_only,
)
from transformer.parallel.memory import compiler_bytes, free_device_bytes, require_room

Weights = dict[str, Any]  # The keys are the parameters' paths, joined by "/".
Multiply = Callable[[Array, Any], Array]  # It takes the inputs and a kernel.
# Self-attention multiplies one input by three kernels, which is faster as one matmul. FUSED_QKV then replaces QKV.
QKV = [f"self_attention/{name}/kernel" for name in ("query", "key", "value")]
FUSED_QKV = "self_attention/joined/kernel"
TABLE, OUTPUT = "embedding/table", "embedding/kernel"
OTHERS = "others"  # An ensemble has its first member's weights, and under this key a list of the others'.
MAX_THREADS = 8


def is_lossless(backend: XlaBackend | NativeBackend) -> bool:
    return isinstance(backend, XlaBackend) and backend.precision == "float32"


def convert_weights(params: Params, backend: XlaBackend | NativeBackend, devices: Devices) -> Weights:
    """Read, convert and transfer each parameter separately, so that the host holds only a few extra copies at once."""
    groups = _group_params(params, backend)

    def load(name: str) -> Weights:
        parts = [np.asarray(part) for part in groups[name]]
        weights = _convert_weight(name, np.concatenate(parts) if parts[1:] else parts[0], backend, OUTPUT not in groups)
        if backend.hardware.is_cpu:  # CPU devices use the host's arrays in place, and get them all in one call below.
            return align_arrays(weights)
        return jax.block_until_ready(replicate_read_only(weights, devices))

    # Converting an embedding table needs the most memory, so it goes first, while the most is free.
    names = sorted(groups, key=lambda name: name not in (TABLE, OUTPUT))
    with ThreadPoolExecutor(min(cpu_count(), MAX_THREADS)) as threads:
        weights = {name: weight for group in threads.map(load, names) for name, weight in group.items()}
    return replicate_read_only(weights, devices) if backend.hardware.is_cpu else weights


def converted_shapes(config: ModelConfig, backend: XlaBackend) -> Weights:
    """The shapes and dtypes that `convert_weights` would return, without creating any arrays."""

    def convert(params: Params) -> Weights:
        weights: Weights = {}
        for name, parts in _group_params(params, backend).items():
            weights |= _convert_weight(name, jnp.concatenate(parts), backend, config.tie_output)
        return weights

    return jax.eval_shape(convert, param_shapes(config))


def _group_params(params: Params, backend: XlaBackend | NativeBackend) -> dict[str, list[Any]]:
    """For each weight, the parameters that are concatenated to make it."""
    weights = flatten_dict(params, sep="/")
    layers = [name.removesuffix(QKV[0]) for name in weights if name.endswith(QKV[0]) and backend.fuses_qkv]
    fused = {layer + FUSED_QKV: [weights.pop(layer + part) for part in QKV] for layer in layers}
    return {name: [weight] for name, weight in weights.items()} | fused


def _convert_weight(name: str, weight: Any, backend: XlaBackend | NativeBackend, is_tied: bool) -> Weights:
    if is_lossless(backend):
        return {name: weight}
    if name == OUTPUT or (name == TABLE and is_tied):
        # A tied output layer converts a copy of the table, so that the embedding lookup stays exact.
        return {name: weight} | {OUTPUT: backend.convert_output_kernel(weight)}
    return {name: backend.convert_kernel(weight) if name.endswith("/kernel") else weight}


def restore_params(weights: Weights) -> Params:
    """The inverse of `convert_weights`, for a lossless backend."""
    params: dict[str, Any] = {}
    for name, weight in weights.items():
        if name.endswith(FUSED_QKV):
            params |= {part: weight[rows.start : rows.stop] for part, rows in _qkv_rows(name, weights).items()}
        else:
            params[name] = weight
    return unflatten_dict(params, sep="/")


def with_bfloat16_biases(weights: Weights) -> Weights:
    """A GPU fuses the bias and ReLU into a bfloat16 matmul only if the bias is bfloat16 too."""
    names = [name.removesuffix("kernel") + "bias" for name in weights if name.endswith("/kernel") and name != OUTPUT]
    return weights | {name: weights[name].astype(jnp.bfloat16) for name in names if name in weights}


@dataclass(frozen=True)
class IndirectKernel:
    """A kernel that isn't one array on the device, such as a sharded one. Its `matmul` is given the backend's."""

    shape: tuple[int, int]
    matmul: Callable[[Array, Multiply], Array]


class WeightForm(Protocol):
    """Describes weights that `convert_weights` didn't make."""

    @property
    def is_sharded(self) -> bool:
        """If so, every device must run each program, and the same number of steps in it."""

    def pmap_axes(self) -> Any: ...

    def unpack(self, weights: Weights) -> Weights:
        """Inside a program, return arrays and IndirectKernels under the parameters' names."""


class SharedMatmul:
    """Multiplies by a kernel and caches the last result, so that the query, key and value share one fused matmul."""

    def __init__(self, kernel: Any, matmul: Multiply) -> None:
        self.kernel, self._matmul = kernel, matmul
        self._input: Array | None = None

    def __call__(self, x: Array) -> Array:
        if x is not self._input:
            is_indirect = isinstance(self.kernel, IndirectKernel)
            self._input = x
            self._result = self.kernel.matmul(x, self._matmul) if is_indirect else self._matmul(x, self.kernel)
        return self._result


@dataclass(frozen=True)
class WeightView:
    """Replaces a stored kernel in the model. It is a slice of a converted kernel, with the shape that Flax checks."""

    shared: SharedMatmul
    start: int
    shape: tuple[int, int]

    def matmul(self, x: Array) -> Array:
        return self.shared(x)[..., self.start : self.start + self.shape[0]]


def with_weight_views(weights: Weights, matmul: Multiply) -> Params:
    """A tree with the stored names and shapes, and an untied output layer. It is valid for only one JAX trace."""
    params = {name: weight for name, weight in weights.items() if not name.endswith("/kernel")}
    for name, weight in ({OUTPUT: weights[TABLE]} | weights).items():
        if name.endswith("/kernel"):
            shared, (outputs, inputs) = SharedMatmul(weight, matmul), weight.shape
            parts = _qkv_rows(name, weights) if name.endswith(FUSED_QKV) else {name: range(outputs)}
            params |= {part: WeightView(shared, rows.start, (len(rows), inputs)) for part, rows in parts.items()}
    return unflatten_dict(params, sep="/")


def _qkv_rows(fused: str, weights: Weights) -> dict[str, range]:
    """Each projection's rows in the fused kernel. The keys and values may have fewer heads than the queries."""
    layer = fused.removesuffix(FUSED_QKV)
    queries, total = weights[layer + "self_attention/output/kernel"].shape[1], weights[fused].shape[0]
    cuts = itertools.pairwise((0, queries, (queries + total) // 2, total))
    return {layer + part: range(*cut) for part, cut in zip(QKV, cuts, strict=True)}


@dataclass(frozen=True)
class ModelDef:
    """Everything that a compiled program depends on. Models that differ only in their weights share their programs."""

    config: ModelConfig
    backend: XlaBackend | NativeBackend
    form: WeightForm | None = None
    others: tuple["ModelDef", ...] = ()  # The further members of an ensemble.

    @property
    def members(self) -> tuple["ModelDef", ...]:
        return (replace(self, others=()), *self.others)

    def with_weights(self, weights: Weights) -> list[tuple["ModelDef", Weights]]:
        """Each member, with its own weights."""
        first = {name: weight for name, weight in weights.items() if name != OTHERS}
        return list(zip(self.members, [first, *weights.get(OTHERS, ())], strict=True))

    @property
    def is_sharded(self) -> bool:
        return self.form is not None and self.form.is_sharded

    def pmap(
        self, function: Callable[..., Any], devices: Devices, arguments: int = 1, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """Map a function of the weights and of some more `arguments`, which have an entry for each device."""
        if (form := self.form) is None:
            return pmap(function, devices, (None, *[0] * arguments), donate=donate)
        in_axes = form.pmap_axes(), *[0] * arguments
        return pmap(lambda weights, *rest: function(form.unpack(weights), *rest), devices, in_axes, donate=donate)

    def bind(
        self, weights: Weights, live: Any = None, attention: Any = None, for_decoding: bool = False
    ) -> Transformer:
        """Bind the model to converted weights. `attention` replaces the backend's attention function.

        The backend may skip the rows that `live` doesn't mark. With `for_decoding`, the output is a Prediction instead
        of logits, and the activations are bfloat16 where that is faster.
        """
        backend = self.backend

        def matmul(x: jax.Array, view: Any) -> jax.Array:
            return view.matmul(x)

        def output(x: jax.Array, view: Any, bias: jax.Array | None) -> Any:
            kernel = view.shared.kernel
            return backend.prediction(x, kernel, bias, live) if for_decoding else backend.output_layer(x, kernel, bias)

        operations = Operations(matmul, attention or backend.attention(live), output)
        multiply: Multiply = functools.partial(backend.matmul, live=live)
        if for_decoding and isinstance(backend, XlaBackend) and backend.decodes_in_bfloat16:
            operations, multiply = replace(operations, normalize=decoding.normalize), decoding.matmul
            weights = with_bfloat16_biases(weights)
        module = Transformer(replace(self.config, tie_output=False), operations)
        return module.bind({"params": with_weight_views(weights, multiply)})

    def cached(self, program: Any, devices: Devices, description: str) -> Callable[..., Any]:
        """Cache the executable on disk, so that later processes skip tracing. Only the native backend does this."""
        if not isinstance(self.backend, NativeBackend):
            return program
        library = load_library(self.backend.library.instructions).name
        return compilation_cache.cached_executable(program, devices, f"{description} {self} {library}")

    def for_devices(self, device_count: int) -> "ModelDef":
        """The same model, with the CPU's cores divided among this many devices."""
        others = tuple(other.for_devices(device_count) for other in self.others)
        return replace(self, backend=self.backend.with_threads(max(cpu_count() // device_count, 1)), others=others)


class DeviceModel:
    has_compiled = False  # Whether any model in this process has, so that the compiler has its threads.

    def __init__(
        self, config: ModelConfig, params: Params, precision: str, devices: Devices, hardware: Hardware | None = None
    ) -> None:
        """`params` may be lazy. `hardware` is the target of the programs, by default that of the devices."""
        check_not_forked()
        hardware = hardware or hardware_of(devices[0])
        # Choosing a backend may compile a self-test.
        require_room(compiler_bytes(layers=0, is_first=not DeviceModel.has_compiled), "compiling")
        backend = decoding_backend(precision, hardware, config, devices[0])
        self._hold(ModelDef(config, backend), convert_weights(params, backend, devices), devices)
        # After a lossless conversion, the parameters can be restored from the weights, so no second copy is kept.
        self.stored_params = None if is_lossless(backend) else params

    def _hold(self, model_def: ModelDef, weights: Weights, devices: Devices) -> None:
        """Only sharded weights may be on the devices of several hosts, which must then all make the same calls."""
        self.model_def, self._weights, self.devices = model_def.for_devices(len(devices)), weights, devices
        self.weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        # It is read before any cache is made, so that the batch size doesn't depend on earlier requests.
        self.free_bytes = free_device_bytes(on_this_host(devices))
        if model_def.is_sharded and self.free_bytes is not None:
            self.free_bytes = min(hosts.from_all_hosts(self.free_bytes))
        require_room(self.compiler_bytes(), "compiling")
        self.scoring_tokens = model_def.backend.hardware.sizes.scoring_tokens  # Per device. Halved if memory runs out.

    @property
    def weights(self) -> Weights:
        check_not_forked()
        return self._weights

    def compiler_bytes(self) -> int:
        layers = sum(each.config.encoder_layers + each.config.decoder_layers for each in self.model_def.members)
        return compiler_bytes(layers, is_first=not DeviceModel.has_compiled)

    def params(self) -> Params:
        """The stored float32 parameters. The caller must not change them."""
        return jax.tree.map(np.asarray, self.lazy_params())

    def lazy_params(self) -> Params:
        """Like `params`, but a leaf may still be in its file, until `np.asarray` reads it."""
        check_not_forked()
        return restore_params(jax.device_get(self.weights)) if self.stored_params is None else self.stored_params

    def free_stored_params(self) -> None:
        """Free the stored parameters to save memory. Only the converted weights remain."""
        self.stored_params = {}

    def weights_on(self, device_count: int) -> Weights:
        """`device_count` is either 1 or the number of all the model's devices."""
        return self.weights if device_count == len(self.devices) else self._first_device_weights

    @functools.cached_property
    def _first_device_weights(self) -> Weights:
        return replicate_read_only(jax.tree.map(lambda leaf: leaf.addressable_data(0), self.weights), self.devices[:1])


class DeviceEnsemble(DeviceModel):
    """Several models on the same devices, which each program runs side by side."""

    def __init__(self, members: Sequence[DeviceModel]) -> None:
        first, *others = self.members = members
        model_def = replace(first.model_def, others=tuple(each.model_def for each in others))
        self._hold(model_def, first.weights | {OTHERS: [each.weights for each in others]}, first.devices)

    def lazy_params(self) -> Params:
        return {str(index): member.lazy_params() for index, member in enumerate(self.members)}

    def free_stored_params(self) -> None:
        for member in self.members:
            member.free_stored_params()

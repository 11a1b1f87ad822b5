"""Fully sharded training (FSDP, or ZeRO-3): the model runs on parameters of which each device holds only a shard.

A layer's kernel is gathered for one matmul and then dropped. The backward pass gathers it again, and gives each device
its shard of the gradient's sum. The model knows nothing of this, since its matmul is an operation that can be replaced.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from transformer.kernels.backend import XlaBackend
from transformer.parallel.sharding import gather_rows, scatter_rows
from transformer.storage.params import FlatParams


@dataclass(frozen=True)
class ShardedKernel:
    """What a layer gets in place of its kernel. It has the whole kernel's shape, which Flax checks."""

    shard: Array
    shape: tuple[int, int]
    trains: bool = False

    def gather(self, dtype: Any, after: Array) -> Array:
        """Return the whole kernel, but only once `after` has been computed.

        Otherwise XLA would gather all the kernels at the start, and keep them for the backward pass. It drops an
        optimization barrier before it schedules, so the kernel is made to depend on `after` by adding a signed zero.
        """
        zero = jnp.where(after[(0,) * after.ndim] > 0, 0.0, -0.0).astype(dtype)
        return gather_rows(self.shard.astype(dtype) + zero, self.shape[0])


class _Boxed(struct.PyTreeNode, nn.meta.AxisMetadata):
    """Carries a ShardedKernel through `nn.remat`, which takes only arrays. Flax unboxes a parameter as it is read."""

    shard: Array
    shape: tuple[int, int] = struct.field(pytree_node=False)
    trains: bool = struct.field(pytree_node=False)

    def unbox(self) -> ShardedKernel:
        return ShardedKernel(self.shard, self.shape, self.trains)

    def _unsupported(self, *_: Any) -> NoReturn:
        raise TypeError("A sharded kernel can't be assigned to, scanned over or vmapped.")

    replace_boxed = add_axis = remove_axis = _unsupported  # type: ignore[assignment]


def is_layer_kernel(name: str) -> bool:
    return name.endswith("/kernel") and not name.startswith("embedding/")


def for_model(shards: FlatParams, shapes: FlatParams, trains: bool) -> FlatParams:
    """Leave the layers' kernels sharded. The other matrices, such as embeddings and adapters, are gathered now."""

    def converted(name: str, shard: Array, shape: Any) -> Any:
        if is_layer_kernel(name):
            return _Boxed(shard, shape, trains)
        return gather_rows(shard, shape[0]) if len(shape) >= 2 else shard

    return {name: converted(name, shard, shapes[name].shape) for name, shard in shards.items()}


def sharded_matmul(backend: XlaBackend) -> Callable[[Array, Any], Array]:
    def matmul(x: Array, kernel: Any) -> Array:
        if not isinstance(kernel, ShardedKernel):
            return backend.matmul(x, kernel)
        return _matmul(backend, kernel.shape, kernel.trains, x.astype(backend.operand_dtype), kernel.shard)

    return matmul


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _matmul(backend: XlaBackend, shape: tuple[int, int], trains: bool, x: Array, shard: Array) -> Array:
    return backend.matmul(x, ShardedKernel(shard, shape).gather(backend.operand_dtype, after=x))


def _forward(backend: XlaBackend, shape: tuple[int, int], trains: bool, x: Array, shard: Array) -> tuple[Array, tuple]:
    return _matmul(backend, shape, trains, x, shard), (x, shard)


def _backward(
    backend: XlaBackend, shape: tuple[int, int], trains: bool, operands: tuple[Array, Array], grad_out: Array
) -> tuple[Array, Array | None]:
    x, shard = operands
    kernel = ShardedKernel(shard, shape).gather(backend.operand_dtype, after=grad_out)
    # The cast makes the kernel's gradient float32, in which it is then summed over the devices.
    grad_x, grad_kernel = jax.vjp(backend.matmul, x, kernel.astype(jnp.float32))[1](grad_out)
    return grad_x, scatter_rows(grad_kernel) if trains else None


_matmul.defvjp(_forward, _backward)

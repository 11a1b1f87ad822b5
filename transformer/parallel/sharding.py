"""How training's arrays lie on the devices of all hosts: whole on each device, or with each matrix cut by rows.

A sharded matrix is padded with rows of zeros until the devices divide them evenly. It has two forms:

    global     (devices × rows of a shard, columns), one array over all hosts, which jit and orbax take
    stacked    (this host's devices, rows of a shard, columns), which pmap takes

Vectors and scalars are small, so they are always whole.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from transformer.parallel.devices import AXIS, Devices, mesh_of, on_this_host, replicate


@dataclass(frozen=True)
class Layout:
    """A method takes a whole tree. `shapes` are those of the arrays without padding."""

    devices: Devices
    is_sharded: bool

    def cuts(self, leaf: Any) -> bool:
        return self.is_sharded and len(leaf.shape) >= 2

    def pmap_axes(self, shapes: Any) -> Any:
        return jax.tree.map(lambda like: 0 if self.cuts(like) else None, shapes) if self.is_sharded else None

    def device_bytes(self, shapes: Any) -> int:
        leaves = jax.tree.leaves(self.global_shapes(shapes))
        return sum(math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize for like in leaves)

    def shardings(self, shapes: Any) -> Any:
        return jax.tree.map(lambda like: NamedSharding(mesh_of(self.devices), self._spec(like)), shapes)

    def global_shapes(self, shapes: Any) -> Any:
        def padded(like: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            shape = (len(self.devices) * self._shard_rows(like), *like.shape[1:]) if self.cuts(like) else like.shape
            return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)

        return jax.tree.map(padded, shapes, self.shardings(shapes))

    def stacked_shapes(self, shapes: Any) -> Any:
        """The stacked form, as it would be if one host had all the devices."""

        def stacked(like: Any) -> jax.ShapeDtypeStruct:
            shape = (len(self.devices), self._shard_rows(like), *like.shape[1:]) if self.cuts(like) else like.shape
            return jax.ShapeDtypeStruct(shape, like.dtype)

        return jax.tree.map(stacked, shapes)

    # The next four work inside jit, where a stacked array spans all hosts.

    def constrain(self, tree: Any) -> Any:
        """Make the compiler compute these arrays, and what follows from them, in shards."""
        return self.unpad(jax.lax.with_sharding_constraint(self.pad(tree), self.shardings(tree)), tree)

    def pad(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: pad_rows(leaf, len(self.devices)) if self.cuts(leaf) else leaf, tree)

    def stack(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), self.pad(tree), self.stacked_shapes(tree))

    def unpad(self, tree: Any, shapes: Any) -> Any:
        """Undo `pad` or `stack`."""

        def unpadded(leaf: Any, like: Any) -> Any:
            return leaf.reshape(-1, *like.shape[1:])[: like.shape[0]] if self.cuts(like) else leaf

        return jax.tree.map(unpadded, tree, shapes)

    def place(self, tree: Any, shapes: Any) -> Any:
        """Read the arrays one at a time, so that the host never holds them all, and give them to pmap's devices."""

        def placed(leaf: Any, like: Any) -> jax.Array:
            array = np.asarray(leaf).astype(like.dtype, copy=False)
            if not self.cuts(like):
                return jax.block_until_ready(replicate(array, on_this_host(self.devices)))
            target, rows = self.global_shapes(like), self._shard_rows(like)

            def shard(index: Any) -> np.ndarray:
                part = array[index]
                return np.pad(part, [(0, rows - len(part))] + [(0, 0)] * (part.ndim - 1))

            sharded = jax.make_array_from_callback(target.shape, target.sharding, shard)
            return jax.block_until_ready(self.to_pmap(sharded))

        return jax.tree.map(placed, tree, shapes)

    def to_pmap(self, tree: Any) -> Any:
        """Turn global arrays into those that pmap takes."""
        return self.to_host_local(jax.tree.map(self._reshape, tree, self.stacked_shapes(tree)))

    def from_pmap(self, tree: Any, shapes: Any) -> Any:
        """Turn pmap's arrays into global ones."""
        return jax.tree.map(self._reshape, self.from_host_local(tree), self.global_shapes(shapes))

    def from_host_local(self, tree: Any) -> Any:
        """Join the hosts' arrays, without copying them."""
        if jax.process_count() == 1:
            return tree
        specs = jax.tree.map(self._spec, tree)
        return multihost_utils.host_local_array_to_global_array(tree, mesh_of(self.devices), specs)

    def to_host_local(self, tree: Any) -> Any:
        if jax.process_count() == 1:
            return tree
        specs = jax.tree.map(self._spec, tree)
        return multihost_utils.global_array_to_host_local_array(tree, mesh_of(self.devices), specs)

    def _shard_rows(self, like: Any) -> int:
        return math.ceil(like.shape[0] / len(self.devices))

    def _spec(self, leaf: Any) -> PartitionSpec:
        return PartitionSpec(AXIS) if self.cuts(leaf) else PartitionSpec()

    def _reshape(self, leaf: jax.Array, like: Any) -> jax.Array:
        return _reshape_program(self.shardings(leaf))(leaf, like.shape) if self.cuts(leaf) else leaf


def pad_rows(array: jax.Array, count: int) -> jax.Array:
    return jnp.pad(array, [(0, -len(array) % count)] + [(0, 0)] * (array.ndim - 1))


def gather_rows(shard: jax.Array, rows: int) -> jax.Array:
    """Inside pmap, return the whole matrix. Its gradient is `scatter_rows`."""
    return jax.lax.all_gather(shard, AXIS, tiled=True)[:rows]


def scatter_rows(matrix: jax.Array) -> jax.Array:
    """Inside pmap, return this device's shard of the sum over devices."""
    return jax.lax.psum_scatter(pad_rows(matrix, jax.lax.axis_size(AXIS)), AXIS, tiled=True)


@functools.lru_cache(maxsize=8)
def _reshape_program(sharding: NamedSharding) -> Any:
    return jax.jit(jnp.reshape, static_argnums=1, out_shardings=sharding)

"""Optimizer state divided among the devices. Each array is flattened, padded, and cut into equal shards."""

from typing import Any

import jax
import numpy as np

from transformer.devices import AXIS


def in_shards(array: Any, count: int) -> Any:
    """(count, shard size). A scalar, such as Adam's step count, is copied instead."""
    numbers = np if isinstance(array, np.ndarray | np.generic) else jax.numpy
    if not array.ndim:
        return numbers.full(count, array)
    return numbers.pad(array.ravel(), (0, -array.size % count)).reshape(count, -1)


def own_shard(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: in_shards(leaf, jax.lax.axis_size(AXIS))[jax.lax.axis_index(AXIS)], tree)


def sum_and_scatter(tree: Any) -> Any:
    """This device's shard of the sum over devices."""
    return jax.tree.map(lambda leaf: jax.lax.psum_scatter(in_shards(leaf, jax.lax.axis_size(AXIS)), AXIS), tree)


def gather(shards: Any, like: Any) -> Any:
    return jax.tree.map(lambda shard, whole: from_shards(jax.lax.all_gather(shard, AXIS), whole), shards, like)


def from_shards(shards: Any, like: Any) -> Any:
    return shards.ravel()[: like.size].reshape(like.shape)

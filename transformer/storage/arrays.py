"""Moves the arrays of one item of a checkpoint: from the devices' shards, back into any shards, or to the host.

A sharded matrix is stored with its padding rows, so that saving it copies nothing. The checkpoint's record then has
each array's true number of rows. A checksum covers only those, so it doesn't depend on the devices.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.parallel import hosts
from transformer.parallel.devices import cpu_count
from transformer.storage.params import LazyArray

GROUP_BYTES = 2**29  # Lazy arrays are read in groups of this size, since each call to orbax has a fixed cost.
TRANSFER_GB: Any = 0.5  # A host holds about this much of each item of a large checkpoint at a time.
MAX_THREADS = 8
CRC_POLYNOMIAL = 0xEDB88320

Rows = list[int | None] | None  # An entry for each array, in the order of the tree's leaves. None means no padding.


class Padded(NamedTuple):
    """A tree of arrays that may have padding rows, and their shapes without them."""

    arrays: Any
    shapes: Any

    def rows(self) -> Rows:
        pairs = zip(jax.tree.leaves(self.arrays), jax.tree.leaves(self.shapes), strict=True)
        rows = [None if array.shape == like.shape else like.shape[0] for array, like in pairs]
        return rows if any(rows) else None

    def host_bytes(self) -> int:
        """Return how much of the arrays this host writes."""
        arrays = [array for array in jax.tree.leaves(self.arrays) if isinstance(array, jax.Array)]
        return sum(array.nbytes // (1 if array.is_fully_replicated else jax.process_count()) for array in arrays)


def _wait_for_all_reads(handler: Any) -> Any:
    """Make an orbax type handler wait for all of its reads before it raises the error of one.

    Orbax closes its event loop at the first failure, and each read still under way would then print a traceback.
    An item's arrays are all of one type, so no second handler is reading meanwhile.
    """

    async def finish(read: Callable[..., Awaitable[Any]], *arguments: Any, **keywords: Any) -> Any:
        callers = asyncio.all_tasks()  # They wait for this task, so it must not wait for them.
        try:
            return await read(*arguments, **keywords)
        except Exception:
            while pending := asyncio.all_tasks() - callers:
                await asyncio.gather(*pending, return_exceptions=True)
            raise

    handler.metadata = functools.partial(finish, handler.metadata)
    handler.deserialize = functools.partial(finish, handler.deserialize)
    return handler


def _tree_handler(**options: Any) -> Any:
    # Otherwise each device would write a slice of a replicated array, which compiles a program for each slice.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False, enable_write_sharding_file=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, _wait_for_all_reads(arrays)), (np.ndarray, _wait_for_all_reads(ocp.type_handlers.NumpyHandler()))
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)


def saving_handler(copies_first: Callable[[], bool]) -> Any:
    """Unless `copies_first()`, arrays are fetched from the devices as they are written, and must stay until then."""
    return _tree_handler(save_device_host_concurrent_gb=TRANSFER_GB, is_prioritized_key_fn=lambda _: copies_first())


def stored_shapes(path: epath.Path, rows: Rows) -> Any:
    with contextlib.closing(_tree_handler()) as handler:
        leaves, structure = jax.tree.flatten(handler.metadata(path).tree)
    shapes = [
        jax.ShapeDtypeStruct(leaf.shape if count is None else (count, *leaf.shape[1:]), leaf.dtype)
        for leaf, count in zip(leaves, rows or [None] * len(leaves), strict=True)
    ]
    return jax.tree.unflatten(structure, shapes)


def read_numpy(path: epath.Path, shapes: Any) -> Any:
    """Read the arrays that `shapes` has, which may be only some of the item's."""
    padded = _restore(path, shapes, jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes))
    return jax.tree.map(lambda array, like: array[: like.shape[0]] if like.shape else array, padded, shapes)


def lazy_arrays(shapes: Any, read: Callable[[Any], Any]) -> Any:
    """`read` takes a part of `shapes`. Using the arrays in the order of the tree's leaves reads each group once."""
    flat = dict(sorted(flatten_dict(shapes).items()))
    ends = itertools.accumulate(like.size * like.dtype.itemsize for like in flat.values())
    group_of = {name: end // GROUP_BYTES for name, end in zip(flat, ends, strict=True)}

    @functools.lru_cache(maxsize=1)
    def read_group(group: int) -> dict[Any, np.ndarray]:
        return flatten_dict(read(unflatten_dict({name: flat[name] for name in flat if group_of[name] == group})))

    def read_array(name: Any) -> np.ndarray:
        return read_group(group_of[name])[name]

    return unflatten_dict({name: LazyArray(flat[name].shape, functools.partial(read_array, name)) for name in flat})


def read_shards(path: epath.Path, targets: Any) -> Any:
    """Read only what this host's devices hold. Orbax adds or drops padding rows to reach the targets' shapes."""

    def arguments(like: Any) -> Any:
        return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, strict=False)

    return _restore(path, targets, jax.tree.map(arguments, targets))


def _restore(path: epath.Path, shapes: Any, arguments: Any) -> Any:
    largest = max(like.size * like.dtype.itemsize for like in jax.tree.leaves(shapes))
    limit = math.ceil(TRANSFER_GB + 2 * largest / 10**9)  # Orbax refuses a read that exceeds the limit by itself.
    # The handler, unlike a checkpointer, waits for no other host.
    with contextlib.closing(_tree_handler(restore_concurrent_gb=limit)) as handler:
        return handler.restore(path, args=ocp.args.PyTreeRestore(shapes, arguments, partial_restore=True))


class Summary(NamedTuple):
    checksum: int  # It equals `params.checksum` of the arrays without their padding.
    is_finite: bool


def summarize(item: Padded) -> Summary:
    """Read each of this host's shards once. All hosts must call this, and they agree unless a replica differs."""
    pieces = [piece for pair in zip(*map(jax.tree.leaves, item), strict=True) for piece in _pieces(*pair)]
    with ThreadPoolExecutor(min(cpu_count(), MAX_THREADS)) as threads:
        found = list(threads.map(_summarize_piece, pieces))
    # A CRC is linear, so the hosts can each sum their own pieces, with zeros for the others, and add the sums.
    replicated = sharded = 0
    for piece, (crc, _) in zip(pieces, found, strict=True):
        shift = _crc_shift(piece.size)
        replicated = _crc_multiply(replicated, shift) ^ (0 if piece.is_shard else crc)
        sharded = _crc_multiply(sharded, shift) ^ (crc if piece.is_shard else 0)
    sums, finite = zip(*hosts.from_all_hosts([sharded, all(each.is_finite for each in found)]), strict=True)
    return Summary(functools.reduce(operator.xor, sums, replicated), all(finite))


class _Piece(NamedTuple):
    data: Any  # It is None if another host has it.
    size: int  # In bytes, without padding.
    is_shard: bool = False


def _pieces(array: Any, like: Any) -> Iterator[_Piece]:
    size = math.prod(like.shape) * array.dtype.itemsize
    if not isinstance(array, jax.Array):
        yield _Piece(np.asarray(array), size)
    elif array.is_fully_replicated:
        yield _Piece(array.addressable_data(0), size)
    else:
        rows, shard_size = array.sharding.shard_shape(array.shape)[0], array.nbytes // len(array.sharding.device_set)
        local = {shard.index[0].start // rows: shard.data for shard in array.addressable_shards}
        for index, start in enumerate(range(0, size, shard_size)):
            yield _Piece(local.get(index), min(shard_size, size - start), is_shard=True)


def _summarize_piece(piece: _Piece) -> Summary:
    data = piece.data
    if data is None:
        return Summary(0, True)
    # An accelerator's array keeps its host copy for as long as it lives, so a short-lived duplicate is fetched.
    if not isinstance(data, np.ndarray) and data.device.platform != "cpu":
        data = jax.device_put(data, data.device, may_alias=False)
    values = np.ascontiguousarray(data).reshape(-1)
    return Summary(zlib.crc32(values.view(np.uint8)[: piece.size].data), bool(np.isfinite(values).all()))


def _crc_multiply(a: int, b: int) -> int:
    """Multiply two polynomials modulo CRC-32's. The highest bit is the constant term."""
    product = 0
    while a:
        product ^= b if a & 2**31 else 0
        a, b = a << 1 & 2**32 - 1, b >> 1 ^ (CRC_POLYNOMIAL if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _crc_shift(size: int) -> int:
    """Return x to the power of 8 × size, which multiplies a CRC when that many bytes follow."""
    if size <= 1:
        return 2**31 >> 8 * size
    return _crc_multiply(_crc_shift(size // 2), _crc_shift(size - size // 2))

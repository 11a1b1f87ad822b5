"""The teacher-forced pass that scoring, `encode` and `--details` share: its model, its shapes and its batches."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.data.batching import Batch, RowShape, pack_into_rows, power_of_two
from transformer.data.store import TokenStore
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.errors import TransformerError, is_out_of_memory
from transformer.kernels.ensemble import log_mean
from transformer.kernels.logits import NO_TOKEN
from transformer.model.attention import Attention
from transformer.model.residual import Vectors
from transformer.parallel.devices import Devices, local_span
from transformer.parallel.hosts import from_all_devices
from transformer.terminal import note

# A row's shorter side is its longer side divided by a power of this, so that few shapes are compiled.
SIDE_RATIO = 4
BATCHES_IN_FLIGHT = 2  # The devices work on one batch while the host unpacks the last and packs the next.

Forward = Callable[[ModelDef, Weights, Batch], Array]  # Its result begins with the axes (rows, target).
Rows = list[list[int]]  # The indices of the pairs in each row.


def decoder_states(
    member: ModelDef, weights: Weights, batch: Batch, attention: Attention | None = None, for_decoding: bool = False
) -> Vectors:
    """`attention` replaces the decoder's. With `for_decoding`, the activations have the precision that a search has."""
    reader = member.bind(weights, batch.source.segments > 0, for_decoding=for_decoding)
    sources = reader.decoder.read_source(reader.encode(batch.source))
    writer = member.bind(weights, batch.mask, attention, for_decoding)
    x, target_mask, source_mask = writer.decoder_inputs(batch.source, batch.target)
    return writer.decoder(x, sources, target_mask, source_mask)


def label_log_probs(model_def: ModelDef, weights: Weights, batch: Batch) -> Float[Array, "rows target"]:
    """log p(label | source, earlier labels). The backend may skip the padding, and need not store the logits."""
    predictions: list[Any] = [
        member.bind(own, batch.mask, for_decoding=True).embedding.logits(decoder_states(member, own, batch))
        for member, own in model_def.with_weights(weights)
    ]
    labels = batch.labels.reshape(-1, 1)
    found = [each.candidates(1, jnp.full_like(labels, NO_TOKEN), labels) for each in predictions]
    return log_mean([each.logits[:, -1] - each.log_normalizer for each in found]).reshape(batch.labels.shape)


@functools.lru_cache(maxsize=24)
def forward_program(forward: Forward, model_def: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    program = model_def.pmap(lambda weights, batch: forward(model_def, weights, batch), devices)
    return model_def.cached(program, devices, forward.__name__)


def forward_pairs(
    model: DeviceModel, pairs: TokenStore, forward: Forward, min_row_length: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Run `forward` over packed pairs. Yields each pair's index, and the output for its target tokens."""
    by_shape = collections.defaultdict(list)  # A long pair doesn't pad the others.
    target_lengths = pairs.target.lengths.tolist()
    for index, lengths in enumerate(zip(pairs.source.lengths.tolist(), target_lengths, strict=True)):
        by_shape[row_shape(*lengths, min_row_length)].append(index)
    for shape, indices in by_shape.items():
        for row, result in _forward_rows(model, pairs, forward, pack_into_rows(pairs, np.array(indices), shape), shape):
            start = 0
            for index in row:
                yield index, result[start : start + target_lengths[index]]
                start += target_lengths[index]


def row_shape(source: int, target: int, min_length: int) -> RowShape:
    """The rows for a pair of these lengths. A short source isn't padded to the length of a long output."""
    if max(source, target) <= min_length:
        return RowShape(min_length, min_length)
    longer = shorter = power_of_two(max(source, target))
    while shorter // SIDE_RATIO >= max(min(source, target), min_length):
        shorter //= SIDE_RATIO
    return RowShape(longer, shorter) if source > target else RowShape(shorter, longer)


def _forward_rows(
    model: DeviceModel, pairs: TokenStore, forward: Forward, rows: Rows, shape: RowShape
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each row with its output. If memory runs out, go on with half as many rows at a time."""
    done, length = 0, max(shape)
    while done < len(rows):
        device_rows = max(model.scoring_tokens // length, 1)
        try:
            for row_and_result in _forward_batches(model, pairs, forward, rows[done:], shape, device_rows):
                yield row_and_result
                done += 1
        except Exception as error:
            if not is_out_of_memory(error) or model.model_def.is_sharded:
                raise
            if device_rows == 1:
                longest = max(side.lengths[np.concatenate(rows)].max() for side in (pairs.source, pairs.target))
                raise TransformerError(f"A line of {longest:,} tokens doesn't fit in the device's memory.") from error
            model.scoring_tokens = device_rows // 2 * length
            note(f"Out of device memory. Going on with {model.scoring_tokens:,} tokens at a time.")


def _forward_batches(
    model: DeviceModel, pairs: TokenStore, forward: Forward, rows: Rows, shape: RowShape, device_rows: int
) -> Iterator[tuple[list[int], np.ndarray]]:
    model_def, devices = model.model_def, model.devices
    if len(rows) == 1 and max(shape) > model.scoring_tokens and not model_def.is_sharded:
        model_def, devices = model_def.for_devices(1), devices[:1]  # One long row gets all of a CPU's cores.
    program, weights = forward_program(forward, model_def, devices), model.weights_on(len(devices))
    size, local = device_rows * len(devices), local_span(devices)

    def start(batch_rows: Rows) -> jax.Array:
        batch = pairs.batch(batch_rows + [[]] * (size - len(batch_rows)), shape, model_def.config.start_id)
        # Rows are dealt out in turn, so that the devices share a batch that isn't full.
        by_device = jax.tree.map(lambda leaf: leaf.reshape(device_rows, len(devices), -1).swapaxes(0, 1)[local], batch)
        return program(weights, by_device)

    def finish(batch_rows: Rows, output: jax.Array) -> Iterator[tuple[list[int], np.ndarray]]:
        results = from_all_devices(output, devices)
        return ((row, results[place % len(devices), place // len(devices)]) for place, row in enumerate(batch_rows))

    running: collections.deque[tuple[Rows, jax.Array]] = collections.deque()
    for first in range(0, len(rows), size):
        running.append((rows[first : first + size], start(rows[first : first + size])))
        if len(running) == BATCHES_IN_FLIGHT:
            yield from finish(*running.popleft())
    while running:
        yield from finish(*running.popleft())

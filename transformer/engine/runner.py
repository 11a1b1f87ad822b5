"""The model runner, which holds the slots and the KV cache of all the devices.

It runs two compiled programs. One encodes sources into pages, and the other runs a round of the search.
"""

import array
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from transformer.data.batching import Packed
from transformer.engine.block_manager import (
    BlockManager,
    StepInputs,
    StepOutputs,
    Visible,
    idle_inputs,
    reorder_beams,
    with_new_entry,
)
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.engine.queue import (
    INDEX,
    REQUEST,
    Record,
    Records,
    SentenceQueue,
    idle_record,
    pack_arrays,
    unpack_arrays,
)
from transformer.engine.request import Hypothesis, Request
from transformer.engine.shapes import MIN_SLOTS, PAGE, EncoderShape, RunnerShape
from transformer.kernels.accelerator.decoding import store_aligned
from transformer.kernels.attention import Keys, PagedMask, Values
from transformer.kernels.ensemble import averaged
from transformer.kernels.logits import Prediction
from transformer.model.attention import Heads
from transformer.parallel.devices import AXIS, Devices, host_memory, local_span, shard_by_device
from transformer.parallel.hosts import from_all_devices
from transformer.parallel.memory import has_room_for
from transformer.runtime import release_freed_memory
from transformer.search.loop import DecoderFunctions, run_scans
from transformer.search.state import Finished, SearchConfig, Slots, new_slots, where_slots

PEAK_PER_STATE_BYTE = 1.25  # Making the state takes copies of a few arrays, and a round takes scratch space.

Layers = list[tuple[Keys, Values]]  # The pages of each decoder layer. An ensemble's members follow each other.
# The tokens, segments and positions of packed sources, and the page for each token's keys and values.
EncoderInputs = Int[Array, "4 rows length"]


class TargetCache(NamedTuple):
    """The cache of the decoder's self-attention."""

    visible: Visible
    layers: Layers


class State(NamedTuple):
    """What a device keeps from one round to the next."""

    slots: Slots
    source: Layers
    target: TargetCache


def empty_state(model_def: ModelDef, search: SearchConfig, shape: RunnerShape) -> State:
    """The initial state of one device, as numpy arrays."""

    def layers(pages: int, entries: int) -> Any:
        return [
            member.backend.empty_pages(member.config, pages, entries)
            for member in model_def.members
            for _ in range(member.config.decoder_layers)
        ]

    entries = PAGE * search.beam
    visible: Any = np.zeros((shape.target_pages, search.beam, entries), bool)
    target = TargetCache(visible, layers(shape.target_pages, entries))
    return State(new_slots(search, shape.slots, shape.length), layers(shape.source_pages, PAGE), target)


@functools.lru_cache(maxsize=16)
def encoding_program(model_def: ModelDef, devices: Devices) -> Callable[[Weights, Layers, Any], Layers]:
    def encode(weights: Weights, source: Layers, encoder_inputs: EncoderInputs) -> Layers:
        rows, page = Packed(*encoder_inputs[:3]), encoder_inputs[3].ravel()
        entry, updated = rows.positions.ravel() % PAGE, Layers()
        for member, own in model_def.with_weights(weights):
            model = member.bind(own, live=rows.segments > 0, for_decoding=True)
            for layer in model.decoder.read_source(model.encode(rows)):
                by_token = jax.tree.map(lambda heads: heads.reshape(len(page), 1, *heads.shape[2:]), layer)
                updated.append(member.backend.store(source[len(updated)], page, entry, by_token))
        return updated

    return model_def.cached(model_def.pmap(encode, devices, arguments=2, donate=[1]), devices, "encode")


@functools.lru_cache(maxsize=48)
def round_program(
    model_def: ModelDef, search: SearchConfig, shape: RunnerShape, devices: Devices
) -> Callable[[Weights, Layers, Slots, TargetCache, Any], tuple[Slots, TargetCache, Array]]:
    def run_round(
        weights: Weights, source: Layers, slots: Slots, target: TargetCache, packed: Array
    ) -> tuple[Slots, TargetCache, Array]:
        inputs = unpack_arrays(packed, like=idle_inputs(shape, search))
        sentences = unpack_arrays(inputs.records, like=idle_record(search))
        slots = where_slots(inputs.starts, new_slots(search, shape.slots, shape.length), slots)
        slots = slots._replace(running=slots.running & (inputs.room > 0))
        model = _decoder_functions(model_def, weights, source, inputs, sentences, shape.length)
        slots, target = run_scans(
            search, sentences.settings, model, slots, target, inputs.room, shape.scan_steps, inputs.scans
        )
        return slots, target, pack_arrays(StepOutputs.of(slots))

    program = model_def.pmap(run_round, devices, arguments=4, donate=[2, 3])
    return model_def.cached(program, devices, f"round {search} {shape}")


def _decoder_functions(
    model_def: ModelDef, weights: Weights, source: Layers, inputs: StepInputs, sentences: Record, max_length: int
) -> DecoderFunctions:
    hardware, table = model_def.backend.hardware, inputs.target_table
    in_source = inputs.source_table.distances(sentences.source_length, beams=1) < 0
    # The limit on output tokens is always above the source's length, so it bounds both tables.
    source_pages, target_pages = (each.owned(len(inputs.room), max_length) for each in (inputs.source_table, table))
    source_mask = PagedMask(inputs.source_table.owner, in_source[:, None], owned=source_pages)

    def step(target: TargetCache, tokens: Array, positions: Array, live: Array) -> tuple[Prediction, TargetCache]:
        beams, layers = tokens.shape[1], list(target.layers)
        page, distances = table.page_at(positions, live.any(axis=1)), table.distances(positions, beams)
        visible = with_new_entry(target.visible, distances)
        # A finished slot's position may be just past the end of the model's position table.
        places = jnp.where(live.any(axis=1), positions, 0)[:, None]

        def update_cache(member: ModelDef, layer: int, keys: Heads, values: Heads) -> tuple[Keys, Values]:
            store = store_aligned if hardware.is_tpu else member.backend.store
            layers[layer] = store(layers[layer], page, positions % PAGE * beams, (keys, values))
            return layers[layer]

        predictions, stop = [], 0
        for member, own in model_def.with_weights(weights):
            model: Any = member.bind(own, live, member.backend.paged_attention(live), for_decoding=True)
            order, first, stop = model.decoder_positions, stop, stop + member.config.decoder_layers
            x = model.embedding(tokens, order.encoding(places, max_length))
            rotation = order.rotation(places, max_length)
            target_mask = PagedMask(table.owner, visible, order.bias(distances), target_pages, rotation)
            caches = [functools.partial(update_cache, member, layer) for layer in range(first, stop)]
            x = model.decoder(x, source[first:stop], target_mask, source_mask, caches=caches)
            predictions.append(model.embedding.logits(x))
        return averaged(predictions), TargetCache(visible, layers)

    def reorder_cache(target: TargetCache, parents: Array) -> TargetCache:
        return target._replace(visible=reorder_beams(target.visible, table, parents))

    if model_def.is_sharded:
        return DecoderFunctions(step, reorder_cache, must_step=lambda active: jax.lax.pmax(active.any(), AXIS))
    return DecoderFunctions(step, reorder_cache)


def _check_fits(model: DeviceModel, shape: RunnerShape, state_bytes: int) -> None:
    """On a CPU, memory that runs out may end the process instead of raising an error. So the error is raised first."""
    needed = int(PEAK_PER_STATE_BYTE * state_bytes * shape.devices)
    # A single sentence is always tried, since the machine may have swap space.
    exceeds_host = shape.slots * shape.devices > 1 and needed + model.weight_bytes > host_memory()
    if exceeds_host or not has_room_for(needed + model.compiler_bytes()):
        raise MemoryError


class RoundResults(NamedTuple):
    records: Records
    finished: Finished

    def store(self, requests: Mapping[int, Request]) -> None:
        """Turn the arrays into hypotheses, in their requests' results."""
        numbers, indices = self.records[:, REQUEST], self.records[:, INDEX]
        tokens, lengths, log_probs, ranks, token_log_probs = jax.tree.map(np.asarray, self.finished)
        distinct = np.unique(numbers)
        n_best = np.array([requests[number].options.n_best for number in distinct.tolist()])
        is_kept = (ranks != -np.inf) & (np.arange(ranks.shape[1]) < n_best[distinct.searchsorted(numbers), None])
        lengths, longest = lengths * is_kept, lengths.max()
        is_written = np.arange(longest) < lengths[..., None]

        def by_hypothesis(values: np.ndarray) -> Iterator[Sequence[Any]]:
            # A list would hold an object for each token, and the garbage collector would visit them again and again.
            written = array.array(values.dtype.char, values[..., :longest][is_written].tobytes())
            return _split(written, lengths[is_kept])

        totals = log_probs[is_kept].tolist(), ranks[is_kept].tolist()
        by_token = itertools.repeat(()) if token_log_probs is None else by_hypothesis(token_log_probs)
        # Unlike the class's own constructor, this runs no Python.
        make = functools.partial(tuple.__new__, Hypothesis)
        found = list(map(make, zip(by_hypothesis(tokens), *totals, by_token, strict=False)))
        by_sentence = _split(found, is_kept.sum(axis=1))
        for number, index, hypotheses in zip(numbers.tolist(), indices.tolist(), by_sentence, strict=True):
            requests[number].results[index] = hypotheses


def _split(items: Sequence[Any], sizes: np.ndarray) -> Iterator[Any]:
    ends = sizes.cumsum().tolist()
    return map(items.__getitem__, map(slice, [0, *ends], ends))


class ModelRunner:
    def __init__(
        self,
        model: DeviceModel,
        search: SearchConfig,
        shape: RunnerShape,
        queue: SentenceQueue,
        old: "ModelRunner | None" = None,
    ) -> None:
        """The `old` runner's sentences continue in this one from where they are, each on the same device."""
        self.shape, self.blocks, self._queue = shape, BlockManager(shape, search), queue
        self._devices, self._weights = model.devices[: shape.devices], model.weights_on(shape.devices)
        self._local = local_span(self._devices)
        model_def = model.model_def.for_devices(shape.devices)
        self._encode = encoding_program(model_def, self._devices)
        self._run_round = round_program(model_def, search, shape, self._devices)
        empty = empty_state(model_def, search, shape)
        if model_def.backend.hardware.is_cpu:
            _check_fits(model, shape, sum(leaf.nbytes for leaf in jax.tree.leaves(empty)))
        self.state = jax.tree.map(self._to_devices, empty) if old is None else self._migrate_state(empty, old)
        self._output_structure = StepOutputs.of(empty.slots)
        self._outputs: jax.Array | None = None
        # Loading and compiling leave freed memory in the heap. It is worth releasing only if the cache is large.
        self._trim_heap = shape.slots > MIN_SLOTS

    def running_requests(self) -> set[Request]:
        return self._requests_of(self.blocks.running())

    def admit(self, encoder: EncoderShape, ahead: int = 0) -> None:
        """Run the encoder on waiting sentences until no more are needed or fit. This is the prefill.

        Each device gets `ahead` more sentences than it has slots for.
        """
        while self._queue and self._worth_encoding(encoder, ahead):
            admitted = self._queue.take(encoder, self.blocks.free_source_pages.tolist(), self.blocks.loads.tolist())
            if admitted is None:
                break
            for request in self._requests_of(admitted.records):
                request.encoded = True
            inputs = self.blocks.encoder_inputs(admitted, encoder)[self._local]
            self.state = self.state._replace(source=self._encode(self._weights, self.state.source, inputs))

    def start_round(self, scans: int) -> None:
        """Returns at once, so that the host can work while the devices do."""
        unstarted = [number for number, request in self._queue.requests.items() if not request.started]
        inputs, starting = self.blocks.step_inputs(scans, unstarted)
        slots, source, target = self.state
        slots, target, self._outputs = self._run_round(self._weights, source, slots, target, inputs[self._local])
        self.state = State(slots, source, target)
        for request in self._requests_of(starting) if unstarted else ():
            request.started = True
        DeviceModel.has_compiled = True
        if self._trim_heap:
            release_freed_memory()
            self._trim_heap = False

    def finish_round(self) -> "RoundResults | None":
        """Wait for the current round, if there is one. Returns the sentences that it finished, if there are any."""
        if self._outputs is None:
            return None
        outputs, self._outputs = from_all_devices(self._outputs, self._devices), None
        records, rows = self.blocks.collect(outputs)
        for request in (request for request in self._queue.requests.values() if request.streams):
            for row in outputs[(self.blocks.room > 0) & (self.blocks.records[..., REQUEST] == request.number)]:
                _, position, finished = unpack_arrays(row, self._output_structure)
                request.partial = finished.tokens[0, :position].tolist()
        return RoundResults(records, unpack_arrays(rows, self._output_structure).finished) if len(records) else None

    def _requests_of(self, records: Records) -> set[Request]:
        return {self._queue.requests[number] for number in set(records[:, REQUEST].tolist())}

    def _worth_encoding(self, encoder: EncoderShape, ahead: int) -> bool:
        """All devices encode at once, so one with a few idle slots waits until the others have room too."""
        request, least_load = self._queue.next_request, self.blocks.loads.min()
        if not request.encoded:
            return True  # A new request is encoded at once, so that it can take the next free slot.
        if least_load >= self.shape.slots + ahead:
            return False
        return self.blocks.free_source_pages.min() >= encoder.pages or least_load == 0 or not request.started

    def _migrate_state(self, empty: State, old: "ModelRunner") -> State:
        by_device = self.blocks.migrate_from(old.blocks)[self._local]
        parts = [
            jax.tree.map(functools.partial(self._to_devices, old_indices=old_indices), part, old_part)
            for part, old_part, old_indices in zip(empty, old.state, zip(*by_device, strict=True), strict=True)
        ]
        return State(*parts)

    def _to_devices(self, empty: np.ndarray, old: Any = None, old_indices: Sequence[np.ndarray] = ()) -> jax.Array:
        """Copy `empty` to each device, with its first entries replaced by those of `old` at that device's indices."""
        local = self._devices[self._local]
        stacked = np.stack([empty] * len(local))
        for new, before, indices in zip(stacked, np.asarray(old) if old_indices else (), old_indices, strict=False):
            shared = tuple(slice(size) for size in np.minimum(new.shape[1:], before.shape[1:]))
            new[(slice(len(indices)), *shared)] = before[(indices, *shared)]
        return shard_by_device(stacked, local)

"""The model runner, which holds the slots and the KV cache of all the devices.

It runs two compiled programs. One encodes sources into pages, and the other runs a round of the search.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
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
    pack_arrays,
    reorder_beams,
    unpack_arrays,
    with_new_entry,
)
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.engine.request import Request, RequestItem
from transformer.engine.shapes import MIN_SLOTS, PAGE, EncoderShape, Occupancy, RunnerShape
from transformer.kernels.accelerator.decoding import store_aligned
from transformer.kernels.attention import Keys, PagedMask, Values
from transformer.kernels.logits import Prediction
from transformer.model.attention import Heads
from transformer.parallel.devices import AXIS, Devices, host_memory, local_span, shard_by_device
from transformer.parallel.hosts import from_all_devices
from transformer.parallel.memory import has_room_for
from transformer.runtime import release_freed_memory
from transformer.search.loop import DecoderFunctions, run_scans
from transformer.search.state import SearchConfig, Slots, new_slots, where_slots

PEAK_PER_STATE_BYTE = 1.25  # Making the state takes copies of a few arrays, and a round takes scratch space.

Layers = list[tuple[Keys, Values]]  # The pages of each decoder layer.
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
    config = model_def.config

    def layers(pages: int, entries: int) -> Any:
        return [model_def.backend.empty_pages(config, pages, entries)] * config.decoder_layers

    entries = PAGE * search.beam
    visible: Any = np.zeros((shape.target_pages, search.beam, entries), bool)
    target = TargetCache(visible, layers(shape.target_pages, entries))
    return State(new_slots(search, shape.slots, shape.length), layers(shape.source_pages, PAGE), target)


@functools.lru_cache(maxsize=16)
def encoding_program(model_def: ModelDef, devices: Devices) -> Callable[[Weights, Layers, Any], Layers]:
    def encode(weights: Weights, source: Layers, encoder_inputs: EncoderInputs) -> Layers:
        rows, page = Packed(*encoder_inputs[:3]), encoder_inputs[3].ravel()
        model = model_def.bind(weights, live=rows.segments > 0, for_decoding=True)
        layers = model.decoder.read_source(model.encode(rows))
        by_token = jax.tree.map(lambda heads: heads.reshape(len(page), 1, *heads.shape[2:]), layers)
        entry = rows.positions.ravel() % PAGE
        return [model_def.backend.store(stored, page, entry, new) for stored, new in zip(source, by_token, strict=True)]

    return model_def.cached(model_def.pmap(encode, devices, arguments=2, donate=[1]), devices, "encode")


@functools.lru_cache(maxsize=48)
def round_program(
    model_def: ModelDef, search: SearchConfig, shape: RunnerShape, devices: Devices
) -> Callable[[Weights, Layers, Slots, TargetCache, Any], tuple[Slots, TargetCache, Array]]:
    def run_round(
        weights: Weights, source: Layers, slots: Slots, target: TargetCache, packed: Array
    ) -> tuple[Slots, TargetCache, Array]:
        inputs = unpack_arrays(packed, like=idle_inputs(shape, search.is_constrained))
        slots = where_slots(inputs.starts, new_slots(search, shape.slots, shape.length), slots)
        slots = slots._replace(running=slots.running & (inputs.room > 0))
        model = _decoder_functions(model_def, weights, source, inputs, shape.length)
        slots, target = run_scans(
            search, inputs.settings, model, slots, target, inputs.room, shape.scan_steps, inputs.scans
        )
        return slots, target, pack_arrays(StepOutputs.of(slots))

    program = model_def.pmap(run_round, devices, arguments=4, donate=[2, 3])
    return model_def.cached(program, devices, f"round {search} {shape}")


def _decoder_functions(
    model_def: ModelDef, weights: Weights, source: Layers, inputs: StepInputs, max_length: int
) -> DecoderFunctions:
    backend, table = model_def.backend, inputs.target_table
    in_source = inputs.source_table.distances(inputs.source_length, beams=1) < 0
    # The limit on output tokens is always above the source's length, so it bounds both tables.
    source_pages, target_pages = (each.owned(len(inputs.room), max_length) for each in (inputs.source_table, table))
    source_mask = PagedMask(inputs.source_table.owner, in_source[:, None], owned=source_pages)
    store = store_aligned if backend.hardware.is_tpu else backend.store

    def step(target: TargetCache, tokens: Array, positions: Array, live: Array) -> tuple[Prediction, TargetCache]:
        model: Any = model_def.bind(weights, live, backend.paged_attention(live), for_decoding=True)
        beams, layers = tokens.shape[1], list(target.layers)
        page, distances = table.page_at(positions, live.any(axis=1)), table.distances(positions, beams)
        visible = with_new_entry(target.visible, distances)

        def update_cache(layer: int, keys: Heads, values: Heads) -> tuple[Keys, Values]:
            layers[layer] = store(layers[layer], page, positions % PAGE * beams, (keys, values))
            return layers[layer]

        # A finished slot's position may be just past the end of the model's position table.
        safe_positions = jnp.where(live.any(axis=1), positions, 0)
        x = model.embedding(tokens, model.decoder_positions.encoding(safe_positions[:, None], max_length))
        target_mask = PagedMask(table.owner, visible, model.decoder_positions.bias(distances), target_pages)
        caches = [functools.partial(update_cache, layer) for layer in range(len(layers))]
        x = model.decoder(x, source, target_mask, source_mask, caches=caches)
        return model.embedding.logits(x), TargetCache(visible, layers)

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


class ModelRunner:
    def __init__(
        self, model: DeviceModel, search: SearchConfig, shape: RunnerShape, old: "ModelRunner | None" = None
    ) -> None:
        """The `old` runner's sentences continue in this one from where they are, each on the same device."""
        self.shape = shape
        self.block_managers = [BlockManager(shape, search.is_constrained) for _ in range(shape.devices)]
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

    def items(self) -> list[RequestItem]:
        managers = self.block_managers
        return [allocation.item for manager in managers for allocation in (*manager.ready, *manager.running.values())]

    def running_requests(self) -> set[Request]:
        return {allocation.item.request for manager in self.block_managers for allocation in manager.running.values()}

    @property
    def occupancy(self) -> Occupancy:
        peak = Occupancy(*map(max, zip(*(manager.occupancy for manager in self.block_managers), strict=True)))
        return peak._replace(devices=self.shape.devices if any(self.block_managers[1:]) else 1)

    def admit(self, waiting: deque[RequestItem], encoder: EncoderShape) -> None:
        """Run the encoder on waiting sentences until no more are needed or fit. This is the prefill."""
        while waiting and self._worth_encoding(waiting, encoder):
            before, share = len(waiting), -(-len(waiting) // len(self.block_managers))
            # The emptiest device chooses first, or sentences that arrive one by one would all go to the same device.
            by_load = sorted(self.block_managers, key=len)
            encoder_inputs = {id(manager): manager.encoder_inputs(waiting, share, encoder) for manager in by_load}
            if len(waiting) == before:
                break
            stacked = np.stack([encoder_inputs[id(manager)] for manager in self.block_managers[self._local]])
            self.state = self.state._replace(source=self._encode(self._weights, self.state.source, stacked))

    def start_round(self, scans: int) -> None:
        """Returns at once, so that the host can work while the devices do."""
        inputs = np.stack([manager.step_inputs(scans) for manager in self.block_managers])
        slots, source, target = self.state
        slots, target, self._outputs = self._run_round(self._weights, source, slots, target, inputs[self._local])
        self.state = State(slots, source, target)
        DeviceModel.has_compiled = True
        if self._trim_heap:
            release_freed_memory()
            self._trim_heap = False

    def finish_round(self) -> int:
        """Wait for the current round, if there is one. Returns how many sentences it finished."""
        if self._outputs is None:
            return 0
        outputs, self._outputs = from_all_devices(self._outputs, self._devices), None
        by_device = zip(self.block_managers, outputs, strict=True)
        return sum(manager.collect(unpack_arrays(outputs, self._output_structure)) for manager, outputs in by_device)

    def _worth_encoding(self, waiting: deque[RequestItem], encoder: EncoderShape) -> bool:
        """All devices encode at once, so one with a few idle slots waits until the others have room too."""
        if not waiting[0].request.encoded:
            return True  # A new request is encoded at once, so that it can take the next free slot.
        if all(manager.idle_slots <= 0 for manager in self.block_managers):
            return False
        batch_fits = all(manager.free_source_pages >= encoder.pages for manager in self.block_managers)
        some_device_is_empty = any(len(manager) == 0 for manager in self.block_managers)
        return batch_fits or some_device_is_empty or not waiting[0].request.started

    def _migrate_state(self, empty: State, old: "ModelRunner") -> State:
        managers = zip(self.block_managers, old.block_managers, strict=False)
        by_device = [manager.migrate_from(old_manager) for manager, old_manager in managers][self._local]
        parts = [
            jax.tree.map(functools.partial(self._to_devices, old_indices=old_indices), part, old_part)
            for part, old_part, old_indices in zip(empty, old.state, zip(*by_device, strict=True), strict=True)
        ]
        return State(*parts)

    def _to_devices(self, empty: np.ndarray, old: Any = None, old_indices: Sequence[list[int]] = ()) -> jax.Array:
        """Copy `empty` to each device, with its first entries replaced by those of `old` at that device's indices."""
        local = self._devices[self._local]
        array = np.stack([empty] * len(local))
        for new, before, indices in zip(array, np.asarray(old) if old_indices else (), old_indices, strict=False):
            shared = tuple(slice(size) for size in np.minimum(new.shape[1:], before.shape[1:]))
            new[(slice(len(indices)), *shared)] = before[(indices, *shared)]
        return shard_by_device(array, local)

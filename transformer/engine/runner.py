"""The model runner."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from transformer.data.batching import Packed
from transformer.engine import block_manager
from transformer.engine.block_manager import (
    BlockManager,
    StepInputs,
    StepOutputs,
    Visible,
    idle_inputs,
    pack_arrays,
    unpack_arrays,
)
from transformer.engine.model import DeviceModel, ModelDef, Weights
from transformer.engine.request import Request, RequestItem
from transformer.engine.shapes import MIN_SLOTS, PAGE, EncoderShape, Occupancy, RunnerShape
from transformer.kernels.accelerator.decoding import store_aligned
from transformer.kernels.attention import Keys, PagedMask, Values
from transformer.kernels.logits import Prediction
from transformer.model.attention import Heads
from transformer.parallel.devices import Devices, pmap, shard_by_device
from transformer.runtime import release_freed_memory
from transformer.search.loop import DecoderFunctions, run_scans
from transformer.search.state import SearchConfig, Slots, new_slots, where_slots

Layers = list[tuple[Keys, Values]]  # The pages of each decoder layer.
# Packed sources, as tokens, segments and positions, and then the page in which each token's keys and values go.
EncoderInputs = Int[Array, "4 rows length"]


# The two compiled programs of decoding: one encodes sources into pages, and one runs a round of the search.


class TargetCache(NamedTuple):
    """The cache of what the slots have written so far."""

    visible: Visible
    layers: Layers


class State(NamedTuple):
    """What a device keeps from one round to the next."""

    slots: Slots
    source: Layers
    target: TargetCache


def empty_state(model_def: ModelDef, search: SearchConfig, shape: RunnerShape) -> State:
    """One device's, as numpy arrays."""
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
        model = model_def.bind(weights, live=rows.segments > 0, rounds=True)
        layers = model.decoder.read_source(model.encode(rows))
        by_token = jax.tree.map(lambda heads: heads.reshape(len(page), 1, *heads.shape[2:]), layers)
        entry = rows.positions.ravel() % PAGE
        return [model_def.backend.store(stored, page, entry, new) for stored, new in zip(source, by_token, strict=True)]

    return model_def.cached(pmap(encode, devices, in_axes=(None, 0, 0), donate=[1]), devices, "encode")


@functools.lru_cache(maxsize=48)
def round_program(
    model_def: ModelDef, search: SearchConfig, shape: RunnerShape, devices: Devices
) -> Callable[[Weights, Layers, Slots, TargetCache, Any], tuple[Slots, TargetCache, Array]]:
    def run_round(
        weights: Weights, source: Layers, slots: Slots, target: TargetCache, message: Array
    ) -> tuple[Slots, TargetCache, Array]:
        inputs = unpack_arrays(message, like=idle_inputs(shape, search.is_constrained))
        slots = where_slots(inputs.starts, new_slots(search, shape.slots, shape.length), slots)
        slots = slots._replace(running=slots.running & (inputs.room > 0))
        model = _stepper(model_def, weights, source, inputs, shape.length)
        slots, target = run_scans(
            search, inputs.settings, model, slots, target, inputs.room, shape.scan_steps, inputs.scans
        )
        return slots, target, pack_arrays(StepOutputs.of(slots))

    program = pmap(run_round, devices, in_axes=(None, 0, 0, 0, 0), donate=[2, 3])
    return model_def.cached(program, devices, f"round {search} {shape}")


def _stepper(
    model_def: ModelDef, weights: Weights, source: Layers, inputs: StepInputs, longest: int
) -> DecoderFunctions:
    backend, table = model_def.backend, inputs.target_table
    before_its_end = inputs.source_table.distances(inputs.source_length, beams=1) < 0
    # A slot has room for more output than its source is long.
    source_pages, pages = (each.owned(len(inputs.room), longest) for each in (inputs.source_table, table))
    source_mask = PagedMask(inputs.source_table.owner, before_its_end[:, None], owned=source_pages)
    store = store_aligned if backend.hardware.is_tpu else backend.store

    def step(target: TargetCache, tokens: Array, positions: Array, live: Array) -> tuple[Prediction, TargetCache]:
        model: Any = model_def.bind(weights, live, backend.paged_attention(live), predicts=True, rounds=True)
        beams, layers = tokens.shape[1], list(target.layers)
        page, distances = table.page_at(positions, live.any(axis=1)), table.distances(positions, beams)
        visible = block_manager.with_new_entry(target.visible, distances)

        def keep(layer: int, keys: Heads, values: Heads) -> tuple[Keys, Values]:
            layers[layer] = store(layers[layer], page, positions % PAGE * beams, (keys, values))
            return layers[layer]

        # A slot that has ended may stand just past the last position that the model has.
        in_use = jnp.where(live.any(axis=1), positions, 0)
        x = model.embedding(tokens, model.decoder_positions.encoding(in_use[:, None], longest))
        target_mask = PagedMask(table.owner, visible, model.decoder_positions.bias(distances), pages)
        caches = [functools.partial(keep, layer) for layer in range(len(layers))]
        x = model.decoder(x, source, target_mask, source_mask, caches=caches)
        return model.embedding.logits(x), TargetCache(visible, layers)

    def follow(target: TargetCache, parents: Array) -> TargetCache:
        return target._replace(visible=block_manager.reorder_beams(target.visible, table, parents))

    return DecoderFunctions(step, follow)


# The slots and pages of all the devices, and the rounds that are run on them.


class ModelRunner:
    def __init__(
        self, model: DeviceModel, search: SearchConfig, shape: RunnerShape, old: "ModelRunner | None" = None
    ) -> None:
        """The sentences of the `old` pool go on in this one from where they are, each on the same device."""
        self.shape, self.block_managers = (
            shape,
            [BlockManager(shape, search.is_constrained) for _ in range(shape.devices)],
        )
        self._devices, self._weights = model.devices[: shape.devices], model.weights_on(shape.devices)
        model_def = model.model_def.on(shape.devices)
        self._encode = encoding_program(model_def, self._devices)
        self._run_round = round_program(model_def, search, shape, self._devices)
        empty = empty_state(model_def, search, shape)
        self.state = jax.tree.map(self._filled, empty) if old is None else self._moved(empty, old)
        self._like_a_report = StepOutputs.of(empty.slots)
        self._outputs: jax.Array | None = None
        # Loading and compiling leave gaps in the heap, which matter only beside a large cache.
        self._untidy = shape.slots > MIN_SLOTS

    def items(self) -> list[RequestItem]:
        return [
            allocation.item
            for manager in self.block_managers
            for allocation in (*manager.ready, *manager.running.values())
        ]

    def running_requests(self) -> set[Request]:
        return {allocation.item.request for manager in self.block_managers for allocation in manager.running.values()}

    @property
    def occupancy(self) -> Occupancy:
        most = Occupancy(*map(max, zip(*(manager.occupancy for manager in self.block_managers), strict=True)))
        return most._replace(devices=self.shape.devices if any(self.block_managers[1:]) else 1)

    def admit(self, waiting: deque[RequestItem], encoder: EncoderShape) -> None:
        """Encode waiting sentences, for as long as that is worth it."""
        while waiting and self._worth_encoding(waiting, encoder):
            before, share = len(waiting), -(-len(waiting) // len(self.block_managers))
            # The emptiest device chooses first, or a trickle of sentences would all queue for the same one.
            by_load = sorted(self.block_managers, key=len)
            encoder_inputs = {id(manager): manager.encoder_inputs(waiting, share, encoder) for manager in by_load}
            if len(waiting) == before:
                break
            stacked = np.stack([encoder_inputs[id(manager)] for manager in self.block_managers])
            self.state = self.state._replace(source=self._encode(self._weights, self.state.source, stacked))

    def start_round(self, scans: int) -> None:
        """Returns at once, so that the host can work while the devices do."""
        inputs = np.stack([manager.step_inputs(scans) for manager in self.block_managers])
        slots, source, target = self.state
        slots, target, self._outputs = self._run_round(self._weights, source, slots, target, inputs)
        self.state = State(slots, source, target)
        if self._untidy:
            release_freed_memory()
            self._untidy = False

    def finish_round(self) -> int:
        """Wait for the round under way, if there is one. Returns how many sentences it finished."""
        if self._outputs is None:
            return 0
        outputs, self._outputs = np.asarray(self._outputs), None
        by_device = zip(self.block_managers, outputs, strict=True)
        return sum(manager.collect(unpack_arrays(outputs, self._like_a_report)) for manager, outputs in by_device)

    def _worth_encoding(self, waiting: deque[RequestItem], encoder: EncoderShape) -> bool:
        """All devices encode at once, so one with a few idle slots waits until the others have room too."""
        if not waiting[0].request.encoded:
            return True  # So that it is there to take the next free slot.
        if all(manager.idle_slots <= 0 for manager in self.block_managers):
            return False
        full_load = all(manager.free_source_pages >= encoder.pages for manager in self.block_managers)
        return full_load or not all(self.block_managers) or not waiting[0].request.started

    def _moved(self, empty: State, old: "ModelRunner") -> State:
        origins = [
            manager.take_over(before) for manager, before in zip(self.block_managers, old.block_managers, strict=False)
        ]
        # State's parts are in the same order as the origins'.
        parts = zip(empty, old.state, zip(*origins, strict=True), strict=True)
        return State(
            *(jax.tree.map(functools.partial(self._filled, origins=each), part, before) for part, before, each in parts)
        )

    def _filled(self, empty: np.ndarray, old: Any = None, origins: Sequence[list[int]] = ()) -> jax.Array:
        """An array for all the devices. Its first entries on each are the old one's at `origins`."""
        array = np.stack([empty] * len(self._devices))
        for new, before, places in zip(array, np.asarray(old) if origins else (), origins, strict=False):
            shared = tuple(slice(size) for size in np.minimum(new.shape[1:], before.shape[1:]))
            new[(slice(len(places)), *shared)] = before[(places, *shared)]
        return shard_by_device(array, self._devices)

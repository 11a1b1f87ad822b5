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
from transformer.engine.block_manager import Call, Job, Ledger, Orders, Report, Visible, idle_orders, opened, sealed
from transformer.engine.model import Network, PlacedModel, Weights
from transformer.engine.shapes import FEWEST_SLOTS, PAGE, EncoderShape, PoolShape, Use
from transformer.kernels.accelerator.decoding import store_apart
from transformer.kernels.attention import Keys, PagedMask, Values
from transformer.kernels.logits import Prediction
from transformer.model.attention import Heads
from transformer.parallel.devices import Devices, distribute, parallel
from transformer.runtime import release_freed_memory
from transformer.search.loop import Stepper, run_scans
from transformer.search.state import Search, Slots, new_slots, where_slots

Layers = list[tuple[Keys, Values]]  # The pages of each decoder layer.
# Packed sources, as tokens, segments and positions, and then the page in which each token's keys and values go.
Arrivals = Int[Array, "4 rows length"]


# The two compiled programs of decoding: one encodes sources into pages, and one runs a round of the search.


class Written(NamedTuple):
    """The cache of what the slots have written so far."""

    visible: Visible
    layers: Layers


class State(NamedTuple):
    """What a device keeps from one round to the next."""

    slots: Slots
    source: Layers
    written: Written


def empty_state(network: Network, search: Search, shape: PoolShape) -> State:
    """One device's, as numpy arrays."""
    config = network.config

    def layers(pages: int, entries: int) -> Any:
        return [network.kernels.empty_pages(config, pages, entries)] * config.decoder_layers

    entries = PAGE * search.beam
    visible: Any = np.zeros((shape.written_pages, search.beam, entries), bool)
    written = Written(visible, layers(shape.written_pages, entries))
    return State(new_slots(search, shape.slots, shape.length), layers(shape.source_pages, PAGE), written)


@functools.lru_cache(maxsize=16)
def encoding_program(network: Network, devices: Devices) -> Callable[[Weights, Layers, Any], Layers]:
    def encode(weights: Weights, source: Layers, arrivals: Arrivals) -> Layers:
        rows, page = Packed(*arrivals[:3]), arrivals[3].ravel()
        model = network.bind(weights, live=rows.segments > 0, rounds=True)
        layers = model.decoder.read_source(model.encode(rows))
        by_token = jax.tree.map(lambda heads: heads.reshape(len(page), 1, *heads.shape[2:]), layers)
        entry = rows.positions.ravel() % PAGE
        return [network.kernels.store(stored, page, entry, new) for stored, new in zip(source, by_token, strict=True)]

    return network.kept(parallel(encode, devices, in_axes=(None, 0, 0), donate=[1]), devices, "encode")


@functools.lru_cache(maxsize=48)
def round_program(
    network: Network, search: Search, shape: PoolShape, devices: Devices
) -> Callable[[Weights, Layers, Slots, Written, Any], tuple[Slots, Written, Array]]:
    def run_round(
        weights: Weights, source: Layers, slots: Slots, written: Written, message: Array
    ) -> tuple[Slots, Written, Array]:
        orders = opened(message, like=idle_orders(shape, search.is_constrained))
        slots = where_slots(orders.starts, new_slots(search, shape.slots, shape.length), slots)
        slots = slots._replace(running=slots.running & (orders.room > 0))
        model = _stepper(network, weights, source, orders, shape.length)
        slots, written = run_scans(
            search, orders.settings, model, slots, written, orders.room, shape.scan_steps, orders.scans
        )
        return slots, written, sealed(Report.of(slots))

    program = parallel(run_round, devices, in_axes=(None, 0, 0, 0, 0), donate=[2, 3])
    return network.kept(program, devices, f"round {search} {shape}")


def _stepper(network: Network, weights: Weights, source: Layers, orders: Orders, longest: int) -> Stepper:
    kernels, table = network.kernels, orders.written_table
    before_its_end = orders.source_table.distances(orders.source_length, beams=1) < 0
    # A slot has room for more output than its source is long.
    source_pages, pages = (each.owned(len(orders.room), longest) for each in (orders.source_table, table))
    source_mask = PagedMask(orders.source_table.owner, before_its_end[:, None], owned=source_pages)
    store = store_apart if kernels.hardware.is_tpu else kernels.store

    def step(written: Written, tokens: Array, positions: Array, live: Array) -> tuple[Prediction, Written]:
        model: Any = network.bind(weights, live, kernels.paged_attention(live), predicts=True, rounds=True)
        beams, layers = tokens.shape[1], list(written.layers)
        page, distances = table.page_at(positions, live.any(axis=1)), table.distances(positions, beams)
        visible = block_manager.with_newest(written.visible, distances)

        def keep(layer: int, keys: Heads, values: Heads) -> tuple[Keys, Values]:
            layers[layer] = store(layers[layer], page, positions % PAGE * beams, (keys, values))
            return layers[layer]

        # A slot that has ended may stand just past the last position that the model has.
        in_use = jnp.where(live.any(axis=1), positions, 0)
        x = model.embedding(tokens, model.decoder_positions.encoding(in_use[:, None], longest))
        target_mask = PagedMask(table.owner, visible, model.decoder_positions.bias(distances), pages)
        caches = [functools.partial(keep, layer) for layer in range(len(layers))]
        x = model.decoder(x, source, target_mask, source_mask, caches=caches)
        return model.embedding.logits(x), Written(visible, layers)

    def follow(written: Written, parents: Array) -> Written:
        return written._replace(visible=block_manager.inherited(written.visible, table, parents))

    return Stepper(step, follow)


# The slots and pages of all the devices, and the rounds that are run on them.


class Pool:
    def __init__(self, model: PlacedModel, search: Search, shape: PoolShape, old: "Pool | None" = None) -> None:
        """The sentences of the `old` pool go on in this one from where they are, each on the same device."""
        self.shape, self.ledgers = shape, [Ledger(shape, search.is_constrained) for _ in range(shape.devices)]
        self._devices, self._weights = model.devices[: shape.devices], model.weights_on(shape.devices)
        network = model.network.on(shape.devices)
        self._encode = encoding_program(network, self._devices)
        self._run_round = round_program(network, search, shape, self._devices)
        empty = empty_state(network, search, shape)
        self.state = jax.tree.map(self._filled, empty) if old is None else self._moved(empty, old)
        self._like_a_report = Report.of(empty.slots)
        self._reports: jax.Array | None = None
        # Loading and compiling leave gaps in the heap, which matter only beside a large cache.
        self._untidy = shape.slots > FEWEST_SLOTS

    def jobs(self) -> list[Job]:
        return [work.job for ledger in self.ledgers for work in (*ledger.ready, *ledger.working.values())]

    def working_calls(self) -> set[Call]:
        return {work.job.call for ledger in self.ledgers for work in ledger.working.values()}

    @property
    def use(self) -> Use:
        most = Use(*map(max, zip(*(ledger.use for ledger in self.ledgers), strict=True)))
        return most._replace(devices=self.shape.devices if any(self.ledgers[1:]) else 1)

    def admit(self, waiting: deque[Job], encoder: EncoderShape) -> None:
        """Encode waiting sentences, for as long as that is worth it."""
        while waiting and self._worth_encoding(waiting, encoder):
            before, share = len(waiting), -(-len(waiting) // len(self.ledgers))
            # The emptiest device chooses first, or a trickle of sentences would all queue for the same one.
            by_load = sorted(self.ledgers, key=len)
            arrivals = {id(ledger): ledger.take_arrivals(waiting, share, encoder) for ledger in by_load}
            if len(waiting) == before:
                break
            stacked = np.stack([arrivals[id(ledger)] for ledger in self.ledgers])
            self.state = self.state._replace(source=self._encode(self._weights, self.state.source, stacked))

    def start_round(self, scans: int) -> None:
        """Returns at once, so that the host can work while the devices do."""
        orders = np.stack([ledger.give_orders(scans) for ledger in self.ledgers])
        slots, source, written = self.state
        slots, written, self._reports = self._run_round(self._weights, source, slots, written, orders)
        self.state = State(slots, source, written)
        if self._untidy:
            release_freed_memory()
            self._untidy = False

    def finish_round(self) -> int:
        """Wait for the round under way, if there is one. Returns how many sentences it finished."""
        if self._reports is None:
            return 0
        reports, self._reports = np.asarray(self._reports), None
        by_device = zip(self.ledgers, reports, strict=True)
        return sum(ledger.collect(opened(report, self._like_a_report)) for ledger, report in by_device)

    def _worth_encoding(self, waiting: deque[Job], encoder: EncoderShape) -> bool:
        """All devices encode at once, so one with a few idle slots waits until the others have room too."""
        if not waiting[0].call.admitted:
            return True  # So that it is there to take the next free slot.
        if all(ledger.idle_slots <= 0 for ledger in self.ledgers):
            return False
        full_load = all(ledger.free_source_pages >= encoder.pages for ledger in self.ledgers)
        return full_load or not all(self.ledgers) or not waiting[0].call.begun

    def _moved(self, empty: State, old: "Pool") -> State:
        origins = [ledger.take_over(before) for ledger, before in zip(self.ledgers, old.ledgers, strict=False)]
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
        return distribute(array, self._devices)

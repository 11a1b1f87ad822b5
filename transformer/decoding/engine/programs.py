"""The two compiled programs of decoding: one encodes sources into pages, and one runs a round of the search."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from transformer.data.packing import Packed
from transformer.decoding.engine import cache
from transformer.decoding.engine.cache import PAGE, Visible
from transformer.decoding.engine.messages import Orders, Report, idle_orders, opened, sealed
from transformer.decoding.engine.shapes import PoolShape
from transformer.decoding.search.scan import Stepper, run_scans
from transformer.decoding.search.settings import Search
from transformer.decoding.search.state import Slots, new_slots, where_slots
from transformer.devices import Devices, parallel
from transformer.inference.placed import Network
from transformer.inference.weights import Weights
from transformer.kernels.accelerator.pages import store_apart
from transformer.kernels.pages import Keys, PagedMask, Values
from transformer.kernels.prediction import Prediction
from transformer.model.attention import Heads

Layers = list[tuple[Keys, Values]]  # The pages of each decoder layer.
# Packed sources, as tokens, segments and positions, and then the page in which each token's keys and values go.
Arrivals = Int[Array, "4 rows length"]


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
        visible = cache.with_newest(written.visible, distances)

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
        return written._replace(visible=cache.inherited(written.visible, table, parents))

    return Stepper(step, follow)

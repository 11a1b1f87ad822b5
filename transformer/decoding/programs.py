"""The two compiled programs of decoding: one encodes sources into pages, and one advances the slots."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.packing import Packed
from transformer.decoding.search import Stepper, run_scans
from transformer.decoding.state import Finished, Search, Slots, new_slots, where_slots
from transformer.devices import Devices, distribute, parallel
from transformer.model.cache import PAGE, Cache, PageTable, store
from transformer.model.network import Params, Transformer


@dataclass(frozen=True)
class PoolShape:
    """The sizes of what one device works on. Each shape is compiled once."""

    slots: int
    source_pages: int
    written_pages: int
    length: int  # Of the longest output.
    encoder_rows: int
    encoder_length: int
    steps: int  # In a scan.


class Arrivals(NamedTuple):
    """Packed sources, and the page in which each token's keys and values go."""

    rows: Packed
    page: Any


class Orders(NamedTuple):
    """What the host tells a device before each round of scans."""

    cap: Any  # For each slot: above 0 if it starts a new sentence.
    key: Any
    source_owner: Any  # For each source page.
    source_length: Any


class Report(NamedTuple):
    running: Any
    finished: Finished
    free_pages: Any
    stuck: Any  # Every running slot waits for a page.


class Decoding(NamedTuple):
    """The state that only the advancing program changes."""

    slots: Slots
    table: PageTable
    written: Any


def empty_state(model: Transformer, search: Search, shape: PoolShape, devices: Devices) -> tuple[Any, Decoding]:
    """Source pages and slots, on the devices."""
    config, pages = model.config, shape.written_pages

    def layers(pages: int, entries: int) -> list[tuple[np.ndarray, np.ndarray]]:
        values = np.broadcast_to(np.zeros((), model.attention_dtype), (pages, config.heads, entries, config.head_width))
        return [(values.swapaxes(2, 3), values)] * config.decoder_layers

    idle = new_slots(search, np.zeros(shape.slots, np.int32), np.zeros((shape.slots, 2), np.uint32), shape.length)
    owner, start = np.full(pages, shape.slots, np.int32), np.zeros(pages, np.int32)
    table = PageTable._make([owner, start, np.zeros((pages, search.beam, PAGE * search.beam), bool)])
    state = layers(shape.source_pages, PAGE), Decoding(idle, table, layers(pages, PAGE * search.beam))
    return jax.tree.map(lambda leaf: distribute(np.stack([leaf] * len(devices)), devices), state)


@functools.lru_cache(maxsize=16)
def encoding_program(model: Transformer, devices: Devices) -> Callable[[Params, Any, Arrivals], Any]:
    def encode(params: Params, source: Any, arrivals: Arrivals) -> Any:
        layers = model.apply({"params": params}, arrivals.rows, method=Transformer.read_source)
        page, entry = arrivals.page.ravel(), arrivals.rows.positions.ravel() % PAGE
        tokens = jax.tree.map(lambda heads: heads.reshape(len(page), 1, *heads.shape[2:]), layers)
        return [store(stored, page, entry, new) for stored, new in zip(source, tokens, strict=True)]

    return parallel(encode, devices, in_axes=(None, 0, 0), donate=[1])


@functools.lru_cache(maxsize=32)
def advancing_program(
    model: Transformer, search: Search, steps: int, devices: Devices
) -> Callable[[Params, Any, Decoding, Orders, Any], tuple[Decoding, Report]]:
    def advance(params: Params, source: Any, state: Decoding, orders: Orders, scans: Any) -> tuple[Decoding, Report]:
        length = state.slots.live.tokens.shape[-1]
        slots = where_slots(orders.cap > 0, new_slots(search, orders.cap, orders.key, length), state.slots)
        filled = jnp.arange(PAGE) < orders.source_length[:, None, None]
        source_table = PageTable(orders.source_owner, jnp.zeros_like(orders.source_owner), filled)

        # The loop carries only what changes.
        def step(carried: tuple, *inputs: Any) -> tuple:
            cache = Cache(source_table, source, *carried)
            outputs: Any = model.apply({"params": params}, cache, *inputs, length, method=Transformer.step)
            logits, cache, served = outputs
            return logits, (cache.written_table, cache.written), served

        def follow(carried: tuple, parents: Any, running: Any) -> tuple:
            return carried[0].follow(parents, running), carried[1]

        stepper = Stepper(step, follow)
        slots, (table, written), moving = run_scans(search, stepper, slots, state[1:], steps, scans)
        free_pages = (table.owner == len(slots.running)).sum()
        report = Report(slots.running, slots.finished, free_pages, slots.running.any() & ~moving)
        return Decoding(slots, table, written), report

    return parallel(advance, devices, in_axes=(None, 0, 0, 0, None), donate=[2])

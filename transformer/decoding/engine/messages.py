"""What the host and a device tell each other in a round. Each array sent has a fixed cost, so a message is one."""

import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from transformer.decoding.engine.cache import PageTable
from transformer.decoding.engine.shapes import PoolShape
from transformer.decoding.options import DecodeOptions
from transformer.decoding.search.settings import Sentence, Settings, slot_settings
from transformer.decoding.search.state import Finished, Slots

Message = TypeVar("Message")


class Orders(NamedTuple):
    scans: Any  # The most in this round.
    starts: Any  # For each slot: whether it begins a new sentence.
    room: Any  # For each slot: how many output tokens its pages hold. An idle slot has none.
    source_length: Any
    settings: Settings
    source_table: PageTable
    written_table: PageTable


class Report(NamedTuple):
    running: Any
    position: Any
    finished: Finished

    @classmethod
    def of(cls, slots: Slots) -> "Report":
        return cls(slots.running, slots.position, slots.finished)


def idle_orders(shape: PoolShape, constrained: bool = False) -> Orders:
    def table(pages: int) -> PageTable:
        return PageTable._make([np.full(pages, shape.slots, np.int32), np.zeros(pages, np.int32)])

    return Orders(
        scans=np.zeros((), np.int32),
        starts=np.zeros(shape.slots, bool),
        room=np.zeros(shape.slots, np.int32),
        source_length=np.zeros(shape.slots, np.int32),
        settings=slot_settings(
            [Sentence([], cap=0)] * shape.slots, [DecodeOptions()] * shape.slots, shape.length, constrained
        ),
        source_table=table(shape.source_pages),
        written_table=table(shape.written_pages),
    )


def sealed(message: Any) -> Any:
    """A tree of booleans and 32-bit numbers as one array of int32, on the host or on a device."""
    leaves = jax.tree.leaves(message)
    words = [(leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32)).ravel() for leaf in leaves]
    return np.concatenate(words) if isinstance(words[0], np.ndarray) else jnp.concatenate(words)


def opened(words: Any, like: Message) -> Message:
    leaves, structure = jax.tree.flatten(like)
    parts, first = [], 0
    for leaf in leaves:
        part = words[first : first + math.prod(leaf.shape)].reshape(leaf.shape)
        parts.append(part != 0 if leaf.dtype == bool else part.view(leaf.dtype))
        first += part.size
    return jax.tree.unflatten(structure, parts)

"""Chooses the compiled shape for a set of sentences, and the order in which to start them."""

from collections.abc import Sequence

import numpy as np

from transformer.data.packing import power_of_two
from transformer.decoding.pool import Job
from transformer.decoding.programs import PoolShape
from transformer.devices import on_cpu
from transformer.model.cache import PAGE

# Slots times beams: enough that the products aren't held up by reading the weights.
CPU_ROWS, ACCELERATOR_ROWS = 128, 1024
CPU_STEPS, ACCELERATOR_STEPS = 2, 8
CPU_ENCODER_TOKENS, ACCELERATOR_ENCODER_TOKENS = 5, 16  # For each slot.
FEWEST_SLOTS = 4
LAST_ROUNDS = 3


def default_slots(beam: int) -> int:
    return max((CPU_ROWS if on_cpu() else ACCELERATOR_ROWS) // beam, 1)


def choose_shape(jobs: Sequence[Job], devices: int, most_slots: int) -> PoolShape:
    """Every size comes from a short ladder, so that few shapes are ever compiled."""
    lengths = np.array([len(sentence.ids) for _, sentence in jobs])
    longest_output = max(sentence.cap for _, sentence in jobs)
    length = power_of_two(max(longest_output, 256))
    slots = 1 if len(jobs) <= devices else _slots(lengths.sum() / lengths.max() / devices, most_slots)
    encoder_length = power_of_two(max(lengths.max(), 64 if slots <= FEWEST_SLOTS else 128))
    steps = min(CPU_STEPS, slots) if on_cpu() else ACCELERATOR_STEPS
    if slots == 1:
        pages = encoder_length // PAGE
        return PoolShape(1, pages, 2 * pages, length, 1, power_of_two(max(lengths.max(), 32)), steps)

    encoder_tokens = power_of_two(slots * (CPU_ENCODER_TOKENS if on_cpu() else ACCELERATOR_ENCODER_TOKENS))
    encoder_rows = max(encoder_tokens // encoder_length, 1)
    # Weighted by length, since a long sentence also stays long.
    typical_pages = (lengths * np.ceil(lengths / PAGE)).sum() / lengths.sum()
    pages = slots * _ladder(max(typical_pages, 2))
    # The sentences that are encoded ahead need source pages too.
    source_pages = pages + encoder_rows * encoder_length // PAGE
    return PoolShape(slots, source_pages, max(pages, length // PAGE), length, encoder_rows, encoder_length, steps)


def starting_order(jobs: Sequence[Job], slots: int) -> list[Job]:
    """Roughly the input's order, which keeps the mix of lengths steady, but with no long one left till last."""
    lengths = np.array([len(sentence.ids) for _, sentence in jobs])
    latest_start = lengths.sum() / slots - 1.5 * lengths
    starts = np.where(latest_start > 0, latest_start * np.linspace(0, 1, len(jobs)), latest_start)
    order = np.argsort(starts, kind="stable").tolist()
    # The last few rounds of sentences go by falling length, so that the slots all end at about the same time.
    last = sorted(order[-LAST_ROUNDS * slots :], key=lambda index: -lengths[index])
    return [jobs[index] for index in order[: -len(last)] + last]


def _slots(busy: float, most: int) -> int:
    """`busy` slots would have work until the longest sentence ends. A few more are worth their idle time."""
    for slots in (most, most // 2, most * 3 // 8, most // 4):
        if FEWEST_SLOTS < slots <= 1.25 * busy:
            return slots
    return min(FEWEST_SLOTS if busy < 8 else 16, most)


def _ladder(at_least: float) -> int:
    return 3 if 2 < at_least <= 3.5 else power_of_two(at_least)

"""Chooses the compiled shape for a set of sentences, and the order in which to start them."""

from collections.abc import Sequence

import numpy as np

from transformer.data.packing import power_of_two
from transformer.decoding.pool import Job, pages_for
from transformer.decoding.programs import PoolShape
from transformer.devices import on_cpu
from transformer.model.cache import PAGE

# Slots times beams: enough that the products aren't held up by reading the weights.
CPU_ROWS, ACCELERATOR_ROWS = 64, 1024
CPU_STEPS, ACCELERATOR_STEPS = 2, 8


def default_slots(beam: int) -> int:
    return max((CPU_ROWS if on_cpu() else ACCELERATOR_ROWS) // beam, 1)


def choose_shape(jobs: Sequence[Job], devices: int, most_slots: int) -> PoolShape:
    """Every size comes from a short ladder, so that few shapes are ever compiled."""
    lengths = np.array([len(sentence.ids) for _, sentence in jobs])
    longest_output = max(sentence.cap for _, sentence in jobs)
    slots = _slots(-(-len(jobs) // devices), most_slots)
    encoder_length = power_of_two(max(lengths.max(), 64 if slots <= 4 else 128))
    encoder_rows = max(power_of_two(slots * (4 if on_cpu() else 16)) // encoder_length, 1)
    # Weighted by length, since a long sentence also stays long.
    typical_pages = (lengths * np.ceil(lengths / PAGE)).sum() / lengths.sum()
    pages = slots * _ladder(max(typical_pages, 2))
    return (
        PoolShape(
            slots=slots,
            source_pages=pages + encoder_rows * encoder_length // PAGE,
            written_pages=max(pages, power_of_two(pages_for(longest_output)), 16),
            length=power_of_two(max(longest_output, 256)),
            encoder_rows=encoder_rows,
            encoder_length=encoder_length,
            steps=(CPU_STEPS if slots > 1 else 1) if on_cpu() else ACCELERATOR_STEPS,
        )
        if slots > 1
        else _alone(encoder_length, longest_output)
    )


def _alone(encoder_length: int, longest_output: int) -> PoolShape:
    """One slot has pages for whatever its encoder row holds, so that the sentence's length needn't matter."""
    length = power_of_two(max(longest_output, 256))
    steps = 1 if on_cpu() else ACCELERATOR_STEPS
    return PoolShape(1, encoder_length // PAGE, 2 * encoder_length // PAGE, length, 1, encoder_length, steps)


def starting_order(jobs: Sequence[Job], slots: int) -> list[Job]:
    """Roughly the input's order, which keeps the mix of lengths steady, but with no long one left till last."""
    lengths = np.array([len(sentence.ids) for _, sentence in jobs])
    latest_start = lengths.sum() / slots - 1.5 * lengths
    starts = np.where(latest_start > 0, latest_start * np.linspace(0, 1, len(jobs)), latest_start)
    return [jobs[index] for index in np.argsort(starts, kind="stable")]


def _slots(sentences: int, most: int) -> int:
    """Fewer slots for few sentences, since an idle slot costs as much as a busy one."""
    if sentences == 1:
        return 1
    slots = most
    while slots > 4 and sentences < 2 * slots:
        slots = max(slots // 4, 4)
    return slots


def _ladder(at_least: float) -> int:
    return 3 if 2 < at_least <= 3.5 else power_of_two(at_least)

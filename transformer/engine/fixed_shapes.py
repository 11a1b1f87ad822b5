"""A few shapes that are compiled ahead of time, so that a server's requests never wait for the compiler."""

from collections.abc import Sequence
from typing import NamedTuple

from transformer.data.batching import power_of_two
from transformer.engine.device_model import ModelDef
from transformer.engine.shapes import (
    MIN_OUTPUT_LENGTH,
    PAGE,
    SMALL_BATCH,
    EncoderShape,
    Occupancy,
    RunnerShape,
    is_large,
)

LONE_SOURCE, USUAL_SOURCE = 64, 128  # Most sentences have at most this many tokens.
PAGES_PER_SLOT = 4


class FixedShape(NamedTuple):
    runner: RunnerShape
    encoder: EncoderShape


def fixed_shapes_for(
    model_def: ModelDef, devices: int, max_slots: int, max_source: int, max_output: int, are_long: bool
) -> list[FixedShape]:
    """Shapes for one caller, for a few and for many, smallest first. The last one takes any source and any output.

    `are_long` says that most sources are long, as a summariser's are.
    """
    hardware, longest = model_def.backend.hardware, power_of_two(max_source)

    def fixed(devices: int, slots: int, source: int, output: int = MIN_OUTPUT_LENGTH) -> FixedShape:
        source = longest if are_long else min(source, longest)
        encoder = EncoderShape(max(slots * hardware.sizes.encoder_tokens_per_slot // max(source, 512), 1), source)
        source_pages = slots * (source // PAGE if are_long else PAGES_PER_SLOT) + encoder.pages * min(slots, 2)
        length = power_of_two(max(output, MIN_OUTPUT_LENGTH))
        target_pages = max(slots * PAGES_PER_SLOT * (1 + are_long), min(slots, PAGES_PER_SLOT) * length // PAGE)
        steps = min(hardware.sizes.scan_steps, slots) if hardware.is_cpu else hardware.sizes.scan_steps
        return FixedShape(RunnerShape(devices, slots, source_pages, target_pages, length, steps), encoder)

    few = (1 if is_large(model_def.config) else devices, SMALL_BATCH // 2)
    many = (devices, SMALL_BATCH if hardware.is_cpu else max(max_slots // 4, SMALL_BATCH))
    smaller = [fixed(*size, USUAL_SOURCE) for size in (few, many) if size[1] < max_slots]
    return [fixed(1, 1, LONE_SOURCE), *smaller, fixed(devices, max_slots, longest, max_output)]


def smallest_shape(fixed_shapes: Sequence[FixedShape], sentences: int, longest: int, occupancy: Occupancy) -> int:
    """The index of the first shape with room for the running sentences and a slot for all, or else of the last."""
    for index, (runner, encoder) in enumerate(fixed_shapes):
        has_slots = sentences <= runner.slots * runner.devices
        if has_slots and longest <= encoder.length and runner.can_hold(occupancy, encoder):
            return index
    return len(fixed_shapes) - 1

"""Chooses the compiled shapes for a set of sentences, and the order in which to start them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from transformer.data.batching import power_of_two
from transformer.engine.device_model import ModelDef
from transformer.kernels.hardware import Hardware
from transformer.model.config import ModelConfig

PAGE = 16  # The number of positions in a page.
MIN_SLOTS = 4  # This is the smallest batch, apart from a single slot.
MANY_SLOTS = 128
MIN_OUTPUT_LENGTH = 256  # A slot can hold at least this many output tokens.
LAST_WAVES = 3  # A wave is one sentence for each slot.
# If the parameters don't fit in the processor's caches, a small batch is fastest on one device, which reads them once.
MAX_CACHED_PARAMS, SMALL_BATCH = 8_000_000, 16
SMALL_MODEL_MULTIPLE = 2  # Such a model's step is so short that it takes more rows to outweigh the fixed costs.
# An accelerator's batch leaves room for sources and outputs of this many tokens, and for a few copies of the logits.
PLANNED_TOKENS, LOGIT_BYTES = 128, 12
PLANNED_MEMORY_SHARE = 0.5  # A cache that grows is held twice for a moment.
# This keeps an accelerator busy. More tokens would only wait in pages, which every step reads.
MAX_ENCODER_TOKENS = 4096
# Rounds can be this long when nothing is waiting for a slot, and no other caller is waiting for a result.
LONG_ROUND_STEPS = 32
# Where an idle slot costs little, it may wait this long, so that the devices seldom wait for the host or each other.
REFILL_STEPS = 12
# With concurrent callers, a round ends once it has read this many parameters: enough to keep host overhead small.
CONCURRENT_ROUND_PARAMS = {"int8": 240_000_000, "bfloat16": 100_000_000, "float32": 100_000_000}


class Occupancy(NamedTuple):
    """How much of a model runner is in use. Each size is the maximum over the devices."""

    devices: int
    slots: int
    source_pages: int
    target_pages: int
    length: int


class EncoderShape(NamedTuple):
    rows: int
    length: int

    @property
    def pages(self) -> int:
        return self.rows * self.length // PAGE


@dataclass(frozen=True)
class RunnerShape:
    """The sizes of a model runner, on each of its devices. Each shape is compiled once for each SearchConfig."""

    devices: int
    slots: int
    source_pages: int
    target_pages: int
    length: int  # The maximum number of output tokens in a slot.
    scan_steps: int

    def is_enough_for(self, wanted: "RunnerShape") -> bool:
        return (
            self.devices >= wanted.devices and self.slots >= wanted.slots and self.source_pages >= wanted.source_pages
        )

    def is_wasteful_for(self, wanted: "RunnerShape") -> bool:
        """Whether its idle slots would make each step much slower."""
        return self.slots * self.devices > 4 * wanted.slots * wanted.devices

    def can_hold(self, occupancy: Occupancy, encoder: EncoderShape) -> bool:
        return occupancy.slots <= self.slots and self.grown_for(occupancy, encoder) == self

    def grown_for(self, occupancy: Occupancy, encoder: EncoderShape) -> "RunnerShape":
        """A shape that is large enough for the current sentences and for the encoder's next batch."""
        return replace(
            self,
            devices=max(self.devices, occupancy.devices),
            source_pages=_double_to(self.source_pages, occupancy.source_pages + encoder.pages),
            target_pages=_double_to(self.target_pages, occupancy.target_pages),
            length=_double_to(self.length, occupancy.length),
        )


def pages_for(tokens: Any) -> Any:
    return -(-tokens // PAGE)


def round_steps(model_def: ModelDef, concurrent: bool, refills: bool) -> int:
    """The number of decoding steps in the next round. `refills` says that sentences are waiting for slots."""
    if refills:
        return REFILL_STEPS if model_def.backend.skips_idle_rows and not concurrent else 1
    concurrent_steps = CONCURRENT_ROUND_PARAMS[model_def.backend.precision] // _params_per_step(model_def.config)
    return min(concurrent_steps, LONG_ROUND_STEPS) if concurrent else LONG_ROUND_STEPS


def default_slots(model_def: ModelDef, beam: int, free_bytes: int | None = None) -> int:
    """`free_bytes` is the memory that an accelerator has left beside the model."""
    config, hardware = model_def.config, model_def.backend.hardware
    rows = hardware.sizes.decoding_rows
    if hardware.is_cpu and not is_large(config):
        rows *= SMALL_MODEL_MULTIPLE
    if free_bytes is not None:
        configs = [member.config for member in model_def.members]
        entry = sum(2 * each.decoder_layers * each.key_value_heads * each.head_width for each in configs)
        cache = entry * np.dtype(model_def.backend.attention_dtype).itemsize * PLANNED_TOKENS * (1 + 1 / beam)
        fitting = PLANNED_MEMORY_SHARE * free_bytes / (cache + LOGIT_BYTES * config.vocab_size * len(configs))
        # With a power of two, a small change in the free memory seldom changes the shapes, and so the rounding.
        rows = min(rows, 2 ** int(math.log2(max(fitting, 1))))
    return max(rows // beam, 1)


def choose_shapes(
    model_def: ModelDef, lengths: np.ndarray, devices: int, max_slots: int, concurrent: bool
) -> tuple[RunnerShape, EncoderShape]:
    """Choose the shapes for sources of these lengths. `concurrent` says that other callers are likely to join.

    Every size is rounded to one of a few buckets, so that few shapes are ever compiled. None depends on the options:
    a model runner grows when its outputs turn out to be long.
    """
    hardware = model_def.backend.hardware
    longest, sizes = int(lengths.max()), hardware.sizes
    length = power_of_two(max(2 * longest, MIN_OUTPUT_LENGTH))
    if len(lengths) == 1 and not concurrent:
        devices = slots = 1
    elif concurrent and is_large(model_def.config) and len(lengths) <= min(SMALL_BATCH, max_slots):
        devices, slots = 1, min(power_of_two(max(len(lengths), MIN_SLOTS)), max_slots)
    elif len(lengths) <= devices and not concurrent:
        slots = 1
    else:
        slots = _choose_slots(hardware, lengths.sum() / longest / devices, max_slots)
    is_small_batch = slots <= (SMALL_BATCH if concurrent else MIN_SLOTS)
    encoder_length = power_of_two(max(longest, 64 if is_small_batch else 128))
    steps = min(sizes.scan_steps, slots) if hardware.is_cpu else sizes.scan_steps
    if slots == 1:
        pages = encoder_length // PAGE
        return RunnerShape(devices, 1, pages, 2 * pages, length, steps), EncoderShape(1, power_of_two(max(longest, 32)))

    tokens = power_of_two(slots * sizes.encoder_tokens_per_slot)
    tokens = tokens if hardware.is_cpu else min(tokens, MAX_ENCODER_TOKENS)
    encoder = EncoderShape(max(tokens // encoder_length, 1), encoder_length)
    # The mean is weighted by length, since a long sentence also holds its pages for longer.
    typical_pages = (lengths * np.ceil(lengths / PAGE)).sum() / lengths.sum()
    # A few sentences from concurrent callers say little about the next ones, so they get more room.
    pages = slots * _round_pages(max(typical_pages, 4 if concurrent and is_small_batch else 2))
    # In a large batch of mixed lengths, the outputs are at different stages, so the average one holds half its pages.
    staggered = not hardware.is_cpu and slots >= MANY_SLOTS and 3 * typical_pages <= 2 * pages_for(longest)
    target_pages = max((slots + pages) // 2 if staggered else pages, length // PAGE)
    # The sentences that are encoded ahead need source pages too.
    return RunnerShape(devices, slots, pages + encoder.pages, target_pages, length, steps), encoder


def starting_order(lengths: np.ndarray, slots: int) -> np.ndarray:
    """Roughly the input's order, which keeps the mix of lengths steady, but with no long sentence left until last."""
    latest_start = lengths.sum() / slots - 1.5 * lengths
    starts = np.where(latest_start > 0, latest_start * np.linspace(0, 1, len(lengths)), latest_start)
    order = np.argsort(starts, kind="stable")
    # The last few waves of sentences go longest first, so that the slots all end at about the same time.
    last = order[-LAST_WAVES * slots :]
    last[:] = last[np.argsort(-lengths[last], kind="stable")]
    return order


def _choose_slots(hardware: Hardware, busy: float, max_slots: int) -> int:
    """`busy` slots would have work until the longest sentence ends. A few more are worth their idle time."""
    for slots in (max_slots, max_slots // 2, max_slots * 3 // 8, max_slots // 4):
        if MIN_SLOTS < slots <= 1.25 * busy:
            return slots
    if hardware.is_cpu:
        return min(MIN_SLOTS if busy < 8 else 16, max_slots)
    # An accelerator's small step takes hardly longer with more rows, so the number is rounded up.
    return min(MIN_SLOTS if busy <= MIN_SLOTS else max(min(power_of_two(busy), max_slots // 4), 16), max_slots)


def is_large(config: ModelConfig) -> bool:
    return _params_per_step(config) > MAX_CACHED_PARAMS


def _params_per_step(config: ModelConfig) -> int:
    layer = (4 * config.heads + 2 * config.key_value_heads) * config.head_width + 2 * config.feed_forward
    return config.width * (config.decoder_layers * layer + config.vocab_size)


def _round_pages(at_least: float) -> int:
    return 3 if 2 < at_least <= 3.5 else power_of_two(at_least)


def _double_to(size: int, at_least: int) -> int:
    return size * power_of_two(at_least / size)

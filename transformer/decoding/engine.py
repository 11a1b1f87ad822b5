"""Keeps every device's slots busy until all sentences are decoded. Token ids in, token ids out."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from transformer.allocator import release_freed_memory
from transformer.decoding.pool import Hypothesis, Job, Pool, Sentence
from transformer.decoding.programs import PoolShape, advancing_program, empty_state, encoding_program
from transformer.decoding.shapes import choose_shape, default_slots, starting_order
from transformer.decoding.state import Search
from transformer.devices import Devices, share
from transformer.errors import TransformerError, is_out_of_memory
from transformer.model.cache import PAGE
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.model.precision import attention_dtype, decoding_precision, for_decoding, fused
from transformer.terminal import note

Result = tuple[int, list[Hypothesis]]
# With nothing waiting for a slot, the host needs to hear from the devices only now and then.
STEPS_BETWEEN_REPORTS = 32


class _OutOfPages(Exception):
    """The outputs are so much longer than their sources that no slot can go on."""


class Engine:
    def __init__(self, config: ModelConfig, params: Params, precision: str, devices: Devices) -> None:
        self.devices, self.precision = devices, decoding_precision(precision, config)
        self.model = Transformer(config, attention_dtype(self.precision))
        self.params = share(for_decoding(fused(params), self.precision), devices)
        self._idle: dict[tuple, Any] = {}  # The last run's state, which the next may need again.

    def run(self, sentences: Sequence[Sentence], search: Search, slots: int | None = None) -> Iterator[Result]:
        """Each sentence's index and hypotheses, as it finishes."""
        jobs = dict(enumerate(sentences))
        slots, page_factor = slots or default_slots(search.beam), 1
        params, devices = (self._lone_params, self.devices[:1]) if len(jobs) == 1 else (self.params, self.devices)
        while jobs:
            shape = choose_shape(list(jobs.items()), len(devices), slots)
            shape = replace(shape, written_pages=shape.written_pages * page_factor)
            try:
                for index, hypotheses in self._decode(params, list(jobs.items()), search, shape, devices):
                    del jobs[index]
                    yield index, hypotheses
            except _OutOfPages:
                page_factor *= 2
            except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if shape.slots == 1:
                    raise TransformerError(
                        "One sentence doesn't fit in the device's memory. Lower --beam or --max-length."
                    ) from error
                slots, self._idle = shape.slots // 2, {}
                note(f"Out of device memory. Going on with {slots} sentences at a time.")

    @functools.cached_property
    def _lone_params(self) -> Params:
        """For a sentence that is decoded alone, on the first device."""
        return share(jax.tree.map(lambda leaf: leaf.addressable_data(0), self.params), self.devices[:1])

    def _decode(
        self, params: Params, jobs: list[Job], search: Search, shape: PoolShape, devices: Devices
    ) -> Iterator[Result]:
        encode = encoding_program(self.model, devices)
        advance = advancing_program(self.model, search, shape.steps, devices)
        key = search, replace(shape, encoder_length=0), devices
        # Another shape's state is dropped before this one's is made.
        idle, self._idle = self._idle.get(key), {}
        source, state = idle or empty_state(self.model, search, shape, devices)
        # Loading and compiling leave gaps in the heap, which matter only beside a pool's large cache.
        untidy = idle is None and shape.slots > 1
        waiting = deque(starting_order(jobs, shape.slots * len(devices)))
        pools = [Pool(shape) for _ in devices]
        results: list[Result] = []
        while waiting or any(pools):
            while _worth_encoding(pools, waiting):
                before, share = len(waiting), -(-len(waiting) // len(pools))
                arrivals = [pool.take_arrivals(waiting, share) for pool in pools]
                if len(waiting) == before:
                    break
                source = encode(params, source, _stacked(arrivals))
            orders = _stacked([pool.give_orders() for pool in pools])
            refills = waiting or any(pool.ready for pool in pools)
            scans = np.int32(1 if refills else STEPS_BETWEEN_REPORTS // shape.steps)
            state, reports = advance(params, source, state, orders, scans)
            if untidy:
                release_freed_memory()
                untidy = False
            # The caller turns the last round's results into text while the devices work on this one.
            yield from results
            reports = jax.device_get(reports)
            results = []
            for device, pool in enumerate(pools):
                results += pool.collect(jax.tree.map(lambda leaf, device=device: leaf[device], reports))
            if reports.stuck.any():
                yield from results
                raise _OutOfPages
        self._idle = {key: (source, state)}
        yield from results


def _worth_encoding(pools: list[Pool], waiting: deque[Job]) -> bool:
    """All devices encode at once, so one with a few idle slots waits until the others have room too."""
    if not waiting or all(pool.idle_slots <= 0 for pool in pools):
        return False
    shape = pools[0].shape
    full_load = shape.encoder_rows * shape.encoder_length // PAGE
    return all(pool.source_room >= full_load for pool in pools) or any(not pool for pool in pools)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

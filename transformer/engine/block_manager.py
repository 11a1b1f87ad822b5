"""The paged KV cache: its page tables, the arrays sent to and from a device in each round, and the block manager.

A slot has only the pages that it needs. So attention's cost follows the mean length, and one compiled shape serves both
short and long sentences. Beam search never copies the cache: a page holds the entries of all the beams, and a mask
says which entries are each beam's ancestors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from transformer.engine.queue import (
    LENGTH,
    MAX_NEW_TOKENS,
    REQUEST,
    Admitted,
    Records,
    idle_record,
    pack_arrays,
    ranks_in_groups,
)
from transformer.engine.shapes import PAGE, EncoderShape, Occupancy, RunnerShape, pages_for
from transformer.search.state import Finished, SearchConfig, Slots

# Which cache entries each beam attends to. Entry e of a page was written at position e // beams, by beam e % beams.
Visible = Bool[Array, "pages beams entries"]


class PageTable(NamedTuple):
    """The inverse of a block table: it maps each page to its slot."""

    owner: Int[Array, " pages"]  # A page that is in no slot has the number of slots here.
    start: Int[Array, " pages"]  # The position of the page's first entry.

    def distances(self, positions: Int[Array, " slots"], beams: int) -> Int[Array, "pages entries"]:
        """Each entry's position, relative to the current position of the slot that owns it."""
        return (self.start - positions[self.owner])[:, None] + jnp.arange(PAGE * beams) // beams

    def page_at(self, positions: Int[Array, " slots"], wanted: Bool[Array, " slots"]) -> Int[Array, " slots"]:
        """The page that holds each `wanted` slot's position. Other slots get an out-of-range index."""
        owns = wanted[:, None] & (self.owner == jnp.arange(len(positions))[:, None])
        holds = owns & (self.start == (positions - positions % PAGE)[:, None])
        return jnp.where(holds, jnp.arange(len(self.owner)), len(self.owner)).min(axis=1)

    def owned(self, slots: int, max_length: int) -> Int[Array, "slots max_pages"]:
        """The block table: each slot's pages in order, padded with an out-of-range index."""
        pages = len(self.owner)
        unused = jnp.full((slots, min(pages_for(max_length), pages)), pages)
        return unused.at[self.owner, self.start // PAGE].set(jnp.arange(pages), mode="drop")


def with_new_entry(visible: Visible, distances: Int[Array, "pages entries"]) -> Visible:
    """Let each beam see its own new entry. Later entries are stale ones from the page's last owner, and are hidden."""
    _, beams, entries = visible.shape
    is_own = jnp.arange(entries) % beams == jnp.arange(beams)[:, None]
    return jnp.where(distances[:, None] < 0, visible, (distances[:, None] == 0) & is_own)


def reorder_beams(visible: Visible, table: PageTable, parents: Int[Array, "slots beams"]) -> Visible:
    """Let each beam see the entries that its parent saw."""
    return jnp.take_along_axis(visible, parents[table.owner][:, :, None], axis=1)


class StepInputs(NamedTuple):
    """On the host, each array has one more axis in front, for the devices."""

    scans: Any  # The maximum number of scans in this round.
    starts: Any  # Whether each slot begins a new sentence.
    room: Any  # How many output tokens fit in each slot's pages. It is 0 for an idle slot.
    records: Any  # Each slot's sentence.
    source_table: PageTable
    target_table: PageTable


class StepOutputs(NamedTuple):
    running: Any
    position: Any
    finished: Finished

    @classmethod
    def of(cls, slots: Slots) -> "StepOutputs":
        return cls(slots.running, slots.position, slots.finished)


RUNNING, POSITION = range(2)  # These are the first columns of packed StepOutputs.


def idle_inputs(shape: RunnerShape, search: SearchConfig) -> StepInputs:
    def filled(*sizes: int, value: Any = 0, dtype: Any = np.int32) -> Any:
        return np.full((shape.devices, *sizes), value, dtype)

    record = pack_arrays(idle_record(search))[0]
    source, target = (
        PageTable(filled(pages, value=shape.slots), filled(pages)) for pages in (shape.source_pages, shape.target_pages)
    )
    records = filled(shape.slots, len(record), value=record)
    return StepInputs(filled(), filled(shape.slots, dtype=bool), filled(shape.slots), records, source, target)


class OldIndices(NamedTuple):
    """After a migration, the old index of each slot and page in use. The fields follow the runner's `State`."""

    slots: np.ndarray
    source_pages: np.ndarray
    target_pages: np.ndarray


class PageAllocator:
    """Allocates the lowest free pages first, so that floating-point results don't depend on earlier requests."""

    def __init__(self, table: Any, slots: int) -> None:
        self.owner, self.start, self.slots = table.owner, table.start, slots
        self.free = np.full(len(table.owner), table.owner.shape[1])  # The number on each device.

    def allocate(self, devices: np.ndarray, owners: np.ndarray, counts: np.ndarray, starts: Any = 0) -> np.ndarray:
        """Give each owner `counts` pages, for its positions from `starts` on, and return them. `devices` are sorted."""
        taken = np.bincount(devices, counts, len(self.free)).astype(np.int64)
        pages = _first_true(self.owner == self.slots, self.free, taken)
        self.owner.flat[pages] = owners.repeat(counts)
        self.start.flat[pages] = PAGE * ranks_in_groups(counts) + np.broadcast_to(starts, counts.shape).repeat(counts)
        self.free -= taken
        return pages % self.owner.shape[1]

    def release(self, is_released: Bool[np.ndarray, "devices pages"]) -> None:
        np.putmask(self.owner, is_released, self.slots)
        self.free += is_released.sum(axis=1)

    def release_slots(self, is_released: Bool[np.ndarray, "devices slots"]) -> None:
        padded = np.zeros((len(is_released), self.slots + 1), bool)
        padded[:, :-1] = is_released
        self.release(np.take_along_axis(padded, np.minimum(self.owner, self.slots), axis=1))

    def table(self) -> PageTable:
        return PageTable._make([np.minimum(self.owner, self.slots), self.start])

    def migrate_from(self, old: "PageAllocator", device: int, new_owner: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(old.owner[device] != old.slots)
        self.owner[device, : len(used)] = new_owner[old.owner[device, used]]
        self.start[device, : len(used)] = old.start[device, used]
        self.free[device] -= len(used)
        return used


def _first_true(mask: np.ndarray, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the flat indices of the first `counts` true entries of each row, of which there are `totals`."""
    return np.flatnonzero(mask)[(totals.cumsum() - totals).repeat(counts) + ranks_in_groups(counts)]


class BlockManager:
    """The host's record of the slots and pages of all the devices. Nothing else assigns them.

    A sentence is first encoded into source pages. It is then *ready* until it gets a slot, and *running* after that.
    The owner of the nth ready sentence's pages is the number of slots, plus 1, plus n.
    """

    def __init__(self, shape: RunnerShape, search: SearchConfig) -> None:
        self.shape = shape
        _, _, self.room, self.records, source, target = idle_inputs(shape, search)
        self.source, self.target = PageAllocator(source, shape.slots), PageAllocator(target, shape.slots)
        self.position = np.zeros_like(self.room)
        self.ready, self.ready_device = self.records[0, :0], np.zeros(0, np.int64)
        self._running_count = np.zeros(shape.devices, np.int64)

    @property
    def loads(self) -> np.ndarray:
        """The number of ready and running sentences on each device."""
        return self._running_count + np.bincount(self.ready_device, minlength=self.shape.devices)

    @property
    def free_source_pages(self) -> np.ndarray:
        return self.source.free

    @property
    def occupancy(self) -> Occupancy:
        shape = self.shape
        source, target = shape.source_pages - self.source.free.min(), shape.target_pages - self.target.free.min()
        devices = shape.devices if self.loads[1:].any() else 1
        return Occupancy(devices, *map(int, (self._running_count.max(), source, target, self.position.max() + 1)))

    @property
    def out_of_pages(self) -> bool:
        """Whether some device has no free page, and all its running slots have filled theirs."""
        is_full = (self.target.free == 0) & (self._running_count > 0)
        return bool(is_full.any() and (is_full & (self.position >= self.room).all(axis=1)).any())

    def running(self) -> Records:
        return self.records[self.room > 0]

    def source_lengths(self) -> np.ndarray:
        return np.concatenate([self.ready[:, LENGTH], self.records[..., LENGTH][self.room > 0]])

    def encoder_inputs(self, admitted: Admitted, encoder: EncoderShape) -> Int[np.ndarray, "devices 4 rows length"]:
        """Mark the sentences as ready, and lay out their tokens, segments, positions and pages."""
        records, tokens, row_counts = admitted
        lengths, counts = records[:, LENGTH], row_counts.ravel()
        device, row = np.divmod(np.arange(len(counts)).repeat(counts), encoder.rows)
        owners, page_counts = self.shape.slots + 1 + len(self.ready) + np.arange(len(records)), pages_for(lengths)
        pages = self.source.allocate(device, owners, page_counts)
        self.ready = np.concatenate([self.ready, records])
        self.ready_device = np.concatenate([self.ready_device, device])

        starts, segment = lengths.cumsum() - lengths, ranks_in_groups(counts)
        positions, plane = ranks_in_groups(lengths), encoder.rows * encoder.length
        first_cell = 4 * plane * device + encoder.length * row + starts - starts[np.arange(len(records)) - segment]
        token_pages = pages[(page_counts.cumsum() - page_counts).repeat(lengths) + positions // PAGE]
        inputs = np.zeros((self.shape.devices, 4, *encoder), np.int32)
        inputs[:, 3] = self.shape.source_pages
        cells = first_cell.repeat(lengths) + positions
        for part, values in enumerate((tokens, (segment + 1).repeat(lengths), positions, token_pages)):
            inputs.reshape(-1)[part * plane :][cells] = values.astype(np.int32, copy=False)
        return inputs

    def step_inputs(self, scans: int, unstarted: Sequence[int]) -> tuple[np.ndarray, Records]:
        """Allocate pages, and give free slots to ready sentences, first to those of the `unstarted` requests.

        Returns the packed StepInputs for a round, and the sentences that start in it.
        """
        self._reserve_pages(self.shape.scan_steps)
        starts = np.zeros(self.room.shape, bool)
        starting = self._start_ready(starts, unstarted) if len(self.ready) else self.ready
        if scans > 1:
            self._reserve_pages(scans * self.shape.scan_steps)
        tables = self.source.table(), self.target.table()
        inputs = StepInputs(np.full(self.shape.devices, scans, np.int32), starts, self.room, self.records, *tables)
        return pack_arrays(inputs), starting

    def collect(self, outputs: Int[np.ndarray, "devices slots columns"]) -> tuple[Records, np.ndarray]:
        """Free the slots that have finished. Returns their sentences, and their rows of the packed StepOutputs."""
        was_running = self.room > 0
        self.position = outputs[..., POSITION] * was_running
        finished = was_running & (outputs[..., RUNNING] == 0)
        if finished.any():
            self._free(finished)
        return self.records[finished], outputs[finished]

    def abort(self, numbers: Sequence[int]) -> None:
        """Free the slots and pages of these requests."""
        self._free((self.room > 0) & np.isin(self.records[..., REQUEST], numbers))
        dropped = np.flatnonzero(np.isin(self.ready[:, REQUEST], numbers))
        self.source.release(np.isin(self.source.owner, self.shape.slots + 1 + dropped))
        self._remove_ready(dropped, new_owners=self.shape.slots)

    def migrate_from(self, old: "BlockManager") -> list[OldIndices]:
        """Move another block manager's sentences into the first slots and pages of this one, which is empty."""
        self.ready, self.ready_device = old.ready, old.ready_device
        by_device = []
        for device in range(min(self.shape.devices, old.shape.devices)):
            slots = np.flatnonzero(old.room[device])
            for mine, theirs in (
                (self.room, old.room),
                (self.records, old.records),
                (self.position, old.position),
            ):
                mine[device, : len(slots)] = theirs[device, slots]
            self._running_count[device] = len(slots)
            new_owner = np.arange(old.shape.slots + 1 + len(old.ready)) + self.shape.slots - old.shape.slots
            new_owner[slots] = range(len(slots))
            source = self.source.migrate_from(old.source, device, new_owner)
            by_device.append(OldIndices(slots, source, self.target.migrate_from(old.target, device, new_owner)))
        return by_device

    def _start_ready(self, starts: np.ndarray, unstarted: Sequence[int]) -> Records:
        ready_count, idle_count = self.loads - self._running_count, self.shape.slots - self._running_count
        # Some pages are left for the running sentences, which would otherwise have to wait for the new ones.
        spare_pages = np.maximum(self.target.free - self._running_count // 4, 0)
        counts = np.minimum(np.minimum(ready_count, idle_count), spare_pages)
        can_wait = ~np.isin(self.ready[:, REQUEST], unstarted) if unstarted else 0
        order = np.argsort(2 * self.ready_device + can_wait, kind="stable")
        chosen = order[(ready_count.cumsum() - ready_count).repeat(counts) + ranks_in_groups(counts)]
        places = devices, slots = np.divmod(_first_true(self.room == 0, idle_count, counts), self.shape.slots)
        self.records[places] = records = self.ready[chosen]
        starts[places], self.room[places] = True, PAGE
        self._running_count += counts
        self.target.allocate(devices, slots, np.ones_like(slots))
        self._remove_ready(chosen, new_owners=slots)
        return records

    def _remove_ready(self, removed: np.ndarray, new_owners: Any) -> None:
        first, stays = self.shape.slots + 1, np.ones(len(self.ready), bool)
        stays[removed] = False
        new_owner = np.concatenate([np.arange(first), first - 1 + stays.cumsum()], dtype=np.int32)
        new_owner[first + removed] = new_owners
        self.source.owner = new_owner.take(self.source.owner)
        self.ready, self.ready_device = self.ready[stays], self.ready_device[stays]

    def _reserve_pages(self, steps: int) -> None:
        """Give each running slot the pages for `steps` more tokens, until no page is free."""
        needed = np.minimum(np.minimum(self.position + steps, self.records[..., MAX_NEW_TOKENS]), self.shape.length)
        is_short = (self.room > 0) & (self.room < needed)
        if not is_short.any():
            return
        missing = pages_for(needed - self.room) * is_short
        granted = np.clip(self.target.free[:, None] - missing.cumsum(axis=1) + missing, 0, missing)
        places = devices, slots = granted.nonzero()
        self.target.allocate(devices, slots, granted[places], starts=self.room[places])
        self.room += PAGE * granted

    def _free(self, slots: Bool[np.ndarray, "devices slots"]) -> None:
        self.source.release_slots(slots)
        self.target.release_slots(slots)
        self._running_count -= slots.sum(axis=1)
        self.room[slots] = self.position[slots] = 0

"""The sentences that wait for the encoder. They are arrays, so that a round runs no Python for each sentence.

A sentence is a *record*: a row of int32 that names its request, and holds its length and its search settings. The same
row later fills a slot, and goes to the device.
"""

import bisect
import functools
import math
import operator
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from transformer.engine.request import Request
from transformer.engine.shapes import EncoderShape, pages_for, starting_order
from transformer.search.options import SearchOptions
from transformer.search.state import SearchConfig, Sentence, SlotSettings, slot_settings

Tree = TypeVar("Tree")
Records = Int[np.ndarray, "sentences columns"]
REQUEST, INDEX, LENGTH, MAX_NEW_TOKENS = range(4)  # These are the first columns of a packed Record.


class Record(NamedTuple):
    request: Any  # The request's number.
    sentence_index: Any
    source_length: Any
    settings: SlotSettings


def pack_arrays(tree: Any) -> Any:
    """Pack booleans and 32-bit numbers into one int32 matrix, keeping their first axis. Each transfer has a cost."""
    leaves = [leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32) for leaf in jax.tree.leaves(tree)]
    parts = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
    return np.concatenate(parts, axis=1) if isinstance(parts[0], np.ndarray) else jnp.concatenate(parts, axis=1)


def unpack_arrays(packed: Any, like: Tree) -> Tree:
    """Undo `pack_arrays`, for any rows of its matrix or for one row."""
    leaves, structure = jax.tree.flatten(like)
    parts, first = [], 0
    for leaf in leaves:
        stop = first + math.prod(leaf.shape[1:])
        part = packed[..., first:stop].reshape((*packed.shape[:-1], *leaf.shape[1:]))
        parts.append(part != 0 if leaf.dtype == bool else part.view(leaf.dtype))
        first = stop
    return jax.tree.unflatten(structure, parts)


def idle_record(search: SearchConfig) -> Record:
    return _records(0, [0], [Sentence([], max_new_tokens=0)], SearchOptions(), search)


def _records(
    number: int, indices: Sequence[int], sentences: Sequence[Sentence], options: SearchOptions, search: SearchConfig
) -> Record:
    settings = slot_settings(sentences, options, search.max_forced, search.is_constrained)
    lengths = np.array([len(each.ids) for each in sentences], np.int32)
    return Record(np.full(len(lengths), number, np.int32), np.array(indices, np.int32), lengths, settings)


def ranks_in_groups(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 in each group. Sizes of 2 and 3 give 0, 1, 0, 1, 2."""
    ends = sizes.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) - (ends - sizes).repeat(sizes)


class Admitted(NamedTuple):
    """Sentences for one call of the encoder, in the order of their devices."""

    records: Records
    tokens: Int[np.ndarray, " tokens"]
    row_counts: Int[np.ndarray, "devices rows"]  # The number of sentences in each of the encoder's rows.


class SentenceQueue:
    _records: Records
    _tokens: np.ndarray
    _head: int  # The sentences before this one have left.
    _token_ends: list[int]

    def __init__(self, search: SearchConfig) -> None:
        self.requests: dict[int, Request] = {}  # By number. They include those whose sentences have all left the queue.
        self._search = search
        self._replace(pack_arrays(idle_record(search))[:0], np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self._records) - self._head

    @property
    def lengths(self) -> np.ndarray:
        return self._records[self._head :, LENGTH]

    @property
    def next_request(self) -> Request:
        return self.requests[int(self._records[self._head, REQUEST])]

    def add(self, requests: Sequence[Request]) -> None:
        """Append the sentences that have no result yet. `arrange` must follow."""
        records, tokens = [self._records[self._head :]], [self._tokens[self._token_ends[self._head] :]]
        for request in requests:
            indices = request.remaining()
            sentences = [request.sentences[index] for index in indices]
            records.append(pack_arrays(_records(request.number, indices, sentences, request.options, self._search)))
            # `struct` converts a list of integers about three times as fast as numpy does.
            ids: list[int] = functools.reduce(operator.iadd, [each.ids for each in sentences], [])
            tokens.append(np.frombuffer(struct.pack(f"{len(ids)}i", *ids), np.int32))
        self._records, self._tokens, self._head = np.concatenate(records), np.concatenate(tokens), 0

    def arrange(self, new: Collection[Request], slots: int) -> None:
        """Order each new request for this many slots. Requests take turns, and those that haven't started go first."""
        numbers, lengths = self._records[:, REQUEST], self._records[:, LENGTH]
        order = np.argsort(numbers, kind="stable")
        distinct, firsts, sizes = np.unique(numbers[order], return_index=True, return_counts=True)
        requests = [self.requests[number] for number in distinct.tolist()]
        for request, first, size in zip(requests, firsts.tolist(), sizes.tolist(), strict=True):
            if size > 1 and request in new:
                own = order[first : first + size]
                own[:] = own[starting_order(lengths[own], slots)]
        started = np.array([request.started for request in requests]).repeat(sizes)
        self._select(order[np.argsort(2 * ranks_in_groups(sizes) + started, kind="stable")])

    def remove(self, numbers: Sequence[int]) -> None:
        self._select(self._head + np.flatnonzero(~np.isin(self._records[self._head :, REQUEST], numbers)))

    def take(self, encoder: EncoderShape, free_pages: Sequence[int], loads: Sequence[int]) -> Admitted | None:
        """Give each device the next sentences, as many as fit in the encoder's rows and in its free pages."""
        share, token_ends = -(-len(self) // len(loads)), self._token_ends
        row_counts, spans = np.zeros((len(loads), encoder.rows), np.int64), [(0, 0)] * len(loads)
        # The emptiest device chooses first, or sentences that arrive one by one would all go to the same device.
        for device in sorted(range(len(loads)), key=loads.__getitem__):
            first = head = self._head
            in_pages = bisect.bisect(self._page_ends, self._page_ends[first] + free_pages[device], first) - 1
            last, counts = min(in_pages, first + share), []
            for _ in range(encoder.rows):
                stop = bisect.bisect(token_ends, token_ends[head] + encoder.length, head, last + 1) - 1
                counts.append(stop - head)
                head = stop
            row_counts[device], spans[device], self._head = counts, (first, head), head
        if all(first == stop for first, stop in spans):
            return None
        records = np.concatenate([self._records[first:stop] for first, stop in spans])
        tokens = np.concatenate([self._tokens[token_ends[first] : token_ends[stop]] for first, stop in spans])
        return Admitted(records, tokens, row_counts)

    def _select(self, indices: np.ndarray) -> None:
        all_lengths = self._records[:, LENGTH]
        starts, lengths = (all_lengths.cumsum() - all_lengths)[indices], all_lengths[indices]
        self._replace(self._records[indices], self._tokens[starts.repeat(lengths) + ranks_in_groups(lengths)])

    def _replace(self, records: Records, tokens: np.ndarray) -> None:
        self._records, self._tokens, self._head = records, tokens, 0
        lengths = records[:, LENGTH]
        # Entry i is the total of the first i sentences.
        self._token_ends, self._page_ends = ([0, *each.cumsum().tolist()] for each in (lengths, pages_for(lengths)))
